// Several tokens times a GGUF matrix. Both pass through a ring of buffers in shared memory. Weights are unpacked and
// scaled in registers, and are the tensor cores' left operand.
#include "gguf_tile.cuh"

constexpr int TOKEN_TILES = TOKENS / 8, STAGE_CHUNKS = 16 * DEPTH_WARPS;
constexpr int TOKENS_PER_COPY = THREADS / STAGE_CHUNKS, COPIES = ceil_div(TOKENS, TOKENS_PER_COPY);

using Stage = Chunk[TOKENS][STAGE_CHUNKS];

union Shared {
  struct {
    Stage inputs[STAGES];
    Ring weights;
  } ring;
  Sums sums;
};

// The same chunk of eight tokens is read at once, and this puts those in different banks.
DEVICE int place_of(int token, int chunk) { return chunk ^ token % 8; }

struct Inputs {
  const Chunk* x;
  const Tile& tile;
  u32 offsets[COPIES];

  DEVICE static int token_of(int copy) { return copy * TOKENS_PER_COPY + threadIdx.x / STAGE_CHUNKS; }

  DEVICE Inputs(const Operands& operands, const Tile& tile) : x(operands.x), tile(tile) {
    UNROLL for (int i = 0; i < COPIES; ++i) offsets[i] = tile.input_offset(operands, min(token_of(i), tile.tokens - 1));
  }

  DEVICE void fetch(Stage& stage, int turn) const {
    const int own = threadIdx.x % STAGE_CHUNKS, chunk = 16 * tile.first_unit(turn) + own;
    UNROLL for (int i = 0; i < COPIES; ++i) {
      const int token = token_of(i);
      if (TOKENS % TOKENS_PER_COPY && token >= TOKENS) break;
      const bool inside = token < tile.tokens && chunk < K / 8;
      copy_async(&stage[token][place_of(token, own)], x + (offsets[i] + min(chunk, K / 8 - 1)), inside);
    }
  }
};

template <class Own>
DEVICE void add_units(float (&sums)[STRIPS][TOKEN_TILES][4], const Own (&units)[STRIPS], const Stage& stage) {
  Unpacker<Own> unpackers[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) unpackers[strip].start(units[strip]);
  const int token = lane_index() % 8, first_chunk = 16 * depth_warp() + lane_index() / 8;
  UNROLL for (int group = 0; group < 4; ++group) {
    u32 inputs[TOKEN_TILES][4];
    UNROLL for (int i = 0; i < TOKEN_TILES; ++i) {
      load_matrices(inputs[i], &stage[8 * i + token][place_of(token, first_chunk + 4 * group)]);
    }
    UNROLL for (int step = 0; step < 2 * STRIPS; ++step) {
      const int half = step / STRIPS, strip = step % STRIPS;
      u32 operands[4];
      unpackers[strip].unpack(operands, 2 * group + half);
      UNROLL for (int i = 0; i < TOKEN_TILES; ++i) {
        mma_16x8x16(sums[strip][i], operands, inputs[i][2 * half], inputs[i][2 * half + 1]);
      }
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) gguf_gemm(const Operands operands) {
  const Tile tile = Tile::of_block(operands);
  if (tile.tokens <= 0) return;
  Shared& shared = dynamic_shared<Shared>();
  float sums[STRIPS][TOKEN_TILES][4] = {}, gain;

  const Rows rows = visit_row_tile<TILE_ROWS>(tile.matrix(operands), tile.row_tile, [&](auto own, auto address) {
    Stream<decltype(own)> stream(tile, shared.ring.weights, address);
    gain = Unpacker<decltype(own)>::GAIN;
    const Inputs inputs(operands, tile);
    const auto fetch = [&](int stage, int turn) { inputs.fetch(shared.ring.inputs[stage], turn); };
    UNROLL for (int turn = 0; turn < DEPTH; ++turn) fetch(turn, turn), copy_commit();
    stream.run([] { __syncthreads(); }, fetch, [&](const auto& units, int stage, int) {
      add_units(sums, units, shared.ring.inputs[stage]);
    });
  });

  __syncthreads();
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    UNROLL for (int i = 0; i < 4 * TOKEN_TILES; ++i) {
      const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      const int row = 16 * (row_warp() * STRIPS + strip) + lane_index() / 4 * 2 + i % 4 / 2;
      shared.sums.parts[depth_warp()][token][row] = sums[strip][i / 4][i % 4];
    }
  }
  __syncthreads();
  finish(operands, tile, rows, shared.sums, gain);
}
