// Any number of tokens times a matrix of strips. The weights are wgmma's left operand, unpacked straight into its
// registers, and the tokens its narrow side. One warp fetches, and runs ahead into the next tile during an epilogue.
//
// With FP8, the inputs have that type. A group's scale then goes on its sum, which also carries that to float32.
//
// The format comes first. It defines a Slot, which holds a unit, and a RowTile, which finds and copies a tile's units
// and names the Share that unpacks them.
#pragma once
#include "hopper.cuh"
#include "row_pair.cuh"

constexpr int WARPS = 4 * WARPGROUPS, TILE_STRIPS = WARPS * STRIPS, SUMS = TOKENS / 2;
#ifdef FP8
constexpr int PANELS = 1;
#else
constexpr int PANELS = 2;
#endif

// Operands that are in use from one unit to the next keep their registers for the whole kernel, and each kind of Share
// has its own. So with several kinds, a unit's work ends before the next begins.
constexpr bool DRAINS = RowTile::MIXED;

using Stages = Ring<STAGES>;
using Sums = float[STRIPS][SUMS];

struct Shared {
  Panel<TOKENS> inputs[STAGES][PANELS];
  Slot units[STAGES][TILE_STRIPS];
  Stages ring;
};

struct Problem {
  const u8* matrix;
  const float* token_scales;
  Chunk* partials;
  u32* counters;
  int units;
};

// One block's turn: a tile of the result, and a range of units.
struct Task {
  int tile, split, first_token, begin, end;
  RowTile rows;

  DEVICE static int count(const Output& out) {
    return ceil_div(out.tokens, TOKENS) * RowTile::count<TILE_STRIPS>(out.rows) * SPLITS;
  }

  DEVICE Task(int index, const Problem& problem, const Output& out) : tile(index / SPLITS), split(index % SPLITS) {
    const Position at = banded_order(tile, ceil_div(out.tokens, TOKENS), RowTile::count<TILE_STRIPS>(out.rows), 8);
    first_token = at.row * TOKENS;
    rows = RowTile::find<TILE_STRIPS>(problem.matrix, out.rows, problem.units, at.column);
    begin = split * problem.units / SPLITS, end = (split + 1) * problem.units / SPLITS;
  }
};

DEVICE void produce(Shared& shared, const TensorMap& x, const Problem& problem, const Output& out) {
  const auto fetch_weights = [&](const Task& task, int unit, Stages::Cursor at) {
    Barrier& full = shared.ring.acquire(at, sizeof shared.inputs[0] + TILE_STRIPS * task.rows.unit_bytes());
    const auto copy = [&](void* slot, const void* source, int bytes) {
      TOKENS < 128 ? bulk_load_once(slot, source, bytes, full) : bulk_load(slot, source, bytes, full);
    };
    UNROLL for (int i = 0; i < TILE_STRIPS; ++i) {
      task.rows.fetch(shared.units[at.stage][i], min(task.rows.first_strip + i, task.rows.end - 1), unit, copy);
    }
  };
  // The first weights are on their way while the previous kernel still runs.
  const Task first(blockIdx.x, problem, out);
  int early = min(STAGES, first.end - first.begin);
  _Pragma("unroll 1") for (int stage = 0; stage < early; ++stage) fetch_weights(first, first.begin + stage, {stage, 0});
  prefetch_map(x);
  await_inputs();

  Stages::Cursor at;
  for (int index = blockIdx.x; index < Task::count(out); index += gridDim.x) {
    const Task task(index, problem, out);
    _Pragma("unroll 1") for (int unit = task.begin; unit < task.end; ++unit, --early, at.advance()) {
      if (early <= 0) fetch_weights(task, unit, at);
      UNROLL for (int i = 0; i < PANELS; ++i) {
        const Corner corner = {128 * unit + 64 * i, task.first_token};
        tma_load(&shared.inputs[at.stage][i], x, corner, shared.ring.full[at.stage]);
      }
    }
  }
}

#ifdef FP8

template <class Share>
DEVICE void multiply(Sums& sums, Shared& shared, Stages::Cursor& at, int warp, int units) {
  _Pragma("unroll 1") for (int unit = 0; unit < units; ++unit, at.advance()) {
    shared.ring.wait(at);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      Share share;
      share.load(shared.units[at.stage][warp * STRIPS + strip]);
      __syncwarp();
      u32 operands[SLICES][4];
      float part[SUMS];
      UNROLL for (int slice = 0; slice < SLICES; ++slice) share.unpack_to_fp8(operands[slice], 2 * slice);
      pin(operands);
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        wgmma_fence();
        UNROLL for (int i = 0; i < SLICES / GROUPS; ++i) {
          const int slice = group * SLICES / GROUPS + i;
          wgmma(part, operands[slice], shared.inputs[at.stage][0].descriptor(0, slice), i > 0);
        }
        wgmma_commit();
        const float scales[2] = {share.fp8_scale(group, 0), share.fp8_scale(group, 1)};
        wgmma_wait<0>();
        pin(part);
        if (strip == STRIPS - 1 && group == GROUPS - 1) shared.ring.release(at);
        UNROLL for (int i = 0; i < SUMS; ++i) sums[strip][i] += part[i] * scales[i / 2 % 2];
      }
    }
  }
}

#else

