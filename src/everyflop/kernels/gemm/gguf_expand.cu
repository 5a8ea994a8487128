// Writes a GGUF matrix out in 16 bits, for a GEMM so large that this beats unpacking it for each tile. A warp has a unit.
// With LOOKUP it is an embedding, and only the row of each of `tokens` is written.
#include "gguf_unit.cuh"

constexpr int STRETCHES = ceil_div(UNITS, WARPS);

// The unit comes in here and its rows go out, so that a warp writes whole lines. The spare chunk spreads them over the banks.
struct Shared {
  Chunk rows[WARPS][16][17];
};

KERNEL(32 * WARPS, 4) gguf_expand(const u8* matrix, Chunk* out, const int* tokens, float factor) {
  const int lane = lane_index(), index = blockIdx.x % STRETCHES * WARPS + warp_index();
  if (index >= UNITS) return;
  auto& staged = dynamic_shared<Shared>().rows[warp_index()];
  const int place = blockIdx.x / STRETCHES, token = LOOKUP ? tokens[place] : 0;
  const Rows rows = visit_row_tile<16>(matrix, LOOKUP ? token / 16 : place, [&](auto unit, auto address) {
    using Own = decltype(unit);
    Own::fetch(staged[0], address(0), index);
    copy_commit();
    copy_wait<0>();
    __syncwarp();
    unit.read(staged[0]);
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = i / 4, chunk = i % 4;
      const Scale scale = unit.scale(row, chunk * Own::SCALES / 4);
      const auto value = [&](int column) {
        // Placed in the mantissa of 2^23, a code needs no conversion instruction.
        const u32 bits = __byte_perm(unit.codes(row, 2 * chunk + column / 4), 0x4b000000, 0x7440 + column % 4);
        return ((__uint_as_float(bits) - ((1 << 23) + Own::ZERO)) * scale.factor + scale.offset) * (LOOKUP ? factor : 1);
      };
      Chunk values;
      UNROLL for (int pair = 0; pair < 4; ++pair) values.pairs[pair] = pack_halves(value(2 * pair), value(2 * pair + 1));
      staged[8 * row + lane / 4][4 * (lane % 4) + chunk] = values;
    }
  });
  __syncwarp();
  const int chunk = 16 * index + lane % 16;
  if (LOOKUP && lane < 16 && chunk < K / 8) out[i64(place) * (K / 8) + chunk] = staged[token % 16][lane];
  UNROLL for (int pair = 0; pair < 8 * !LOOKUP; ++pair) {
    const int row = 2 * pair + lane / 16;
    if (row < rows.count && chunk < K / 8) out[i64(rows.first + row) * (K / 8) + chunk] = staged[row][lane % 16];
  }
}
