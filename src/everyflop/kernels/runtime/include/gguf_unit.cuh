// What one lane holds of a unit, 16 rows by 128 columns of a GGUF matrix, and what it means. gguf_layout.py writes it.
//
// Lane 4 g + t has group t, 32 columns, of rows g and g + 8, so it needs only two rows' scales for 64 weights. A sum
// does not care about the order of its terms: the lane gives the tensor cores the same 32 columns of the input.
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

template <int TYPE>
struct Unit {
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

  // A byte for each of columns 4 quad to 4 quad + 3.
  DEVICE u32 codes(int row, int quad) const {
    if constexpr (BITS == 8) return chunks[2 * row + quad / 4].pairs[quad % 4];
    const u32 word = chunks[row].pairs[quad / 2];
    if constexpr (TYPE == IQ4_XS) {
      // The table's 16 values, plus 128, are the bytes of these four words.
      const u32 places = word >> quad % 2 * 16;
      const u32 low = __byte_perm(0x3f2d1801, 0x766a5d4f, places), high = __byte_perm(0xa6998d81, 0xf1d9c5b5, places);
      return __byte_perm(low, high, and_or(places >> 1, 0x4444, 0x3210));
    }
    const u32 nibbles = word >> quad % 2 * 4 & 0x0f0f0f0f;
    if constexpr (BITS == 5) return and_or(moved_to_bit_4(fifth_bits[row], quad), 0x10101010, nibbles);
    if constexpr (BITS == 6) {
      return and_or(moved_to_bit_4(chunks[2].pairs[2 * row + quad / 4], quad % 4 * 2), 0x30303030, nibbles);
    }
    return nibbles;
  }

  // `part` counts the row's SCALES.
  DEVICE Scale scale(int row, int part) const {
    if constexpr (!TWO_LEVELS) return {from_float16(inner >> 16 * row), 0};
    if constexpr (HAS_OFFSET) {
      const float factor = from_float16(outer[row]) * inner_byte(2 * row);
      return {factor, ZERO * factor - from_float16(outer[row] >> 16) * inner_byte(2 * row + 1)};
    }
    const int byte = TYPE == Q6_K ? 2 * row + part : lane_index() % 2 * 2 + row;
    return {from_float16(outer[0] >> 16 * row) * static_cast<signed char>(inner >> 8 * byte), 0};
  }

  // Two of the codes, less ZERO, over CENTRED_SHORTFALL. A byte alone is a tiny float that is linear in its 8 bits.
  static constexpr int CENTRED_SHORTFALL = 1 << (MANTISSA_BITS - 1);
  DEVICE static u32 centred(u32 codes, int pair) {
    constexpr int ZERO_POWER = TYPE == IQ4_XS ? 7 : BITS - 1;
    constexpr u32 MINUS_ZERO_POINTS = two_to_the(ZERO_POWER + 1 - MANTISSA_BITS) | MINUS_ZEROS;
    const u32 tiny = __byte_perm(codes, 0, pair ? 0x4342 : 0x4140);
    return multiply_add_pairs(tiny, two_to_the(EXPONENT_BIAS), MINUS_ZERO_POINTS);
  }

  DEVICE float inner_byte(int byte) const { return __byte_perm(inner, 0, 0x4440 + byte); }
  DEVICE static u32 moved_to_bit_4(u32 word, int bit) { return bit < 4 ? word << (4 - bit) : word >> (bit - 4); }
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
