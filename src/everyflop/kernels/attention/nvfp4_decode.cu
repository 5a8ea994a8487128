// Attention's short tiles over an NVFP4 cache (nvfp4_pages.py has the layout). A block takes one tile and one KV head.
//
// Memory delivers a value about every five instruction slots, so codes become float16 operands by bit operations alone.
// Keys and values are the left operands, and up to 8 rows of queries the right one, so no tensor-core work is padding.
// Each warp takes every WARPS-th unit of keys through a ring of its own, and meets the others only at the end.
#include "half_pairs.cuh"

constexpr int ROWS = 16, THREADS = 32 * WARPS;
constexpr int UNIT = PAGE_SIZE < 32 ? PAGE_SIZE : 32, STEPS = UNIT / 16;
constexpr int CODE_BYTES = HEAD_DIM / 2, SCALE_BYTES = HEAD_DIM / 16;
// The words of codes that a lane has of one key, and of one value.
constexpr int KEY_WORDS = HEAD_DIM / 32, VALUE_WORDS = HEAD_DIM / 64;
// Weights are 2^10 at the peak, which keeps the many small ones of a long context within float16's normal range.
constexpr float HEADROOM = 10, NOTHING = -1e30f, LOG2_E = 1.4426950408889634f;

struct Tile {
  int table_row, first_token, count, first_position, split, splits, first_key, unused;
};

struct alignas(16) Unit {
  u8 codes[2][UNIT * CODE_BYTES], scales[2][UNIT * SCALE_BYTES];
};

struct alignas(16) Result {
  float sums[ROWS][HEAD_DIM + 4], peaks[ROWS], totals[ROWS];
};

struct Shared {
  union {
    Unit ring[STAGES];
    Result result;
  } warps[WARPS];
  // In the order of the lanes' words of a key.
  Chunk queries[ROWS / 8][KEY_WORDS][32];
  int is_last;
};

template <int COUNT>
struct alignas(COUNT < 4 ? 4 * COUNT : 16) Words {
  u32 at[COUNT];
};

struct alignas(16) Floats {
  float at[4];
};

// Pair i is nibbles i and i + 4, as 2^-14 times their values.
DEVICE Chunk widen_codes(u32 word) {
  constexpr u32 SIGNS = 0x80808080, UPPER = both_halves(0x8e00);
  const u32 low = select_bits(SIGNS, word << 4, word << 1), high = select_bits(SIGNS, word, word >> 3);
  return {low << 8 & UPPER, high << 8 & UPPER, low & UPPER, high & UPPER};
}

// From E4M3 in the low byte of each half, to 2^7 times it. With no sign bit, even an unwritten byte is finite.
DEVICE u32 widen_scales(u32 bytes) { return multiply_pairs(bytes << 7 & both_halves(0x3f80), two_to_the(15)); }

// Lanes read the values of every second key at once. This puts those in different banks.
DEVICE int value_place(int byte) { return byte ^ byte / (2 * CODE_BYTES) % 4 * 32; }

DEVICE void fetch(Unit& unit, const u8* keys, const u8* values, i64 share, int first_key) {
  const int lane = lane_index(), token = u32(first_key) % PAGE_SIZE;
  const i64 codes = share + token * CODE_BYTES + 16 * lane;
  UNROLL for (int byte = 0; byte < UNIT * CODE_BYTES; byte += 512) {
    copy_async_once(unit.codes[0] + byte + 16 * lane, keys + codes + byte, true);
    copy_async_once(unit.codes[1] + value_place(byte + 16 * lane), values + codes + byte, true);
  }
  constexpr int CHUNKS = UNIT * SCALE_BYTES / 16;
  UNROLL for (int first = 0; first < 2 * CHUNKS; first += 32) {
    const int chunk = first + lane;
    const i64 scales = share + PAGE_SIZE * CODE_BYTES + token * SCALE_BYTES + chunk % CHUNKS * 16;
    const u8* source = (chunk < CHUNKS ? keys : values) + scales;
    if (chunk < 2 * CHUNKS) copy_async_once(unit.scales[0] + 16 * chunk, source, true);
  }
}

