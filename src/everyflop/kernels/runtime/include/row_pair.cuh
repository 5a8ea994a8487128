// The epilogue of a GEMM whose thread holds two neighbouring rows of the weights: scales, bias, gate and residual add.
#pragma once
#include "activation.cuh"

struct Output {
  const float* row_scales;
  const u16* bias;
  void* values;
  int tokens, rows;
};

// What one token gets of two rows. A gate makes one result of them.
struct alignas((GATE ? 1 : 2) * (WIDE_OUTPUT ? 4 : 2)) Results {
#if WIDE_OUTPUT
  float values[GATE ? 1 : 2];
  DEVICE float operator[](int i) const { return values[i]; }
  DEVICE void set(float first, float second) { values[GATE ? 0 : 1] = second, values[0] = first; }
#elif GATE
  u16 bits;
  DEVICE float operator[](int) const { return from_half(bits); }
  DEVICE void set(float first, float) { bits = pack_halves(first, 0); }
#else
  u32 bits;
  DEVICE float operator[](int i) const { return from_half(bits >> 16 * i); }
  DEVICE void set(float first, float second) { bits = pack_halves(first, second); }
#endif
};

struct RowPair {
  float scales[2], biases[2];
  Results* results;
  u32 stride;

  template <bool SCALED = true>
  DEVICE void load(const Output& out, int pair) {
    UNROLL for (int i = 0; i < 2; ++i) {
      scales[i] = SCALED ? load_early(out.row_scales + 2 * pair + i) : 1;
      biases[i] = out.bias ? from_half(out.bias[2 * pair + i]) : 0;
    }
    results = static_cast<Results*>(out.values) + pair, stride = out.rows / 2;
  }

  DEVICE Results& at(u32 token) const { return results[u64(token) * stride]; }
  DEVICE Results before(int token) const { return ACCUMULATE ? at(token) : Results{}; }

  DEVICE Results finish(float first, float second, Results earlier) const {
    first = first * scales[0] + biases[0], second = second * scales[1] + biases[1];
    if (GATE) first = activated(first) * second;
    if (ACCUMULATE) first += earlier[0], second += earlier[GATE ? 0 : 1];
    earlier.set(first, second);
    return earlier;
  }
};
