// A dense GGUF matrix in the loop of striped_loop.cuh, for Hopper. Its parts are whole strips.
#include "gguf_unit.cuh"
#include "hopper.cuh"

template <class Own>
struct Share : Unpacker<Own> {
  DEVICE void load(const Slot& slot) {
    Own unit;
    unit.read(slot);
    this->start(unit);
  }

  DEVICE void pin_codes(int slice) {
    UNROLL for (int row = 0; row < 2; ++row) {
      if (Own::BITS == 8 || slice % 2 == 0) pin(this->unit.word(row, slice));
    }
  }
};

struct RowTile {
  static constexpr bool MIXED = PARTS > 1, SCALED = false;

  const u8* first;
  int type, bytes, outer_bytes, strip_bytes, first_strip, end;

  template <int MOST_STRIPS>
  DEVICE static int count(int) { return count_row_tiles(16 * MOST_STRIPS); }

  template <int MOST_STRIPS>
  DEVICE static RowTile find(const u8* matrix, int, int, int index) {
    RowTile tile;
    const Rows rows = visit_row_tile<16 * MOST_STRIPS>(matrix, index, [&](auto own, auto address) {
      using Own = decltype(own);
      tile = {address(0), Own::NUMBER, Own::BYTES, Own::OUTER_BYTES, Own::STRIP_BYTES};
    });
    tile.first_strip = rows.first / 16, tile.end = (rows.first + rows.count) / 16;
    return tile;
  }

  DEVICE int unit_bytes() const { return bytes + outer_bytes; }

  template <class Copy>
  DEVICE void fetch(Slot& slot, int strip, u32 unit, Copy copy) const {
    const u32 start = (strip - first_strip) * strip_bytes;
    copy(slot, first + (start + unit * bytes), bytes);
    if (outer_bytes) copy(slot + bytes / 16, first + (start + UNITS * bytes + unit / 2 * outer_bytes), outer_bytes);
  }

  template <int PART = 0, class Use>
  DEVICE void visit(Use use) const {
    if constexpr (PART + 1 < PARTS) {
      if (type != type_of(PART)) return visit<PART + 1>(use);
    }
    use(Share<Unit<type_of(PART)>>{});
  }
};

#include "striped_loop.cuh"

KERNEL(THREADS, BLOCKS_PER_SM) gguf_wgmma(TENSOR_MAP x, const Problem problem, const Output out) {
  run_gemm(x, problem, out);
}