DEVICE int oldest_key(int position) {
  return WINDOW == 0 ? 0 : CHUNKED ? position - position % max(WINDOW, 1) : max(position - WINDOW + 1, 0);
}

// A warp's online softmax for SETS sets of 8 rows. A lane has rows 2 (lane % 4) and the next of each set.
template <int SETS>
struct Softmax {
  // Element i is of the lane's row i % 2. For a score it is of key lane / 4 + i / 2 * 8 of its step.
  using Scores = float[SETS][STEPS][4];
  float sums[SETS][4 * VALUE_WORDS][4] = {}, totals[SETS][2] = {}, peaks[SETS][2];

  DEVICE Softmax() {
    UNROLL for (int set = 0; set < SETS; ++set) peaks[set][0] = peaks[set][1] = NOTHING;
  }

  DEVICE static int row_of(int set, int i) { return 8 * set + lane_index() % 4 * 2 + i % 2; }

  DEVICE static void score(Scores& scores, const Unit& unit, const Shared& shared) {
    constexpr int AT_ONCE = KEY_WORDS < 4 ? KEY_WORDS : 4;
    const int lane = lane_index();
    UNROLL for (int first = 0; first < KEY_WORDS; first += AT_ONCE) {
      Words<AT_ONCE> codes[2 * STEPS];
      u32 scales[2 * STEPS];
      UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
        const int word = (32 * i + lane) * KEY_WORDS + first;
        codes[i] = *reinterpret_cast<const Words<AT_ONCE>*>(unit.codes[0] + 4 * word);
        const u8* bytes = unit.scales[0] + word / 2;
        scales[i] = widen_scales(AT_ONCE == 2 ? *bytes : __byte_perm(*reinterpret_cast<const u16*>(bytes), 0, 0x4140));
      }
      UNROLL for (int word = 0; word < AT_ONCE; ++word) {
        Chunk queries[SETS];
        UNROLL for (int set = 0; set < SETS; ++set) queries[set] = shared.queries[set][first + word][lane];
        UNROLL for (int step = 0; step < STEPS; ++step) {
          u32 keys[2][4];
          UNROLL for (int half = 0; half < 2; ++half) {
            const Chunk tiny = widen_codes(codes[2 * step + half].at[word]);
            const u32 scale = scales[2 * step + half];
            UNROLL for (int i = 0; i < 4; ++i) {
              keys[i / 2][i % 2 * 2 + half] = word < 2 ? multiply_add_by_half<0>(tiny.pairs[i], scale, MINUS_ZEROS)
                                                       : multiply_add_by_half<1>(tiny.pairs[i], scale, MINUS_ZEROS);
            }
          }
          UNROLL for (int i = 0; i < 2 * SETS; ++i) {
            const u32* query = queries[i / 2].pairs + i % 2 * 2;
            mma_16x8x16(scores[i / 2][step], keys[i % 2], query[0], query[1]);
          }
        }
      }
    }
  }

  DEVICE static void hide(Scores& scores, const Tile& tile, int first_key) {
    UNROLL for (int set = 0; set < SETS; ++set) {
      UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
        const int position = tile.first_position + min(row_of(set, i) / GROUP, tile.count - 1);
        const int key = first_key + i / 2 * 8 + lane_index() / 4;
        if (key > position || key < oldest_key(position)) scores[set][i / 4][i % 4] = 2 * NOTHING;
      }
    }
  }

  // A row whose peak stands is multiplied by exactly 1, so its result does not depend on the tile's other rows.
  DEVICE void follow_peaks(const Scores& scores) {
    float highest[SETS][2];
    bool rises = false;
    UNROLL for (int set = 0; set < SETS; ++set) {
      UNROLL for (int row = 0; row < 2; ++row) {
        highest[set][row] = peaks[set][row];
        UNROLL for (int i = row; i < 4 * STEPS; i += 2) {
          highest[set][row] = fmaxf(highest[set][row], scores[set][i / 4][i % 4]);
        }
        rises |= highest[set][row] > peaks[set][row];
      }
    }
    if (!__any_sync(ALL_LANES, rises)) return;
    UNROLL for (int set = 0; set < SETS; ++set) {
      UNROLL for (int row = 0; row < 2; ++row) {
        float peak = highest[set][row];
        UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
        const float decay = fast_exp2(peaks[set][row] - peak);
        peaks[set][row] = peak, totals[set][row] *= decay;
        UNROLL for (auto& sum : sums[set]) sum[row] *= decay, sum[row + 2] *= decay;
      }
    }
  }

  // A lane has channels of a value that follow each other, HEAD_DIM / 8 of them, from the (lane / 4)-th such run.
  DEVICE void add_values(const Scores& scores, const Unit& unit) {
    const int run = lane_index() / 4;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      u32 weights[SETS][2];
      Words<VALUE_WORDS> codes[2][2];
      u32 scales[2][(VALUE_WORDS + 1) / 2];
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int set = 0; set < SETS; ++set) {
          float pair[2];
          UNROLL for (int row = 0; row < 2; ++row) {
            pair[row] = fast_exp2(scores[set][step][2 * half + row] - (peaks[set][row] - HEADROOM));
            totals[set][row] += pair[row];
          }
          weights[set][half] = transpose_matrix(pack_halves(pair[0], pair[1]));
        }
        const int key = 16 * step + 8 * half + lane_index() % 4 * 2;
        UNROLL for (int next = 0; next < 2; ++next) {
          const int byte = value_place((key + next) * CODE_BYTES + 4 * VALUE_WORDS * run);
          codes[half][next] = *reinterpret_cast<const Words<VALUE_WORDS>*>(unit.codes[1] + byte);
        }
        UNROLL for (int word = 0; word < VALUE_WORDS; word += 2) {
          const u8* bytes = unit.scales[1] + key * SCALE_BYTES + (VALUE_WORDS * run + word) / 2;
          scales[half][word / 2] = widen_scales(bytes[0] + (bytes[SCALE_BYTES] << 16));
        }
      }
      UNROLL for (int word = 0; word < VALUE_WORDS; ++word) {
        u32 values[4][4];
        UNROLL for (int part = 0; part < 4; ++part) {
          // An operand pairs two keys, so each half of the word comes from one: the even channels, or the odd.
          const auto& both = codes[part / 2];
          const Chunk tiny = widen_codes(__byte_perm(both[0].at[word], both[1].at[word], part % 2 ? 0x7632 : 0x5410));
          UNROLL for (int i = 0; i < 4; ++i) values[i][part] = multiply_pairs(tiny.pairs[i], scales[part / 2][word / 2]);
        }
        UNROLL for (int i = 0; i < 4 * SETS; ++i) {
          mma_16x8x16(sums[i / 4][4 * word + i % 4], values[i % 4], weights[i / 4][0], weights[i / 4][1]);
        }
      }
    }
  }

  DEVICE void write(Result& result) {
    const int run = lane_index() / 4;
    UNROLL for (int i = 0; i < 2 * SETS; ++i) {
      const int set = i / 2, row = row_of(set, i);
      float total = totals[set][i % 2];
      UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) total += __shfl_xor_sync(ALL_LANES, total, lanes);
      if (run == 0) result.peaks[row] = peaks[set][i % 2] - HEADROOM, result.totals[row] = total;
      UNROLL for (int pair = 0; pair < 4 * VALUE_WORDS; pair += 2) {
        const float *first = sums[set][pair] + i % 2, *second = sums[set][pair + 1] + i % 2;
        *reinterpret_cast<Floats*>(&result.sums[row][HEAD_DIM / 8 * run + 2 * pair]) = {
            first[0], first[2], second[0], second[2]};
      }
    }
  }
};

