// Up to four tokens times a striped matrix, with the norm fused. Each SM gets an equal run of strips, and each warp the
// same columns of all of them. So a warp keeps its inputs in registers, and fills a ring of its own with weights.
//
// A tensor core has room for 8 tokens. Here those places hold several slices of the input, and each slice of weights
// meets them all. Its sums have a register set of their own, in which only the places of its slice count.
#include "ptx_hopper.cuh"
#include "row_pair.cuh"
#include "striped_unit.cuh"

constexpr int UNITS = ceil_div(K, 128), OWN_UNITS = ceil_div(UNITS, WARPS), PIECES = ceil_div(OWN_UNITS, PIECE);
constexpr int SLICES_A_SET = 8 / TOKENS, SETS = OWN_UNITS * TOKENS;

struct Shared {
  Unit slots[WARPS][SLOTS][PIECE];
  alignas(8) float parts[STRIPS][WARPS][TOKENS][16];
  Barrier full[WARPS][SLOTS];
  float squares[WARPS][TOKENS];
};

// A warp's weights, piece by piece and strip by strip. The last warps may read some of their neighbours' units again.
struct Feed {
  const Unit* source;
  int pieces_left, piece = 0;

  DEVICE void fill(Unit* slot, Barrier& full) {
    if (pieces_left-- <= 0) return;
    const bool is_last = piece == PIECES - 1;
    const int bytes = (is_last ? OWN_UNITS - (PIECES - 1) * PIECE : PIECE) * sizeof(Unit);
    if (elect_one()) full.arrive_expecting(bytes), bulk_load_once(slot, source, bytes, full);
    source += is_last ? UNITS - (PIECES - 1) * PIECE : PIECE;
    piece = is_last ? 0 : piece + 1;
  }
};

// NORM is the bytes of one of the norm's weights.
struct NormWeights {
  u32 words[NORM == 4 ? 2 : 1];

  DEVICE void load(const void* weights, int pair) {
    load_words(words, static_cast<const u32*>(weights) + pair * (NORM / 2));
  }
  DEVICE float operator[](int i) const {
    return NORM == 4 ? __uint_as_float(words[i * (NORM / 4)]) : from_half(words[0] >> 16 * i);
  }
};

// Divides by this warp's share of the norm, which keeps float16 in range. The end puts the whole in its place.
DEVICE float normalise(u32 (&inputs)[SETS][2], const NormWeights (&weights)[SETS][2], float eps) {
  float squares = 0;
  UNROLL for (int i = 0; i < 4 * SETS; ++i) {
    const float value = from_half(inputs[i / 4][i / 2 % 2] >> i % 2 * 16);
    squares += value * value;
  }
  UNROLL for (int step = 1; step < 32; step *= 2) {
    if (step < 4 || step >= 4 * TOKENS) squares += __shfl_xor_sync(ALL_LANES, squares, step);
  }
  const float factor = squares > 0 ? rsqrtf(squares / K + eps) : 0;
  UNROLL for (int i = 0; i < 2 * SETS; ++i) {
    u32& pair = inputs[i / 2][i % 2];
    const NormWeights& weight = weights[i / 2][i % 2];
    pair = pack_halves(from_half(pair) * factor * weight[0], from_half(pair >> 16) * factor * weight[1]);
  }
  return squares;
}

// A lane holds places 2t and 2t + 1 of each set of sums.
DEVICE void pick_sums(float (&own)[4], const float (&sums)[SLICES_A_SET][4]) {
  const int t = lane_index() % 4;
  UNROLL for (int place = 0; place < 8; ++place) {
    UNROLL for (int row = 0; row < 2; ++row) {
      if (place / 2 == t) own[2 * row + place % 2] = sums[place / TOKENS][2 * row + place % 2];
    }
  }
}

DEVICE void store_sums(Shared& shared, int strip, int warp, const float (&own)[4]) {
  const int t = lane_index() % 4, row = lane_index() / 4 * 2;
  UNROLL for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
    float sum = TOKENS == 1 ? own[i] + own[i + 1] : own[i];
    UNROLL for (int step = TOKENS == 4 ? 2 : 1; step < 4; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    if (strip >= 0 && 2 * t < TOKENS) shared.parts[strip][warp][(2 * t + i % 2) % TOKENS][row + i / 2] = sum;
  }
}

