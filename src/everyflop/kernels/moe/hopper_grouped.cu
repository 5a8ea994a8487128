// The grouped GEMM on Hopper: one block on each SM, with a warpgroup that loads and two that multiply.
//
// An expert's tokens are wgmma's narrow side, which is fitted to them, so a tile costs only what it holds.
// Weights come by TMA. So do inputs that are SORTED_IN by expert; others are gathered by cp.async. K is never split.
#include "expert_gate.cuh"
#include "expert_stage.cuh"

// wgmma runs one at a time in a function that is called.
#define INLINED __attribute__((always_inline))

// The blocks of a cluster take the same tokens through neighbouring rows.
constexpr int ROW_TILES = ceil_div(N, TILE_ROWS * CLUSTER), OUT_WIDTH = GATE ? N / 2 : N;
constexpr int THREADS = 3 * WARPGROUP, GRAIN = 16, HELD = ceil_div(TOKENS, 32);

using Cursor = Ring<STAGES>::Cursor;

struct Groups {
  const int *counts, *pairs, *places;
  int capacity;
};

struct Tile {
  Rows rows;
  const int* pairs;
  int first_sorted, count;

  // The row that a token has among the inputs or the results. Spare tokens repeat the last.
  DEVICE u32 row(int token, bool sorted) const {
    return sorted ? first_sorted + min(token, count - 1) : pairs[min(token, count - 1)];
  }
};

// An expert's tokens are cut into equal parts. Tiles are dealt out widest first, to and fro, so blocks end together.
struct Schedule {
  // A cut is the tokens in a part, above the number of parts.
  static constexpr u32 PARTS = 0xffffff;
  u32 cuts[EXPERTS];
  int counts[EXPERTS], first_tiles[EXPERTS], first_sorted[EXPERTS];

  DEVICE void make(const Groups& groups) {
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
      const u32 count = counts[expert] = groups.counts[expert], parts = ceil_div(count, TOKENS);
      cuts[expert] = count ? u32(ceil_div(count, parts * GRAIN) * GRAIN) << 24 | parts : 0;
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
      const u32 own = cuts[expert];
      int parts = 0, tokens = 0;
      _Pragma("unroll 16") for (int other = 0; other < EXPERTS; ++other) {
        if (cuts[other] + (other < expert) > own) parts += cuts[other] & PARTS;
        if ((SORTED_IN || SORTED_OUT) && other < expert) tokens += counts[other];
      }
      first_tiles[expert] = parts * ROW_TILES, first_sorted[expert] = tokens;
    }
    publish_barriers();
  }

  // Every lane of a warp must come here.
  template <class Visit>
  DEVICE void for_my_tiles(const Groups& groups, Visit visit) const {
    const int clusters = gridDim.x / CLUSTER, cluster = blockIdx.x / CLUSTER;
    for (int wave = 0;; ++wave) {
      const int index = wave * clusters + (wave % 2 ? clusters - 1 - cluster : cluster);
      u32 found = 0;
      for (int expert = lane_index(); expert < EXPERTS; expert += 32) {
        if (u32(index - first_tiles[expert]) < (cuts[expert] & PARTS) * ROW_TILES) found = expert + 1;
      }
      const int expert = int(__reduce_max_sync(ALL_LANES, found)) - 1;
      if (expert < 0) return;
      // Neighbours share their weights, so each comes from memory once.
      const int width = cuts[expert] >> 24, parts = cuts[expert] & PARTS, within = index - first_tiles[expert];
      const int first_row = __shfl_sync(ALL_LANES, (within / parts * CLUSTER + cluster_rank()) * TILE_ROWS, 0);
      const int first = within % parts * width, count = __shfl_sync(ALL_LANES, min(width, counts[expert] - first), 0);
      const Rows rows = {groups.places ? groups.places[expert] : expert, first_row, parts == 1};
      visit(Tile{rows, groups.pairs + i64(expert) * groups.capacity + first, first_sorted[expert] + first, count});
    }
  }
};

struct Shared {
  Stage stages[STAGES];
  // For each warp, 16 tokens of 16 results on their way out.
  Chunk outboxes[CONSUMER_WARPS][32];
  Ring<STAGES> ring;
  Schedule schedule;
};

struct Inputs {
  const TensorMap& map;
  const Chunk* values;
  const float* scales;
};

// The producer's warps take turns at the steps.
struct Producer {
  // A barrier's parity would mislead a warp that came more than a whole ring early.
  static constexpr int WARPS = STAGES < 4 ? STAGES : 4;
  static constexpr bool COPIES = !SORTED_IN || INPUT_BYTES == 1;
  static constexpr u32 INPUT_CHUNKS = K * INPUT_BYTES / 16;
  Shared& shared;
  const int warp;
  Cursor cursor = {};
  int turn = 0;

