"""The tiles and the launch of the GEMV that takes up to four tokens times a striped matrix."""

import ctypes
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.striped_loop import epilogue_defines, output_of
from everyflop.kernels.gemm.striping import STRIP_ROWS, UNIT_COLUMNS, Striped
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import SPARING_SHARED_PERCENT, launch

MAX_TOKENS = 4
# A lane keeps two registers of inputs for each token and unit.
MAX_SETS = 16
# A block with more units than this gets a ring of over half an SM, so that no SM is given two such blocks.
LARGE_BLOCK_UNITS = 256


class GemvTile(NamedTuple):
    """A warp's ring has up to `slots` pieces of `piece` units. The next `ahead` strips are fetched into L2 early."""

    tokens: int
    warps: int
    piece: int
    slots: int
    ahead: int = 0


@lru_cache(maxsize=4096)
def choose_tile(chip: Chip, tokens: int, rows: int, columns: int) -> GemvTile | None:
    units, size = cdiv(columns, UNIT_COLUMNS), next_power_of_2(tokens)
    if cdiv(rows, STRIP_ROWS * chip.sm_count) * units > LARGE_BLOCK_UNITS:
        tile = GemvTile(size, 16, 2, 3, ahead=3) if size == 1 and units >= 32 else GemvTile(size, 8, 4, 3, ahead=3)
    else:
        tile = GemvTile(size, 8, 4 if units <= 32 else 2, 2)
    tile = tile._replace(warps=min(tile.warps, units))
    return tile if tokens <= MAX_TOKENS and size * cdiv(units, tile.warps) <= MAX_SETS else None


def striped_gemv(chip: Chip, x: Tensor, weight: Striped, norm: Norm | None, epilogue: Epilogue, tile: GemvTile) -> None:
    if norm and norm.weight.dtype not in (x.dtype, torch.float32):
        x, norm = rms_norm(x, norm), None
    strips, units, unit_bytes = weight.units.shape
    # At the end, a thread takes two rows.
    blocks = max(min(strips, chip.sm_count), cdiv(strips, 4 * tile.warps))
    own_strips, own_units = cdiv(strips, blocks), cdiv(units, tile.warps)
    piece = min(tile.piece, own_units)
    slots = min(tile.slots, own_strips * cdiv(own_units, piece))
    warp_bytes = slots * (piece * unit_bytes + 8) + tile.tokens * (4 * STRIP_ROWS * own_strips + 4)
    kernel = CudaKernel.of(
        "gemm/striped_gemv.cu",
        "striped_gemv",
        chip,
        threads=32 * tile.warps,
        shared_bytes=tile.warps * warp_bytes + 16,
        K=weight.columns,
        TOKENS=tile.tokens,
        WARPS=tile.warps,
        PIECE=piece,
        SLOTS=slots,
        STRIPS=own_strips,
        AHEAD=tile.ahead,
        BLOCKS_PER_SM=1 if tile.warps > 8 and own_units > 2 else 2,
        NORM=norm.weight.element_size() if norm else 0,
        **weight.form.defines,
        **epilogue_defines(epilogue),
    )
    norm_weight, eps = norm or (None, 0.0)
    output = output_of(epilogue, weight.shape[0], weight.row_scale)
    kernel = replace(kernel, shared_percent=SPARING_SHARED_PERCENT)
    launch(kernel, (blocks,), x, weight.units, norm_weight, ctypes.c_float(eps), output, launch_pdl=True)
