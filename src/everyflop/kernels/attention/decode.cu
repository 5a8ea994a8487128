// Paged attention for a step's short tiles on Hopper.
// A cluster takes one tile of one KV head. Its warps take turns at steps of KEYS keys, each through a ring of its own,
// so the loop has no barrier. Their results merge in the block, then in the cluster, and last among the tile's splits.
//
// With APPENDED, the step has that many tokens at most, and `queries` is their QKV projection. Every block norms and
// rotates all the new keys of its head, and patches them into what it loads. So it may load before its inputs are ready.
//
// An FP8 cache widens to float16, so HALF is then float16 whatever the model's type.
#include "decode_rotary.cuh"
#include "decode_tile.cuh"

// One warp's keys. Scores have a row for each query, and sums a column, so that up to 8 queries need half the work.
struct Warp {
  const Problem& problem;
  const Tile& tile;
  const int kv_head, lane = lane_index();
  const int* pages;
  // The tile sees the keys from `begin` to `end`. This warp's steps begin at `first`, and stop before `stop`.
  int begin, end, first, stop;
  u32 queries[DIM_TILES][4];
  float sums[HALVES][DIM_TILES][4] = {};
  OnlineSoftmax softmax;

  DEVICE Warp(const Problem& problem, const Tile& tile, int kv_head) : problem(problem), tile(tile), kv_head(kv_head) {
    pages = problem.page_table + i64(tile.table_row) * problem.table_stride;
    begin = WINDOW ? max(tile.first_position - WINDOW + 1, 0) : tile.first_key, end = tile.first_position + tile.count;
    const int first_step = begin / KEYS, steps = ceil_div(end, KEYS) - first_step;
    const auto bound = [&](int split) { return (first_step + steps * split / tile.splits) * KEYS; };
    first = bound(tile.split) + (warp_index() * CLUSTER + blockIdx.x % CLUSTER) * KEYS, stop = bound(tile.split + 1);
  }

  DEVICE bool has_half(int half) const { return half == 0 || tile.count * GROUP > 8; }
  DEVICE int page_of(int key) const { return key < stop ? pages[u32(key) / PAGE_SIZE] : 0; }
  DEVICE i64 offset_of(int page, u32 key) const {
    return page * problem.page_chunks + (kv_head * PAGE_SIZE + key % PAGE_SIZE) * ROW_CHUNKS;
  }

  // What lies outside the tile's keys may be NaN, and becomes zeros.
  DEVICE void fetch(Stage& stage, int page, int key) const {
    if (key < stop) {
      const i64 offset = offset_of(page, key) + lane;
      UNROLL for (int i = 0; i < STEP_CHUNKS; i += 32) {
        const int row = u32(i + lane) / ROW_CHUNKS, at = place(row, u32(i + lane) % ROW_CHUNKS);
        const bool stored = key + row < end && (!WINDOW || key + row >= begin);
        copy_async_once(&stage.keys[at], problem.keys + offset + i, stored);
        copy_async_once(&stage.values[at], problem.values + offset + i, stored);
      }
    }
    copy_commit();
  }

  DEVICE void prefetch(int page, int key) const {
    if (key >= stop) return;
    bulk_prefetch(problem.keys + offset_of(page, key), sizeof(Stage::keys));
    bulk_prefetch(problem.values + offset_of(page, key), sizeof(Stage::values));
  }

