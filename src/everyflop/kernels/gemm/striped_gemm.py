"""A linear layer on a striped 4-bit matrix: the choice of its GEMV or GEMM."""

import torch
from torch import Tensor
from triton import cdiv

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, quantize_rows, rms_norm
from everyflop.kernels.gemm import striped_gemv as gemv
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import dense_linear_reference
from everyflop.kernels.gemm.striped_loop import (
    GemmTile,
    Strips,
    choose_gemm_tile,
    launch_gemm,
    output_of,
)
from everyflop.kernels.gemm.striping import Form, Striped, unstripe_reference
from everyflop.kernels.runtime.launch import kernel_chip

# Up to here the 16-bit GEMM is as fast, and rounds less.
MAX_UNROUNDED_TOKENS = 256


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
    if not repeatable and (tile := gemv.choose_tile(chip, len(x), *weight.shape)):
        return gemv.striped_gemv(chip, x, weight, norm, epilogue, tile)
    if fp8_inputs and not repeatable and len(x) > MAX_UNROUNDED_TOKENS and takes_fp8(weight.form):
        values, scales = quantize_rows(x, torch.float8_e4m3fn, norm, by_lane=True)
        return striped_gemm(chip, values, scales, weight, epilogue)
    usual = choose_gemm_tile(chip, len(x), *weight.shape, weight.form.unit_bytes, 2)
    x = rms_norm(x, norm) if norm else x
    striped_gemm(chip, x, None, weight, epilogue, usual._replace(splits=1) if repeatable else usual)


def takes_fp8(form: Form) -> bool:
    return not form.fp4 and not form.has_zeros and form.group >= 32


def striped_gemm(
    chip: Chip, x: Tensor, x_scale: Tensor | None, weight: Striped, epilogue: Epilogue, tile: GemmTile | None = None
) -> None:
    """With `x_scale`, `x` is FP8, in the order that `quantize_rows` gives it `by_lane`."""
    rows, unit_bytes = weight.shape[0], weight.form.unit_bytes
    tile = tile or choose_gemm_tile(chip, len(x), *weight.shape, unit_bytes, x.element_size())
    strips = Strips(weight.units, cdiv(rows, tile.rows), unit_bytes, weight.form.defines)
    launch_gemm("striped_gemm", chip, x, x_scale, strips, epilogue, output_of(epilogue, rows, weight.row_scale), tile)
