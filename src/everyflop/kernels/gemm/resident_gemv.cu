// One token times a matrix that fits in the chip's registers. All of it is loaded while the kernels before this one
// run, so little is left to do once the input exists.
//
// `zero` is always 0, which the compiler cannot know, so it can make one load depend on another.
#include "row_dots.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = K / 8, STEPS = ceil_div(CHUNKS, THREADS);

using Dots = RowDots<ROWS, WARPS>;

KERNEL(THREADS, 1)
resident_gemv(const Chunk* x, const Chunk* matrix, const Chunk* norm_weights, float eps, const u16* bias, void* out,
              u32 zero) {
  const auto inside = [](int step) { return CHUNKS % THREADS == 0 || step * THREADS + threadIdx.x < CHUNKS; };
  const Chunk* rows = matrix + i64(blockIdx.x) * ROWS * CHUNKS + threadIdx.x;
  const int own_row = blockIdx.x * ROWS + Dots::own_row();
  const u16 own_bias = bias ? bias[own_row] : 0;
  Chunk weights[STEPS][ROWS] = {}, factors[STEPS] = {}, inputs[STEPS] = {};
  if (PACE) release_dependents();
  UNROLL for (int step = 0; step < STEPS; ++step) {
    if (!inside(step)) continue;
    if (NORM) factors[step] = load_fresh(norm_weights + step * THREADS + threadIdx.x);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      // A load waits for the one PACE before it. A long queue would hold up the few loads of the kernel that runs.
      const int earlier = step * ROWS + row - PACE;
      const u32 nothing = PACE && earlier >= 0 ? weights[earlier / ROWS][earlier % ROWS].pairs[0] & zero : 0;
      weights[step][row] = load_once(rows + nothing + row * CHUNKS + step * THREADS);
    }
  }
  await_inputs();

  UNROLL for (int step = 0; step < STEPS; ++step) {
    if (inside(step)) inputs[step] = load_fresh(x + step * THREADS + threadIdx.x);
  }
  const u16 before = ACCUMULATE && warp_index() == 0 ? static_cast<const u16*>(out)[own_row] : 0;
  Dots dots;
  UNROLL for (int step = 0; step < STEPS; ++step) {
    NORM ? dots.add_normed(weights[step], inputs[step], factors[step]) : dots.add(weights[step], inputs[step]);
  }
  dots.share<NORM>();
  if (warp_index() > 0) return;

  const float sum = NORM ? Dots::normed_total(K, eps) : Dots::total(Dots::own_row());
  const float result = sum + from_half(own_bias) + from_half(before);
  if (lane_index() % Dots::LANES) return;
  if (WIDE_OUT) static_cast<float*>(out)[own_row] = result;
  else static_cast<u16*>(out)[own_row] = pack_halves(result, 0);
}
