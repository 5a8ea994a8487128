// The twin of runtime/include/ptx_block_scaled.cuh. Its layouts are CUTLASS's for the same instruction, which map a
// thread and a value to a place in a column-major operand: MMA_Traits<SM120_16x8x64_TN_VS>.
#pragma once
#include "ptx.cuh"

inline float from_e2m1(u32 code) {
  constexpr float SIZES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -SIZES[code & 7] : SIZES[code & 7];
}

inline u32 narrow_fp4(const float (&x)[8]) {
  u32 codes = 0;
  for (int i = 0; i < 8; ++i) {
    int code = x[i] != x[i] ? 7 : 0;
    for (; code < 7; ++code) {
      const float middle = (from_e2m1(code) + from_e2m1(code + 1)) / 2;
      if (fabsf(x[i]) < middle || (fabsf(x[i]) == middle && code % 2 == 0)) break;
    }
    codes |= u32(code | (x[i] < 0) << 3) << 4 * i;
  }
  return codes;
}

inline void mma_nvfp4(float (&sums)[4], const u32 (&a)[4], u32 a_scales, u32 b_low, u32 b_high, u32 b_scales) {
  const auto of = machine::exchange(std::array<u32, 8>{a[0], a[1], a[2], a[3], b_low, b_high, a_scales, b_scales});
  for (int i = 0; i < 4; ++i) {
    const int row = lane_index() / 4 + i / 2 * 8, column = lane_index() % 4 * 2 + i % 2;
    const u32 row_scales = of(row % 8 * 4 + row / 8)[6], column_scales = of(4 * column)[7];
    machine::require(((row_scales | column_scales) & 0x80808080) == 0, "a scale with a sign");
    for (int word = 0; word < 8; ++word) {
      const u32 left = of(row % 8 * 4 + word % 4)[row / 8 + word / 4 * 2], right = of(4 * column + word % 4)[4 + word / 4];
      float sum = 0;
      for (int k = 0; k < 8; ++k) sum += from_e2m1(left >> 4 * k) * from_e2m1(right >> 4 * k);
      sums[i] += sum * from_fp8(row_scales >> word / 2 * 8) * from_fp8(column_scales >> word / 2 * 8);
    }
  }
}
