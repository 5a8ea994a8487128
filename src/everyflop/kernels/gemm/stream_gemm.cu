// A few tokens times a matrix, at the speed of a GEMV. Weights go from memory to registers to the tensor cores, with no
// shared memory and no barrier on the way. A block owns a few rows, and its warps take turns along them.
//
// The norm before the GEMM costs no pass of its own: its weights multiply the input, and its divisor the result.
#include "activation.cuh"
#include "streamed_weights.cuh"

constexpr int ROWS = 8 * Weights::ROWS_PER_LANE, TOKENS = 8 * TOKEN_TILES;
constexpr int UNITS = K / 64, TURNS = ceil_div(UNITS, WARPS);

struct Parts {
  // The padding keeps the lanes' stores in different banks.
  float sums[WARPS][TOKENS][ROWS + 1];
  float squares[WARPS][TOKENS];
};

struct Inputs {
  Chunk runs[TOKEN_TILES][2];

  DEVICE void load(const Chunk* x, int tokens, int run) {
    UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
      const int token = 8 * tile + lane_index() / 4;
      UNROLL for (int half = 0; half < 2; ++half) {
        runs[tile][half] = load_fresh(x + min(token, tokens - 1) * (K / 8) + run + 4 * half);
      }
    }
  }
};

struct Sums {
  float tile_sums[TOKEN_TILES][Weights::ROWS_PER_LANE / 2][4] = {};
  // The input times its own transpose, whose diagonal is what the norm needs.
  float squares[TOKEN_TILES][4] = {};

  DEVICE static void add(float (&sums)[4], Chunk upper, Chunk lower, Chunk input) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      const u32 operands[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1]};
      mma_16x8x16(sums, operands, input.pairs[i], input.pairs[i + 1]);
    }
  }

  DEVICE void add(const Weights& weights, const Inputs& inputs, const Chunk* norm_weights) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Chunk ordered[TOKEN_TILES];
      UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
        Chunk input = inputs.runs[tile][half];
        if (NORM) {
          add(squares[tile], input, input, input);
          const Chunk factors = norm_weights[4 * half];
          UNROLL for (int i = 0; i < 4; ++i) input.pairs[i] = multiply_pairs(input.pairs[i], factors.pairs[i]);
        }
        ordered[tile] = Weights::matching(input);
      }
      UNROLL for (int row = 0; row < Weights::ROWS_PER_LANE; row += 2) {
        const Chunk upper = weights.operands(half, row), lower = weights.operands(half, row + 1);
        UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile)
          add(tile_sums[tile][row / 2], upper, lower, ordered[tile]);
      }
    }
  }

  DEVICE void store(Parts& parts) const {
    const int group = lane_index() / 4, pair = lane_index() % 4;
    UNROLL for (int tile = 0; tile < TOKEN_TILES; ++tile) {
      UNROLL for (int i = 0; i < 2 * Weights::ROWS_PER_LANE; ++i) {
        parts.sums[warp_index()][8 * tile + 2 * pair + i % 2][group * Weights::ROWS_PER_LANE + i / 2] =
            tile_sums[tile][i / 4][i % 4];
      }
      const float diagonal = group % 2 ? squares[tile][1] : squares[tile][0];
      if (pair == group / 2) parts.squares[warp_index()][8 * tile + group] = diagonal;
    }
  }
};

KERNEL(32 * WARPS, BLOCKS_PER_SM)
stream_gemm(const Chunk* x, int tokens, const Chunk* values, const void* scales, const u32* zeros,
               const float* row_scales, const Chunk* norm_weights, float eps, const u16* bias, u16* out, int n) {
  const Matrix matrix = {values, scales, zeros};
  const i64 group = i64(blockIdx.x) * 8 + lane_index() / 4;
  const auto run_of = [](int turn) { return 8 * (turn * WARPS + warp_index()) + lane_index() % 4; };
  const auto has = [](int turn) { return turn * WARPS + (UNITS % WARPS ? warp_index() : 0) < UNITS; };

  // Weights do not depend on the previous kernel: memory stays busy while that one drains.
  Weights ahead[DEPTH];
  UNROLL for (int turn = 0; turn < DEPTH; ++turn) {
    if (has(turn)) ahead[turn].load(matrix, group, run_of(turn));
  }
  await_inputs();

  Sums sums;
  Inputs next;
  if (has(0)) next.load(x, tokens, run_of(0));
  for (int first = 0; first < TURNS; first += DEPTH) {
    UNROLL for (int place = 0; place < DEPTH; ++place) {
      const int turn = first + place;
      const Inputs inputs = next;
      if (has(turn + 1)) next.load(x, tokens, run_of(turn + 1));
      if (has(turn)) sums.add(ahead[place], inputs, norm_weights + run_of(turn));
      if (has(turn + DEPTH)) ahead[place].load(matrix, group, run_of(turn + DEPTH));
    }
  }
  Parts& parts = dynamic_shared<Parts>();
  sums.store(parts);
  __syncthreads();

  constexpr int SHRINK = GATE ? 2 : 1, WIDTH = ROWS / SHRINK;
  _Pragma("unroll 1") for (int index = threadIdx.x; index < tokens * WIDTH; index += 32 * WARPS) {
    const int token = index / WIDTH, column = blockIdx.x * WIDTH + index % WIDTH;
    u16& target = out[i64(token) * (n / SHRINK) + column];
    const float before = ACCUMULATE ? from_half(target) : 0;
    float squares = 0, results[SHRINK] = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      squares += parts.squares[warp][token];
      UNROLL for (int i = 0; i < SHRINK; ++i) results[i] += parts.sums[warp][token][index % WIDTH * SHRINK + i];
    }
    UNROLL for (int i = 0; i < SHRINK; ++i) {
      results[i] *= Weights::CORRECTION * (NORM ? rsqrtf(squares / K + eps) : 1);
      if (row_scales) results[i] *= row_scales[column * SHRINK + i];
      if (bias) results[i] += from_half(bias[column * SHRINK + i]);
    }
    target = pack_halves(before + (GATE ? activated(results[0]) * results[SHRINK - 1] : results[0]), 0);
  }
}
