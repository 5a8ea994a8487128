"""A linear layer on a striped 4-bit matrix: the choice of its GEMV or GEMM, and their launches."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, quantize_rows, rms_norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import dense_linear_reference
from everyflop.kernels.gemm.striped_loop import (
    GemmTile,
    Strips,
    choose_gemm_tile,
    epilogue_defines,
    launch_gemm,
    output_of,
)
from everyflop.kernels.gemm.striping import STRIP_ROWS, UNIT_COLUMNS, Form, Striped, unstripe_reference
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import kernel_chip, launch

MAX_GEMV_TOKENS = 4
# A lane of the GEMV keeps two registers of inputs for each token and unit.
MAX_GEMV_SETS = 16
# Up to here memory sets the pace, so rounding the inputs would gain nothing.
MAX_UNROUNDED_TOKENS = 64


class GemvTile(NamedTuple):
    """A warp's ring holds up to `slots` pieces, each of `piece` units."""

    tokens: int
    warps: int
    piece: int
    slots: int
    blocks_per_sm: int = 2


def striped_linear(
    x: Tensor,
    weight: Striped,
    norm: Norm | None,
    epilogue: Epilogue,
    fp8_inputs: bool = False,
    repeatable: bool = False,
) -> None:
    """`epilogue(norm(x) @ weight.T)`. With `fp8_inputs`, a large step rounds `x` to FP8 with a scale for each token."""
    chip = kernel_chip(x, "gemm")
    if chip is None:
        return dense_linear_reference(x, unstripe_reference(weight).to(x.dtype), norm, epilogue)
    if not repeatable and (tile := choose_gemv_tile(len(x), weight.columns, weight.form)):
        return striped_gemv(chip, x, weight, norm, epilogue, tile)
    if fp8_inputs and not repeatable and len(x) > MAX_UNROUNDED_TOKENS and takes_fp8(weight.form):
        values, scales = quantize_rows(x, torch.float8_e4m3fn, norm, by_lane=True)
        return striped_gemm(chip, values, scales, weight, epilogue)
    usual = choose_gemm_tile(chip, len(x), *weight.shape, weight.form.unit_bytes, 2)
    x = rms_norm(x, norm) if norm else x
    striped_gemm(chip, x, None, weight, epilogue, usual._replace(splits=1) if repeatable else usual)


def takes_fp8(form: Form) -> bool:
    return not form.fp4 and not form.has_zeros and form.group >= 32


@lru_cache(maxsize=4096)
def choose_gemv_tile(tokens: int, columns: int, form: Form) -> GemvTile | None:
    units, size = cdiv(columns, UNIT_COLUMNS), next_power_of_2(tokens)
    warps = min(8, units)
    if tokens > MAX_GEMV_TOKENS or size * cdiv(units, warps) > MAX_GEMV_SETS:
        return None
    return GemvTile(size, warps, 4, 3) if units <= 4 * warps else GemvTile(size, warps, 2, 4)


def striped_gemv(chip: Chip, x: Tensor, weight: Striped, norm: Norm | None, epilogue: Epilogue, tile: GemvTile) -> None:
    if norm and norm.weight.dtype not in (x.dtype, torch.float32):
        x, norm = rms_norm(x, norm), None
    strips, units, unit_bytes = weight.units.shape
    # At the end, a thread takes two rows.
    blocks = max(min(strips, chip.sm_count), cdiv(strips, 4 * tile.warps // tile.tokens or 1))
    own_strips, own_units = cdiv(strips, blocks), cdiv(units, tile.warps)
    piece = min(tile.piece, own_units)
    slots = min(tile.slots, own_strips * cdiv(own_units, piece))
    warp_bytes = slots * (piece * unit_bytes + 8) + tile.tokens * (4 * STRIP_ROWS * own_strips + 4)
    kernel = CudaKernel.of(
        *("gemm/striped_gemv.cu", "striped_gemv", chip, 32 * tile.warps, tile.warps * warp_bytes + 16),
        K=weight.columns,
        TOKENS=tile.tokens,
        WARPS=tile.warps,
        PIECE=piece,
        SLOTS=slots,
        STRIPS=own_strips,
        BLOCKS_PER_SM=tile.blocks_per_sm,
        NORM=norm.weight.element_size() if norm else 0,
        **_defines(weight.form),
        **epilogue_defines(epilogue),
    )
    norm_weight, eps = norm or (None, 0.0)
    arguments = (
        x,
        weight.units,
        norm_weight,
        ctypes.c_float(eps),
        output_of(epilogue, weight.shape[0], weight.row_scale),
    )
    launch(kernel, (blocks,), *arguments, launch_pdl=True)


def striped_gemm(
    chip: Chip, x: Tensor, x_scale: Tensor | None, weight: Striped, epilogue: Epilogue, tile: GemmTile | None = None
) -> None:
    """With `x_scale`, `x` is FP8, in the order that `quantize_rows` gives it `by_lane`."""
    rows, unit_bytes = weight.shape[0], weight.form.unit_bytes
    tile = tile or choose_gemm_tile(chip, len(x), *weight.shape, unit_bytes, x.element_size())
    strips = Strips(weight.units, cdiv(rows, tile.rows), unit_bytes, _defines(weight.form))
    launch_gemm("striped_gemm", chip, x, x_scale, strips, epilogue, output_of(epilogue, rows, weight.row_scale), tile)


def _defines(form: Form) -> dict[str, int]:
    defines = {"FP4": int(form.fp4), "GROUP": form.group, "ZEROS": int(form.has_zeros)}
    return defines | ({"FLOAT16": 1} if form.dtype == torch.float16 else {})
