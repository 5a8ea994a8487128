// Flash attention for Hopper. A block stays on its SM and takes tiles of 128 queries of one head. Its producer streams
// K and V. Each consumer runs the softmax of one tile of keys while the tensor cores multiply for the tile before it.
// The launcher defines HEAD (64, 128 or 256; TMA pads a narrower head with zeros), TILE_KEYS and STAGES.
// The GEMMs cover only the first DIMS of those: all, or 80 for the heads of 72 that vision towers have.
#include "hopper.cuh"
#include "softmax.cuh"

constexpr int TILE_QUERIES = 128, PANELS = HEAD / 64;
// Queries in registers spare shared memory's bandwidth, but the widest head has no room for them.
constexpr bool Q_IN_REGISTERS = HEAD <= 128;
// The narrowest head is bound by its softmax, so there is nothing to wait for.
constexpr bool TAKE_TURNS = HEAD > 64;

// One side's sequences: `count` of `length` tokens each, or, with `starts`, packed into `length` tokens in all.
struct Sequences {
  const int* starts;
  int count, length;
};

// For packed sequences, the tensor map's rows end where the sequence does, and `outer` slides that end along the
// tokens. So TMA itself keeps a tile from reading or writing the next sequence. Such a map's base lies before the
// tensor, and a load that is wholly out of bounds can fault on it, so every box must hold at least one real value.
struct Span {
  int length, first_row, outer;
  i64 first_token;

  DEVICE Span(const Sequences& all, int index) : length(all.length), first_row(0), outer(index) {
    first_token = i64(index) * length;
    if (all.starts == nullptr) return;
    outer = max(0, min(all.starts[index + 1], all.length));
    first_token = max(0, min(all.starts[index], outer));
    length = outer - int(first_token);
    first_row = all.length - length;
  }

  DEVICE Corner corner(int panel, int token, int head) const { return {64 * panel, first_row + token, head, outer}; }
};

struct Problem {
  Sequences queries, keys;
  float* log_sum_exp;  // Null if it is not wanted.
  const float* sinks;  // For each head, a score that has no value. May be null.
  int heads, group;    // `group` query heads share a head of keys.
  int behind, ahead;   // How far a query sees, from its own position among the keys.
  int tile_count, band;  // Tiles of queries for each head, and the heads whose keys fit in L2 together.
  float scale_log2;
};

struct Work {
  Span queries, keys;
  int head, first_query;
  int first_key, last_key;  // Where the first and the last tile of keys begin.
};

// Sequence s owns the tiles from starts[s] / TILE_QUERIES + s. That is always enough, and needs no table of tiles.
DEVICE Position sequence_and_tile(const Sequences& all, int tile_index) {
  const int tiles = ceil_div(all.length, TILE_QUERIES);
  if (all.starts == nullptr) return {tile_index / tiles, tile_index % tiles};
  int low = 0;
  for (int high = all.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (all.starts[middle] / TILE_QUERIES + middle <= tile_index ? low : high) = middle;
  }
  return {low, tile_index - all.starts[low] / TILE_QUERIES - low};
}

// A causal tile costs more the later it stands. Sequences are walked down and up in turn, so cost never jumps along the
// list, and the blocks deal the list out forwards and backwards in turn, so each gets about the same.
template <class Visit>
DEVICE void for_my_work(const Problem& problem, Visit visit) {
  const int blocks = gridDim.x, count = problem.queries.count;
  int turn = blockIdx.x;
  for (int first = 0; first + turn < problem.heads * problem.tile_count; first += blocks, turn = blocks - 1 - turn) {
    const auto [head, tile_index] = banded_order(first + turn, problem.heads, problem.tile_count, problem.band);
    const auto [sequence, nth] = sequence_and_tile(problem.queries, tile_index);
    const Span queries(problem.queries, sequence), keys(problem.keys, sequence);
    const int tiles = ceil_div(queries.length, TILE_QUERIES);
    if (nth < 0 || nth >= tiles) continue;
    const int tile = (head / problem.band * count + sequence) % 2 ? nth : tiles - 1 - nth;

    const int position = tile * TILE_QUERIES + keys.length - queries.length;
    const int oldest = max(0, max(position, 0) - problem.behind);
    const int newest = max(oldest, min(keys.length - 1, position + TILE_QUERIES - 1 + problem.ahead));
    visit(Work{queries, keys, head, tile * TILE_QUERIES, oldest / TILE_KEYS * TILE_KEYS,
               newest / TILE_KEYS * TILE_KEYS});
  }
}