  // FP8 keys come four dimensions to a lane where the instruction has two and two, so the queries follow suit.
  template <class Row>
  DEVICE void load_queries(Row row_of) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const bool live = half < HALVES && row < tile.count * GROUP;
      const u32* pairs = row_of(live ? row : 0) + lane % 4 * (CACHE_BYTES == 1 ? 2 : 1);
      UNROLL for (int i = 0; i < 2 * DIM_TILES; ++i) {
        u32 pair = live ? pairs[i / 2 * 8 + i % 2 * (CACHE_BYTES == 1 ? 1 : 4)] : 0;
        if (BF16_MODEL && CACHE_BYTES == 1) pair = pack_halves(from_model(pair), from_model(pair >> 16));
        queries[i / 2][i % 2 * 2 + half] = pair;
      }
    }
  }

  DEVICE void score(const Stage& stage, float (&scores)[KEYS / 2]) const {
    float tiles[KEYS / 8][4] = {};
    UNROLL for (int i = 0; i < ROW_CHUNKS / 4; ++i) {
      UNROLL for (int n = 0; n < KEYS / 8; ++n) {
        u32 keys[4];
        load_matrices(keys, &stage.keys[place(8 * n + lane % 8, 4 * i + lane / 8)]);
        UNROLL for (int j = 0; j < 4; j += CACHE_BYTES) {
          if constexpr (CACHE_BYTES == 1) {
            mma_16x8x16(tiles[n], queries[4 * i + j], widen_fp8(keys[j]), widen_upper_fp8(keys[j]));
          } else {
            mma_16x8x16(tiles[n], queries[2 * i + j / 2], keys[j], keys[j + 1]);
          }
        }
      }
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i] = i / 2 % 2 < HALVES ? tiles[i / 4][i % 4] : 0.0f;
  }

  DEVICE void mask(float (&scores)[KEYS / 2], int key) const {
    UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      const int position = tile.first_position + min((lane / 4 + i / 2 % 2 * 8) / GROUP, tile.count - 1);
      const int distance = position - (key + i / 4 * 8 + lane % 4 * 2 + i % 2);
      if (distance < 0 || (WINDOW && distance >= WINDOW)) scores[i] = minus_infinity();
    }
  }

  DEVICE void add_values(const Stage& stage, const float (&scores)[KEYS / 2]) {
    UNROLL for (int m = 0; m < KEYS / 16; ++m) {
      u32 weights[4];
      UNROLL for (int i = 0; i < 4; ++i) weights[i] = pack_halves(scores[8 * m + 2 * i], scores[8 * m + 2 * i + 1]);
      const auto add = [&](int dim_tile, const u32(&values)[4]) {
        UNROLL for (int half = 0; half < HALVES; ++half) {
          mma_16x8x16(sums[half][dim_tile], values, weights[half], weights[2 + half]);
        }
      };
      UNROLL for (int i = 0; i < ROW_CHUNKS / 2; ++i) {
        u32 values[4];
        load_transposed(values, &stage.values[place(16 * m + lane % 8 + lane / 16 * 8, 2 * i + lane / 8 % 2)]);
        if constexpr (CACHE_BYTES == 1) {
          // A word has two dimensions of two keys. The even dimension goes to the upper row, the odd to the lower.
          UNROLL for (int j = 0; j < 2; ++j) {
            const u32 early = __byte_perm(values[j], 0, 0x3120), late = __byte_perm(values[2 + j], 0, 0x3120);
            add(2 * i + j, {widen_fp8(early), widen_upper_fp8(early), widen_fp8(late), widen_upper_fp8(late)});
          }
        } else {
          add(i, values);
        }
      }
    }
  }

  // `factors` are for the lane's rows of scores.
  DEVICE void scale_sums(const float (&factors)[2]) {
    UNROLL for (int i = 0; i < 2 * HALVES; ++i) {
      const float factor = __shfl_sync(ALL_LANES, factors[i / 2], (lane % 4 * 2 + i % 2) * 4);
      UNROLL for (int j = 0; j < 2 * DIM_TILES; ++j) sums[i / 2][j / 2][j % 2 * 2 + i % 2] *= factor;
    }
  }

  DEVICE void attend(const Stage& stage, int key) {
    float scores[KEYS / 2], shrink[2];
    score(stage, scores);
    if (key + KEYS > tile.first_position + 1 || (WINDOW && key < end - WINDOW)) mask(scores, key);
    softmax.add(scores, problem.scale_log2, shrink);
    if (key != first && __any_sync(ALL_LANES, shrink[0] != 1 || (HALVES > 1 && shrink[1] != 1))) scale_sums(shrink);
    add_values(stage, scores);
  }

  template <class Result>
  DEVICE void write(Result& result) {
    float inverse_sums[2], log_sums[2];
    softmax.finish(inverse_sums, log_sums);
    scale_sums(inverse_sums);
    UNROLL for (int half = 0; half < HALVES; ++half) {
      if (!has_half(half)) break;
      if (const int row = lane / 4 + 8 * half; lane % 4 == 0 && row < ROWS) result.log_totals[row] = log_sums[half] * LOG2_E;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = 8 * half + lane % 4 * 2 + i % 2;
        if (row >= ROWS) continue;
        const int dim = CACHE_BYTES == 1 ? lane / 4 * 2 + i / 2 : lane / 4 + i / 2 * 8;
        u32* words = reinterpret_cast<u32*>(result.values[row]) + dim;
        UNROLL for (int j = 0; j < DIM_TILES; ++j) words[16 * j] = __float_as_uint(sums[half][j][i]);
      }
    }
  }
};

