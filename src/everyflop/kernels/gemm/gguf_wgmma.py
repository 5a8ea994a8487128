"""Hopper's GEMM for dense GGUF matrices: which it takes, its tiles, and its launch."""

from functools import lru_cache

from torch import Tensor

from everyflop.core.ggml_types import STRIP_ROWS
from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_gemm import matrix_defines
from everyflop.kernels.gemm.gguf_layout import Layout
from everyflop.kernels.gemm.striped_loop import GemmTile, Strips, choose_gemm_tile, launch_gemm, output_of

MIN_WGMMA_TOKENS = 9
UNPACKING_US = 0.2


@lru_cache(maxsize=4096)
def choose_wgmma_tile(chip: Chip, tokens: int, layout: Layout) -> GemmTile | None:
    """None where gguf_gemm.py's kernels are the faster, or the only ones."""
    if not chip.has_wgmma or tokens < MIN_WGMMA_TOKENS or any(rows % STRIP_ROWS for _, rows in layout.parts):
        return None
    return choose_gemm_tile(chip, tokens, layout.rows, layout.columns, layout.slot_bytes, 2, UNPACKING_US)


def gguf_wgmma(chip: Chip, x: Tensor, packed: Tensor, layout: Layout, epilogue: Epilogue, tile: GemmTile) -> None:
    strips = Strips(packed, layout.row_tiles(tile.rows), layout.slot_bytes, matrix_defines(layout, x.dtype))
    launch_gemm("gguf_wgmma", chip, x, None, strips, epilogue, output_of(epilogue, layout.rows), tile)
