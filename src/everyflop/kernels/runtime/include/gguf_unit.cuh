// What one lane holds of a unit, 16 rows by 128 columns of a GGUF matrix, and what it means. gguf_layout.py writes it.
//
// Lane 4 g + t has rows 2 g and 2 g + 1, and in each slice of 16 columns the four that the tensor cores want from it.
// Of those rows' scales it has only group t's, and works them out once for all four lanes.
#pragma once
#include "half_pairs.cuh"

// GGML's numbers.
enum { Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ4_XS = 23 };

constexpr int UNITS = ceil_div(K, 128);

// Room in shared memory for a unit of the matrix's widest type.
using Slot = Chunk[SLOT_BYTES / 16];

// A weight is (code - ZERO) * factor + offset. Centred so, neither term is much larger than the weights are.
struct Scale {
  float factor, offset;
};

// What the lane that has `group`'s scales, for the same rows, made of them.
template <class Value>
DEVICE Value from_group(Value own, int group) { return __shfl_sync(ALL_LANES, own, group, 4); }

template <int TYPE>
struct Unit {
  static constexpr int NUMBER = TYPE;
  static constexpr bool TWO_LEVELS = TYPE >= Q4_K, HAS_OFFSET = TYPE == Q4_K || TYPE == Q5_K;
  static constexpr int BITS = TYPE == Q8_0 ? 8 : TYPE == Q6_K ? 6 : TYPE == Q5_0 || TYPE == Q5_K ? 5 : 4;
  static constexpr int ZERO = TYPE == IQ4_XS ? 128 : 1 << (BITS - 1);
  // In a row's 32 columns.
  static constexpr int SCALES = TYPE == Q6_K ? 2 : 1;
  static constexpr int CHUNKS = BITS / 2, INNER_BYTES = TYPE == IQ4_XS ? 2 : 4;
  static constexpr int OUTER_WORDS = HAS_OFFSET ? 2 : 1;
  static constexpr int BYTES = 256 * BITS + 32 * INNER_BYTES;
  static constexpr int OUTER_BYTES = TWO_LEVELS * 32 * OUTER_WORDS;
  static constexpr int STRIP_BYTES = ceil_div(UNITS * BYTES + UNITS / 2 * OUTER_BYTES, 128) * 128;

  Chunk chunks[CHUNKS];
  u32 fifth_bits[2], inner, outer[OUTER_WORDS];

  // The warp starts to copy a unit, with its outer scales after it, to `slot` in shared memory.
  DEVICE static void fetch(Chunk* slot, const u8* strip, u32 unit) {
    static_assert(BYTES + OUTER_BYTES <= SLOT_BYTES, "the launcher's slots are too small");
    constexpr int REST = BYTES / 16 - 32 * CHUNKS;
    const Chunk* source = reinterpret_cast<const Chunk*>(strip) + lane_index();
    slot += lane_index();
    UNROLL for (int i = 0; i < CHUNKS; ++i) copy_async(slot + 32 * i, source + unit * (BYTES / 16) + 32 * i, true);
    const u32 rest = unit * (BYTES / 16) + 32 * CHUNKS, outer = UNITS * BYTES / 16 - REST + unit / 2 * (OUTER_BYTES / 16);
    if (lane_index() < REST + OUTER_BYTES / 16) {
      copy_async(slot + 32 * CHUNKS, source + (TWO_LEVELS && lane_index() >= REST ? outer : rest), true);
    }
  }

  DEVICE void read(const Chunk* slot) {
    const int lane = lane_index();
    const u32* words = reinterpret_cast<const u32*>(slot);
    UNROLL for (int i = 0; i < CHUNKS; ++i) chunks[i] = slot[32 * i + lane];
    UNROLL for (int i = 0; i < 2 * (BITS == 5); ++i) fifth_bits[i] = words[256 + 2 * lane + i];
    inner = words[64 * BITS + lane * INNER_BYTES / 4];
    UNROLL for (int i = 0; i < TWO_LEVELS * OUTER_WORDS; ++i) outer[i] = words[BYTES / 4 + lane / 4 * OUTER_WORDS + i];
  }

