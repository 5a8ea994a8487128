// Flash attention with both GEMMs in NVFP4, for sm_120 and sm_121. block_scaled.py has the arithmetic.
// A block has 128 queries of one head, and a warp 16 of them. A lane works on rows lane / 4 and 8 below: its `half`s.
#include "nvfp4_tile.cuh"
#include "softmax.cuh"

constexpr int WARPS = THREADS / 32, RUNS = HEAD / 32;

struct Problem {
  Rows q;
  const Tile* tiles;
  u32* out;
  float* log_sum_exp;
  int keys, kv_heads, behind, ahead;
  float scale_log2;
};

struct Shared {
  Tile tiles[2];
  // Each warp's mean query, as one row of a right operand.
  Chunk query_means[RUNS][32];
  // Those means times the tile's keys. The padding parts the rows' banks.
  alignas(16) float corrections[WARPS][TILE_KEYS + 4];
};

// The left operand of one `mma_nvfp4`.
struct LeftOperand {
  u32 words[4];
  u32 scales;

  // `x` has the lane's two runs of eight columns, for each half.
  DEVICE void round(const float (&x)[2][2][8], const float (&gains)[2]) {
    const int lane = lane_index();
    scales = 0;
    UNROLL for (int run = 0; run < 2; ++run) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float peak = peak_of(x[run][half]);
        const BlockScale scale(fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1)), gains[half]);
        words[2 * run + half] = scale.codes(x[run][half]);
        if (half == lane % 2) scales |= scale.byte << (16 * run + lane % 4 / 2 * 8);
      }
    }
    scales |= __shfl_xor_sync(ALL_LANES, scales, 2);
  }

  DEVICE void multiply(float (&sums)[4], const Operand& right) const {
    const u32(&own)[2] = right.words[lane_index()];
    mma_nvfp4(sums, words, scales, own[0], own[1], *reinterpret_cast<const u32*>(right.scales[lane_index() / 4]));
  }
};

// 32 channels in 16 bits. Both operands give the instruction their channels in the same order, so any order will do.
DEVICE void multiply_wide(float (&sums)[4], const Chunk& upper, const Chunk& lower, const Chunk& right) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    const u32 left[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1]};
    mma_16x8x16(sums, left, right.pairs[i], right.pairs[i + 1]);
  }
}

