// Rounds keys and values for block_scaled.cu. A block makes one tile of one head.
#include "nvfp4_tile.cuh"

struct Staging {
  float rows[TILE_KEYS][HEAD + 1];
  float means[HEAD], peaks[HEAD];
};

// Leaves the tile less its mean in `staged`, and returns the largest size in it.
DEVICE float stage(Staging& staged, const Rows& rows, int batch, int first_token, int head) {
  for (int i = threadIdx.x; i < TILE_KEYS * HEAD / 8; i += THREADS) {
    const int token = i / (HEAD / 8), chunk = i % (HEAD / 8);
    const Chunk loaded = rows.load(batch, first_token + token, head, chunk);
    UNROLL for (int j = 0; j < 8; ++j) staged.rows[token][8 * chunk + j] = channel_of(loaded, j);
  }
  __syncthreads();
  if (const int channel = threadIdx.x; channel < HEAD) {
    float sum = 0, peak = LEAST_PEAK;
    for (int token = 0; token < TILE_KEYS; ++token) sum += staged.rows[token][channel];
    const float mean = from_half(pack_halves(sum / TILE_KEYS, 0));
    for (int token = 0; token < TILE_KEYS; ++token) peak = fmaxf(peak, fabsf(staged.rows[token][channel] -= mean));
    staged.means[channel] = mean;
    staged.peaks[channel] = peak;
  }
  __syncthreads();
  float peak = 0;
  for (int channel = 0; channel < HEAD; ++channel) peak = fmaxf(peak, staged.peaks[channel]);
  return peak;
}

DEVICE void read_eight(float (&x)[8], const float* first, int stride = 1) {
  UNROLL for (int i = 0; i < 8; ++i) x[i] = first[i * stride];
}

// Rounds 16 values, `stride` apart, into one of the four blocks of an operand's row.
DEVICE void store_block(Operand& operand, int row, int block, const float* first, int stride, float gain) {
  float x[2][8];
  UNROLL for (int half = 0; half < 2; ++half) read_eight(x[half], first + 8 * half * stride, stride);
  const BlockScale scale(fmaxf(peak_of(x[0]), peak_of(x[1])), gain);
  operand.scales[row][block] = scale.byte;
  UNROLL for (int half = 0; half < 2; ++half) {
    operand.words[4 * row + block % 2 * 2 + half][block / 2] = scale.codes(x[half]);
  }
}

KERNEL(THREADS, 1) nvfp4_attention_tiles(Rows k, Rows v, Tile* tiles) {
  Staging& staged = dynamic_shared<Staging>();
  Tile& tile = tiles[blockIdx.x];
  const int count = ceil_div(k.tokens, TILE_KEYS), first_token = blockIdx.x % count * TILE_KEYS;
  const int head = blockIdx.x / count % k.heads, batch = blockIdx.x / count / k.heads;
  float x[8];

  const float key_peak = stage(staged, k, batch, first_token, head);
  for (int i = threadIdx.x; i < TILE_KEYS * HEAD / 16; i += THREADS) {
    // In this order, a lane's scores are of the keys that it must give to the next MMA: two runs of eight.
    const int key = i % TILE_KEYS, block = i / TILE_KEYS;
    Operand& operand = tile.keys[key / 32 * 4 + key % 8 / 2][block / 4];
    store_block(operand, key % 32 / 8 * 2 + key % 2, block % 4, &staged.rows[key][16 * block], 1, FULL_RANGE / key_peak);
  }
  for (int i = threadIdx.x; i < TILE_KEYS * HEAD / 8; i += THREADS) {
    const int key = i / 4 % TILE_KEYS, run = i / 4 / TILE_KEYS;
    read_eight(x, &staged.rows[key][32 * run + i % 4 * 8]);
    tile.wide_keys[key / 16][run][key / 8 % 2][i % 32] = chunk_of(x);
  }
  if (threadIdx.x < HEAD / 8) {
    read_eight(x, staged.means + 8 * threadIdx.x);
    tile.key_mean[threadIdx.x] = chunk_of(x);
  }
  __syncthreads();

  const float value_peak = stage(staged, v, batch, first_token, head);
  for (int i = threadIdx.x; i < TILE_KEYS * HEAD / 16; i += THREADS) {
    const int channel = i % HEAD, block = i / HEAD;
    const float* first = &staged.rows[16 * block][channel];
    store_block(tile.values[channel / 8], channel % 8, block, first, HEAD + 1, FULL_RANGE / value_peak);
  }
  if (threadIdx.x < HEAD) tile.value_mean[threadIdx.x] = staged.means[threadIdx.x];
  if (threadIdx.x == 0) {
    tile.key_step = key_peak / FULL_RANGE;
    tile.value_step = value_peak / FULL_RANGE;
  }
}
