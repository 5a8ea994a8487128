// Short tiles on a small share of the SMs: TMA and few instructions let one SM read nearly twice what it does in decode.cu.
// Each warp works alone: it claims one KV head of a short tile, and streams its pages through a ring of its own.
// Keys and values are the left operand, so the few query rows are the instruction's narrow side.
#include "hopper.cuh"

constexpr int ITEM_BYTES = FP8_CACHE ? 1 : 2, PANELS = HEAD_DIM * ITEM_BYTES / 128, KEYS = 32 / PANELS;
constexpr int DIM_STEPS = HEAD_DIM / 16, KEY_STEPS = KEYS / 16;
// Finite, so that the difference of two peaks is never NaN.
constexpr float NO_PEAK = -1e30f;
// Weights may reach 2 ** SLACK before the sums are rescaled, which then happens a few times in a context.
constexpr float SLACK = 6;

// As in tiles.py.
struct Tile {
  int table_row, first_token, count, first_position, split, splits, unused[2];
};

// Zeros, and left so.
struct Counters {
  u32 claimed, ended_blocks, splits[SPLIT_COUNTERS];
};

struct Problem {
  const u16* queries;
  u16* out;
  const int* page_table;
  const Tile* tiles;
  float *partials, *log_totals;
  Counters* counters;
  int table_stride, tile_count;
  float scale_log2, value_scale;
};

struct Stage {
  Panel<KEYS> keys[PANELS], values[PANELS];
};

struct Shared {
  Stage stages[WARPS][STAGES];
  Barrier full[WARPS][STAGES];
};

// A lane has the query rows 2 (lane % 4) and the next. `total` is spread over the lanes that have the same rows.
struct Softmax {
  float sums[DIM_STEPS][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};

  DEVICE void raise(int row, float at_least) {
    const float raised = max(peak[row], at_least), decay = fast_exp2(peak[row] - raised);
    peak[row] = raised, total[row] *= decay;
    UNROLL for (int i = 0; i < 2 * DIM_STEPS; ++i) sums[i / 2][i % 2 * 2 + row] *= decay;
  }

  // Calls visit(dim, sum) for this lane's part of a row.
  template <class Visit>
  DEVICE void for_row(int row, Visit visit) {
    const int group = lane_index() / 4;
    UNROLL for (int i = 0; i < 2 * DIM_STEPS; ++i) {
      visit(i / 2 * 16 + (FP8_CACHE ? 2 * group + i % 2 : group + i % 2 * 8), sums[i / 2][i % 2 * 2 + row]);
    }
  }
};

DEVICE int query_row(int row) { return lane_index() % 4 * 2 + row; }

// With an FP8 cache the operands are float16, whatever the model's type: FP8 widens to it in one instruction.
DEVICE u32 as_operands(u32 pair) {
  return FP8_CACHE && BF16_MODEL ? pack_halves(to_float({u16(pair)}), to_float({u16(pair >> 16)})) : pair;
}

DEVICE u16 as_result(float value) { return BF16_MODEL ? to_bf16(value) : u16(pack_halves(value, 0)); }

DEVICE const Chunk* matrix_row(const Panel<KEYS> (&panels)[PANELS], int key, int chunk) {
  return &panels[chunk / 8].chunks[swizzled(key, chunk % 8)];
}

// An FP8 lane gets four neighbouring dimensions where the instruction expects two and two, so the queries match that.
DEVICE void score(float (&scores)[KEY_STEPS][4], const Stage& stage, const u32 (&query)[DIM_STEPS][2]) {
  const int lane = lane_index();
  UNROLL for (int pair = 0; pair < 4 * PANELS; ++pair) {
    UNROLL for (int step = 0; step < KEY_STEPS; ++step) {
      u32 a[4];
      load_matrices(a, matrix_row(stage.keys, 16 * step + lane % 16, 2 * pair + lane / 16));
#if FP8_CACHE
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 upper = a[2 * half], lower = a[2 * half + 1];
        const u32 wide[4] = {widen_fp8(upper), widen_fp8(lower), widen_upper_fp8(upper), widen_upper_fp8(lower)};
        mma_16x8x16(scores[step], wide, query[2 * pair + half][0], query[2 * pair + half][1]);
      }
#else
      mma_16x8x16(scores[step], a, query[pair][0], query[pair][1]);
#endif
    }
  }
}

