"""LayerNorm with the residual add folded in: one pass over the activations, not two."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch


class LayerNorm(NamedTuple):
    """One that is not `centred` is an RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool = True


AnyNorm = Norm | LayerNorm


def layer_norm_reference(x: Tensor, norm: LayerNorm, update: Tensor | None = None, keep_sum: bool = False) -> Tensor:
    total = x.float() if update is None else x.float() + update
    if keep_sum:
        x.copy_(total)
    if not norm.centred:
        return torch.nn.functional.rms_norm(total, x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)
    bias = None if norm.bias is None else norm.bias.float()
    return torch.nn.functional.layer_norm(total, x.shape[-1:], norm.weight.float(), bias, norm.eps).to(x.dtype)


@triton.jit
def _layer_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    CENTRED: tl.constexpr,
    KEEP_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(PDL)
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
        if KEEP_SUM:
            tl.store(x + offsets, values, mask=inside)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    result = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    result *= tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, result, mask=inside)


def layer_norm(x: Tensor, norm: LayerNorm, update: Tensor | None = None, keep_sum: bool = False) -> Tensor:
    """Normalise each row of `x` + `update`, both [tokens, width]. With `keep_sum`, `x` becomes that sum."""
    chip = kernel_chip(x, "elementwise")
    if chip is None:
        return layer_norm_reference(x, norm, update, keep_sum)
    assert x.is_contiguous() and (update is None or update.is_contiguous())
    (rows, width), out = x.shape, torch.empty_like(x)
    block = triton.next_power_of_2(width)
    launch(
        _layer_norm_kernel,
        (rows,),
        *(x, update, out, *norm, keep_sum, width, block),
        PDL=chip.has_dependent_launch,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out


def normalize(x: Tensor, norm: AnyNorm) -> Tensor:
    return layer_norm(x, norm) if isinstance(norm, LayerNorm) else rms_norm(x, norm)
