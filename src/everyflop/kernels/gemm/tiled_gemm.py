"""A tensor-core GEMM for any chip, shaped for few tokens.

The weights are the left operand, so that a small batch is the instruction's narrow side. When there are too few tiles
to fill the chip, K is split, and the block that finishes last adds the parts in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm.epilogue import Epilogue, finish_tile
from everyflop.kernels.gemm.unpacking import add_gemm, widen_weights
from everyflop.kernels.runtime.launch import arrival_counters, arrives_last, await_inputs, launch, prefetch


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    splits: int = 1
    warps: int = 4
    stages: int = 4


def choose_tile(chip: Chip, m: int, n: int, k: int, operand_bytes: int, group: int | None = None) -> GemmTile:
    tokens = min(max(triton.next_power_of_2(m), 16), 128)
    if tokens == 16 and operand_bytes == 2 and chip.has_wgmma and chip.sm_count < n / 32 <= 2 * chip.sm_count:
        # Narrow tiles all fit on the chip at once, and leave no parts to add.
        return GemmTile(16, 32, 256)
    rows = 128 if tokens > 32 and triton.cdiv(m, tokens) * triton.cdiv(n, 128) >= chip.sm_count else 64
    depth_bytes = 256 if (tokens + rows) * 256 * 4 <= chip.shared_memory_bytes and rows == 64 else 128
    depth = min(depth_bytes // operand_bytes, max(32, triton.next_power_of_2(k)))
    if group:
        # Rounded inputs have scales too, so their steps are whole groups.
        depth = group if operand_bytes == 1 else min(group, depth)
    tiles = triton.cdiv(m, tokens) * triton.cdiv(n, rows)
    # Adding the parts costs more as tiles grow, so only narrow ones are split past one block an SM.
    most_blocks = chip.sm_count * (2 if tokens <= 32 and k > 8192 else 1.5 if tokens <= 32 else 1)
    splits = 1
    while tiles * splits * 2 <= most_blocks and k >= 16 * depth * splits:
        splits *= 2
    stages = min(4, chip.shared_memory_bytes // ((tokens + rows) * depth * operand_bytes))
    return GemmTile(tokens, rows, depth, splits, rows // 16, stages)


def narrow_tile(chip: Chip, m: int, n: int, k: int) -> GemmTile:
    """For 16-bit operands and very few rows."""
    if triton.cdiv(m, 16) * triton.cdiv(n, 32) <= chip.sm_count and k >= 2048:
        return GemmTile(16, 32, 128, splits=4, warps=2)
    return GemmTile(64, 32, 128)


@triton.jit
def add_splits(tile: tl.tensor, partials: tl.tensor, counters: tl.tensor, SPLITS: tl.constexpr) -> tl.tuple:
    """Returns the sum over the grid's second axis, and whether this block is the one that holds it."""
    index = tl.program_id(0)
    offsets = tl.arange(0, tile.shape[0])[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    parts = partials + index * SPLITS * tile.numel + offsets
    tl.store(parts + tl.program_id(1) * tile.numel, tile)
    last = arrives_last(counters + index, SPLITS)
    total = tl.zeros_like(tile)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * tile.numel, mask=last, other=0.0, cache_modifier=".cg")
    return total, last


def split_buffers(x: Tensor, tiles: int, tile: GemmTile) -> tuple[Tensor | None, Tensor | None]:
    if tile.splits == 1:
        return None, None
    return x.new_empty(tiles * tile.splits * tile.tokens * tile.rows, dtype=torch.float32), arrival_counters(x.device)


@triton.jit(do_not_specialize=["m"])
def _tiled_gemm_kernel(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (K + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    GROUPED: tl.constexpr = GROUPS > 1
    token_tiles = tl.cdiv(m, TOKENS)
    first_token = tl.program_id(0) % token_tiles * TOKENS
    first_row = tl.program_id(0) // token_tiles * ROWS
    first_step = tl.program_id(1) * STEPS
    tokens = tl.minimum(first_token + tl.arange(0, TOKENS), m - 1).to(tl.int64)
    rows = tl.minimum(first_row + tl.arange(0, ROWS), N - 1).to(tl.int64)
    if PDL:
        LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(first_step * DEPTH + tl.arange(0, 8) * LINE, K - 1)
        prefetch(weight + rows[:, None] * K + lines[None, :])
    await_inputs(PDL)

    INTEGER: tl.constexpr = x.dtype.element_ty == tl.int8 and not GROUPED
    sums = tl.zeros((ROWS, TOKENS), tl.int32 if INTEGER else tl.float32)
    for offset in range(STEPS):
        step = first_step + offset
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        if STEPS * SPLITS * DEPTH == K:
            weights = tl.load(weight + rows[:, None] * K + columns, eviction_policy="evict_first")
            values = tl.load(x + tokens[:, None] * K + columns)
        else:
            weights = tl.load(weight + rows[:, None] * K + columns, mask=columns < K, other=0.0)
            values = tl.load(x + tokens[:, None] * K + columns, mask=columns < K, other=0.0)
        if weight.dtype.element_ty == tl.uint8:
            widened = widen_weights(weights).to(values.dtype)
            if GROUPED:
                row_scales = tl.load(weight_scale + tl.minimum(step * DEPTH // (K // GROUPS), GROUPS - 1) * N + rows)
                sums += tl.dot(widened, values.T, input_precision="ieee") * row_scales[:, None]
            else:
                sums = add_gemm(sums, widened, values, WGMMA)
        elif GROUPED:
            group = tl.minimum(step, K // DEPTH - 1)
            row_scales = tl.load(weight_scale + group * N + rows)
            token_scales = tl.load(x_scale + tokens * (K // DEPTH) + group)
            sums += tl.dot(weights, values.T).to(tl.float32) * (row_scales[:, None] * token_scales[None, :])
        else:
            sums = tl.dot(weights, values.T, sums, input_precision="ieee", out_dtype=sums.dtype)

    tile = sums.to(tl.float32).T
    finishes = True
    if SPLITS > 1:
        tile, finishes = add_splits(tile, partials, counters, SPLITS)
    if finishes:
        if GROUPED or weight_scale is None:
            finish_tile(tile, out, first_token, first_row, m, None, bias, N, GATED, ACCUMULATE)
        else:
            if x_scale is not None:
                tile *= tl.load(x_scale + tokens)[:, None]
            finish_tile(tile, out, first_token, first_row, m, weight_scale, bias, N, GATED, ACCUMULATE)


def tiled_gemm(
    chip: Chip,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    epilogue: Epilogue,
    tile: GemmTile | None = None,
) -> None:
    """`x` is [m, k] and `weight` [n, k]. 8-bit operands have scales [m, groups] and [groups, n]. `x` may be wider."""
    m, (n, k) = len(x), weight.shape
    groups = 1 if weight_scale is None else len(weight_scale)
    group = k // groups if groups > 1 else None
    tile = tile or choose_tile(chip, m, n, k, x.element_size(), group)
    tiles = triton.cdiv(m, tile.tokens) * triton.cdiv(n, tile.rows)
    launch(
        _tiled_gemm_kernel,
        (tiles, tile.splits),
        *(x, x_scale, weight, weight_scale, *split_buffers(x, tiles, tile), *epilogue, m, n, k),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        SPLITS=tile.splits,
        GROUPS=groups,
        WGMMA=chip.has_wgmma,
        PDL=chip.has_dependent_launch,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