DEVICE void add_values(Softmax& softmax, const Stage& stage, const float (&scores)[KEY_STEPS][4]) {
  const int lane = lane_index();
  UNROLL for (int step = 0; step < KEY_STEPS; ++step) {
    u32 weights[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float even = fast_exp2(scores[step][2 * half] - softmax.peak[0]);
      const float odd = fast_exp2(scores[step][2 * half + 1] - softmax.peak[1]);
      softmax.total[0] += even, softmax.total[1] += odd;
      weights[half] = transpose_matrix(pack_halves(even, odd));
    }
    UNROLL for (int pair = 0; pair < 4 * PANELS; ++pair) {
      u32 a[4];
      load_transposed(a, matrix_row(stage.values, 16 * step + lane / 16 * 8 + lane % 8, 2 * pair + lane / 8 % 2));
#if FP8_CACHE
      // The transposition moves pairs of bytes, so a word holds two dimensions of two keys.
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 early = __byte_perm(a[half], 0, 0x3120), late = __byte_perm(a[2 + half], 0, 0x3120);
        const u32 wide[4] = {widen_fp8(early), widen_upper_fp8(early), widen_fp8(late), widen_upper_fp8(late)};
        mma_16x8x16(softmax.sums[2 * pair + half], wide, weights[0], weights[1]);
      }
#else
      mma_16x8x16(softmax.sums[pair], a, weights[0], weights[1]);
#endif
    }
  }
}

DEVICE void follow_peak(Softmax& softmax, const float (&scores)[KEY_STEPS][4]) {
  float highest[2] = {NO_PEAK, NO_PEAK};
  UNROLL for (int i = 0; i < 4 * KEY_STEPS; ++i) highest[i % 2] = max(highest[i % 2], scores[i / 4][i % 4]);
  if (!__any_sync(ALL_LANES, max(highest[0] - softmax.peak[0], highest[1] - softmax.peak[1]) > SLACK)) return;
  UNROLL for (int row = 0; row < 2; ++row) {
    UNROLL for (int bit = 4; bit < 32; bit *= 2) {
      highest[row] = max(highest[row], __shfl_xor_sync(ALL_LANES, highest[row], bit));
    }
    softmax.raise(row, highest[row]);
  }
}

// What a page holds beyond the context may be NaN, which a weight of zero would not hide.
DEVICE void clear_values(Stage& stage, int stored_keys) {
  const int key = lane_index() % KEYS;
  if (key >= stored_keys) {
    UNROLL for (int i = 0; i < 8; ++i) stage.values[lane_index() / KEYS].chunks[swizzled(key, i)] = {};
  }
  fence_for_async();
  __syncwarp();
}

// A warp's ring, whose cursors run on from one piece of work to the next.
struct Stream {
  const TensorMap &keys, &values;
  Stage (&stages)[STAGES];
  Barrier (&full)[STAGES];
  Ring<STAGES>::Cursor loading = {}, reading = {};

  DEVICE void load(int page, int head, int key) {
    if (elect_one()) {
      full[loading.stage].arrive_expecting(sizeof(Stage));
      UNROLL for (int i = 0; i < PANELS; ++i) {
        const Corner at{128 / ITEM_BYTES * i, key % PAGE_SIZE, head, page};
        tma_load_once(&stages[loading.stage].keys[i], keys, at, full[loading.stage]);
        tma_load_once(&stages[loading.stage].values[i], values, at, full[loading.stage]);
      }
    }
    loading.advance();
  }

  DEVICE Stage& next() {
    Stage& stage = stages[reading.stage];
    full[reading.stage].wait(reading.parity);
    reading.advance();
    return stage;
  }
};

// One KV head of a tile. Its rows are its tokens' query heads.
struct Work {
  const Problem& problem;
  const int index;
  const Tile tile = problem.tiles[index / KV_HEADS];
  const int head = index % KV_HEADS, rows = tile.count * GROUP, lane = lane_index();

  DEVICE i64 offset_of(int row) const {
    return ((i64(tile.first_token + row / GROUP) * KV_HEADS + head) * GROUP + row % GROUP) * HEAD_DIM;
  }

