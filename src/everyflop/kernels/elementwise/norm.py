"""RMSNorm in one pass with what follows it: 8-bit quantisation for a GEMM, or the add to a residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def rms_norm_reference(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).to(x.dtype)


def quantize_rows_reference(x: Tensor, dtype: torch.dtype, group: int | None = None) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, group or x.shape[-1]))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / LARGEST[dtype]
    scaled = (groups / scale).clamp(-LARGEST[dtype], LARGEST[dtype])
    values = (scaled.round() if dtype == torch.int8 else scaled).to(dtype)
    return values.flatten(-2), scale.squeeze(-1)


def in_lane_order(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, 2, 8)).transpose(2, 3).flatten(1)


@triton.jit
def _prepare_rows_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
    BY_LANE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    inside = columns < WIDTH
    if norm_weight is not None:
        weight = tl.load(norm_weight + columns, mask=inside, other=0.0)
    await_inputs(PDL)
    values = tl.load(x + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    if norm_weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weight.to(tl.float32)
    if out_scale is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-12) / LARGEST
        tl.store(out_scale + row * tl.cdiv(WIDTH, GROUP) + groups, scale, mask=groups * GROUP < WIDTH)
        values *= 1.0 / scale
        if out.dtype.element_ty == tl.int8:
            values = tl.floor(values + 0.5)
    if BY_LANE:
        values = tl.reshape(tl.permute(tl.reshape(values, (GROUPS, GROUP // 16, 2, 8)), (0, 1, 3, 2)), values.shape)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), mask=inside)


def _prepare_rows(
    x: Tensor, norm: Norm | None, out: Tensor, scale: Tensor | None, group: int | None, by_lane: bool = False
) -> None:
    chip = kernel_chip(x, "elementwise")
    assert chip is not None and x.is_contiguous()
    rows, width = x.shape
    padded = triton.next_power_of_2(width)
    weight, eps = norm or (None, 0.0)
    launch(
        _prepare_rows_kernel,
        (rows,),
        *(x, weight, out, scale, eps),
        WIDTH=width,
        GROUP=group or padded,
        GROUPS=padded // (group or padded),
        LARGEST=LARGEST.get(out.dtype),
        BY_LANE=by_lane,
        PDL=chip.has_dependent_launch,
        num_warps=_warps(padded),
    )


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalise each row of `x`, [tokens, width]."""
    if kernel_chip(x, "elementwise") is None:
        return rms_norm_reference(x, norm)
    out = torch.empty_like(x)
    _prepare_rows(x, norm, out, None, None)
    return out


def quantize_rows(
    x: Tensor, dtype: torch.dtype, norm: Norm | None = None, group: int | None = None, by_lane: bool = False
) -> tuple[Tensor, Tensor]:
    """FP8 or INT8 values, and float32 scales [tokens, groups]: one for each `group` columns, or for the whole row.

    `by_lane` interleaves the two halves of every 16 values, which is the order of a striped matrix's codes.
    """
    if kernel_chip(x, "elementwise") is None:
        out, scale = quantize_rows_reference(rms_norm_reference(x, norm) if norm else x, dtype, group)
        return in_lane_order(out) if by_lane else out, scale
    out = torch.empty_like(x, dtype=dtype)
    scale = x.new_empty(len(x), x.shape[1] // group if group else 1, dtype=torch.float32)
    _prepare_rows(x, norm, out, scale, group, by_lane)
    return out, scale


def add_norm_reference(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    residual.copy_((residual + rms_norm_reference(x.float(), norm)) * scale)


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(norm_weight + columns, mask=inside, other=0.0).to(tl.float32)
    await_inputs(PDL)
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    before = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weight
    tl.store(residual + offsets, (before + values) * scale, mask=inside)


def add_norm(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    """`residual` becomes (`residual` + normalised `x`) * `scale`. Both are [tokens, width]."""
    chip = kernel_chip(x, "elementwise")
    if chip is None:
        return add_norm_reference(residual, x, norm, scale)
    rows, width = x.shape
    padded, pdl = triton.next_power_of_2(width), chip.has_dependent_launch
    launch(_add_norm_kernel, (rows,), residual, x, *norm, scale, width, padded, PDL=pdl, num_warps=_warps(padded))


def _warps(width: int) -> int:
    return min(max(width // 1024, 2), 16)