KERNEL(32 * WARPS, BLOCKS_PER_SM)
striped_gemv(const u32* x, const Unit* matrix, const void* norm_weights, float eps, const Output out) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = __shfl_sync(ALL_LANES, warp_index(), 0), lane = lane_index();
  const int first_strip = blockIdx.x * (out.rows / 16) / gridDim.x;
  const int strips = (blockIdx.x + 1) * (out.rows / 16) / gridDim.x - first_strip;
  const int first_unit = min(warp * OWN_UNITS, UNITS - OWN_UNITS);

  // Weights do not depend on the previous kernel: memory stays busy while that one runs.
  if (lane < SLOTS) shared.full[warp][lane].init(1);
  fence_for_async();
  __syncwarp();
  Feed feed = {matrix + i64(first_strip) * UNITS + first_unit, strips * PIECES};
  _Pragma("unroll 1") for (int slot = 0; slot < SLOTS; ++slot) {
    feed.fill(shared.slots[warp][slot], shared.full[warp][slot]);
  }
  const auto pair_of = [=](int set, int half) {
    return 64 * first_unit + 8 * (set * SLICES_A_SET + lane / 4 / TOKENS) + 4 * half + lane % 4;
  };
  const auto counts = [=](int pair) {
    return K % (128 * WARPS) == 0 || (pair >= 64 * OWN_UNITS * warp && pair < K / 2);
  };
  NormWeights weights[SETS][2] = {};
  UNROLL for (int i = 0; i < (NORM ? 2 * SETS : 0); ++i) {
    if (counts(pair_of(i / 2, i % 2))) weights[i / 2][i % 2].load(norm_weights, pair_of(i / 2, i % 2));
  }
  RowPair rows;
  rows.load(out, 8 * first_strip + min(int(threadIdx.x), 8 * strips - 1));
  if (AHEAD && warp == 0 && elect_one()) {
    for (int strip = SLOTS / PIECES; strip < min(strips, SLOTS / PIECES + AHEAD); ++strip) {
      bulk_prefetch(matrix + i64(first_strip + strip) * UNITS, UNITS * sizeof(Unit));
    }
  }
  await_inputs();

  u32 inputs[SETS][2];
  x += min(lane / 4 % TOKENS, out.tokens - 1) * (K / 2);
  UNROLL for (int i = 0; i < 2 * SETS; ++i) {
    inputs[i / 2][i % 2] = counts(pair_of(i / 2, i % 2)) ? x[pair_of(i / 2, i % 2)] : 0;
  }
  Results before[TOKENS];
  UNROLL for (int token = 0; token < TOKENS; ++token) before[token] = rows.before(min(token, out.tokens - 1));
  if (NORM) {
    const float squares = normalise(inputs, weights, eps);
    if (lane % 4 == 0 && lane / 4 < TOKENS) shared.squares[warp][lane / 4] = squares;
  }

  int slot = 0, parity = 0;
  float own[4] = {};
  _Pragma("unroll 1") for (int strip = 0; strip < strips; ++strip) {
    float sums[SLICES_A_SET][4] = {};
    UNROLL for (int first = 0; first < OWN_UNITS; first += PIECE) {
      shared.full[warp][slot].wait(parity);
      // The strip before is stored only now, so that its shuffles' latency hides behind this one's work.
      if (first == 0) store_sums(shared, strip - 1, warp, own);
      UNROLL for (int unit = first; unit < min(first + PIECE, OWN_UNITS); ++unit) {
        Share share;
        share.load(shared.slots[warp][slot][unit - first]);
        UNROLL for (int slice = 0; slice < 8; ++slice) {
          u32 operands[4];
          share.unpack(operands, slice);
          const u32* set = inputs[unit * TOKENS + slice / SLICES_A_SET];
          mma_16x8x16(sums[slice % SLICES_A_SET], operands, set[0], set[1]);
        }
      }
      __syncwarp();
      feed.fill(shared.slots[warp][slot], shared.full[warp][slot]);
      if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
    pick_sums(own, sums);
  }
  store_sums(shared, strips - 1, warp, own);
  __syncthreads();

  if (threadIdx.x >= 8 * strips) return;
  UNROLL for (int token = 0; token < TOKENS; ++token) {
    float squares = 0, results[2] = {};
    UNROLL for (int from = 0; from < WARPS; ++from) {
      const float own = NORM ? shared.squares[from][token] : 0, mean = own / K + eps;
      const float size = !NORM ? 1 : own > 0 ? mean * rsqrtf(mean) : own;
      const float* part = shared.parts[threadIdx.x / 8][from][token] + threadIdx.x % 8 * 2;
      squares += own, results[0] += size * part[0], results[1] += size * part[1];
    }
    const float factor = NORM ? rsqrtf(squares / K + eps) : 1;
    if (token < out.tokens) rows.at(token) = rows.finish(results[0] * factor, results[1] * factor, before[token]);
  }
}
