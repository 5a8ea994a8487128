// Writes a GGUF matrix out in 16 bits, for a GEMM so large that this beats unpacking it for each tile. A warp has a unit.
// With LOOKUP it is an embedding, and only the row of each of `tokens` is written.
#include "gguf_unit.cuh"

constexpr int STRETCHES = ceil_div(UNITS, WARPS);

// The unit comes in here and its rows go out, so that a warp writes whole lines. The spare chunk spreads the banks.
struct Shared {
  Chunk row_pairs[WARPS][8][33];
};

KERNEL(32 * WARPS, 4) gguf_expand(const u8* matrix, Chunk* out, const int* tokens, float factor) {
  const int lane = lane_index(), index = blockIdx.x % STRETCHES * WARPS + warp_index();
  if (index >= UNITS) return;
  auto& staged = dynamic_shared<Shared>().row_pairs[warp_index()];
  const int place = blockIdx.x / STRETCHES, token = LOOKUP ? tokens[place] : 0;
  const Rows rows = visit_row_tile<16>(matrix, LOOKUP ? token / 16 : place, [&](auto unit, auto address) {
    using Own = decltype(unit);
    Own::fetch(staged[0], address(0), index);
    copy_commit();
    copy_wait<0>();
    __syncwarp();
    unit.read(staged[0]);
    __syncwarp();
    Scale scale;
    UNROLL for (int i = 0; i < 16; ++i) {
      const int row = i / 8, slice = i % 8;
      if (slice % 2 < Own::SCALES) {
        const Scale own = unit.scale(row, slice % 2);
        scale = {from_group(own.factor, slice / 2), Own::HAS_OFFSET ? from_group(own.offset, slice / 2) : 0};
      }
      const auto value = [&](int byte) {
        // Placed in the mantissa of 2^23, a code needs no conversion instruction.
        const u32 bits = __byte_perm(unit.codes(row, slice), 0x4b000000, 0x7440 + byte);
        return ((__uint_as_float(bits) - ((1 << 23) + Own::ZERO)) * scale.factor + scale.offset) * (LOOKUP ? factor : 1);
      };
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        staged[lane / 4][16 * row + 2 * slice + pair].pairs[lane % 4] = pack_halves(value(pair), value(pair + 2));
      }
    }
  });
  __syncwarp();
  const int chunk = 16 * index + lane % 16;
  if (LOOKUP && lane < 16 && chunk < K / 8) out[i64(place) * (K / 8) + chunk] = staged[token % 16 / 2][token % 2 * 16 + lane];
  UNROLL for (int pair = 0; pair < 8 * !LOOKUP; ++pair) {
    const int row = 2 * pair + lane / 16;
    if (row < rows.count && chunk < K / 8) out[i64(rows.first + row) * (K / 8) + chunk] = staged[pair][lane];
  }
}