  // Each block of a cluster fetches its share of the boxes, and TMA hands them to all.
  DEVICE static void load_sorted(Stage& stage, const Tile& tile, const TensorMap& map, int step, Barrier& full) {
    _Pragma("unroll 1") for (int first = GRAIN * cluster_rank(); first < tile.count; first += GRAIN * CLUSTER) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        Chunk* target = stage.tokens[panel].chunks + 8 * first;
        const Corner at = {step * DEPTH + panel * DEPTH / PANELS, tile.first_sorted + first};
        CLUSTER > 1 ? tma_multicast(target, map, at, full, (1 << CLUSTER) - 1) : tma_load(target, map, at, full);
      }
    }
  }

  // Eight lanes copy a token's 128 bytes. Spare tokens become zeros.
  DEVICE static void gather(Stage& stage, int count, const Chunk* columns, const u32 (&offsets)[HELD]) {
    const int own = lane_index() / 8, chunk = lane_index() % 8;
    UNROLL for (int first = 0; first < TOKENS; first += 4) {
      if (first % GRAIN == 0 && first >= count) break;
      const Chunk* source = columns + chunk + __shfl_sync(ALL_LANES, offsets[first / 32], first % 32 + own);
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        Chunk* target = stage.tokens[panel].chunks + first / 8 * 64 + swizzled(first % 8 + own, chunk);
        copy_async(target, source + 8 * panel, own < count - first);
      }
    }
  }

  DEVICE void load(const Tile& tile, const Inputs& inputs, const Matrices& matrices, const TensorMap& map) {
    u32 offsets[HELD];
    UNROLL for (int i = 0; COPIES && i < HELD; ++i) {
      offsets[i] = tile.row(32 * i + lane_index(), SORTED_IN) / PAIRS_PER_INPUT * INPUT_CHUNKS;
    }
    const int token_bytes = SORTED_IN ? ceil_div(tile.count, GRAIN) * GRAIN * DEPTH * INPUT_BYTES : 0;
    const bool has_rows = N % (TILE_ROWS * CLUSTER) == 0 || CLUSTER == 1 || tile.rows.first < N;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, cursor.advance()) {
      const bool is_mine = turn == warp;
      turn = turn + 1 < WARPS ? turn + 1 : 0;
      if (!is_mine) continue;
      Stage& stage = shared.stages[cursor.stage];
      Barrier& full = shared.ring.full[cursor.stage];
      shared.ring.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (elect_one()) {
        full.arrive_expecting(token_bytes + (has_rows ? Stage::weight_bytes(tile.rows, step) : 0));
        if (has_rows) stage.load(map, matrices, tile.rows, step, full);
        if (SORTED_IN) load_sorted(stage, tile, inputs.map, step, full);
      }
      if (!SORTED_IN) gather(stage, tile.count, inputs.values + 8 * PANELS * step, offsets);
#ifdef FP8
      UNROLL for (int i = 0; i < HELD; ++i) {
        if (!stage.has_scales(step) || 32 * i + lane_index() >= tile.count) continue;
        const float* scale = inputs.scales + offsets[i] / INPUT_CHUNKS * GROUPS + step * DEPTH / GROUP;
        copy_word_async(&stage.token_scales[32 * i + lane_index()], scale);
      }
#endif
      if (COPIES) arrive_after_copies(full);
    }
  }

  DEVICE void finish() {
    copy_commit();
    copy_wait<0>();
    if (warp == 0) shared.ring.drain(cursor);
  }
};

struct Consumer {
  Shared& shared;
  const int warp;
  Cursor cursor = {};

  template <int WIDTH>
  DEVICE static void pin_first(float (&sums)[TOKENS / 2]) {
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
  }

  // Past the matrix's last row there is nothing to do but hand the stages back.
  DEVICE void skip() {
    for (int step = 0; step < STEPS; ++step, cursor.advance()) {
      shared.ring.wait(cursor);
      shared.ring.release(cursor);
    }
  }

#if defined(FP8) && GROUP < K
  // Each step has scales of its own. While one warpgroup applies them, the other has the tensor cores.
  template <int WIDTH>
  DEVICE void multiply(Sums& sums) {
    UNROLL for (int i = 0; i < TOKENS; ++i) sums[i % 2][i / 2] = 0;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, cursor.advance()) {
      const Stage& stage = shared.stages[cursor.stage];
      shared.ring.wait(cursor);
      UNROLL for (int half = 0; half < 2; ++half) {
        float part[TOKENS / 2] = {};
        pin_first<WIDTH>(part);
        wgmma_fence();
        stage.multiply<WIDTH>(part, warp, half, false);
        wgmma_commit();
        wgmma_wait<0>();
        pin_first<WIDTH>(part);
        stage.for_scales<WIDTH>(warp, half, [&](int i, float scale) { sums[half][i] += part[i] * scale; });
      }
      __syncwarp();
      shared.ring.release(cursor);
    }
  }