// Four channels of a weighted mean of means. The weights are powers of two, of any size.
struct Merge {
  Floats sums = {};
  float peak = NOTHING, total = 0;

  DEVICE void add(Floats part, float part_peak, float part_total) {
    const float new_peak = fmaxf(peak, part_peak);
    const float decay = fast_exp2(peak - new_peak), weight = fast_exp2(part_peak - new_peak);
    UNROLL for (int i = 0; i < 4; ++i) sums.at[i] = fmaf(part.at[i], weight, sums.at[i] * decay);
    total = fmaf(part_total, weight, total * decay), peak = new_peak;
  }

  DEVICE float log_total() const { return peak + __log2f(total); }

  DEVICE Floats mean(float factor) const {
    factor = total > 0 ? __fdividef(factor, total) : 0;
    return {sums.at[0] * factor, sums.at[1] * factor, sums.at[2] * factor, sums.at[3] * factor};
  }
};

// `place` counts channels, over all tokens and heads.
DEVICE void store(u16* out, float* log_totals, i64 place, const Merge& merge, float factor) {
  if (log_totals && place % HEAD_DIM == 0) log_totals[place / HEAD_DIM] = merge.log_total();
  const Floats result = merge.mean(factor);
  Words<2> pairs;
  UNROLL for (int i = 0; i < 2; ++i) {
    const float low = result.at[2 * i], high = result.at[2 * i + 1];
    pairs.at[i] = BFLOAT16_QUERIES ? to_bf16(low) | u32(to_bf16(high)) << 16 : pack_halves(low, high);
  }
  *reinterpret_cast<Words<2>*>(out + place) = pairs;
}

