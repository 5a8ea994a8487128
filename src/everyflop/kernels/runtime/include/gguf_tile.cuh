// What the GGUF GEMV and GEMM share: which tile a block has, how its warps stream weights, and the epilogue.
//
// A block is ROW_WARPS x DEPTH_WARPS warps. Each has STRIPS strips of 16 rows, and those with the same rows take turns
// along them. With EXPERTS, the tokens are the pairs of one expert, as in moe/grouped_gemm.py.
#pragma once
#include "activation.cuh"
#include "gguf_unit.cuh"

constexpr int THREADS = 32 * ROW_WARPS * DEPTH_WARPS, TILE_ROWS = 16 * STRIPS * ROW_WARPS;
constexpr int ROW_TILES = count_row_tiles(TILE_ROWS), TURNS = ceil_div(UNITS, DEPTH_WARPS * SPLITS);
static_assert(THREADS % TILE_ROWS == 0, "the epilogue gives each thread one row");

// gguf_gemm.py has the twin. `limit` and `steepness` are for a CLAMPED gate, as in moe/gating.py.
struct Operands {
  const Chunk* x;
  const u8* matrix;
  const void* norm_weights;
  const u16 *bias, *addend;
  void* out;
  const int *counts, *pairs, *places;
  float* partials;
  u32* counters;
  i64 expert_bytes;
  int tokens;
  float eps, limit, steepness;
};

DEVICE int row_warp() { return warp_index() % ROW_WARPS; }
DEVICE int depth_warp() { return DEPTH_WARPS > 1 ? warp_index() / ROW_WARPS : 0; }

struct Tile {
  // `place` is where the expert's matrix and bias lie.
  int expert, place, row_tile, split, first_token, tokens;

  // Neighbouring blocks share their weights, so each comes from memory once. A spare block gets no tokens.
  DEVICE static Tile of_block(const Operands& operands) {
    int expert = 0, index = blockIdx.x / SPLITS, tokens = TOKENS == 1 && !EXPERTS ? 1 : operands.tokens;
    if constexpr (EXPERTS > 0) {
      await_inputs();
      constexpr int SHARE = EXPERTS > 32 ? ceil_div(EXPERTS, 32) : 1;
      int counts[SHARE], own = 0, found = 0;
      UNROLL for (int i = 0; i < SHARE; ++i) {
        counts[i] = lane_index() * SHARE + i < EXPERTS ? operands.counts[lane_index() * SHARE + i] : 0;
        own += ceil_div(counts[i], TOKENS) * ROW_TILES;
      }
      int through = own;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane_index() >= step) through += earlier;
      }
      int rest = index - (through - own);
      tokens = 0;
      UNROLL for (int i = 0; i < SHARE; ++i) {
        const int blocks = ceil_div(counts[i], TOKENS) * ROW_TILES;
        if (0 <= rest && rest < blocks) expert = lane_index() * SHARE + i, found = rest, tokens = counts[i];
        rest -= blocks;
      }
      expert = __reduce_max_sync(ALL_LANES, u32(expert)), index = __reduce_max_sync(ALL_LANES, u32(found));
      tokens = __reduce_max_sync(ALL_LANES, u32(tokens));
    }
    const int token_tiles = max(ceil_div(tokens, TOKENS), 1), first_token = index % token_tiles * TOKENS;
    const int place = EXPERTS && operands.places ? operands.places[expert] : expert, split = blockIdx.x % SPLITS;
    return {expert, place, index / token_tiles, split, first_token, min(tokens - first_token, TOKENS)};
  }

  DEVICE const u8* matrix(const Operands& operands) const { return operands.matrix + place * operands.expert_bytes; }

  DEVICE int output_row(const Operands& operands, int token) const {
    return EXPERTS ? operands.pairs[expert * operands.tokens + first_token + token] : first_token + token;
  }

  // In chunks.
  DEVICE u32 input_offset(const Operands& operands, int token) const {
    return u32(output_row(operands, token)) / PAIRS_PER_INPUT * (K / 8);
  }

  DEVICE int first_unit(int turn) const { return (split * TURNS + turn) * DEPTH_WARPS; }
};

// DEPTH turns are on their way while one is used.
constexpr int STAGES = DEPTH < TURNS ? DEPTH + 1 : TURNS;
using Ring = Slot[STAGES][THREADS / 32][STRIPS];

// A warp's weights. Loads to registers would all share one scoreboard, and a wait for one would be a wait for all.
template <class Own>
struct Stream {
  const Tile& tile;
  Ring& ring;
  const u8* strips[STRIPS];

  // Weights do not depend on the previous kernel: memory stays busy while that one drains.
  template <class Address>
  DEVICE Stream(const Tile& tile, Ring& ring, Address address) : tile(tile), ring(ring) {
    UNROLL for (int i = 0; i < STRIPS; ++i) strips[i] = address(row_warp() * STRIPS + i);
    UNROLL for (int turn = 0; turn < DEPTH; ++turn) fetch(turn, turn);
    if (!EXPERTS) await_inputs();
  }

  DEVICE int unit(int turn) const { return tile.first_unit(turn) + depth_warp(); }
  DEVICE bool has(int turn) const { return UNITS % (DEPTH_WARPS * SPLITS) == 0 || unit(turn) < UNITS; }