#elif BITS == 16 || defined(FP8)
  // One step's wgmma are always queued behind the last step's, so the tensor cores never wait for this loop.
  template <int WIDTH>
  DEVICE void multiply(Sums& sums) {
    Cursor previous;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, previous = cursor, cursor.advance()) {
      shared.ring.wait(cursor);
      wgmma_fence();
      UNROLL for (int half = 0; half < 2; ++half) {
        shared.stages[cursor.stage].multiply<WIDTH>(sums[half], warp, half, step > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) shared.ring.release(previous);
    }
    wgmma_wait<0>();
    UNROLL for (int half = 0; half < 2; ++half) {
      pin_first<WIDTH>(sums[half]);
#ifdef FP8
      shared.stages[previous.stage].for_scales<WIDTH>(warp, half, [&](int i, float scale) { sums[half][i] *= scale; });
      __syncwarp();
#endif
    }
    shared.ring.release(previous);
  }
#else
  // A batch of slices is unpacked while the one before it is multiplied. No wgmma runs on into the next turn of the
  // loop: ptxas would hold its operand's registers through the whole kernel, once for each width.
  template <int WIDTH>
  DEVICE void multiply(Sums& sums) {
    constexpr int BATCH = BITS == 4 ? 2 : 1, RUNS = DEPTH / 32, BATCHES = DEPTH / 16 / BATCH;
    u32 fragments[2][BATCH][2][4];
    Stage::Run runs[RUNS];
    const auto read = [&] {
      shared.ring.wait(cursor);
      UNROLL for (int index = 0; index < RUNS; ++index) runs[index] = shared.stages[cursor.stage].run(warp, index);
      __syncwarp();
    };
    const auto unpack = [&](int batch) {
      UNROLL for (int i = 0; i < 2 * BATCH; ++i) {
        const int slice = batch * BATCH + i / 2;
        runs[slice / 2].unpack(fragments[batch % 2][i / 2][i % 2], i % 2, slice % 2);
      }
      pin(fragments[batch % 2]);
    };
    read(), unpack(0);
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step) {
      const Cursor current = cursor;
      const Stage& stage = shared.stages[current.stage];
      cursor.advance();
      UNROLL for (int batch = 0; batch < BATCHES; ++batch) {
        wgmma_fence();
        UNROLL for (int i = 0; i < 2 * BATCH; ++i) {
          const int slice = batch * BATCH + i / 2;
          const u64 tokens = stage.tokens[slice / SLICES].descriptor(0, slice % SLICES);
          wgmma_first<WIDTH>(sums[i % 2], fragments[batch % 2][i / 2][i % 2], tokens, step > 0 || slice > 0);
        }
        wgmma_commit();
        if (batch > 0) wgmma_wait<1>();
        if (batch + 1 < BATCHES) unpack(batch + 1);
      }
      if (step + 1 < STEPS) read(), unpack(0);
      wgmma_wait<0>();
      shared.ring.release(current);
    }
    UNROLL for (int half = 0; half < 2; ++half) pin_first<WIDTH>(sums[half]);
  }
#endif

  // Finds the narrowest loop that holds `count` tokens, among FEWEST to MOST grains.
  template <int FEWEST = 1, int MOST = TOKENS / GRAIN>
  DEVICE void multiply_fitted(Sums& sums, int count) {
    constexpr int MIDDLE = (FEWEST + MOST) / 2;
    if constexpr (FEWEST == MOST) {
      multiply<MOST * GRAIN>(sums);
    } else if (count <= MIDDLE * GRAIN) {
      multiply_fitted<FEWEST, MIDDLE>(sums, count);
    } else {
      multiply_fitted<MIDDLE + 1, MOST>(sums, count);
    }
  }
};

struct Results {
  u16* out;
  const u16* addend;
  float limit, steepness;
};

// What a thread needs of a tile after its last step. It is loaded before the first, so nothing waits for it.
struct Epilogue {
  u32 out_rows[HELD];
  float factors[2][2];
  u16 biases[2][2];