using KeyRing = Ring<STAGES>;
using QueryRing = Ring<1>;
using KeyTile = Panel<TILE_KEYS>[PANELS];

struct Shared {
  Panel<TILE_QUERIES> q[PANELS];
  KeyTile k[STAGES], v[STAGES];
  Outbox<2> outboxes[CONSUMER_WARPS];
  QueryRing q_ring;
  KeyRing k_ring, v_ring;
};

DEVICE void produce(Shared& shared, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                    const Problem& problem) {
  QueryRing::Cursor q_cursor;
  KeyRing::Cursor k_cursor, v_cursor;
  for_my_work(problem, [&](const Work& work) {
    if (work.keys.length == 0) return;
    const int head = work.head / problem.group;
    const auto fetch = [&](KeyTile* tiles, KeyRing& ring, KeyRing::Cursor& cursor, const TensorMap& map, int key) {
      Barrier& full = ring.acquire(cursor, sizeof(KeyTile));
      UNROLL for (int i = 0; i < PANELS; ++i) {
        tma_load(&tiles[cursor.stage][i], map, work.keys.corner(i, key, head), full);
      }
      cursor.advance();
    };

    fetch(shared.k, shared.k_ring, k_cursor, k, work.last_key);
    Barrier& full = shared.q_ring.acquire(q_cursor, sizeof(shared.q));
    UNROLL for (int i = 0; i < PANELS; ++i) {
      tma_load(&shared.q[i], q, work.queries.corner(i, work.first_query, work.head), full);
    }
    q_cursor.advance();
    for (int key = work.last_key; key >= work.first_key; key -= TILE_KEYS) {
      if (key > work.first_key) fetch(shared.k, shared.k_ring, k_cursor, k, key - TILE_KEYS);
      fetch(shared.v, shared.v_ring, v_cursor, v, key);
    }
  });
}

// One warp's 16 queries. A thread holds parts of two of them, 8 rows apart.
struct Consumer {
  Shared& shared;
  const Problem& problem;
  const int warp;
  QueryRing::Cursor q_cursor;
  KeyRing::Cursor k_cursor, v_cursor;
  float scores[TILE_KEYS / 2], out[DIMS / 2];
  u32 weights[TILE_KEYS / 16][4];
  u32 q[Q_IN_REGISTERS ? DIMS / 16 : 1][4];

  DEVICE Consumer(Shared& shared, const Problem& problem, int warp) : shared(shared), problem(problem), warp(warp) {}

  // The warpgroups issue their GEMMs in turn, so that one's softmax falls under the other's GEMMs.
  DEVICE void await_turn() {
    if (TAKE_TURNS) named_sync(1 + warp / 4, 2 * WARPGROUP);
  }

  DEVICE void pass_turn() {
    if (TAKE_TURNS) named_arrive(2 - warp / 4, 2 * WARPGROUP);
  }