DEVICE float row_maximum(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

struct Queries {
  Chunk wide[RUNS][2];
  // Less the warp's mean.
  LeftOperand narrow[RUNS / 2];
  float steps[2];

  DEVICE void load(Shared& shared, const Rows& q, int batch, int first_query, int head) {
    const int lane = lane_index();
    float centred[RUNS / 2][2][2][8], peaks[2] = {LEAST_PEAK, LEAST_PEAK}, gains[2];
    UNROLL for (int run = 0; run < RUNS; ++run) {
      UNROLL for (int half = 0; half < 2; ++half) {
        wide[run][half] = q.load(batch, first_query + lane / 4 + 8 * half, head, 4 * run + lane % 4);
      }
      float means[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        means[i] = channel_of(wide[run][0], i) + channel_of(wide[run][1], i);
        UNROLL for (int apart = 4; apart < 32; apart *= 2) means[i] += __shfl_xor_sync(ALL_LANES, means[i], apart);
        means[i] /= 16;
      }
      const Chunk mean = chunk_of(means);
      if (lane < 4) shared.query_means[run][4 * warp_index() + lane] = mean;
      UNROLL for (int half = 0; half < 2; ++half) {
        float(&x)[8] = centred[run / 2][run % 2][half];
        UNROLL for (int i = 0; i < 8; ++i) x[i] = channel_of(wide[run][half], i) - channel_of(mean, i);
        peaks[half] = fmaxf(peaks[half], peak_of(x));
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const float peak = row_maximum(peaks[half]);
      gains[half] = FULL_RANGE / peak;
      steps[half] = peak / FULL_RANGE;
    }
    UNROLL for (int i = 0; i < RUNS / 2; ++i) narrow[i].round(centred[i], gains);
  }
};

DEVICE void fetch(Tile& to, const Tile& from) {
  for (int i = threadIdx.x; i < sizeof(Tile) / sizeof(Chunk); i += THREADS) {
    copy_async(reinterpret_cast<Chunk*>(&to) + i, reinterpret_cast<const Chunk*>(&from) + i, true);
  }
  copy_commit();
}

// One warp of each of an SM's four tensor cores takes 16 keys, and all eight means.
DEVICE void store_corrections(Shared& shared, const Tile& tile) {
  const int lane = lane_index(), warp = warp_index();
  if (warp >= TILE_KEYS / 16) return;
  float sums[4] = {};
  UNROLL for (int run = 0; run < RUNS; ++run) {
    const auto& keys = tile.wide_keys[warp][run];
    multiply_wide(sums, keys[0][lane], keys[1][lane], shared.query_means[run][lane]);
  }
  UNROLL for (int i = 0; i < 4; ++i) shared.corrections[lane % 4 * 2 + i % 2][16 * warp + lane / 4 + i / 2 * 8] = sums[i];
}

KERNEL(THREADS, 1) nvfp4_attention(Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  const Rows& q = problem.q;
  const int lane = lane_index(), blocks = ceil_div(q.tokens, 16 * WARPS), tile_count = ceil_div(problem.keys, TILE_KEYS);
  // Under a causal mask the last queries have the most to do, so they start first.
  const int block_query = (blocks - 1 - blockIdx.x % blocks) * 16 * WARPS, first_query = block_query + 16 * warp_index();
  const int head = blockIdx.x / blocks % q.heads, batch = blockIdx.x / blocks / q.heads;
  const Tile* tiles = problem.tiles + (i64(batch) * problem.kv_heads + head / (q.heads / problem.kv_heads)) * tile_count;
  const int shift = problem.keys - q.tokens, position = first_query + shift;
  const int first_tile = max(0, block_query + shift - problem.behind) / TILE_KEYS;
  const int end_tile = ceil_div(min(problem.keys, block_query + 16 * WARPS + shift + problem.ahead), TILE_KEYS);
  if (first_tile < end_tile) fetch(shared.tiles[first_tile % 2], tiles[first_tile]);

  Queries queries;
  queries.load(shared, q, batch, first_query, head);
  float out[HEAD / 8][4] = {}, totals[2] = {}, tops[2] = {minus_infinity(), minus_infinity()};
  // The queries times the mean keys of eight tiles.
  float mean_scores[4];

  for (int index = first_tile; index < end_tile; ++index) {
    const Tile& tile = shared.tiles[index % 2];
    copy_wait<0>();
    __syncthreads();
    if (index + 1 < end_tile) fetch(shared.tiles[(index + 1) % 2], tiles[index + 1]);
    store_corrections(shared, tile);
    if (index == first_tile || index % 8 == 0) {
      const Chunk* mean = tiles[min(index / 8 * 8 + lane / 4, tile_count - 1)].key_mean + lane % 4;
      UNROLL for (int i = 0; i < 4; ++i) mean_scores[i] = 0;
      UNROLL for (int run = 0; run < RUNS; ++run) {
        multiply_wide(mean_scores, queries.wide[run][0], queries.wide[run][1], mean[4 * run]);
      }
    }
    float weights[2][2][8];
    UNROLL for (int part = 0; part < 8; ++part) {
      float sums[4] = {};
      UNROLL for (int i = 0; i < RUNS / 2; ++i) queries.narrow[i].multiply(sums, tile.keys[part][i]);
      UNROLL for (int i = 0; i < 4; ++i) weights[part / 4][i / 2][part % 4 * 2 + i % 2] = sums[i];
    }
    __syncthreads();

    const int first_key = index * TILE_KEYS, last_key = first_key + TILE_KEYS - 1;
    const bool masked =
        last_key >= problem.keys || last_key - position > problem.ahead || position + 15 - first_key > problem.behind;
    float value_factors[2], mean_factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float step = queries.steps[half] * tile.key_step;
      float top = minus_infinity(), sum = 0;
      UNROLL for (int i = 0; i < 16; ++i) {
        const int key = i / 8 * 32 + lane % 4 * 8 + i % 8;
        float& score = weights[i / 8][half][i % 8];
        score = fmaf(score, step, shared.corrections[warp_index()][key]);
        if (masked) {
          const int distance = position + lane / 4 + 8 * half - first_key - key;
          const bool hidden = first_key + key >= problem.keys || distance > problem.behind || -distance > problem.ahead;
          score = hidden ? minus_infinity() : score;
        }
        top = fmaxf(top, score);
      }
      // A row's weights are rounded against its largest in this tile, however small that is beside the other tiles'.
      top = row_maximum(top);
      UNROLL for (int i = 0; i < 16; ++i) {
        float& weight = weights[i / 8][half][i % 8];
        sum += weight = fast_exp2((weight - (top == minus_infinity() ? 0 : top)) * problem.scale_log2);
      }
      const float own = index % 2 ? mean_scores[2 * half + 1] : mean_scores[2 * half];
      top += __shfl_sync(ALL_LANES, own, lane / 4 * 4 + index % 8 / 2);
      if (top > tops[half]) {
        const float shrink = fast_exp2((tops[half] - top) * problem.scale_log2);
        UNROLL for (int i = 0; i < HEAD / 4; ++i) out[i / 2][2 * half + i % 2] *= shrink;
        totals[half] *= shrink;
        tops[half] = top;
      }
      const float share = top == minus_infinity() ? 0 : fast_exp2((top - tops[half]) * problem.scale_log2);
      value_factors[half] = share * tile.value_step * (1 / FULL_RANGE);
      totals[half] += mean_factors[half] = share * row_sum(sum);
    }

    LeftOperand rounded;
    rounded.round(weights, {FULL_RANGE, FULL_RANGE});
    UNROLL for (int part = 0; part < HEAD / 8; ++part) {
      // The tensor cores sum one tile. A long sum kept there would lose its low bits.
      float sums[4] = {};
      rounded.multiply(sums, tile.values[part]);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float mean = tile.value_mean[8 * part + lane % 4 * 2 + i % 2];
        out[part][i] = fmaf(sums[i], value_factors[i / 2], fmaf(mean, mean_factors[i / 2], out[part][i]));
      }
    }
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    const int query = first_query + lane / 4 + 8 * half;
    if (query >= q.tokens) continue;
    const i64 row = (i64(batch) * q.tokens + query) * q.heads + head;
    const float inverse = totals[half] == 0 ? 0 : 1 / totals[half];
    UNROLL for (int part = 0; part < HEAD / 8; ++part) {
      const u32 pair = pack_halves(out[part][2 * half] * inverse, out[part][2 * half + 1] * inverse);
      if (part < q.chunks) problem.out[(row * q.chunks + part) * 4 + lane % 4] = pair;
    }
    if (lane % 4 == 0) problem.log_sum_exp[row] = (tops[half] * problem.scale_log2 + __log2f(totals[half])) * 0.69314718f;
  }
}
