"""Mamba-2's norm: the SiLU of a gate comes first, and then an RMSNorm of each group of columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch


def gate_and_norm_reference(x: Tensor, gate: Tensor, norm: Norm, groups: int) -> Tensor:
    gated = (x.float() * torch.nn.functional.silu(gate.float())).unflatten(1, (groups, -1))
    return (torch.nn.functional.rms_norm(gated, gated.shape[2:], eps=norm.eps).flatten(1) * norm.weight).to(x.dtype)


@triton.jit
def _gate_and_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    weights = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    await_inputs(PDL)
    gates = tl.load(gate + token * GATE_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(x + token * WIDTH + columns, mask=inside, other=0.0).to(tl.float32) * gates * tl.sigmoid(gates)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * weights
    tl.store(x + token * WIDTH + columns, values, mask=inside)


def gate_and_norm(x: Tensor, gate: Tensor, norm: Norm, groups: int) -> Tensor:
    """Both are [tokens, width]. `x` is contiguous, and may be overwritten."""
    chip = kernel_chip(x, "recurrent")
    if chip is None:
        return gate_and_norm_reference(x, gate, norm, groups)
    (tokens, width), size = x.shape, x.shape[1] // groups
    sizes = gate.stride(0), width, size, triton.next_power_of_2(size)
    launch(_gate_and_norm_kernel, (tokens, groups), x, gate, *norm, *sizes, PDL=chip.has_dependent_launch)
    return x
