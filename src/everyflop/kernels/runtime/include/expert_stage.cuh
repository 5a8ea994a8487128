// One step of the grouped GEMM in shared memory, for each weight format: how it is loaded, and how it is multiplied.
//
// A tile is 256 rows of one expert. Each of two warpgroups has 128, as two halves of 64, which are the left operands.
// With a gate, one half holds the gates and the other the ups, so a thread finds both in its own sums.
#pragma once
#include "half_pairs.cuh"
#include "hopper.cuh"
#include "ptx_grouped.cuh"

constexpr int TILE_ROWS = 256;
constexpr int DEPTH = BITS == 8 ? 128 : 64, STEPS = K / DEPTH;
constexpr int GROUPS = K / GROUP, STEP_GROUPS = ceil_div(DEPTH, GROUP);
#ifdef FP8
constexpr int INPUT_BYTES = 1;
#else
constexpr int INPUT_BYTES = 2;
#endif
constexpr int PANELS = DEPTH * INPUT_BYTES / 128;

using Sums = float[2][TOKENS / 2];

struct Matrices {
  const Chunk* words;
  const void* scales;
  const u8* zeros;
  const float* row_scales;
  const u16* bias;
};

// `place` is where the expert's matrices are. With `alone`, no other tile reads these rows.
struct Rows {
  int place, first;
  bool alone;

  DEVICE int count() const { return N % TILE_ROWS ? min(N - first, TILE_ROWS) : TILE_ROWS; }

  // These rows' entries at `index` of an array [experts, LENGTH, N].
  template <int LENGTH, class Entry>
  DEVICE void load(Entry* shared, const void* array, int index, Barrier& full) const {
    const Entry* entries = static_cast<const Entry*>(array) + (i64(place) * LENGTH + index) * N + first;
    const int bytes = count() * sizeof(Entry);
    alone ? bulk_load_once(shared, entries, bytes, full) : bulk_load(shared, entries, bytes, full);
  }
};

// The row of the tile that is row `index` of a warpgroup's half.
DEVICE int tile_row(int group, int half, int index) {
  return 128 * group + (GATE ? 2 * index + half : 64 * half + index);
}

// A thread's sums are of two rows of each half, 8 apart.
DEVICE int own_row(int warp, int half, int lower) {
  return tile_row(warp / 4, half, warp % 4 * 16 + 8 * lower + lane_index() / 4);
}

// Rows of 128 bytes, by TMA. A gated matrix's map has a gate and its up in each row, so they part on the way.
struct WholeRows {
  Panel<TILE_ROWS> panel;

  DEVICE static int start(int warp, int half) { return GATE ? 128 * half + warp / 4 * 64 : warp / 4 * 128 + 64 * half; }

  DEVICE void load(const TensorMap& map, Rows rows, int step, Barrier& full) {
    UNROLL for (int box = 0; box < 2; ++box) {
      const Corner at = GATE ? Corner{box * K + step * DEPTH, rows.first / 2, rows.place}
                             : Corner{step * DEPTH, rows.first + 128 * box, rows.place};
      Chunk* target = &panel.chunks[box * 128 * 8];
      rows.alone ? tma_load_once(target, map, at, full) : tma_load(target, map, at, full);
    }
  }
};

#if BITS == 16 || defined(FP8)
// The tensor cores read these weights where they lie.
constexpr float SHORTFALL = 1;

struct Stage {
  Panel<TOKENS> tokens[PANELS];
  WholeRows weights;
#ifdef FP8
  float scales[TILE_ROWS], token_scales[TOKENS];
#endif

  DEVICE static bool has_scales(int step) { return BITS == 8 && (GROUPS > 1 || step == STEPS - 1); }

  DEVICE static int weight_bytes(Rows rows, int step) { return sizeof weights + has_scales(step) * 4 * rows.count(); }

  DEVICE void load(const TensorMap& map, const Matrices& matrices, Rows rows, int step, Barrier& full) {
    weights.load(map, rows, step, full);
#ifdef FP8
    if (has_scales(step)) rows.load<GROUPS>(scales, matrices.scales, step * DEPTH / GROUP, full);
#endif
  }

  template <int WIDTH>
  DEVICE void multiply(float (&sums)[TOKENS / 2], int warp, int half, bool keep) const {
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
      const u64 left = weights.panel.descriptor(weights.start(warp, half), slice);
      wgmma_first<WIDTH>(sums, left, tokens[0].descriptor(0, slice), keep || slice > 0);
    }
  }

#ifdef FP8
  // Calls visit(index of a sum, its row's scale times its token's).
  template <int WIDTH, class Visit>
  DEVICE void for_scales(int warp, int half, Visit visit) const {
    const float rows[2] = {scales[own_row(warp, half, 0)], scales[own_row(warp, half, 1)]};
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
      visit(i, rows[i / 2 % 2] * token_scales[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]);
    }
  }
#endif
};

#elif BITS == 8
// FP8 weights for 16-bit inputs. A code's bits make a BF16 that is 2^120 too small, and its scale makes up 2^100.
constexpr float SHORTFALL = 0x1p20f;

struct Stage {
  Panel<TOKENS> tokens[PANELS];
  WholeRows weights;
  float scales[STEP_GROUPS][TILE_ROWS];

