// The FP4 instructions of sm_120 and sm_121. The tests swap this file for a C++ twin, as they do ptx.cuh.
#pragma once
#include "types.cuh"

// Eight values as E2M1, each at most 6, with the first in the low bits.
DEVICE u32 narrow_fp4(const float (&x)[8]) {
  u32 codes;
  asm("{ .reg .b8 a, b, c, d;"
      "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;"
      "mov.b32 %0, {a, b, c, d}; }"
      : "=r"(codes)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
  return codes;
}

// sums[16 x 8] += a[16 x 64] b[8 x 64]^T in NVFP4, with `sums` as in `mma_16x8x16`.
// A word holds the eight columns from 8 (lane % 4), or from 32 more, of row lane / 4. In `a`, the odd words are of the
// row 8 below. A word of scales holds a row's four: of row lane / 4, or for `a` in an odd lane, of the row 8 below.
DEVICE void mma_nvfp4(float (&sums)[4], const u32 (&a)[4], u32 a_scales, u32 b_low, u32 b_high, u32 b_scales) {
  asm volatile("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high), "r"(a_scales), "r"(b_scales));
}
