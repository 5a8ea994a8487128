// The frame of steps 13 and 14 and of the block-scaled GEMM: one block on each SM, working through many tiles.
// The blocks of a cluster take tiles above one another, so they share B.
#pragma once
#include "epilogue.cuh"

struct Shared {
  Stage stages[STAGES];
  Outbox<OUT_BUFFERS> outboxes[CONSUMER_WARPS];
  Ring<STAGES> ring;
};

// Factors for FP8 operands. A stride of 0 repeats one value.
struct Scales {
  const float* data;
  i64 row_stride, step_stride;
  int rows;

  // A row past the edge is never stored, so any value serves for it.
  DEVICE const float* row(int index) const { return data + min(index, rows - 1) * row_stride; }
};

template <class Visit>
DEVICE void for_my_tiles(int m, int n, Visit visit) {
  const int rows = ceil_div(m, TILE_M * CLUSTER), columns = ceil_div(n, TILE_N);
  for (int index = blockIdx.x / CLUSTER; index < rows * columns; index += gridDim.x / CLUSTER) {
    const Position tile = banded_order(index, rows, columns, BAND / CLUSTER);
    visit(Position{(tile.row * CLUSTER + cluster_rank()) * TILE_M, tile.column * TILE_N});
  }
}

// compute(consumer, sums, corner, steps) takes `steps` stages from the ring and leaves a tile's results in `sums`.
template <class Compute>
DEVICE void persistent_matmul(const TensorMap& a, const TensorMap& b, const TensorMap& c, int m, int n, int k,
                              Compute compute) {
  Shared& shared = dynamic_shared<Shared>();
  const int steps = ceil_div(k, TILE_K), warp = uniform_warp() - 4;
  if (threadIdx.x == 0) shared.ring.init();
  publish_barriers();
  await_inputs();

  if (warp < 0) {
    shrink_registers<40>();
    if (threadIdx.x != 0) return;
    Cursor cursor;
    for_my_tiles(m, n, [&](Position corner) {
      for (int step = 0; step < steps; ++step, cursor.advance()) {
        shared.stages[cursor.stage].load(a, b, corner, step, shared.ring.acquire(cursor, sizeof(Stage)));
      }
    });
    shared.ring.drain(cursor);
  } else {
    grow_registers<232>();
    Consumer consumer{shared.stages, shared.ring, warp};
    Sums sums;
    for_my_tiles(m, n, [&](Position corner) {
      compute(consumer, sums, corner, steps);
      finish_tile(shared.outboxes[warp], sums, c, {corner.row + 16 * warp, corner.column});
    });
    shared.outboxes[warp].flush();
  }
}
