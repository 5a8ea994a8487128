// One token times a GGUF matrix, with the norm fused. No weight is ever formed: the tensor cores multiply the bare
// codes, and the scales are applied to their sums, in float32.
//
// A tensor core has room for 8 tokens. Here the one token takes four of the places, each with all but one group of
// the unit's columns zeroed. So each group's sum comes out apart, in the very lane that holds its scales.
#include "gguf_tile.cuh"

constexpr int RUNS = 8 * UNITS, WARPS = THREADS / 32;

// NORM is the bytes of one of the norm's weights. They multiply the input, and its divisor the result.
struct Shared {
  Ring ring;
  Chunk zeros[8], x[RUNS][2], norm_weights[NORM ? RUNS : 1][NORM ? NORM : 1];
  // The sum of each run of 16 inputs.
  alignas(8) float totals[RUNS];
  float squares[WARPS];
  Sums sums;
};

// Each warp copies the runs that it will stage, so it waits for no other.
template <int CHUNKS>
DEVICE void copy_runs(Chunk (*runs)[CHUNKS], const Chunk* source) {
  UNROLL for (int step = 0; step < ceil_div(RUNS, THREADS) * CHUNKS; ++step) {
    const int chunk = (step / CHUNKS * THREADS + 32 * warp_index()) * CHUNKS + step % CHUNKS * 32 + lane_index();
    if ((step / CHUNKS + 1) * THREADS > RUNS && chunk >= RUNS * CHUNKS) break;
    const bool inside = K % 128 == 0 || chunk < K / 16 * CHUNKS;
    copy_async(&runs[chunk / CHUNKS][chunk % CHUNKS], source + (inside ? chunk : 0), inside);
  }
}

DEVICE void stage_input(const Chunk* x, Shared& shared) {
  copy_runs(shared.x, x);
  copy_commit();
  if (threadIdx.x < 8) shared.zeros[threadIdx.x] = {};
  copy_wait<0>();
  __syncwarp();
  float squares = 0;
  _Pragma("unroll 1") for (int run = threadIdx.x; run < RUNS; run += THREADS) {
    const Chunk* weights = shared.norm_weights[NORM ? run : 0];
    float totals[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      Chunk values = shared.x[run][half];
      const Chunk factors[2] = {weights[NORM / 2 * half], weights[NORM == 4 ? 2 * half + 1 : 0]};
      UNROLL for (int i = 0; i < 4; ++i) {
        u32& pair = values.pairs[i];
        const float low = from_half(pair), high = from_half(pair >> 16);
        if constexpr (NORM > 0) squares += low * low + high * high;
        if constexpr (NORM == 2) pair = multiply_pairs(pair, factors[0].pairs[i]);
        if constexpr (NORM == 4) {
          const u32* wide = factors[i / 2].pairs + i % 2 * 2;
          pair = pack_halves(low * __uint_as_float(wide[0]), high * __uint_as_float(wide[1]));
        }
        totals[half] += from_half(pair) + from_half(pair >> 16);
      }
      if (NORM) shared.x[run][half] = values;
    }
    shared.totals[run] = totals[0] + totals[1];
  }
  if (NORM) {
    UNROLL for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
    if (lane_index() == 0) shared.squares[warp_index()] = squares;
  }
  __syncthreads();
}

template <class Own>
DEVICE void add_unit(float (&results)[2], const Own& unit, const u32 (&inputs)[4][4], const float* totals) {
  // In the mantissa of a number whose last bit is worth 1, a code needs no conversion. Not every code fits there.
  constexpr bool FITS = 2 * Own::ZERO <= 1 << MANTISSA_BITS;
  constexpr float EXCESS = FITS ? (1 << MANTISSA_BITS) + Own::ZERO : 0, GAIN = FITS ? 1 : Own::CENTRED_SHORTFALL;
  float sums[Own::SCALES][4] = {};
  UNROLL for (int slice = 0; slice < 8; ++slice) {
    u32 operands[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      operands[i] = FITS ? __byte_perm(unit.codes(i % 2, slice), two_to_the(MANTISSA_BITS), i / 2 ? 0x5351 : 0x5250)
                         : unit.centred(i % 2, slice, i / 2);
    }
    const u32* input = inputs[slice / 2] + slice % 2 * 2;
    mma_16x8x16(sums[slice % Own::SCALES], operands, input[0], input[1]);
  }
  UNROLL for (int part = 0; part < Own::SCALES; ++part) {
    const float total = Own::SCALES == 2 ? totals[part] : totals[0] + totals[1];
    UNROLL for (int row = 0; row < 2; ++row) {
      const Scale scale = unit.scale(row, part);
      results[row] += scale.factor * (FITS ? sums[part][2 * row] - EXCESS * total : GAIN * sums[part][2 * row]);
      if (Own::HAS_OFFSET) results[row] += scale.offset * total;
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) gguf_gemv(const Operands operands) {
  const Tile tile = Tile::of_block(operands);
  if (tile.tokens <= 0) return;
  Shared& shared = dynamic_shared<Shared>();
  if (NORM) copy_runs(shared.norm_weights, static_cast<const Chunk*>(operands.norm_weights));
  const int group = lane_index() % 4, first_run = 8 * depth_warp() + 2 * group;
  // A lane names one chunk of one place: the input's, if the place is the group's, or else zeros in other banks.
  const int place = lane_index() % 8, chunk = lane_index() / 8;
  const Chunk *x = shared.x[8 * depth_warp()] + 2 * place + chunk, *zeros = shared.zeros + (chunk ^ 1);
  float results[STRIPS][2] = {};

  const Rows rows = visit_row_tile<TILE_ROWS>(tile.matrix(operands), tile.row_tile, [&](auto own, auto address) {
    Stream<decltype(own)> stream(tile, shared.ring, address);
    stage_input(operands.x + tile.input_offset(operands, 0), shared);
    UNROLL for (int turn = 0; turn < DEPTH; ++turn) copy_commit();
    stream.run([] { __syncwarp(); }, [](int, int) {}, [&](const auto& units, int, int turn) {
      const float* totals = shared.totals + first_run + 8 * DEPTH_WARPS * turn;
      u32 inputs[4][4];
      UNROLL for (int i = 0; i < 4; ++i) load_matrices(inputs[i], place == 2 * i ? x + 16 * DEPTH_WARPS * turn : zeros);
      UNROLL for (int i = 0; i < STRIPS; ++i) add_unit(results[i], units[i], inputs, totals);
    });
  });

  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    float result = results[i / 2][i % 2];
    UNROLL for (int step = 1; step < 4; step *= 2) result += __shfl_xor_sync(ALL_LANES, result, step);
    const int row = 16 * (STRIPS * row_warp() + i / 2) + lane_index() / 4 * 2 + i % 2;
    if (group == 0) shared.sums.parts[depth_warp()][0][row] = result;
  }
  __syncthreads();
  if (threadIdx.x >= TILE_ROWS) return;
  float squares = 0;
  UNROLL for (int warp = 0; warp < (NORM ? WARPS : 0); ++warp) squares += shared.squares[warp];
  finish(operands, tile, rows, shared.sums, NORM ? rsqrtf(squares / K + operands.eps) : 1);
}
