// The twin of runtime/include/ptx_hopper.cuh. TMA loads land at once, while wgmma and TMA stores read shared memory at
// the last moment, so a buffer that is handed back too early is overwritten.
#pragma once
#include "ptx.cuh"

struct TensorMap {
  i64 address, item_bytes, sizes[4], strides[3], box_rows;
};

struct Barrier {
  i64 arrivals : 12, pending : 12, parity : 2, bytes : 30;

  void init(int count) { arrivals = pending = count, parity = bytes = 0; }
  void count(int arrived, int expected) {
    machine::require(pending >= arrived, "an arrival that the barrier does not expect");
    pending -= arrived, bytes += expected;
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
  }
  Barrier& twin(int rank) { return *reinterpret_cast<Barrier*>(machine::blocks[rank].shared + shared_address(this)); }
  void arrive() { count(1, 0); }
  void arrive_in(int rank) { twin(rank).arrive(); }
  void arrive_expecting(int expected) { count(1, expected); }
  void wait(int ended) {
    machine::wait_until([=] { return parity != ended; });
  }
};

inline bool elect_one() { return __syncwarp(), lane_index() == 0; }
template <class Value>
void store_in(int rank, Value* shared, Value value, Barrier& barrier) {
  memcpy(machine::blocks[rank].shared + shared_address(shared), &value, sizeof value);
  barrier.twin(rank).count(0, -int(sizeof value));
}

inline void fence_for_async() {}
inline void cluster_sync() { machine::meet(machine::cluster_meeting, CLUSTER * blockDim.x); }
inline void named_sync(int id, int threads) { machine::meet(machine::block().barriers[id], threads); }
inline void named_arrive(int id, int threads) { machine::meet(machine::block().barriers[id], threads, false); }
template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

struct Corner {
  int column, row, head = 0, outer = 0;
};

inline u8* swizzled_byte(int rank, u32 address) {
  return machine::blocks[rank].shared + (address ^ (address >> 3 & 0x70));
}

// Calls visit(byte in shared memory, byte in the tensor or null) for the whole box.
template <class Visit>
void for_box(const TensorMap& map, Corner at, int rank, u32 address, Visit visit) {
  // A packed map, whose outer dimension slides along its rows, has a base that need not be mapped.
  const bool packed = map.sizes[3] == map.sizes[1] + 1 && map.strides[2] == map.strides[0];
  machine::require(!packed || (at.column < map.sizes[0] && at.row < map.sizes[1]), "a packed box wholly outside");
  const auto inside = [&](int axis, i64 index) { return 0 <= index && index < map.sizes[axis]; };
  for (int row = 0; row < map.box_rows; ++row) {
    const i64 start =
        map.address + (at.row + row) * map.strides[0] + at.head * map.strides[1] + at.outer * map.strides[2];
    for (int byte = 0; byte < 128; ++byte) {
      const i64 offset = at.column * map.item_bytes + byte;
      const bool held =
          inside(0, offset / map.item_bytes) && inside(1, at.row + row) && inside(2, at.head) && inside(3, at.outer);
      visit(swizzled_byte(rank, address + 128 * row + byte), held ? reinterpret_cast<u8*>(start + offset) : nullptr);
    }
  }
}

inline void tma_multicast(void* shared, const TensorMap& map, Corner at, Barrier& barrier, u16 blocks) {
  for (int rank = 0; rank < CLUSTER; ++rank) {
    if (!(blocks >> rank & 1)) continue;
    for_box(map, at, rank, shared_address(shared), [](u8* to, const u8* from) { *to = from ? *from : 0; });
    barrier.twin(rank).count(0, -128 * map.box_rows);
  }
}

inline void tma_load(void* shared, const TensorMap& map, Corner at, Barrier& barrier) {
  tma_multicast(shared, map, at, barrier, 1 << machine::current->rank);
}

inline void bulk_load(void* shared, const void* global, int bytes, Barrier& barrier) {
  machine::require(bytes > 0 && (shared_address(shared) | u64(global) | bytes) % 16 == 0, "a misaligned bulk copy");
  shared_address(static_cast<u8*>(shared) + bytes - 1);
  memcpy(shared, global, bytes);
  barrier.count(0, -bytes);
}

inline void bulk_load_once(void* shared, const void* global, int bytes, Barrier& barrier) {
  bulk_load(shared, global, bytes, barrier);
}