  DEVICE void fetch(int stage, int turn) {
    if (!has(turn)) return;
    UNROLL for (int i = 0; i < STRIPS; ++i) Own::fetch(ring[stage][warp_index()][i], strips[i], unit(turn));
  }

  // The caller has committed DEPTH groups of copies. `sync` joins the threads that share a stage, fetch_more(stage,
  // turn) adds the caller's own copies, and use(units, stage, turn) is called for each turn that the warp has.
  template <class Sync, class Fetch, class Use>
  DEVICE void run(Sync sync, Fetch fetch_more, Use use) {
    int stage = 0, spare = DEPTH;
    _Pragma("unroll 1") for (int turn = 0; turn < TURNS; ++turn) {
      copy_wait<DEPTH - 1>();
      sync();
      Own units[STRIPS];
      UNROLL for (int i = 0; i < STRIPS; ++i) units[i].read(ring[stage][warp_index()][i]);
      if (turn + DEPTH < TURNS) fetch(spare, turn + DEPTH), fetch_more(spare, turn + DEPTH);
      copy_commit();
      if (has(turn)) use(units, stage, turn);
      spare = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
  }
};

struct Sums {
  // The padding keeps the lanes' stores in different banks.
  float parts[DEPTH_WARPS][TOKENS][TILE_ROWS + 4];
  bool is_last;
};

DEVICE float gated(float gate, float up, const Operands& operands) {
  if (!CLAMPED) return activated(gate) * up;
  // Comparisons, unlike fminf, let a NaN through.
  const float limit = operands.limit;
  gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1 + fast_exp2(-1.442695041f * operands.steepness * gate)) * (up + 1);
}

// Call once `sums` is whole. Where K is split among blocks, the last to arrive adds the parts in a fixed order.
DEVICE void finish(const Operands& operands, const Tile& tile, Rows rows, Sums& sums, float factor) {
  constexpr int SHRINK = GATE ? 2 : 1, WIDTH = TILE_ROWS / SHRINK, STEP = THREADS / WIDTH;
  constexpr int ITEMS = ceil_div(TOKENS, STEP);
  const int row = threadIdx.x % WIDTH * SHRINK;
  const auto token_of = [](int item) { return item * STEP + int(threadIdx.x) / WIDTH; };
  const auto is_real = [&](int item) { return token_of(item) < tile.tokens && row < rows.count; };

  float results[ITEMS][SHRINK] = {};
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    UNROLL for (int i = 0; i < DEPTH_WARPS * SHRINK; ++i) {
      results[item][i % SHRINK] += sums.parts[i / SHRINK][min(token_of(item), TOKENS - 1)][row + i % SHRINK];
    }
  }
  if constexpr (SPLITS > 1) {
    constexpr int VALUES = ITEMS * SHRINK;
    float* partials = operands.partials + i64(blockIdx.x - tile.split) * VALUES * THREADS + threadIdx.x;
    UNROLL for (int i = 0; i < VALUES; ++i) partials[(tile.split * VALUES + i) * THREADS] = results[i / SHRINK][i % SHRINK];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
      u32* counter = operands.counters + blockIdx.x / SPLITS;
      sums.is_last = atomicAdd(counter, 1) == SPLITS - 1;
      if (sums.is_last) *counter = 0;
      __threadfence();
    }
    __syncthreads();
    if (!sums.is_last) return;
    UNROLL for (int i = 0; i < SPLITS * VALUES; ++i) {
      float& result = results[i % VALUES / SHRINK][i % SHRINK];
      result = (i < VALUES ? 0 : result) + load_from_l2(partials + i * THREADS);
    }
  }

  // Every load comes before the first store, so that none waits for another.
  const int column = rows.first + min(row, rows.count - SHRINK);
  float biases[SHRINK] = {};
  UNROLL for (int i = 0; i < SHRINK; ++i) {
    if (operands.bias) biases[i] = from_half(operands.bias[tile.place * N + column + i]);
  }
  int targets[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    targets[item] = tile.output_row(operands, min(token_of(item), tile.tokens - 1));
  }
  const auto place_of = [&](int item) { return i64(targets[item]) * (N / SHRINK) + column / SHRINK; };
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    float(&values)[SHRINK] = results[item];
    UNROLL for (int i = 0; i < SHRINK; ++i) {
      values[i] = values[i] * factor + biases[i];
      if (ADDEND) values[i] += from_half(operands.addend[i64(targets[item]) * N + column + i]);
    }
    if (GATE) values[0] = gated(values[0], values[SHRINK - 1], operands);
    if (ACCUMULATE && WIDE_OUT) values[0] += static_cast<const float*>(operands.out)[place_of(item)];
    if (ACCUMULATE && !WIDE_OUT) values[0] += from_half(static_cast<const u16*>(operands.out)[place_of(item)]);
  }
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (is_real(item) && WIDE_OUT) static_cast<float*>(operands.out)[place_of(item)] = results[item][0];
    if (is_real(item) && !WIDE_OUT) static_cast<u16*>(operands.out)[place_of(item)] = pack_halves(results[item][0], 0);
  }
}
