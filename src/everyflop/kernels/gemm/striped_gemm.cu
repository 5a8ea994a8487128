// A striped 4-bit matrix in the loop of striped_loop.cuh.
#include "hopper.cuh"
#include "striped_unit.cuh"

using Slot = Unit;

struct LoopShare : Share {
  static constexpr float GAIN = 1;

  DEVICE void pin_codes(int slice) { pin(word(slice)); }
};

struct RowTile {
  static constexpr bool MIXED = false, SCALED = true;

  const Unit* matrix;
  int units, first_strip, end;

  template <int MOST_STRIPS>
  DEVICE static int count(int rows) { return ceil_div(rows, 16 * MOST_STRIPS); }

  template <int MOST_STRIPS>
  DEVICE static RowTile find(const u8* matrix, int rows, int units, int index) {
    return {reinterpret_cast<const Unit*>(matrix), units, index * MOST_STRIPS, rows / 16};
  }

  DEVICE int unit_bytes() const { return sizeof(Unit); }

  template <class Copy>
  DEVICE void fetch(Slot& slot, int strip, int unit, Copy copy) const {
    copy(&slot, matrix + u32(strip * units + unit), sizeof(Unit));
  }

  template <class Use>
  DEVICE void visit(Use use) const { use(LoopShare{}); }
};

#include "striped_loop.cuh"

KERNEL(THREADS, BLOCKS_PER_SM) striped_gemm(TENSOR_MAP x, const Problem problem, const Output out) {
  run_gemm(x, problem, out);
}