  DEVICE void load(const Tile& tile, const Matrices& matrices, int warp) {
    UNROLL for (int i = 0; i < HELD; ++i) out_rows[i] = tile.row(32 * i + lane_index(), SORTED_OUT);
    UNROLL for (int i = 0; i < 4; ++i) {
      const i64 row = i64(tile.rows.place) * N + min(tile.rows.first + own_row(warp, i / 2, i % 2), N - 1);
      factors[i / 2][i % 2] = ROW_SCALES ? matrices.row_scales[row] : 1;
      biases[i / 2][i % 2] = BIAS ? matrices.bias[row] : 0;
    }
  }

  DEVICE i64 out_row(int sixteen, int token) const {
    return __shfl_sync(ALL_LANES, out_rows[sixteen / 2], sixteen % 2 * 16 + token);
  }

  // The sums have a token in each column, and the results one in each row, so they are transposed on the way.
  DEVICE void store(const Sums& sums, const Tile& tile, const Results& results, int warp, Chunk* outbox) const {
    const int lane = lane_index();
    UNROLL for (int sixteen = 0; sixteen < TOKENS / 16; ++sixteen) {
      if (16 * sixteen >= tile.count) break;
      float values[2][8];
      UNROLL for (int i = 0; i < 16; ++i) {
        const int half = i / 8, lower = i / 2 % 2, row = tile.rows.first + own_row(warp, half, lower);
        float& value = values[half][i % 8];
        value = fmaf(sums[half][8 * sixteen + i % 8], SHORTFALL * factors[half][lower], from_half(biases[half][lower]));
        if (!ADDEND) continue;
        const i64 pair = out_row(sixteen, i % 8 / 4 * 8 + lane % 4 * 2 + i % 2);
        value += from_half(results.addend[pair * N + min(row, N - 1)]);
      }
      UNROLL for (int i = 0; GATE && i < 8; ++i) {
        values[0][i] = gated(values[0][i], values[1][i], results.limit, results.steepness);
      }
      u16* const target = results.out + out_row(sixteen, lane / 2) * OUT_WIDTH + lane % 2 * 8;
      UNROLL for (int half = 0; half < (GATE ? 1 : 2); ++half) {
        u32 fragment[4];
        pack_fragment(fragment, values[half], 0);
        // Swapping the chunks of every other four tokens keeps eight of them in different banks.
        const auto place = [](int token, int chunk) { return 2 * token + (chunk ^ token / 4 % 2); };
        __syncwarp();
        store_transposed(&outbox[place(lane / 16 * 8 + lane % 8, lane / 8 % 2)], fragment);
        __syncwarp();
        const int column = (tile.rows.first + tile_row(warp / 4, half, warp % 4 * 16)) / (GATE ? 2 : 1);
        const Chunk chunk = outbox[place(lane / 2, lane % 2)];
        const bool is_real = 16 * sixteen + lane / 2 < tile.count && column < OUT_WIDTH;
        if (is_real) *reinterpret_cast<Chunk*>(target + column) = chunk;
      }
    }
  }
};

KERNEL(THREADS, 1)
hopper_grouped(TENSOR_MAP map, const Matrices matrices, const Groups groups, TENSOR_MAP input_map, const Chunk* x,
               const float* x_scales, const Results results) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = uniform_warp() - 4;
  if (threadIdx.x == 0) {
    if (BITS > 4) prefetch_map(map);
    if (SORTED_IN) prefetch_map(input_map);
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.ring.full[stage].init(Producer::COPIES ? 1 + 32 : 1);
      shared.ring.empty[stage].init(CONSUMER_WARPS * CLUSTER);
    }
  }
  await_inputs();
  shared.schedule.make(groups);

  if (warp < 0) {
    shrink_registers<40>();
    Producer producer{shared, warp + 4};
    shared.schedule.for_my_tiles(groups, [&](const Tile& tile) INLINED {
      producer.load(tile, {input_map, x, x_scales}, matrices, map);
    });
    producer.finish();
  } else {
    grow_registers<232>();
    Consumer consumer{shared, warp};
    // Out here, they have one place in the registers for loops of every width.
    Sums sums = {};
    shared.schedule.for_my_tiles(groups, [&](const Tile& tile) INLINED {
      if (tile.rows.first + warp / 4 * 128 >= N) return consumer.skip();
      Epilogue epilogue;
      epilogue.load(tile, matrices, warp);
      consumer.multiply_fitted(sums, tile.count);
      epilogue.store(sums, tile, results, warp, shared.outboxes[warp]);
    });
  }
}
