// The twin of runtime/include/ptx.cuh, written from the PTX manual's descriptions of the instructions.
#pragma once
#include "types.cuh"

inline u16 to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_fp8(u8 byte) {
  const int exponent = byte >> 3 & 15, fraction = byte & 7;
  const float size = (byte & 127) == 127 ? NAN : (exponent ? (8 + fraction) << exponent : 2 * fraction) / 1024.0f;
  return byte >> 7 ? -size : size;
}

inline u16 narrow_fp8(float low, float high) {
  const auto nearest = [](float value) {
    if (value != value) return 127;
    const float size = min(fabsf(value), 448.0f);
    int code = 0;
    while (from_fp8(code + 1) <= size) ++code;
    const float middle = (from_fp8(code) + from_fp8(code + 1)) / 2;
    return code + (size > middle || (size == middle && code % 2)) | std::signbit(value) << 7;
  };
  return nearest(low) | nearest(high) << 8;
}

inline u32 widen_fp8(u16 bytes) {
  const auto half = [](u8 byte) { return u32(__builtin_bit_cast(u16, _Float16(from_fp8(byte)))); };
  return half(bytes) | half(bytes >> 8) << 16;
}

inline u32 widen_upper_fp8(u32 bytes) { return widen_fp8(bytes >> 16); }

#ifdef FLOAT16
inline u16 to_half(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
inline float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
#else
inline u16 to_half(float value) { return to_bf16(value); }
inline float from_half(u16 bits) { return to_float({bits}); }
#endif

struct Fragment {
  u32 words[4];

  float value(int word, int half) const { return from_half(words[word] >> 16 * half); }
};

// Row `row` of a 16 x 16 left operand whose fragments the lanes have offered.
template <class Offers>
void read_fragment_row(float* values, Offers of, int row) {
  for (int k = 0; k < 16; ++k) values[k] = of(row % 8 * 4 + k % 8 / 2).value(row / 8 + k / 8 * 2, k % 2);
}

template <class Layout>
Layout& dynamic_shared() { return *reinterpret_cast<Layout*>(machine::block().shared); }

inline u32 shared_address(const void* pointer) {
  const i64 offset = static_cast<const u8*>(pointer) - machine::block().shared;
  machine::require(0 <= offset && offset < SHARED_BYTES, "an address outside shared memory");
  return offset;
}

inline u32 pack_halves(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }
inline float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float load_early(const float* address) { return *address; }
inline Chunk load_fresh(const Chunk* address) {
  machine::require(u64(address) % 16 == 0, "a misaligned load");
  return *address;
}
inline Chunk load_once(const Chunk* address) { return load_fresh(address); }
template <int COUNT>
void load_words(u32 (&words)[COUNT], const u32* address) { memcpy(words, address, sizeof words); }
inline float load_from_l2(const float* address) { return *address; }
inline Chunk load_from_l2(const Chunk* address) { return load_fresh(address); }
inline u32 count_arrival(u32* counter, u32 parties) { return std::exchange(*counter, (*counter + 1) % parties); }
inline void __threadfence() {}
inline void await_inputs() {}
inline void release_dependents() {}
inline void await_previous() {}
inline u32 and_or(u32 a, u32 b, u32 c) { return a & b | c; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half = [=](int by) { return fmaf(from_half(a >> by), from_half(b >> by), from_half(c >> by)); };
  return pack_halves(half(0), half(16));
}

template <int WHICH>
u32 multiply_add_by_half(u32 a, u32 b, u32 c) {
  return multiply_add_pairs(a, u16(b >> 16 * WHICH) * 0x10001u, u16(c >> 16 * WHICH) * 0x10001u);
}

inline u32 spread_signs(u32 bytes) { return (bytes >> 7 & 0x01010101) * 255; }
inline u32 select_bits(u32 mask, u32 a, u32 b) { return mask & a | ~mask & b; }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= u32(u8((u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7))) << 8 * i;
  return picked;
}

inline void copy_async(void* shared, const void* global, bool valid) {
  machine::require((shared_address(shared) | u64(global)) % 16 == 0, "a misaligned cp.async");
  memset(shared, 0xff, 16);  // Until the wait, it may hold anything.
  machine::current->copies.open.push_back([=] { valid ? memcpy(shared, global, 16) : memset(shared, 0, 16); });
}

inline void copy_async_once(void* shared, const void* global, bool valid) { copy_async(shared, global, valid); }
inline void copy_commit() { machine::current->copies.commit(); }
template <int PENDING>
void copy_wait() { machine::current->copies.wait(PENDING); }

inline void load_matrices(u32 (&fragment)[4], const void* row) {
  const auto of = machine::exchange(*static_cast<const Fragment*>(row));
  for (int i = 0; i < 4; ++i) fragment[i] = of(8 * i + lane_index() / 4).words[lane_index() % 4];
}

inline u32 transpose_matrix(u32 pair) {
  const auto of = machine::exchange(pair);
  const int column = lane_index() / 4;
  const auto value = [&](int row) { return u32(u16(of(4 * row + column / 2) >> column % 2 * 16)); };
  return value(lane_index() % 4 * 2) | value(lane_index() % 4 * 2 + 1) << 16;
}

inline void load_transposed(u32 (&fragment)[4], const void* row) {
  load_matrices(fragment, row);
  for (u32& pair : fragment) pair = transpose_matrix(pair);
}

inline void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  const auto of = machine::exchange(std::array<Fragment, 2>{{{a[0], a[1], a[2], a[3]}, {b_low, b_high}}});
  for (int i = 0; i < 4; ++i) {
    float row[16];
    read_fragment_row(row, [&](int lane) { return of(lane)[0]; }, lane_index() / 4 + i / 2 * 8);
    const int column = lane_index() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) sums[i] += row[k] * of(4 * column + k % 8 / 2)[1].value(k / 8, k % 2);
  }
}

// WMMA's layout is the machine's own choice. Here a lane holds half of a row.
inline void wmma_load_a(u32 (&a)[4], const bf16* tile, int stride) {
  machine::require(u64(tile) % 32 == 0 && stride % 8 == 0, "a misaligned WMMA load");
  memcpy(a, tile + lane_index() / 2 * stride + lane_index() % 2 * 8, sizeof a);
}

inline void wmma_load_b(u32 (&b)[4], const bf16* tile, int stride) { wmma_load_a(b, tile, stride); }

inline void wmma_multiply(float (&d)[8], const u32 (&a)[4], const u32 (&b)[4]) {
  const auto of = machine::exchange(std::array<Fragment, 2>{{{a[0], a[1], a[2], a[3]}, {b[0], b[1], b[2], b[3]}}});
  const auto value = [&](int operand, int row, int k) { return of(2 * row + k / 8)[operand].value(k % 8 / 2, k % 2); };
  for (int i = 0; i < 8; ++i) {
    for (int k = 0; k < 16; ++k) d[i] += value(0, lane_index() / 2, k) * value(1, lane_index() % 2 * 8 + i, k);
  }
}

inline void wmma_store(float* tile, const float (&d)[8], int stride) {
  memcpy(tile + lane_index() / 2 * stride + lane_index() % 2 * 8, d, sizeof d);
}
