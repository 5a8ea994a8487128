// What the Hopper kernels share: panels, the ring between a producer and its consumers, and the way out through TMA.
// A block is one producer warpgroup and two consumers. The launcher defines CLUSTER, the blocks in a cluster.
#pragma once
#include "ptx_hopper.cuh"

#define TENSOR_MAP const __grid_constant__ TensorMap

constexpr int WARPGROUP = 128, CONSUMER_WARPS = 8;
constexpr int SLICES = 4;  // A wgmma takes 32 of a row's 128 bytes.

// The shuffle tells the compiler that the warp agrees, so what follows from it can live in uniform registers.
DEVICE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_index(), 0); }
DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }

template <class Value, int COUNT>
DEVICE void pin(Value (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Rows of 128 bytes under the 128-byte swizzle: what TMA writes and wgmma reads.
template <int ROWS>
struct alignas(1024) Panel {
  Chunk chunks[ROWS * 8];

  // A wgmma descriptor counts in chunks: the address; the step to the next panel, which only a transposed operand
  // takes; the step to the next 8 rows; and the kind of swizzle. The hardware applies the swizzle to the address.
  DEVICE u64 descriptor(int row, int slice) const {
    const u32 low = (shared_address(chunks) % (1 << 18) / 16 | ROWS * 8 << 16) + row * 8 + slice * 2;
    return u64(64 | 1 << 30) << 32 | low;
  }

  // The warp's 16 rows from `row`, as the register operand of a wgmma.
  DEVICE void load_fragment(u32 (&fragment)[4], int row, int slice) const {
    load_matrices(fragment, &chunks[row * 8 + swizzled(lane_index() % 16, 2 * slice + lane_index() / 16)]);
  }

  // Every block of the cluster wants this panel. Each fetches its share of the rows, and TMA hands it to all.
  DEVICE void load_together(const TensorMap& map, Corner at, Barrier& full) {
    if (CLUSTER == 1) return tma_load(chunks, map, at, full);
    const int share = cluster_rank() * (ROWS / CLUSTER);
    at.row += share;
    tma_multicast(&chunks[share * 8], map, at, full, (1 << CLUSTER) - 1);
  }
};

// Barriers for a ring of DEPTH buffers, which the producers of a cluster fill together.
template <int DEPTH>
struct Ring {
  Barrier full[DEPTH], empty[DEPTH];

  struct Cursor {
    int stage = 0, parity = 0;

    DEVICE void advance() {
      if (++stage == DEPTH) stage = 0, parity ^= 1;
    }
  };

  DEVICE void init() {
    for (int stage = 0; stage < DEPTH; ++stage) {
      full[stage].init(1);
      empty[stage].init(CONSUMER_WARPS * CLUSTER);
    }
  }

  // The producer waits for a free buffer, and gets the barrier on which TMA is to count `bytes`.
  DEVICE Barrier& acquire(Cursor at, int bytes) {
    empty[at.stage].wait(at.parity ^ 1);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  DEVICE void wait(Cursor at) { full[at.stage].wait(at.parity); }

  DEVICE void release(Cursor at) {
    if (lane_index() >= CLUSTER) return;
    CLUSTER == 1 ? empty[at.stage].arrive() : empty[at.stage].arrive_in(lane_index());
  }

  // A block must outlive the arrivals that its neighbours still owe to its barriers.
  DEVICE void drain(Cursor at) {
    for (int i = 0; CLUSTER > 1 && i < DEPTH; ++i, at.advance()) empty[at.stage].wait(at.parity ^ 1);
  }
};

// Call after one thread has initialised the barriers.
DEVICE void publish_barriers() {
  fence_for_async();
  __syncthreads();
  if (CLUSTER > 1) cluster_sync();
}

// 16 columns of a warp's sums, rounded. The layout suits both stmatrix and the register operand of a wgmma.
template <int COUNT>
DEVICE void pack_fragment(u32 (&fragment)[4], const float (&sums)[COUNT], int slice) {
  UNROLL for (int i = 0; i < 4; ++i) fragment[i] = pack_halves(sums[8 * slice + 2 * i], sums[8 * slice + 2 * i + 1]);
}

// One warp's way out: 16 x 64 results at a time go to shared memory, and TMA writes them while the warp moves on.
template <int BUFFERS>
struct Outbox {
  Panel<16> panels[BUFFERS];

  template <bool ADD = false, int COUNT>
  DEVICE void send(const float (&sums)[COUNT], const TensorMap& map, Corner at) {
    constexpr int PIECES = COUNT / 32, USED = PIECES < BUFFERS ? PIECES : BUFFERS;
    const int lane = lane_index();
    UNROLL for (int piece = 0; piece < PIECES; ++piece, at.column += 64) {
      Chunk* buffer = panels[piece % USED].chunks;
      if (lane == 0) tma_store_wait<USED - 1>();
      __syncwarp();
      UNROLL for (int slice = 0; slice < 4; ++slice) {
        u32 fragment[4];
        pack_fragment(fragment, sums, 4 * piece + slice);
        store_matrices(&buffer[swizzled(lane % 16, 2 * slice + lane / 16)], fragment);
      }
      fence_for_async();
      __syncwarp();
      if (lane == 0) ADD ? tma_add(map, at, buffer) : tma_store(map, at, buffer);
    }
  }

  DEVICE void flush() {
    if (lane_index() == 0) tma_store_wait<0>();
  }
};
