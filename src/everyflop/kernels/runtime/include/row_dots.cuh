// A few rows of a 16-bit matrix times one input, where a thread has the same 8 columns of every row.
//
// Each group of four lanes is a row of one mma operand and a column of the other, so the diagonal of the result holds
// the dot products. That takes a tenth of the instructions that plain arithmetic would.
#pragma once
#include "half_pairs.cuh"

// HELD, the number of rows, is 2, 4 or 8. The sums past them are of the input's squares.
template <int HELD, int PARTS>
struct RowDots {
  float sums[HELD / 2 + 1][4] = {};

  // The padding keeps the rows in different banks.
  using Shared = float[HELD + 1][8 * PARTS + 32 / HELD];

  DEVICE static void add(float (&sums)[4], Chunk upper, Chunk lower, Chunk input) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      const u32 operands[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1]};
      mma_16x8x16(sums, operands, input.pairs[i], input.pairs[i + 1]);
    }
  }

  DEVICE void add(const Chunk (&weights)[HELD], Chunk input) {
    UNROLL for (int row = 0; row < HELD; row += 2) add(sums[row / 2], weights[row], weights[row + 1], input);
  }

  // A norm's weights multiply the input here, and its divisor the result.
  DEVICE void add_normed(const Chunk (&weights)[HELD], Chunk input, Chunk norm_weights) {
    add(sums[HELD / 2], input, input, input);
    UNROLL for (int i = 0; i < 4; ++i) input.pairs[i] = multiply_pairs(input.pairs[i], norm_weights.pairs[i]);
    add(weights, input);
  }

  // Every thread of the block's PARTS warps must come here.
  template <bool SQUARES>
  DEVICE void share(float factor = 1) const {
    const int group = lane_index() / 4;
    UNROLL for (int row = 0; row < HELD + SQUARES; ++row) {
      const float diagonal = group % 2 ? sums[row / 2][row % 2 * 2 + 1] : sums[row / 2][row % 2 * 2];
      if (lane_index() % 4 == group / 2) dynamic_shared<Shared>()[row][8 * warp_index() + group] = diagonal * factor;
    }
    __syncthreads();
  }

  // One warp finishes the rows, with this many lanes for each.
  static constexpr int LANES = 32 / HELD;

  DEVICE static int own_row() { return lane_index() / LANES; }

  DEVICE static float total(int row) {
    float sum = 0;
    UNROLL for (int first = 0; first < 8 * PARTS; first += LANES) {
      const int index = first + lane_index() % LANES;
      if (index < 8 * PARTS) sum += dynamic_shared<Shared>()[row][index];
    }
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
  }

  DEVICE static float normed_total(int width, float eps) {
    return total(own_row()) * rsqrtf(total(HELD) / width + eps);
  }
};