inline void bulk_prefetch(const void* global, int bytes) {
  machine::require(bytes > 0 && (u64(global) | bytes) % 16 == 0, "a misaligned bulk prefetch");
}

inline void prefetch_map(const TensorMap&) {}

inline void tma_load_once(void* shared, const TensorMap& map, Corner at, Barrier& barrier) {
  tma_load(shared, map, at, barrier);
}

inline void tma_store(const TensorMap& map, Corner at, const void* shared) {
  machine::current->stores.open.push_back([=] {
    for_box(map, at, machine::current->rank, shared_address(shared), [](const u8* from, u8* to) {
      if (to) *to = *from;
    });
  });
  machine::current->stores.commit();
}

inline void tma_add(const TensorMap& map, Corner at, const void* shared) {
  machine::current->stores.open.push_back([=] {
    for_box(map, at, machine::current->rank, shared_address(shared), [](const u8* from, u8* to) {
      if (!to || u64(to) % 2) return;
      u16& sum = *reinterpret_cast<u16*>(to);
      sum = to_half(from_half(sum) + from_half(*reinterpret_cast<const u16*>(from)));
    });
  });
  machine::current->stores.commit();
}

template <int PENDING>
void tma_store_wait() { machine::current->stores.wait(PENDING); }

inline void store_matrices(void* row, const u32 (&fragment)[4]) {
  const auto of = machine::exchange(Fragment{fragment[0], fragment[1], fragment[2], fragment[3]});
  for (int i = 0; i < 4; ++i) static_cast<u32*>(row)[i] = of(lane_index() % 8 * 4 + i).words[lane_index() / 8];
}

inline void wgmma_fence() {}
inline void wgmma_commit() { machine::current->products.commit(); }
inline void pin(float&) {}
inline void pin(u32&) {}

template <int PENDING>
void wgmma_wait() {
  machine::current->products.wait(PENDING);
  __syncwarp();
}

#ifdef FP8
constexpr int WGMMA_DEPTH = 32;
inline float read_item(const u8* byte) { return from_fp8(*byte); }
#else
constexpr int WGMMA_DEPTH = 16;
inline float read_item(const u8* bytes) { return from_half(bytes[0] | bytes[1] << 8); }
#endif

inline float read_operand(u64 descriptor, int row, int k, bool transposed) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 offset = transposed ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                : row / 8 * field(32) + row % 8 * 128 + k * (32 / WGMMA_DEPTH);
  return read_item(swizzled_byte(machine::current->rank, field(0) + offset));
}

// a(half, k) gives the thread's upper and lower row of the left operand.
template <int COUNT, class Left>
void queue_gemm(float (&d)[COUNT], Left a, u64 b, bool transposed, bool keep) {
  machine::require(b >> 62 == 1, "only the 128-byte swizzle is emulated");
  machine::current->products.open.push_back([=, &d] {
    float rows[2][WGMMA_DEPTH];
    for (int i = 0; i < 2 * WGMMA_DEPTH; ++i) rows[i % 2][i / 2] = a(i % 2, i / 2);
    if (!keep) std::fill(d, d + COUNT, 0.0f);
    for (int i = 0; i < COUNT / 2; ++i) {
      for (int k = 0; k < WGMMA_DEPTH; ++k) {
        const float right = read_operand(b, i / 2 * 8 + lane_index() % 4 * 2 + i % 2, k, transposed);
        for (int half = 0; half < 2; ++half) d[i / 2 * 4 + 2 * half + i % 2] += rows[half][k] * right;
      }
    }
  });
}

template <int COUNT>
void wgmma(float (&d)[COUNT], u64 a, u64 b, bool keep) {
  const int row = warp_index() % 4 * 16 + lane_index() / 4;
  queue_gemm(d, [=](int half, int k) { return read_operand(a, row + 8 * half, k, false); }, b, false, keep);
}

template <int TRANSPOSE_B = 0, int COUNT>
void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool keep) {
  const auto of = machine::exchange(Fragment{a[0], a[1], a[2], a[3]});
  std::array<Fragment, 4> quad;
  for (int i = 0; i < 4; ++i) quad[i] = of(lane_index() / 4 * 4 + i);
  const auto left = [=](int half, int k) {
    const int byte = k * (32 / WGMMA_DEPTH);
    return read_item(reinterpret_cast<const u8*>(&quad[byte % 16 / 4].words[half + byte / 16 * 2]) + byte % 4);
  };
  queue_gemm(d, left, b, TRANSPOSE_B, keep);
}
