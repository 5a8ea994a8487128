"""The activations that have no gate, alone or on a GEMM's finished tile."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.core.activations import GELU_ERF, GELU_TANH, QUICK_GELU, RELU, RELU_SQUARED, SWISH
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

_GELU_ERF, _GELU_TANH, _QUICK_GELU, _RELU = map(tl.constexpr, (GELU_ERF, GELU_TANH, QUICK_GELU, RELU))
_RELU_SQUARED = tl.constexpr(RELU_SQUARED)
_REFERENCES: dict[int, Callable[[Tensor], Tensor]] = {
    GELU_ERF: torch.nn.functional.gelu,
    GELU_TANH: partial(torch.nn.functional.gelu, approximate="tanh"),
    QUICK_GELU: lambda x: x * (1.702 * x).sigmoid(),
    RELU: torch.relu,
    RELU_SQUARED: lambda x: x.relu().square(),
    SWISH: torch.nn.functional.silu,
}


def pointwise_reference(x: Tensor, activation: int) -> Tensor:
    return _REFERENCES[activation](x.float()).to(x.dtype)


@triton.jit
def _logit(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each smooth activation is x times the sigmoid of this. For the exact GELU it is a fit, good to 3e-5."""
    if ACTIVATION == _GELU_ERF:
        square = tl.minimum(x * x, 36.0)
        return x * (1.594994784 + square * (0.0740303522 - 0.00070612614 * square))
    elif ACTIVATION == _GELU_TANH:
        return x * (1.5957691216057308 + 0.07135481627260025 * x * x)
    elif ACTIVATION == _QUICK_GELU:
        return 1.702 * x
    else:
        return x


@triton.jit
def activate_tile(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For 16-bit results. The tensor cores wait while an epilogue runs, so it takes one special instruction a value."""
    if ACTIVATION == _RELU:
        return tl.maximum(x, 0.0)
    elif ACTIVATION == _RELU_SQUARED:
        return x * tl.maximum(x, 0.0)
    else:
        half_logit = 0.5 * _logit(x, ACTIVATION)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half_logit], tl.float32, True, 1)
        return 0.5 * x * tanh + 0.5 * x


@triton.jit(do_not_specialize=["rows"])
def _pointwise_kernel(
    x: tl.tensor, rows: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < tl.cast(rows, tl.int64) * WIDTH
    await_inputs(PDL)
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if ACTIVATION == _RELU:
        values = tl.maximum(values, 0.0)
    elif ACTIVATION == _RELU_SQUARED:
        values *= tl.maximum(values, 0.0)
    elif ACTIVATION == _GELU_ERF:
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:
        values *= tl.sigmoid(_logit(values, ACTIVATION))
    tl.store(x + offsets, values, mask=inside)


def pointwise(x: Tensor, activation: int) -> Tensor:
    """The activation of a contiguous `x` [tokens, width], which it may overwrite."""
    chip = kernel_chip(x, "elementwise")
    if chip is None:
        return pointwise_reference(x, activation)
    assert x.is_contiguous()
    grid = (triton.cdiv(x.numel(), block := 2048),)
    launch(_pointwise_kernel, grid, x, len(x), activation, x.shape[1], block, PDL=chip.has_dependent_launch)
    return x
