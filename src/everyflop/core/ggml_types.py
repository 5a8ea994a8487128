"""The GGUF tensor types that have kernels of their own, and the size of each in a file and on the device."""

from typing import NamedTuple

STRIP_ROWS, UNIT_COLUMNS, GROUP = 16, 128, 32
LINE_BYTES = 128


class BlockType(NamedTuple):
    """A file has `block` values in `block_bytes`. `number` is GGML's.

    Each group of 32 codes has `inner_bytes` of scales, and a block of 256 has `outer_bytes` that scale those.
    """

    number: int
    block: int
    block_bytes: int
    bits: int
    inner_bytes: int = 2
    outer_bytes: int = 0

    def unit_bytes(self) -> int:
        return STRIP_ROWS * (UNIT_COLUMNS * self.bits // 8 + UNIT_COLUMNS // GROUP * self.inner_bytes)

    def slot_bytes(self) -> int:
        """A unit with its outer scales, in whole lines."""
        return _whole_lines(self.unit_bytes() + STRIP_ROWS * self.outer_bytes)

    def strip_bytes(self, columns: int) -> int:
        outer = STRIP_ROWS * columns // self.block * self.outer_bytes
        return _whole_lines(-(-columns // UNIT_COLUMNS) * self.unit_bytes() + outer)

    def loaded_bytes(self, rows: int, columns: int) -> int:
        return -(-rows // STRIP_ROWS) * self.strip_bytes(columns)


def _whole_lines(size: int) -> int:
    return size + -size % LINE_BYTES


BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, 4),
    "Q5_0": BlockType(6, 32, 22, 5),
    "Q8_0": BlockType(8, 32, 34, 8),
    "Q4_K": BlockType(12, 256, 144, 4, outer_bytes=4),
    "Q5_K": BlockType(13, 256, 176, 5, outer_bytes=4),
    "Q6_K": BlockType(14, 256, 210, 6, outer_bytes=2),
    "IQ4_XS": BlockType(23, 256, 136, 4, inner_bytes=1, outer_bytes=2),
}