  DEVICE u32& word(int row, int slice) {
    return BITS == 8 ? chunks[2 * row + slice / 4].pairs[slice % 4] : chunks[row].pairs[slice / 2];
  }

  // A byte for each of the slice's columns 2 t, 2 t + 8, 2 t + 1 and 2 t + 9.
  DEVICE u32 codes(int row, int slice) const {
    if constexpr (BITS == 8) return chunks[2 * row + slice / 4].pairs[slice % 4];
    const u32 word = chunks[row].pairs[slice / 2];
    if constexpr (TYPE == IQ4_XS) {
      // The table's 16 values, plus 128, are the bytes of these four words.
      const u32 places = word >> slice % 2 * 16;
      const u32 low = __byte_perm(0x3f2d1801, 0x766a5d4f, places), high = __byte_perm(0xa6998d81, 0xf1d9c5b5, places);
      return __byte_perm(low, high, and_or(places >> 1, 0x4444, 0x3210));
    }
    const u32 nibbles = word >> slice % 2 * 4 & 0x0f0f0f0f;
    if constexpr (BITS == 5) return and_or(moved_to_bit_4(fifth_bits[row], slice), 0x10101010, nibbles);
    if constexpr (BITS == 6) {
      return and_or(moved_to_bit_4(chunks[2].pairs[2 * row + slice / 4], slice % 4 * 2), 0x30303030, nibbles);
    }
    return nibbles;
  }

  // Of group t. `part` counts its SCALES.
  DEVICE Scale scale(int row, int part) const {
    if constexpr (!TWO_LEVELS) return {from_float16(inner >> 16 * row), 0};
    if constexpr (HAS_OFFSET) {
      const float factor = from_float16(outer[row]) * inner_byte(2 * row);
      return {factor, ZERO * factor - from_float16(outer[row] >> 16) * inner_byte(2 * row + 1)};
    }
    const int byte = TYPE == Q6_K ? 2 * row + part : lane_index() % 2 * 2 + row;
    return {from_float16(outer[0] >> 16 * row) * static_cast<signed char>(inner >> 8 * byte), 0};
  }

  // Two neighbouring codes, each alone in a byte: a tiny float that is linear in its 8 bits. A plain nibble stays
  // where it is in its byte, `place_of` bits up.
  static constexpr bool IN_PLACE = BITS == 4 && TYPE != IQ4_XS;
  DEVICE static constexpr int place_of(int slice) { return IN_PLACE * slice % 2 * 4; }
  DEVICE u32 tiny(int row, int slice, int pair) const {
    if (IN_PLACE) return chunks[row].pairs[slice / 2] >> 8 * pair & both_halves(15 << place_of(slice));
    return __byte_perm(codes(row, slice), 0, pair ? 0x4341 : 0x4240);
  }

  // The same codes, less ZERO, over CENTRED_SHORTFALL.
  static constexpr int CENTRED_SHORTFALL = 1 << (MANTISSA_BITS - 1);
  DEVICE u32 centred(int row, int slice, int pair) const {
    constexpr int ZERO_POWER = TYPE == IQ4_XS ? 7 : BITS - 1;
    constexpr u32 MINUS_ZERO_POINTS = two_to_the(ZERO_POWER + 1 - MANTISSA_BITS) | MINUS_ZEROS;
    return multiply_add_pairs(tiny(row, slice, pair), two_to_the(EXPONENT_BIAS - place_of(slice)), MINUS_ZERO_POINTS);
  }

  DEVICE float inner_byte(int byte) const { return __byte_perm(inner, 0, 0x4440 + byte); }
  DEVICE static u32 moved_to_bit_4(u32 word, int bit) { return bit < 4 ? word << (4 - bit) : word >> (bit - 4); }
};

