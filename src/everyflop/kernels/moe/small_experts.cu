// One token through small BF16 experts, in two kernels. A block loads all of its few rows at once.
//
// Such a layer takes memory about 20 microseconds, so what counts is that memory never rests: the second kernel's
// weights are on their way before the first one ends.
#include "expert_gate.cuh"
#include "row_dots.cuh"

struct Route {
  const float *logits, *expert_scales;
  const int *kv_slots, *places;
  float scale;
};

// The first kernel has waited for the logits, and reads them through L1: its blocks would queue for their lines in L2.
DEVICE float logit_of(const Route& route, int expert) {
  return GATE ? route.logits[expert] : load_from_l2(route.logits + expert);
}

// One warp goes through the experts in the order of routing.py, for a plain softmax.
struct Ranking {
  static constexpr int HELD = ceil_div(EXPERTS, 32);
  float logits[HELD];
  u32 keys[HELD], key = 0;

  DEVICE Ranking(const Route& route) {
    UNROLL for (int i = 0; i < HELD; ++i) logits[i] = logit_of(route, min(32 * i + lane_index(), EXPERTS - 1));
    UNROLL for (int i = 0; i < HELD; ++i) {
      const u32 bits = __float_as_uint(logits[i]), index = 32 * i + lane_index();
      const u32 ordered = bits ^ (int(bits) >> 31 | 0x80000000);
      keys[i] = index < EXPERTS ? ordered & ~INDEX_BITS | INDEX_BITS - index : 0;
    }
  }

  // Larger keys than the last wrap around, and so become the smallest.
  DEVICE int next() {
    u32 best = 0;
    UNROLL for (int i = 0; i < HELD; ++i) best = max(best, keys[i] - key);
    key += __reduce_max_sync(ALL_LANES, best);
    return ~key & INDEX_BITS;
  }

  // Of the last choice.
  DEVICE u32 logit_bits() const {
    u32 bits = 0;
    UNROLL for (int i = 0; i < HELD; ++i) bits |= keys[i] == key ? __float_as_uint(logits[i]) : 0;
    return __reduce_max_sync(ALL_LANES, bits);
  }

  // The softmax of a logit, once all choices are made.
  DEVICE float score(float logit, float largest) const {
    float sum = 0;
    UNROLL for (int i = 0; i < HELD; ++i) {
      const bool counts = 32 * i + lane_index() < EXPERTS && (!RENORMALIZE || keys[i] >= key);
      if (counts) sum += fast_exp2((logits[i] - largest) * 1.442695041f);
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return __fdividef(fast_exp2((logit - largest) * 1.442695041f), sum);
  }
};

// Where an expert's matrices are, or -1 if it is another rank's, or if the token is padding.
DEVICE int place_of(const Route& route, int expert, int kv_slot) {
  const int own = expert - FIRST;
  return kv_slot < 0 || own < 0 || own >= OWNED ? -1 : route.places ? route.places[own] : own;
}

#if GATE
KERNEL(32 * WARPS, 1)
small_gate_up(const Chunk* x, const Chunk* norm_weights, float eps, const Route route, const Chunk* matrices,
              const u16* bias, float limit, float steepness, u16* out) {
  using Dots = RowDots<ROWS, WARPS>;
  constexpr int THREADS = 32 * WARPS, CHUNKS = K / 8, STEPS = ceil_div(CHUNKS, THREADS);
  const auto inside = [](int step) { return CHUNKS % THREADS == 0 || step * THREADS + threadIdx.x < CHUNKS; };
  const int index = blockIdx.x / (N / ROWS), first_row = blockIdx.x % (N / ROWS) * ROWS;
  // In this order, so that the next kernel may read the logits as soon as it starts.
  await_previous();
  release_dependents();
  const int kv_slot = *route.kv_slots;
  Ranking ranking(route);
  _Pragma("unroll 1") for (int i = 0; i < index; ++i) ranking.next();
  const int place = place_of(route, ranking.next(), kv_slot);
  if (place < 0) return;

  const Chunk* rows = matrices + (i64(place) * N + first_row) * CHUNKS + threadIdx.x;
  Chunk weights[STEPS][ROWS] = {}, factors[STEPS] = {}, inputs[STEPS] = {};
  UNROLL for (int step = 0; step < STEPS; ++step) {
    if (!inside(step)) continue;
    inputs[step] = load_fresh(x + step * THREADS + threadIdx.x);
    factors[step] = load_fresh(norm_weights + step * THREADS + threadIdx.x);
  }
  UNROLL for (int i = 0; i < STEPS * ROWS; ++i) {
    if (inside(i / ROWS)) weights[i / ROWS][i % ROWS] = load_once(rows + i % ROWS * CHUNKS + i / ROWS * THREADS);
  }
  const u16 own_bias = bias ? bias[i64(place) * N + first_row + Dots::own_row()] : 0;
  Dots dots;
  UNROLL for (int step = 0; step < STEPS; ++step) dots.add_normed(weights[step], inputs[step], factors[step]);
  dots.share<true>();
  if (warp_index() > 0) return;

  const float gate = Dots::normed_total(K, eps) + from_half(own_bias);
  const float up = __shfl_xor_sync(ALL_LANES, gate, Dots::LANES);
  if (lane_index() % (2 * Dots::LANES)) return;
  out[(index * N + first_row + Dots::own_row()) / 2] = pack_halves(gated(gate, up, limit, steepness), 0);
}

#else
// Behind the dot products' share of the memory.
struct Choices {
  RowDots<ROWS, TOP_K>::Shared dots;
  int places[TOP_K];
  float weights[TOP_K];