  DEVICE static int weight_bytes(Rows rows, int) {
    return sizeof weights + (GROUPS > 1) * 4 * STEP_GROUPS * rows.count();
  }

  DEVICE void load(const TensorMap& map, const Matrices& matrices, Rows rows, int step, Barrier& full) {
    weights.load(map, rows, step, full);
    UNROLL for (int i = 0; GROUPS > 1 && i < STEP_GROUPS; ++i) {
      rows.load<GROUPS>(scales[i], matrices.scales, step * DEPTH / GROUP + i, full);
    }
  }

  struct Run {
    const Stage* stage;
    int warp, index;

    DEVICE void unpack(u32 (&fragment)[4], int half, int slice) const {
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int row = WholeRows::start(warp, half) + warp % 4 * 16 + 8 * lower + lane_index() / 4;
        const Chunk codes = stage->weights.panel.chunks[swizzled(row, 2 * index + slice)];
        const float scale = 0x1p100f * (GROUPS > 1 ? stage->scales[32 * index / GROUP][own_row(warp, half, lower)] : 1);
        UNROLL for (int right = 0; right < 2; ++right) {
          const u32 own_bytes = 0x1100 + 0x2222 * (lane_index() % 4);
          const u32 pair = __byte_perm(codes.pairs[2 * right], codes.pairs[2 * right + 1], own_bytes);
          const u32 bits = and_or(pair, MINUS_ZEROS, pair >> 4 & both_halves(0x07f0));
          fragment[2 * right + lower] = multiply_pairs(bits, pack_halves(scale, scale));
        }
      }
    }
  };

  DEVICE Run run(int warp, int index) const { return {this, warp, index}; }
};

#else
// As expert_weights.py lays them out. FP4's bits make a BF16 that is 2^126 too small, and its scale makes up 2^100.
constexpr float SHORTFALL = FP4 ? 0x1p26f : 1;

struct Scale {
#if FP4
  u8 bits;

  DEVICE u32 pair() const {
    if (EXPONENT_SCALES) return both_halves(bits + 100 << 7);
    const u32 small = both_halves(static_cast<signed char>(bits) * 16 & 0x87f0);
    return multiply_pairs(multiply_pairs(small, two_to_the(120)), two_to_the(100));
  }
#else
  u16 bits;

  DEVICE u32 pair() const {
    return FLOAT16_SCALES ? pack_halves(from_float16(bits), from_float16(bits)) : both_halves(bits);
  }
#endif
};

struct Stage {
  Panel<TOKENS> tokens[PANELS];
  Chunk words[DEPTH / 32][TILE_ROWS];
  Scale scales[STEP_GROUPS][TILE_ROWS];
  u8 zeros[STEP_GROUPS][ZEROS ? TILE_ROWS : 16];

  DEVICE static int weight_bytes(Rows rows, int) {
    return rows.count() * (DEPTH / 2 + STEP_GROUPS * (sizeof(Scale) + ZEROS));
  }

  DEVICE void load(const TensorMap&, const Matrices& matrices, Rows rows, int step, Barrier& full) {
    UNROLL for (int i = 0; i < 2; ++i) rows.load<K / 32>(words[i], matrices.words, 2 * step + i, full);
    UNROLL for (int i = 0; i < STEP_GROUPS; ++i) {
      rows.load<GROUPS>(scales[i], matrices.scales, step * DEPTH / GROUP + i, full);
      if (ZEROS) rows.load<GROUPS>(zeros[i], matrices.zeros, step * DEPTH / GROUP + i, full);
    }
  }

  // 32 columns of the thread's four rows.
  struct Run {
    u32 words[4], scales[2][4], bases[2][4];

    DEVICE static u32 pair_bits(u32 word, int pair) {
      if (!FP4) return and_or(word >> 4 * pair, both_halves(0x000f), both_halves(0x4300));
      if (pair == 3) return and_or(word << 2, both_halves(0x80c0), word >> 6 & both_halves(0x0100));
      return (pair < 2 ? word << 6 * pair : word >> 4 | word << 28) & both_halves(0x81c0);
    }

    DEVICE void unpack(u32 (&fragment)[4], int half, int slice) const {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = 2 * half + i % 2;
        u32 bits = pair_bits(words[row], 2 * slice + i / 2);
        if (!FP4) bits = multiply_add_pairs(bits, ONES, bases[slice][row]);
        fragment[i] = multiply_pairs(bits, scales[slice][row]);
      }
    }
  };

  DEVICE Run run(int warp, int index) const {
    Run run;
    load_matrices(run.words, &words[index][tile_row(warp / 4, lane_index() / 16, warp % 4 * 16 + lane_index() % 16)]);
    UNROLL for (int i = 0; i < 8; ++i) {
      const int slice = i / 4, group = (32 * index + 16 * slice) / GROUP, row = own_row(warp, i / 2 % 2, i % 2);
      run.scales[slice][i % 4] = scales[group][row].pair();
      // Minus 128 and the zero point.
      run.bases[slice][i % 4] = both_halves(0xc300 + (ZEROS ? zeros[group][row] : 8));
    }
    return run;
  }
};
#endif