  DEVICE void start_scores() {
    pin(scores);
    wgmma_fence();
    UNROLL for (int i = 0; i < DIMS / 16; ++i) {
      const u64 keys = shared.k[k_cursor.stage][i / SLICES].descriptor(0, i % SLICES);
      if constexpr (Q_IN_REGISTERS) {
        wgmma(scores, q[i], keys, i > 0);
      } else {
        wgmma(scores, shared.q[i / SLICES].descriptor(warp / 4 * 64, i % SLICES), keys, i > 0);
      }
    }
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_scores() {
    wgmma_wait<PENDING>();
    pin(scores);
    shared.k_ring.release(k_cursor);
    k_cursor.advance();
  }

  // V lies key by key, so wgmma reads it transposed.
  DEVICE void start_values() {
    shared.v_ring.wait(v_cursor);
    pin(out);
    pin(weights);
    wgmma_fence();
    UNROLL for (int i = 0; i < TILE_KEYS / 16; ++i) {
      wgmma<1>(out, weights[i], shared.v[v_cursor.stage][0].descriptor(16 * i, 0), true);
    }
    wgmma_commit();
  }

  DEVICE void finish_values() {
    wgmma_wait<0>();
    pin(out);
    pin(weights);
    shared.v_ring.release(v_cursor);
    v_cursor.advance();
  }

  DEVICE void round_weights() {
    UNROLL for (int i = 0; i < TILE_KEYS / 16; ++i) pack_fragment(weights[i], scores, i);
  }

  DEVICE void scale_out(const float (&factors)[2]) {
    UNROLL for (int i = 0; i < DIMS / 2; ++i) out[i] *= factors[i / 2 % 2];
  }

  // `position` is that of the warp's first query among the keys.
  DEVICE void mask(int key, int position, int key_count) {
    const int first_column = key + lane_index() % 4 * 2;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int own = position + lane_index() / 4 + 8 * half;
      const int oldest = max(own, 0) - problem.behind - first_column;
      const int newest = min(key_count - 1, own + problem.ahead) - first_column;
      UNROLL for (int i = 0; i < TILE_KEYS / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < oldest || column > newest) scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
      }
    }
  }

  DEVICE void attend(const Work& work, const TensorMap& out_map) {
    if (work.keys.length == 0) {
      UNROLL for (int i = 0; i < DIMS / 2; ++i) out[i] = 0;
      return write(work, out_map, {minus_infinity(), minus_infinity()});
    }
    const int first_query = work.first_query + 16 * warp;
    const int shift = work.keys.length - work.queries.length, position = first_query + shift;
    // Every query of the block sees the whole of a tile that begins between these two.
    const int clear_from = max(work.first_query + shift + TILE_QUERIES - 1, 0) - problem.behind;
    const int clear_to = min(work.keys.length - 1, work.first_query + shift + problem.ahead) - (TILE_KEYS - 1);
    OnlineSoftmax softmax;
    float shrink[2];

    shared.q_ring.wait(q_cursor);
    if constexpr (Q_IN_REGISTERS) {
      UNROLL for (int i = 0; i < DIMS / 16; ++i) shared.q[i / SLICES].load_fragment(q[i], 16 * warp, i % SLICES);
    }
    shared.k_ring.wait(k_cursor);
    start_scores();
    finish_scores<0>();
    if (Q_IN_REGISTERS) shared.q_ring.release(q_cursor);
    mask(work.last_key, position, work.keys.length);
    softmax.add(scores, problem.scale_log2, shrink);
    round_weights();
    UNROLL for (int i = 0; i < DIMS / 2; ++i) out[i] = 0;

    const auto step = [&](int key, bool masked) {
      shared.k_ring.wait(k_cursor);
      await_turn();
      start_scores();
      start_values();
      pass_turn();
      finish_scores<1>();
      if (masked) mask(key, position, work.keys.length);
      softmax.add(scores, problem.scale_log2, shrink);
      pin(scores);
      finish_values();
      round_weights();
      if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) scale_out(shrink);
    };
    int key = work.last_key - TILE_KEYS;
    for (; key >= work.first_key && key > clear_to; key -= TILE_KEYS) step(key, true);
    for (; key >= max(work.first_key, clear_from); key -= TILE_KEYS) step(key, false);
    for (; key >= work.first_key; key -= TILE_KEYS) step(key, true);

    if (!Q_IN_REGISTERS) shared.q_ring.release(q_cursor);
    q_cursor.advance();
    start_values();
    float inverse_sums[2], log_sums[2];
    softmax.finish(inverse_sums, log_sums);
    if (problem.sinks != nullptr) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float odds = fast_exp2((problem.sinks[work.head] - log_sums[half]) * 1.44269504f);
        inverse_sums[half] = __fdividef(inverse_sums[half], 1 + odds);
      }
    }
    finish_values();
    scale_out(inverse_sums);
    write(work, out_map, log_sums);
  }

  DEVICE void write(const Work& work, const TensorMap& out_map, const float (&log_sums)[2]) {
    const int first_query = work.first_query + 16 * warp;
    if (first_query >= work.queries.length) return;
    float panels[HEAD / 2] = {};
    UNROLL for (int i = 0; i < DIMS / 2; ++i) panels[i] = out[i];
    shared.outboxes[warp].send(panels, out_map, work.queries.corner(0, first_query, work.head));
    if (problem.log_sum_exp == nullptr) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int query = first_query + lane_index() / 4 + 8 * half;
      if (lane_index() % 4 != 0 || query >= work.queries.length) continue;
      problem.log_sum_exp[(work.queries.first_token + query) * problem.heads + work.head] = log_sums[half];
    }
  }
};

KERNEL(3 * WARPGROUP, 1)
attention(TENSOR_MAP q, TENSOR_MAP k, TENSOR_MAP v, TENSOR_MAP out, const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = uniform_warp() - 4;
  if (threadIdx.x == 0) shared.q_ring.init(), shared.k_ring.init(), shared.v_ring.init();
  publish_barriers();

  if (warp < 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce(shared, q, k, v, problem);
  } else {
    grow_registers<232>();
    Consumer consumer(shared, problem, warp);
    if (warp >= 4) consumer.pass_turn();
    for_my_work(problem, [&](const Work& work) { consumer.attend(work, out); });
    if (warp < 4) consumer.await_turn();
    shared.outboxes[warp].flush();
  }
}
