// 16 rows by 128 columns of a 4-bit matrix, as striping.py lays them out, and their way to tensor-core operands.
//
// Memory delivers a weight every five instruction slots, so there is no time for a conversion. A masked code is read as
// a subnormal number, which costs nothing, and its scale is stored large enough to make up for that.
#pragma once
#include "half_pairs.cuh"

constexpr int GROUPS = 128 / GROUP, SCALE_WORDS = FP4 ? GROUPS / 2 : GROUPS;

struct Unit {
  Chunk codes[2][32];
  struct alignas(SCALE_WORDS < 4 ? 4 * SCALE_WORDS : 16) Scales {
    u32 words[SCALE_WORDS];
  } scales[8];
#if ZEROS
  u16 zeros[8][GROUPS];
#endif
};

// One lane's share. In a pair of scales or zero points, each half belongs to one of its two rows.
struct Share {
  Chunk codes[2];
  Unit::Scales scales;
  u32 zeros[GROUPS];

  DEVICE void load(const Unit& unit) {
    UNROLL for (int half = 0; half < 2; ++half) codes[half] = unit.codes[half][lane_index()];
    scales = unit.scales[lane_index() / 4];
#if ZEROS
    UNROLL for (int group = 0; group < GROUPS; ++group) zeros[group] = unit.zeros[lane_index() / 4][group];
#endif
  }

  DEVICE u32& word(int slice) { return codes[slice / 4].pairs[slice % 4]; }

  // Columns 16 * slice and up.
  DEVICE void unpack(u32 (&operands)[4], int slice) {
    const u32 bits = word(slice);
    const int group = slice * GROUPS / 8;
#if FP4
    constexpr u32 PLACES = both_halves(0x81c0);
    const u32 bytes = __byte_perm(scales.words[group / 2], 0, group % 2 ? 0x4341 : 0x4240);
    const u32 scale = bytes * 16 + two_to_the(90 - 31), offset = MINUS_ZEROS;
    operands[0] = bits & PLACES;
    operands[1] = bits << 6 & PLACES;
    operands[2] = (bits >> 4 | bits << 28) & PLACES;
    operands[3] = and_or(bits << 2, both_halves(0x80c0), bits >> 6 & both_halves(0x100));
#else
    UNROLL for (int i = 0; i < 4; ++i) operands[i] = bits >> i / 2 * 8 & both_halves(15 << i % 2 * 4);
    const u32 scale = scales.words[group];
#if ZEROS
    constexpr u32 ROW_WEIGHTS = ONES + (4 << (16 + MANTISSA_BITS));
    const u32 zero = multiply_pairs(__byte_perm(zeros[group], 0x80, 0x4140), ROW_WEIGHTS), offset = MINUS_ZEROS;
    by_row(operands, ONES, zero);
#else
    // Eight times a scale is exact, so one rounding gives (code - 8) * scale.
    const u32 offset = multiply_pairs(scale, MINUS_ZEROS | 8 | 8 << 20);
#endif
#endif
    by_row(operands, scale, offset);
  }

  DEVICE static void by_row(u32 (&operands)[4], u32 factors, u32 addends) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      operands[i] = multiply_add_by_half<0>(operands[i], factors, addends);
      operands[i + 1] = multiply_add_by_half<1>(operands[i + 1], factors, addends);
    }
  }

  // Two slices of symmetric integers, unscaled, as E4M3. That type counts from 0 to 8 in steps of 2^-9.
  DEVICE void unpack_to_fp8(u32 (&operands)[4], int first_slice) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 bits = word(first_slice + i / 2), low = i % 2 ? bits >> 4 : bits;
      const u32 negative = 0x88888888 - (low & 0x0f0f0f0f);
      operands[i] = select_bits(spread_signs(negative), negative, low & 0x07070707);
    }
  }

  // What `unpack` would have multiplied those by.
  DEVICE float fp8_scale(int group, int row) const {
    constexpr int EXPONENT = 1 - EXPONENT_BIAS - MANTISSA_BITS + 9;
    return from_half(scales.words[group] >> 16 * row) * __uint_as_float((127 + EXPONENT + 4 * row) << 23);
  }
};