DEVICE void finish(const Problem& problem, const Shared& shared, const Tile& tile, int kv_head, int item, Part part) {
  const int row = item / ROW_ITEMS;
  if (problem.sinks != nullptr) part = merged<2>([&](int i) { return i ? Part{{}, shared.sinks[row % GROUP]} : part; });
  const i64 head = (i64(tile.first_token + row / GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP;
  const auto pair = [&](int i) { return to_model(part[i] * problem.value_scale, part[i + 1] * problem.value_scale); };
  reinterpret_cast<Run<u32, 2>*>(problem.out)[head * ROW_ITEMS + item % ROW_ITEMS] = {{pair(0), pair(2)}};
  if (problem.out_log_totals != nullptr && item % ROW_ITEMS == 0) problem.out_log_totals[head] = part.log_total;
}

DEVICE void merge(const Problem& problem, Shared& shared, const Tile& tile, int kv_head) {
  const int rank = blockIdx.x % CLUSTER, items = tile.count * GROUP * ROW_ITEMS;
  const int first_item = rank * OWNED_ITEMS, end_item = min(first_item + OWNED_ITEMS, items);
  const auto of_block = [&](int item) {
    return merged<WARPS>([&](int warp) {
      const auto& result = shared.warps[warp].result;
      return Part{result.values[item / ROW_ITEMS][item % ROW_ITEMS], result.log_totals[item / ROW_ITEMS]};
    });
  };
#if CLUSTER > 1
  if (threadIdx.x == 0) shared.inbox_full.arrive_expecting(max(end_item - first_item, 0) * CLUSTER * (sizeof(Chunk) + 4));
  for (u32 item = threadIdx.x; item < items; item += THREADS) {
    const Part part = of_block(item);
    store_in(item / OWNED_ITEMS, &shared.inbox[rank][item % OWNED_ITEMS], part.values, shared.inbox_full);
    store_in(item / OWNED_ITEMS, &shared.inbox_log_totals[rank][item % OWNED_ITEMS], part.log_total, shared.inbox_full);
  }
  shared.inbox_full.wait(0);
  const auto of_cluster = [&](int item) {
    return merged<CLUSTER>([&](int from) {
      return Part{shared.inbox[from][item - first_item], shared.inbox_log_totals[from][item - first_item]};
    });
  };
#else
  const auto of_cluster = of_block;
#endif

  // A row may have several owners, which all store its logarithm, and all store the same.
  const int first_cluster = blockIdx.x / CLUSTER - tile.split * KV_HEADS;
  const auto place_of = [&](int split, int item) { return (first_cluster + split * KV_HEADS) * ROWS * ROW_ITEMS + item; };
  for (int item = first_item + threadIdx.x; item < end_item; item += THREADS) {
    const Part part = of_cluster(item);
    if (tile.splits == 1) {
      finish(problem, shared, tile, kv_head, item, part);
    } else {
      problem.partials[place_of(tile.split, item)] = part.values;
      problem.log_totals[place_of(tile.split, item) / ROW_ITEMS] = part.log_total;
    }
  }
  if (tile.splits == 1) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    shared.arrived_last = count_arrival(&problem.counters[first_cluster * CLUSTER + rank], tile.splits) == tile.splits - 1;
  }
  __syncthreads();
  if (!shared.arrived_last) return;
  for (int item = first_item + threadIdx.x; item < end_item; item += THREADS) {
    Part whole;
    for (int split = 0; split < tile.splits; split += MERGED_AT_ONCE) {
      whole = merged<MERGED_AT_ONCE + 1>([&](int i) {
        if (i == MERGED_AT_ONCE) return whole;
        if (split + i >= tile.splits) return Part{};
        const int at = place_of(split + i, item);
        return Part{load_from_l2(&problem.partials[at]), load_from_l2(&problem.log_totals[at / ROW_ITEMS])};
      });
    }
    finish(problem, shared, tile, kv_head, item, whole);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) decode_attention(const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  const int kv_head = blockIdx.x / CLUSTER % KV_HEADS, lane = lane_index();
  const Tile tile = problem.tiles[blockIdx.x / CLUSTER / KV_HEADS];
  if (tile.count == 0) {
    // One block must wait even so: this kernel's end is what tells the next one that all before it have ended.
    if (blockIdx.x == 0) await_inputs();
    return;
  }
  Warp warp(problem, tile, kv_head);
  Stage(&ring)[STAGES] = shared.warps[warp_index()].ring;
  int pages[STAGES];
  UNROLL for (int i = 0; i < STAGES; ++i) pages[i] = warp.page_of(warp.first + i * STRIDE);
  const bool has_sink = problem.sinks != nullptr && threadIdx.x < GROUP;
  const float sink = has_sink ? problem.sinks[kv_head * GROUP + threadIdx.x] : 0.0f;
  const auto fill_ring = [&] {
    UNROLL for (int i = 0; i < STAGES; ++i) warp.fetch(ring[i], pages[i], warp.first + i * STRIDE);
  };
#if APPENDED
  const int kv_slot = lane < APPENDED ? problem.kv_slots[lane] : -1;
  const Rotary rotary(problem, tile);
  fill_ring();
#else
  // Any of these keys may be new, so they come no nearer than L2 until the kernel before has ended.
  if (PREFETCHES && lane == 0) {
    UNROLL for (int i = 0; i < STAGES; ++i) warp.prefetch(pages[i], warp.first + i * STRIDE);
  }
#endif
#if CLUSTER > 1
  if (threadIdx.x == 0) shared.inbox_full.init(1);
  cluster_sync();
#endif
  await_inputs();

#if APPENDED
  rotary.run(shared, tile, kv_head);
  __syncthreads();
  warp.load_queries([&](int row) { return reinterpret_cast<const u32*>(shared.queries[row]); });
#else
  fill_ring();
  warp.load_queries([&](int row) {
    const i64 head = (i64(tile.first_token + row / GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP;
    return reinterpret_cast<const u32*>(problem.queries + head * HEAD);
  });
#endif
  if (has_sink) shared.sinks[threadIdx.x] = sink * LOG2_E;

  for (int key = warp.first, turn = 0; key < warp.stop; key += STRIDE, turn = turn + 1 == STAGES ? 0 : turn + 1) {
    Stage& stage = ring[turn];
    const int next_page = warp.page_of(key + STAGES * STRIDE);
    copy_wait<STAGES - 1>();
    __syncwarp();
#if APPENDED
    const u32 row = kv_slot - (pages[0] * PAGE_SIZE + u32(key) % PAGE_SIZE);
    for (u32 tokens = __ballot_sync(ALL_LANES, kv_slot >= 0 && row < KEYS); tokens; tokens &= tokens - 1) {
      const int token = __popc(~tokens & tokens - 1), at = place(__shfl_sync(ALL_LANES, row, token), lane % ROW_CHUNKS);
      const int side = lane / ROW_CHUNKS;
      if (side < 2) (side ? stage.values : stage.keys)[at] = shared.appended[token][side][lane % ROW_CHUNKS];
      __syncwarp();
    }
    UNROLL for (int i = 0; i < STAGES; ++i) pages[i] = i + 1 < STAGES ? pages[i + 1] : next_page;
#endif
    warp.attend(stage, key);
    __syncwarp();
    warp.fetch(stage, next_page, key + STAGES * STRIDE);
  }
  warp.write(shared.warps[warp_index()].result);

#if APPENDED
  // The first tile's warps store the new keys and values, the least busy of them first.
  if (blockIdx.x < CLUSTER * KV_HEADS) {
    const int own = CLUSTER * WARPS - 1 - (warp_index() * CLUSTER + blockIdx.x % CLUSTER), side = lane / ROW_CHUNKS;
    for (int token = own; token < APPENDED; token += CLUSTER * WARPS) {
      const int slot = __shfl_sync(ALL_LANES, kv_slot, token);
      if (slot < 0 || side >= 2) continue;
      const i64 offset = warp.offset_of(slot / PAGE_SIZE, slot) + lane % ROW_CHUNKS;
      (side ? problem.values : problem.keys)[offset] = shared.appended[token][side][lane % ROW_CHUNKS];
    }
  }
#endif
  __syncthreads();
  merge(problem, shared, tile, kv_head);
}
