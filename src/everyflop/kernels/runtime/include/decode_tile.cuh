// What the parts of decode.cu share: its arguments, a partial result and its merge, and its shared memory.
#pragma once
#include "ptx_hopper.cuh"
#include "softmax.cuh"

constexpr int HEADS = KV_HEADS * GROUP, THREADS = 32 * WARPS, STRIDE = CLUSTER * WARPS * KEYS;
constexpr int ROW_CHUNKS = HEAD * CACHE_BYTES / 16, STEP_CHUNKS = KEYS * ROW_CHUNKS;
constexpr int HALVES = ceil_div(ROWS, 8), DIM_TILES = HEAD / 16;
// Results merge in items of four values. Each block of the cluster owns an equal run of them.
constexpr int ROW_ITEMS = HEAD / 4, OWNED_ITEMS = ROWS * ROW_ITEMS / CLUSTER;
constexpr int MERGED_AT_ONCE = 8;
constexpr float LOG2_E = 1.44269504f;

// As in tiles.py.
struct alignas(16) Tile {
  int table_row, first_token, count, first_position, split, splits, first_key, unused;
};

struct Problem {
  const u16* queries;
  Chunk *keys, *values;
  u16* out;
  const int* page_table;
  const Tile* tiles;
  Chunk* partials;
  float* log_totals;
  u32* counters;
  const float* sinks;   // May be null.
  float* out_log_totals;  // Null if they are not wanted.
  const int *kv_slots, *rotation_rows;
  const float *rotations, *norm_weights;
  i64 page_chunks;
  int table_stride;
  float scale_log2, value_scale, to_stored_key, to_stored_value, eps;
};

DEVICE float from_model(u16 bits) { return BF16_MODEL ? to_float({bits}) : from_float16(bits); }
DEVICE u32 to_model(float low, float high) {
  return BF16_MODEL && CACHE_BYTES == 1 ? to_bf16(low) | u32(to_bf16(high)) << 16 : pack_halves(low, high);
}

template <class Value, int COUNT>
struct alignas(sizeof(Value) * COUNT) Run {
  Value values[COUNT];
};

// Four values of a row over some of its keys, and the base-2 logarithm of those keys' total weight.
struct Part {
  Chunk values = {};
  float log_total = minus_infinity();

  DEVICE float operator[](int i) const { return __uint_as_float(values.pairs[i]); }
};

template <int COUNT, class Get>
DEVICE Part merged(Get get) {
  Part parts[COUNT], whole;
  UNROLL for (int i = 0; i < COUNT; ++i) parts[i] = get(i);
  if (COUNT == 1) return parts[0];
  float top = parts[0].log_total, total = 0, sums[4] = {};
  UNROLL for (int i = 1; i < COUNT; ++i) top = fmaxf(top, parts[i].log_total);
  if (top == minus_infinity()) top = 0;
  UNROLL for (int i = 0; i < COUNT; ++i) {
    const float weight = fast_exp2(parts[i].log_total - top);
    total += weight;
    UNROLL for (int j = 0; j < 4; ++j) sums[j] = fmaf(weight, parts[i][j], sums[j]);
  }
  const float inverse = total == 0 ? 0.0f : __fdividef(1.0f, total);
  UNROLL for (int j = 0; j < 4; ++j) whole.values.pairs[j] = __float_as_uint(sums[j] * inverse);
  whole.log_total = top + __log2f(total);
  return whole;
}

struct Stage {
  Chunk keys[STEP_CHUNKS], values[STEP_CHUNKS];
};

// The same chunk of eight keys in a row lies in eight different groups of banks.
DEVICE int place(int key, int chunk) { return key * ROW_CHUNKS + (chunk ^ (ROW_CHUNKS < 8 ? key / 2 % 4 : key % 8)); }

// Rows are a chunk longer than their values, for the sake of the banks.
struct Shared {
  union alignas(128) {
    Stage ring[STAGES];
    struct {
      Chunk values[ROWS][ROW_ITEMS + 1];
      float log_totals[ROWS];
    } result;
  } warps[WARPS];
#if APPENDED
  Chunk queries[ROWS][HEAD / 8 + 1], appended[APPENDED][2][ROW_CHUNKS];
#endif
#if CLUSTER > 1
  Chunk inbox[CLUSTER][OWNED_ITEMS];
  float inbox_log_totals[CLUSTER][OWNED_ITEMS];
  Barrier inbox_full;
#endif
  float sinks[GROUP];
  bool arrived_last;
};