  DEVICE void mask(float (&scores)[KEY_STEPS][4], int first_row, int first_key) const {
    UNROLL for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const int position = tile.first_position + min(first_row + query_row(i % 2), rows - 1) / GROUP;
      if (first_key + i / 2 * 8 + lane / 4 > position) scores[i / 4][i % 4] = __uint_as_float(0xff800000);
    }
  }

  // Eight rows from `first_row`, over this split's keys.
  DEVICE void attend(Softmax& softmax, Stream& stream, int first_row) const {
    const int* pages = problem.page_table + i64(tile.table_row) * problem.table_stride;
    const int end = tile.first_position + tile.count, share = ceil_div(ceil_div(end, KEYS), tile.splits);
    const int first = tile.split * share, blocks = min(share, ceil_div(end, KEYS) - first);
    int lane_page;
    const auto load = [&](int block) {
      if (block >= blocks) return;
      if (block % 32 == 0) lane_page = pages[(first + min(block + lane, blocks - 1)) * KEYS / PAGE_SIZE];
      stream.load(__shfl_sync(ALL_LANES, lane_page, block % 32), head, (first + block) * KEYS);
    };

    u32 query[DIM_STEPS][2];
    const u32* pairs = reinterpret_cast<const u32*>(problem.queries + offset_of(min(first_row + lane / 4, rows - 1)));
    UNROLL for (int i = 0; i < 2 * DIM_STEPS; ++i) {
      query[i / 2][i % 2] = pairs[i / 2 * 8 + (FP8_CACHE ? lane % 4 * 2 + i % 2 : lane % 4 + i % 2 * 4)];
    }
    for (int block = 0; block < STAGES; ++block) load(block);
    UNROLL for (int i = 0; i < 2 * DIM_STEPS; ++i) query[i / 2][i % 2] = as_operands(query[i / 2][i % 2]);

    for (int block = 0; block < blocks; ++block) {
      Stage& stage = stream.next();
      float scores[KEY_STEPS][4] = {};
      score(scores, stage, query);
      UNROLL for (int i = 0; i < 4 * KEY_STEPS; ++i) scores[i / 4][i % 4] *= problem.scale_log2;
      if (const int first_key = (first + block) * KEYS; first_key + KEYS > tile.first_position + 1) {
        clear_values(stage, end - first_key);
        mask(scores, first_row, first_key);
      }
      follow_peak(softmax, scores);
      add_values(softmax, stage, scores);
      __syncwarp();
      load(block + STAGES);
    }
    UNROLL for (int row = 0; row < 2; ++row) {
      UNROLL for (int bit = 4; bit < 32; bit *= 2) {
        softmax.total[row] += __shfl_xor_sync(ALL_LANES, softmax.total[row], bit);
      }
    }
  }

  // The result if `softmax` has seen all the keys, and else this split's part of it.
  DEVICE void write(Softmax& softmax, int first_row, bool is_whole) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int tile_row = first_row + query_row(row), place = index * TILE_ROWS + tile_row;
      if (tile_row >= rows) continue;
      const float total = softmax.total[row] == 0 ? 1 : softmax.total[row];
      const float factor = (is_whole ? problem.value_scale : 1) / total;
      if (is_whole) {
        softmax.for_row(row, [&](int dim, float sum) { problem.out[offset_of(tile_row) + dim] = as_result(sum * factor); });
      } else {
        softmax.for_row(row, [&](int dim, float sum) { problem.partials[place * HEAD_DIM + dim] = sum * factor; });
        if (lane < 4) problem.log_totals[place] = softmax.peak[row] + __log2f(total);
      }
    }
  }

  DEVICE int first_split() const { return index - tile.split * KV_HEADS; }

  DEVICE void merge(Softmax& merged, int first_row) const {
    for (int split = 0; split < tile.splits; ++split) {
      UNROLL for (int row = 0; row < 2; ++row) {
        const int place = (first_split() + split * KV_HEADS) * TILE_ROWS + min(first_row + query_row(row), rows - 1);
        const float log_total = load_from_l2(&problem.log_totals[place]), *part = &problem.partials[place * HEAD_DIM];
        merged.raise(row, log_total);
        const float weight = fast_exp2(log_total - merged.peak[row]);
        merged.total[row] += weight;
        merged.for_row(row, [&](int dim, float& sum) { sum += weight * load_from_l2(part + dim); });
      }
    }
  }
};

KERNEL(32 * WARPS, 1) streamed_attention(TENSOR_MAP keys, TENSOR_MAP values, const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  const int lane = lane_index(), warp = uniform_warp();
  Stream stream{keys, values, shared.stages[warp], shared.full[warp]};
  if (lane < STAGES) stream.full[lane].init(1);
  publish_barriers();
  await_inputs();

  Counters& counters = *problem.counters;
  for (int index = warp * gridDim.x + blockIdx.x; index < problem.tile_count * KV_HEADS;) {
    const Work work{problem, index};
    const int splits = work.tile.splits;
    if (work.rows == 0) break;
    for (int first_row = 0; first_row < work.rows; first_row += 8) {
      Softmax softmax;
      work.attend(softmax, stream, first_row);
      work.write(softmax, first_row, splits == 1);
    }
    __syncwarp();
    u32 claimed = 0, arrived = 0;
    if (lane == 0) {
      claimed = atomicAdd(&counters.claimed, 1);
      if (splits > 1) arrived = count_arrival(counters.splits + work.first_split(), splits) + 1;
    }
    __syncwarp();
    const bool is_last = __shfl_sync(ALL_LANES, arrived, 0) == splits;
    for (int first_row = 0; is_last && first_row < work.rows; first_row += 8) {
      Softmax merged;
      work.merge(merged, first_row);
      work.write(merged, first_row, true);
    }
    index = WARPS * gridDim.x + __shfl_sync(ALL_LANES, claimed, 0);
  }

  __syncthreads();
  if (threadIdx.x == 0 && count_arrival(&counters.ended_blocks, gridDim.x) == gridDim.x - 1) counters.claimed = 0;
}
