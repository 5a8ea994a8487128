// What one lane of stream_gemm.cu loads of a matrix for 64 columns, and how that becomes tensor-core operands.
//
// A lane has two runs of 8 columns, 32 apart, in each of ROWS_PER_LANE rows. A sum does not care about the order of its
// terms, so the columns go to the tensor cores as they come, and the input's are ordered to match.
#pragma once
#include "half_pairs.cuh"

struct Matrix {
  const Chunk* values;
  const void* scales;
  const u32* zeros;
};

#if BITS == 16

struct Weights {
  static constexpr int ROWS_PER_LANE = 2;
  static constexpr float CORRECTION = 1;
  Chunk runs[2][ROWS_PER_LANE];

  // `group` counts the lanes' sets of rows, and `run` the runs of 8 columns.
  DEVICE void load(Matrix matrix, i64 group, int run) {
    UNROLL for (int row = 0; row < ROWS_PER_LANE; ++row) {
      UNROLL for (int half = 0; half < 2; ++half) {
        runs[half][row] = load_once(matrix.values + (group * ROWS_PER_LANE + row) * (K / 8) + run + 4 * half);
      }
    }
  }

  DEVICE Chunk operands(int half, int row) const { return runs[half][row]; }
  DEVICE static Chunk matching(Chunk input) { return input; }
};

#else

// The layout is that of packing.py: 16 bytes hold 8 columns of 4 rows.
struct Weights {
  static constexpr int ROWS_PER_LANE = 4;
  static constexpr int SCALES = GROUP % 64 == 0 ? 1 : 2;
  // An E4M3 scale is widened to 2^118 times its value, and an E2M1 code to 2^-126 times its own.
  static constexpr float CORRECTION = FP4 && !EXPONENT_SCALES ? 256 : 1;
  Chunk runs[2];
  u32 scales[SCALES][FP4 ? 1 : 2], zeros[SCALES];

  DEVICE void load(Matrix matrix, i64 group, int run) {
    UNROLL for (int half = 0; half < 2; ++half) {
      runs[half] = load_once(matrix.values + group * (K / 8) + run + 4 * half);
    }
    UNROLL for (int half = 0; half < SCALES; ++half) {
      const i64 index = group * (K / GROUP) + (run + 4 * half) / (GROUP / 8);
      load_words(scales[half], static_cast<const u32*>(matrix.scales) + index * (FP4 ? 1 : 2));
      if (ZEROS) load_words(reinterpret_cast<u32(&)[1]>(zeros[half]), matrix.zeros + index);
    }
  }

  // Pair i is columns i and i + 4, which one mask picks out of the word.
  DEVICE Chunk operands(int half, int row) const {
    const u32 word = runs[half].pairs[row], *stored = scales[half % SCALES];
    Chunk pairs;
#if FP4
    const u32 byte = __byte_perm(stored[0], 0, 0x4040 + 0x101 * row);
    const u32 scale =
        EXPONENT_SCALES ? byte << 7 : multiply_pairs(multiply_pairs(byte << 4, two_to_the(120)), two_to_the(118));
    UNROLL for (int i = 0; i < 4; ++i) {
      // One multiplication puts two copies of the code side by side. One gives the sign, and the other the rest.
      const u32 copies = (word >> i / 2 * 8 & both_halves(15 << i % 2 * 4)) * (0x1040 >> i % 2 * 4);
      const u32 tiny = copies & both_halves(0x81c0);
      pairs.pairs[i] = multiply_pairs(EXPONENT_SCALES ? multiply_pairs(tiny, two_to_the(126)) : tiny, scale);
    }
#else
    const u32 scale = __byte_perm(stored[row / 2], 0, row % 2 ? 0x3232 : 0x1010);
    // In the mantissa of a number whose last bit is worth 1, a code needs no conversion instruction.
    constexpr u32 WHOLE = two_to_the(MANTISSA_BITS), NEGATIVE = WHOLE | MINUS_ZEROS;
    const u32 zero =
        ZEROS ? __byte_perm(zeros[half % SCALES], NEGATIVE, 0x5050 + 0x101 * row) : NEGATIVE | both_halves(8);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 code = and_or(word >> 4 * i, both_halves(15), WHOLE);
      pairs.pairs[i] = multiply_pairs(multiply_add_pairs(code, ONES, zero), scale);
    }
#endif
    return pairs;
  }

  DEVICE static Chunk matching(Chunk input) {
    Chunk pairs;
    UNROLL for (int i = 0; i < 4; ++i) {
      pairs.pairs[i] = __byte_perm(input.pairs[i / 2], input.pairs[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
    }
    return pairs;
  }
};

#endif