// The queries of a KV head may be cut into PARTS of GROUP each. HEADS counts those. `scale` and `cap` are for exp2.
KERNEL(THREADS, BLOCKS_PER_SM)
nvfp4_decode(const u16* queries, const u8* keys, const u8* values, u16* out, const int* page_table, int table_stride,
             const Tile* tiles, Floats* partials, float* log_totals, u32* counters, const float* sinks,
             float* out_log_totals, float scale, float cap, float value_scale) {
  Shared& shared = dynamic_shared<Shared>();
  const Tile tile = tiles[blockIdx.x / HEADS];
  if (tile.count == 0) {
    // One block must wait even so: this kernel's end is what tells the next one that all before it have ended.
    if (blockIdx.x == 0) await_inputs();
    return;
  }
  const int head = blockIdx.x % HEADS, warp = warp_index(), rows = tile.count * GROUP;
  const auto place_of = [&](int row) {
    return ((i64(tile.first_token + row / GROUP) * HEADS + head) * GROUP + row % GROUP) * HEAD_DIM;
  };

  const int last_position = tile.first_position + tile.count - 1;
  int begin = (out_log_totals ? tile.first_key : oldest_key(tile.first_position)) / UNIT;
  int end = ceil_div(last_position + 1, UNIT);
  const int share = ceil_div(end - begin, tile.splits);
  begin += tile.split * share, end = min(end, begin + share);
  // A unit always goes to the same warp, so that sums run in one order wherever the tile begins.
  begin += u32(warp - begin) % WARPS;
  const int* pages = page_table + i64(tile.table_row) * table_stride;
  const auto page_of = [&](int unit) { return unit < end ? pages[u32(unit) / (PAGE_SIZE / UNIT)] : 0; };
  const auto fetch_unit = [&](int stage, int unit, int page) {
    const i64 share = i64(page) * PAGE_STRIDE + head / PARTS * PAGE_SIZE * (CODE_BYTES + SCALE_BYTES);
    if (unit < end) fetch(shared.warps[warp].ring[stage], keys, values, share, unit * UNIT);
    copy_commit();
  };
  int first_pages[STAGES];
  UNROLL for (int stage = 0; stage < STAGES; ++stage) first_pages[stage] = page_of(begin + stage * WARPS);
  await_inputs();

  UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) fetch_unit(stage, begin + stage * WARPS, first_pages[stage]);
  for (int index = threadIdx.x; index < ROWS * HEAD_DIM / 8; index += THREADS) {
    const int row = index / (HEAD_DIM / 8), word = index % (HEAD_DIM / 8);
    Chunk chunk = {};
    if (row < rows) chunk = load_fresh(reinterpret_cast<const Chunk*>(queries + place_of(row)) + word);
    UNROLL for (int i = 0; i < 4 * BFLOAT16_QUERIES; ++i) {
      chunk.pairs[i] = pack_halves(to_float(chunk[2 * i]), to_float(chunk[2 * i + 1]));
    }
    shared.queries[row / 8][word % KEY_WORDS][row % 8 * 4 + word / KEY_WORDS] = chunk;
  }
  __syncthreads();

  const auto attend = [&](auto softmax) {
    const int seen_by_all = oldest_key(last_position);
    int page = first_pages[STAGES - 1], stage = 0;
    _Pragma("unroll 1") for (int unit = begin; unit < end; unit += WARPS) {
      // The stage that is filled here was read in the last turn.
      __syncwarp();
      fetch_unit(stage ? stage - 1 : STAGES - 1, unit + (STAGES - 1) * WARPS, page);
      page = page_of(unit + STAGES * WARPS);
      copy_wait<STAGES - 1>();
      __syncwarp();

      const Unit& loaded = shared.warps[warp].ring[stage];
      typename decltype(softmax)::Scores scores = {};
      softmax.score(scores, loaded, shared);
      UNROLL for (auto& set : scores) {
        UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
          float& score = set[i / 4][i % 4];
          score *= scale;
          // tanh(z) is 1 - 2 / (exp(2 z) + 1).
          if (CAPPED) score = cap - __fdividef(2 * cap, fast_exp2(fminf(score * (2 * LOG2_E / cap), 64)) + 1);
        }
      }
      const int first_key = unit * UNIT;
      if (first_key < seen_by_all || first_key + UNIT - 1 > tile.first_position) softmax.hide(scores, tile, first_key);
      softmax.follow_peaks(scores);
      softmax.add_values(scores, loaded);
      stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    __syncwarp();
    softmax.write(shared.warps[warp].result);
  };
  if (GROUP <= 8 && rows <= 8) {
    attend(Softmax<1>());
  } else {
    attend(Softmax<2>());
  }
  __syncthreads();

  constexpr int QUADS = HEAD_DIM / 4;
  for (int index = threadIdx.x; index < rows * QUADS; index += THREADS) {
    const int row = index / QUADS, channel = index % QUADS * 4;
    Merge merge;
    if (sinks && tile.split == 0) merge.add({}, sinks[head * GROUP + row % GROUP] * LOG2_E, 1);
    UNROLL for (const auto& each : shared.warps) {
      const Result& result = each.result;
      merge.add(*reinterpret_cast<const Floats*>(&result.sums[row][channel]), result.peaks[row], result.totals[row]);
    }
    if (tile.splits == 1) {
      store(out, out_log_totals, place_of(row) + channel, merge, value_scale);
    } else {
      partials[blockIdx.x * ROWS * QUADS + index] = merge.mean(value_scale);
      if (channel == 0) log_totals[blockIdx.x * ROWS + row] = merge.log_total();
    }
  }
  if (tile.splits == 1) return;

  const int first_block = blockIdx.x - tile.split * HEADS;
  __syncthreads();
  if (threadIdx.x == 0) shared.is_last = count_arrival(counters + first_block, tile.splits) == tile.splits - 1;
  __syncthreads();
  if (!shared.is_last) return;
  for (int index = threadIdx.x; index < rows * QUADS; index += THREADS) {
    constexpr int AT_ONCE = 8;
    Merge merge;
    for (int first = 0; first < tile.splits; first += AT_ONCE) {
      Chunk parts[AT_ONCE];
      float logs[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const int block = first_block + min(first + i, tile.splits - 1) * HEADS;
        parts[i] = load_from_l2(reinterpret_cast<const Chunk*>(partials) + block * ROWS * QUADS + index);
        logs[i] = load_from_l2(log_totals + block * ROWS + index / QUADS);
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        Floats part;
        UNROLL for (int j = 0; j < 4; ++j) part.at[j] = __uint_as_float(parts[i].pairs[j]);
        if (first + i < tile.splits) merge.add(part, logs[i], 1);
      }
    }
    store(out, out_log_totals, place_of(index / QUADS) + index % QUADS * 4, merge, 1);
  }
}
