// The head norms, the rotary embedding and the KV append, which decode.cu does itself in a small step.
#pragma once
#include "decode_tile.cuh"

#if APPENDED
// What rope.py does, for one block. A warp takes a head at a time, and a lane holds both sides of its rotated pairs.
struct Rotary {
  static constexpr int PAIRS = HEAD / 64, QUERIES = ceil_div(ROWS, WARPS), TOKENS = ceil_div(APPENDED, WARPS);
  using Floats = Run<float, PAIRS>;
  using Halves = Run<u16, PAIRS>;
  template <class Side>
  struct Head {
    Side first, second;
  };

  const Problem& problem;
  Head<Floats> query_turns[QUERIES], key_turns[TOKENS], query_weights, key_weights;

  template <class Side, class Value>
  static DEVICE Head<Side> load(const Value* head) {
    const Side* sides = reinterpret_cast<const Side*>(head) + lane_index();
    return {sides[0], sides[32]};
  }

  // A warp with no row or token of its own repeats the last one's work, and stores nothing.
  static DEVICE int row_at(int i, const Tile& tile) { return min(warp_index() + i * WARPS, tile.count * GROUP - 1); }
  static DEVICE int token_at(int i) { return min(warp_index() + i * WARPS, APPENDED - 1); }

  DEVICE Rotary(const Problem& problem, const Tile& tile) : problem(problem) {
    const auto turns = [&](int token) { return load<Floats>(problem.rotations + i64(problem.rotation_rows[token]) * HEAD); };
    UNROLL for (int i = 0; i < QUERIES; ++i) query_turns[i] = turns(tile.first_token + row_at(i, tile) / GROUP);
    UNROLL for (int i = 0; i < TOKENS; ++i) key_turns[i] = turns(token_at(i));
    if (NORMS) query_weights = load<Floats>(problem.norm_weights), key_weights = load<Floats>(problem.norm_weights + HEAD);
  }

  static DEVICE Head<Floats> widened(Head<Halves> head) {
    Head<Floats> wide;
    UNROLL for (int i = 0; i < PAIRS; ++i) {
      wide.first.values[i] = from_model(head.first.values[i]), wide.second.values[i] = from_model(head.second.values[i]);
    }
    return wide;
  }

  DEVICE Head<Floats> rotated(Head<Floats> head, const Head<Floats>& weights, const Head<Floats>& turns) const {
    float(&first)[PAIRS] = head.first.values, (&second)[PAIRS] = head.second.values;
    if (NORMS) {
      float squares = 0;
      UNROLL for (int i = 0; i < PAIRS; ++i) squares += first[i] * first[i] + second[i] * second[i];
      UNROLL for (int bit = 1; bit < 32; bit *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, bit);
      const float factor = rsqrtf(squares / HEAD + problem.eps);
      UNROLL for (int i = 0; i < PAIRS; ++i) {
        first[i] *= factor * weights.first.values[i], second[i] *= factor * weights.second.values[i];
      }
    }
    UNROLL for (int i = 0; i < PAIRS; ++i) {
      const float cos = turns.first.values[i], sin = turns.second.values[i], turned = first[i] * cos - second[i] * sin;
      second[i] = second[i] * cos + first[i] * sin, first[i] = turned;
    }
    return head;
  }

  template <int BYTES>
  static DEVICE void store(Chunk* row, const Head<Floats>& head, float scale) {
    UNROLL for (int side = 0; side < 2; ++side) {
      const Floats& own = side ? head.second : head.first;
      const float low = own.values[0] * scale, high = own.values[PAIRS - 1] * scale;
      const u32 bits = BYTES == 1 ? narrow_fp8(low, high) : to_model(low, high);
      const int at = 32 * side + lane_index();
      if (BYTES * PAIRS == 4) reinterpret_cast<u32*>(row)[at] = bits;
      if (BYTES * PAIRS == 2) reinterpret_cast<u16*>(row)[at] = bits;
      if (BYTES * PAIRS == 1) reinterpret_cast<u8*>(row)[at] = bits;
    }
  }

  DEVICE void run(Shared& shared, const Tile& tile, int kv_head) const {
    const auto projected = [&](int token, int head) {
      return load<Halves>(problem.queries + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD);
    };
    Head<Halves> queries[QUERIES], keys[TOKENS], values[TOKENS];
    UNROLL for (int i = 0; i < QUERIES; ++i) {
      queries[i] = projected(tile.first_token + row_at(i, tile) / GROUP, kv_head * GROUP + row_at(i, tile) % GROUP);
    }
    UNROLL for (int i = 0; i < TOKENS; ++i) {
      keys[i] = projected(token_at(i), HEADS + kv_head), values[i] = projected(token_at(i), HEADS + KV_HEADS + kv_head);
    }
    UNROLL for (int i = 0; i < QUERIES; ++i) {
      const Head<Floats> query = rotated(widened(queries[i]), query_weights, query_turns[i]);
      if (const int row = warp_index() + i * WARPS; row < ROWS) store<2>(shared.queries[row], query, 1);
    }
    UNROLL for (int i = 0; i < TOKENS; ++i) {
      const Head<Floats> key = rotated(widened(keys[i]), key_weights, key_turns[i]);
      if (const int token = warp_index() + i * WARPS; token < APPENDED) {
        store<CACHE_BYTES>(shared.appended[token][0], key, problem.to_stored_key);
        store<CACHE_BYTES>(shared.appended[token][1], widened(values[i]), problem.to_stored_value);
      }
    }
  }
};
#endif