  // Lane i has choice i.
  DEVICE void make(const Route& route) {
    const int kv_slot = __float_as_uint(load_from_l2(reinterpret_cast<const float*>(route.kv_slots)));
    Ranking ranking(route);
    int expert = 0;
    u32 bits = 0;
    UNROLL for (int i = 0; i < TOP_K; ++i) {
      const int chosen = ranking.next();
      const u32 logit = ranking.logit_bits();
      if (lane_index() >= i) expert = chosen, bits = logit;
    }
    if (lane_index() < TOP_K) places[lane_index()] = place_of(route, expert, kv_slot);
    const float logit = __uint_as_float(bits), factor = route.expert_scales ? route.expert_scales[expert] : 1;
    const float weight = ranking.score(logit, __shfl_sync(ALL_LANES, logit, 0)) * factor * route.scale;
    if (lane_index() < TOP_K) weights[lane_index()] = weight;
  }
};

// A warp has one expert. The block adds them up, with the shared expert and what `out` holds.
KERNEL(32 * TOP_K, 16 / TOP_K)
small_down(const Chunk* x, const Route route, const Chunk* matrices, const u16* bias, const u16* shared_expert,
           const u16* shared_gate, u16* out) {
  using Dots = RowDots<ROWS, TOP_K>;
  constexpr int CHUNKS = K / 8, STEPS = ceil_div(CHUNKS, 32);
  const int index = warp_index(), first_row = blockIdx.x * ROWS, own_row = first_row + Dots::own_row();
  Choices& choices = dynamic_shared<Choices>();
  if (index == 0) choices.make(route);
  __syncthreads();
  const int place = choices.places[index];
  const auto inside = [=](int step) { return place >= 0 && (CHUNKS % 32 == 0 || 32 * step + lane_index() < CHUNKS); };
  const Chunk* rows = matrices + (i64(place) * N + first_row) * CHUNKS + lane_index();
  Chunk weights[STEPS][ROWS] = {};
  UNROLL for (int step = 0; step < STEPS; ++step) {
    if (!inside(step)) continue;
    UNROLL for (int row = 0; row < ROWS; ++row) weights[step][row] = load_once(rows + row * CHUNKS + 32 * step);
  }
  release_dependents();
  Dots dots;
  UNROLL for (int row = 0; row < ROWS; ++row) {
    // The first lane's sums are on the diagonal.
    if (!BIAS || place < 0 || lane_index() > 0) continue;
    dots.sums[row / 2][row % 2 * 2] = from_half(bias[i64(place) * N + first_row + row]);
  }
  await_previous();

  Chunk inputs[STEPS];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    inputs[step] = inside(step) ? load_fresh(x + index * CHUNKS + 32 * step + lane_index()) : Chunk{};
  }
  float others = 0;
  if (index == 0) {
    if (shared_expert) others = from_half(shared_expert[own_row]);
    if (shared_gate) others = __fdividef(others, 1 + fast_exp2(-1.442695041f * from_half(*shared_gate)));
  }
  const u16 before = ACCUMULATE && index == 0 ? out[own_row] : 0;
  UNROLL for (int step = 0; step < STEPS; ++step) dots.add(weights[step], inputs[step]);
  dots.share<false>(place >= 0 ? choices.weights[index] : 0);
  if (index > 0) return;
  const float result = Dots::total(Dots::own_row()) + others + from_half(before);
  if (lane_index() % Dots::LANES == 0) out[own_row] = pack_halves(result, 0);
}
#endif
