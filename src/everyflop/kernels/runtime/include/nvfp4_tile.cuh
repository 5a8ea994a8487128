// 64 keys and values as NVFP4 attention reads them, and the rounding that makes them. HEAD is 64 or 128.
#pragma once
#include "ptx.cuh"
#include "ptx_block_scaled.cuh"

constexpr int TILE_KEYS = 64, THREADS = 256;
// The largest code times the largest scale. A tile is first stretched to it, so that its scales use all of E4M3.
constexpr float FULL_RANGE = 6 * 448.0f;
constexpr float LEAST_PEAK = 1e-30f;

// [batch, tokens, heads, head_dim], with strides in chunks.
struct Rows {
  const Chunk* first;
  i64 batch_stride, token_stride, head_stride;
  int tokens, heads, chunks;

  // Past the last token it repeats that one, and past the last channel it has zeros.
  DEVICE Chunk load(int batch, int token, int head, int chunk) const {
    if (chunk >= chunks) return {};
    return first[batch * batch_stride + min(token, tokens - 1) * token_stride + head * head_stride + chunk];
  }
};

// The right operand of one `mma_nvfp4`.
struct alignas(16) Operand {
  u32 words[32][2];
  u8 scales[8][4];
};

// Keys and values are stored less their means over the tile.
struct Tile {
  // In 16 bits, as left operands: 16 keys, 32 channels, then 8 keys.
  Chunk wide_keys[4][HEAD / 32][2][32];
  Operand keys[8][HEAD / 64];
  Operand values[HEAD / 8];
  Chunk key_mean[HEAD / 8];
  float value_mean[HEAD];
  // What a code times its scale stands for.
  float key_step, value_step;
};
static_assert(sizeof(Tile) == TILE_BYTES, "the launcher has another size for a tile");

DEVICE float channel_of(const Chunk& chunk, int i) { return from_half(chunk.pairs[i / 2] >> i % 2 * 16); }

DEVICE Chunk chunk_of(const float (&x)[8]) {
  return {{pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])}};
}

DEVICE float peak_of(const float (&x)[8]) {
  float peak = 0;
  UNROLL for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(x[i]));
  return peak;
}

// The scale of 16 values whose largest is `peak`, once they are multiplied by `gain`.
struct BlockScale {
  u32 byte;
  float factor;

  DEVICE BlockScale(float peak, float gain) : byte(narrow_fp8(peak * gain * (1.0f / 6), 0)) {
    factor = byte ? gain / from_float16(widen_fp8(byte)) : 0;
  }

  DEVICE u32 codes(const float (&x)[8]) const {
    float scaled[8];
    UNROLL for (int i = 0; i < 8; ++i) scaled[i] = x[i] * factor;
    return narrow_fp4(scaled);
  }
};