// Turns a unit into the tensor cores' left operands, slice after slice. Each half of a pair of scales is one row's.
template <class Own>
struct Unpacker {
  // ZERO times a factor is exact, so without an offset one rounding gives the weight straight from a tiny code. Only
  // BF16 has the range, and then only for weights that are too small by GAIN, which the caller puts on its sums.
  static constexpr bool ONE_STEP = !Own::HAS_OFFSET && EXPONENT_BIAS == 127;
  static constexpr float GAIN = ONE_STEP ? 0x1p32f : 1, WIDENING = ONE_STEP ? 0x1p101f : Own::CENTRED_SHORTFALL;

  Own unit;
  u32 own_factors[Own::SCALES], own_offsets, factors, offsets;

  DEVICE void start(const Own& next) {
    unit = next;
    UNROLL for (int part = 0; part < Own::SCALES; ++part) {
      const Scale first = unit.scale(0, part), second = unit.scale(1, part);
      own_factors[part] = pack_halves(first.factor * WIDENING, second.factor * WIDENING);
      own_offsets = pack_halves(first.offset, second.offset);
    }
  }

  DEVICE void unpack(u32 (&operands)[4], int slice) {
    if (slice % 2 < Own::SCALES) {
      factors = from_group(own_factors[slice % 2 * (Own::SCALES - 1)], slice / 2);
      offsets = Own::HAS_OFFSET ? from_group(own_offsets, slice / 2) : MINUS_ZEROS;
      if (ONE_STEP) offsets = multiply_pairs(factors, MINUS_ZEROS | both_halves(Own::ZERO));
    }
    if (ONE_STEP && Own::place_of(slice)) factors = multiply_pairs(factors, two_to_the(-Own::place_of(slice)));
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 codes = ONE_STEP ? unit.tiny(i % 2, slice, i / 2) : unit.centred(i % 2, slice, i / 2);
      operands[i] = i % 2 ? multiply_add_by_half<1>(codes, factors, offsets)
                          : multiply_add_by_half<0>(codes, factors, offsets);
    }
  }
};

// A matrix is up to four runs of rows, each of one type. The launcher defines PARTS, TYPE_i and ROWS_i.
DEVICE constexpr int type_of(int part) { return part == 0 ? TYPE_0 : part == 1 ? TYPE_1 : part == 2 ? TYPE_2 : TYPE_3; }
DEVICE constexpr int rows_of(int part) { return part == 0 ? ROWS_0 : part == 1 ? ROWS_1 : part == 2 ? ROWS_2 : ROWS_3; }
constexpr int N = ROWS_0 + ROWS_1 + ROWS_2 + ROWS_3;

DEVICE constexpr int count_row_tiles(int rows) {
  return ceil_div(ROWS_0, rows) + ceil_div(ROWS_1, rows) + ceil_div(ROWS_2, rows) + ceil_div(ROWS_3, rows);
}

// Rows of the matrix. A tile lies in one part, so the last of a part may have fewer than it could.
struct Rows {
  int first, count;
};

// Calls visit(a Unit of the tile's type, a function from a strip's index in the tile to its address).
template <int TILE_ROWS, int PART = 0, class Visit>
DEVICE Rows visit_row_tile(const u8* matrix, int tile, Visit visit, int first_row = 0) {
  using Own = Unit<type_of(PART)>;
  constexpr int ROWS = rows_of(PART), TILES = ceil_div(ROWS, TILE_ROWS), STRIP_COUNT = ceil_div(ROWS, 16);
  if constexpr (PART + 1 < PARTS) {
    const u8* next = matrix + i64(STRIP_COUNT) * Own::STRIP_BYTES;
    if (tile >= TILES) return visit_row_tile<TILE_ROWS, PART + 1>(next, tile - TILES, visit, first_row + ROWS);
  }
  visit(Own{}, [=](int strip) {
    return matrix + i64(min(tile * (TILE_ROWS / 16) + strip, STRIP_COUNT - 1)) * Own::STRIP_BYTES;
  });
  return {first_row + tile * TILE_ROWS, min(TILE_ROWS, ROWS - tile * TILE_ROWS)};
}