// One batch of slices is unpacked while the tensor cores work on the one before.
template <class Share>
DEVICE void multiply(Sums& sums, Shared& shared, Stages::Cursor& at, int warp, int units) {
  constexpr int BATCH = 4 / STRIPS, PANEL_CHUNKS = sizeof(Panel<TOKENS>) / sizeof(Chunk);
  // A descriptor counts in chunks, so the others cost an addition each.
  const u64 first_inputs = shared.inputs[0][0].descriptor(0, 0);
  Stages::Cursor previous;
  pin(sums);
  _Pragma("unroll 1") for (int unit = 0; unit < units; ++unit, previous = at, at.advance()) {
    shared.ring.wait(at);
    const u64 inputs = first_inputs + u32(at.stage * PANELS * PANEL_CHUNKS);
    Share shares[STRIPS];
    UNROLL for (int i = 0; i < STRIPS; ++i) shares[i].load(shared.units[at.stage][warp * STRIPS + i]);
    // One lane will release the stage for all, so their reads must come first.
    __syncwarp();
    UNROLL for (int first = 0; first < 8; first += BATCH) {
      u32 operands[BATCH * STRIPS][4];
      UNROLL for (int i = 0; i < BATCH * STRIPS; ++i) {
        // The unpacking must stay behind the wait that frees its registers.
        shares[i % STRIPS].pin_codes(first + i / STRIPS);
        shares[i % STRIPS].unpack(operands[i], first + i / STRIPS);
      }
      pin(operands);
      wgmma_fence();
      UNROLL for (int i = 0; i < BATCH * STRIPS; ++i) {
        const int slice = first + i / STRIPS;
        wgmma(sums[i % STRIPS], operands[i], inputs + (slice / SLICES * PANEL_CHUNKS + slice % SLICES * 2), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (!DRAINS && first == 0 && unit > 0) shared.ring.release(previous);
    }
    if (DRAINS) wgmma_wait<0>(), shared.ring.release(at);
  }
  if (!DRAINS) wgmma_wait<0>(), shared.ring.release(previous);
  pin(sums);
  UNROLL for (int i = 0; i < STRIPS * SUMS; ++i) sums[i / SUMS][i % SUMS] *= Share::GAIN;
}

#endif

// True in the warp that arrives last, which adds all the parts in a fixed order. No warp waits for another.
DEVICE bool add_splits(Sums& sums, const Task& task, const Problem& problem, int warp) {
  constexpr int CHUNKS = STRIPS * SUMS / 4;
  const auto sum = [&](int chunk, int i) -> float& { return sums[chunk * 4 / SUMS][chunk * 4 % SUMS + i]; };
  const int index = task.tile * WARPS + warp;
  Chunk* parts = problem.partials + i64(index) * (SPLITS * CHUNKS * 32) + lane_index();
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    Chunk own;
    UNROLL for (int i = 0; i < 4; ++i) own.pairs[i] = __float_as_uint(sum(chunk, i));
    parts[(task.split * CHUNKS + chunk) * 32] = own;
  }
  __syncwarp();
  const u32 earlier = lane_index() == 0 ? count_arrival(problem.counters + index, SPLITS) : 0;
  if (__shfl_sync(ALL_LANES, earlier, 0) != SPLITS - 1) return false;
  __syncwarp();
  UNROLL for (int split = 0; split < SPLITS; ++split) {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Chunk part = load_from_l2(parts + (split * CHUNKS + chunk) * 32);
      UNROLL for (int i = 0; i < 4; ++i) sum(chunk, i) = (split ? sum(chunk, i) : 0) + __uint_as_float(part.pairs[i]);
    }
  }
  return true;
}

DEVICE void write(const float (&sums)[SUMS], const RowPair& rows, int first_token, const Problem& problem, int tokens) {
  constexpr int BATCH = SUMS < 32 ? SUMS / 2 : 16;
  const auto token_of = [=](int i) { return first_token + i / 2 * 8 + lane_index() % 4 * 2 + i % 2; };
  UNROLL for (int first = 0; first < SUMS / 2; first += BATCH) {
    Results results[BATCH];
    float scales[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int token = min(token_of(first + i), tokens - 1);
      results[i] = rows.before(token), scales[i] = PANELS == 1 ? problem.token_scales[token] : 1;
    }
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const float* own = sums + (first + i) / 2 * 4 + i % 2;
      results[i] = rows.finish(own[0] * scales[i], own[2] * scales[i], results[i]);
    }
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (token_of(first + i) < tokens) rows.at(token_of(first + i)) = results[i];
    }
  }
}

DEVICE void consume(Shared& shared, const Problem& problem, const Output& out, int warp) {
  await_inputs();
  Stages::Cursor at;
  for (int index = blockIdx.x; index < Task::count(out); index += gridDim.x) {
    const Task task(index, problem, out);
    const int first_strip = task.rows.first_strip + warp * STRIPS;
    RowPair rows[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      rows[strip].load<RowTile::SCALED>(out, 8 * min(first_strip + strip, out.rows / 16 - 1) + lane_index() / 4);
    }
    Sums sums = {};
    task.rows.visit([&](auto share) { multiply<decltype(share)>(sums, shared, at, warp, task.end - task.begin); });
    if (SPLITS > 1 && !add_splits(sums, task, problem, warp)) continue;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      if (first_strip + strip < task.rows.end) write(sums[strip], rows[strip], task.first_token, problem, out.tokens);
    }
  }
}

// With CONSUMER_REGISTERS, the producer is a whole warpgroup, since only those can hand theirs over.
constexpr int THREADS = 32 * WARPS + (CONSUMER_REGISTERS ? WARPGROUP : 32);

DEVICE void run_gemm(const TensorMap& x, const Problem& problem, const Output& out) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < STAGES) shared.ring.full[threadIdx.x].init(1), shared.ring.empty[threadIdx.x].init(WARPS);
  publish_barriers();
  const int warp = uniform_warp();
  if (warp >= WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<40>();
    if (warp == WARPS && elect_one()) produce(shared, x, problem, out);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(shared, problem, out, warp);
  }
}
