"""An encoder's head norms and rotary embedding, in place on the QKV GEMM's result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

HEADS_PER_BLOCK = 16


class Rotations(NamedTuple):
    """A row of `table` is a token's float32 cosines, then sines. Each of a head's `sections` pairs its two halves."""

    table: Tensor
    sections: int = 1


def rotate_heads_reference(qkv: Tensor, rotations: Rotations, head_norms: Norm | None = None) -> None:
    heads = qkv.float()
    if head_norms:
        heads = rms_norm_reference(heads, Norm(head_norms.weight[:, None], head_norms.eps))
        qkv[:, 2] = heads[:, 2]
    cos, sin = rotations.table.view(len(qkv), 2, 1, 1, rotations.sections, -1).unbind(1)
    first, second = heads[:, :2].unflatten(3, (rotations.sections, 2, -1)).unbind(4)
    qkv[:, :2] = torch.stack([first * cos - second * sin, second * cos + first * sin], 4).flatten(3)


@triton.jit
def _rotate_heads_kernel(
    qkv: tl.tensor,
    table: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    SECTIONS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEAD_DIM: tl.constexpr = 2 * SECTIONS * HALF
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
    sections, pairs = tl.arange(0, SECTIONS)[None, :, None], tl.arange(0, BLOCK_HALF)[None, None, :]
    columns, inside = sections * 2 * HALF + pairs, (heads < PARTS * HEADS) & (pairs < HALF)
    angles = table + token * HEAD_DIM + sections * HALF + pairs
    places = qkv + (token * 3 * HEADS + heads) * HEAD_DIM + columns
    await_inputs(PDL)
    cos = tl.load(angles, mask=pairs < HALF, other=0.0)
    sin = tl.load(angles + HEAD_DIM // 2, mask=pairs < HALF, other=0.0)
    first = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(places + HALF, mask=inside, other=0.0).to(tl.float32)
    if norm_weights is not None:
        squares = tl.sum(tl.sum(first * first + second * second, 2), 1)
        factor = tl.rsqrt(squares / HEAD_DIM + eps)[:, None, None]
        weights = norm_weights + heads // HEADS * HEAD_DIM + columns
        first *= factor * tl.load(weights, mask=inside, other=0.0)
        second *= factor * tl.load(weights + HALF, mask=inside, other=0.0)
    is_value = heads >= 2 * HEADS
    tl.store(places, tl.where(is_value, first, first * cos - second * sin), mask=inside)
    tl.store(places + HALF, tl.where(is_value, second, second * cos + first * sin), mask=inside)


def rotate_heads(qkv: Tensor, rotations: Rotations, head_norms: Norm | None = None) -> None:
    """`qkv` is contiguous [tokens, 3, heads, head_dim]. `head_norms.weight` has a row for each of the three."""
    chip = kernel_chip(qkv, "attention")
    if chip is None:
        return rotate_heads_reference(qkv, rotations, head_norms)
    tokens, _, heads, head_dim = qkv.shape
    parts, half = 3 if head_norms else 2, head_dim // (2 * rotations.sections)
    launch(
        _rotate_heads_kernel,
        (tokens, triton.cdiv(parts * heads, HEADS_PER_BLOCK)),
        *(qkv, rotations.table, *(head_norms or (None, 0.0))),
        *(heads, parts, rotations.sections, half, triton.next_power_of_2(half), HEADS_PER_BLOCK),
        PDL=chip.has_dependent_launch,
        num_warps=2,
    )
