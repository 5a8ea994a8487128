"""Several tokens times a 4-bit matrix: each tile is unpacked in registers on its way to the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.epilogue import Epilogue, finish_tile
from everyflop.kernels.launch import await_inputs, launch
from everyflop.kernels.packing import Packed, fp4_bits, widen_scale
from everyflop.kernels.tiled_product import ProductTile, add_splits, split_buffers


def choose_tile(chip: Chip, m: int, n: int, k: int, input_bytes: int) -> ProductTile:
    tokens = min(max(triton.next_power_of_2(m), 16), 64)
    depth = min((256 if tokens <= 16 else 128) // input_bytes, max(32, triton.next_power_of_2(k)))
    tiles = triton.cdiv(m, tokens) * triton.cdiv(n, 64)
    # Unpacking is the bottleneck, and several blocks on an SM hide it.
    splits = 1
    while tiles * splits <= 2 * chip.sm_count and k >= 8 * depth * splits:
        splits *= 2
    return ProductTile(tokens, 64, depth, splits, 4, 3)


@triton.jit
def _unpack_tile(
    words: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    FP4: tl.constexpr,
    first_row: tl.tensor,
    first_column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS, DEPTH], without the row scales. Past the matrix's edges it repeats what is inside."""
    quads = tl.minimum(first_row // 4 + tl.arange(0, ROWS // 4), N // 4 - 1).to(tl.int64)[:, None, None]
    indices = tl.minimum(first_column // 8 + tl.arange(0, DEPTH // 8), K // 8 - 1)[None, :, None]
    within_quad = tl.arange(0, 4)[None, None, :]
    tile = tl.load(words + (quads * (K // 8) + indices) * 4 + within_quad)[:, :, :, None]
    groups = (quads * (K // GROUP) + indices // (GROUP // 8)) * 4 + within_quad
    scales = widen_scale(tl.load(scale + groups))[:, :, :, None]
    shifts = 4 * tl.arange(0, 8)[None, None, None, :]
    if FP4:
        values = fp4_bits(tile, shifts) * 2.0**126
    else:
        # Placed in the mantissa of 2**23, a code needs no conversion instruction.
        zero = 8.0 if zeros is None else tl.load(zeros + groups).to(tl.float32)[:, :, :, None]
        values = ((tile >> shifts) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)
    return tl.reshape(tl.permute(values * scales, (0, 2, 1, 3)), (ROWS, DEPTH))


@triton.jit(do_not_specialize=["m"])
def _packed_product_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    FP4: tl.constexpr,
    partials: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (K + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    token_tiles = tl.cdiv(m, TOKENS)
    first_token = tl.program_id(0) % token_tiles * TOKENS
    first_row = tl.program_id(0) // token_tiles * ROWS
    tokens = tl.minimum(first_token + tl.arange(0, TOKENS), m - 1).to(tl.int64)
    await_inputs(PDL)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(STEPS):
        first_column = (tl.program_id(1) * STEPS + step) * DEPTH
        weights = _unpack_tile(words, scale, zeros, FP4, first_row, first_column, N, K, GROUP, ROWS, DEPTH)
        columns = first_column + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + tokens[:, None] * K + columns, mask=columns < K, other=0.0)
        sums = tl.dot(weights.to(values.dtype), values.T, sums, input_precision="ieee")

    tile = sums.T
    finishes = True
    if SPLITS > 1:
        tile, finishes = add_splits(tile, partials, counters, SPLITS)
    if finishes:
        finish_tile(tile, out, first_token, first_row, m, row_scale, bias, N, GATED, ACCUMULATE)


def packed_product(chip: Chip, x: Tensor, packed: Packed, epilogue: Epilogue, tile: ProductTile | None = None) -> None:
    m, (n, k) = len(x), packed.shape
    tile = tile or choose_tile(chip, m, n, k, x.element_size())
    tiles = triton.cdiv(m, tile.tokens) * triton.cdiv(n, tile.rows)
    launch(
        _packed_product_kernel,
        (tiles, tile.splits),
        *(x, *packed, *split_buffers(x, tiles, tile), *epilogue, m, n, k, packed.group),
        *(tile.tokens, tile.rows, tile.depth, tile.splits),
        PDL=chip.has_dependent_launch,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _unpack_kernel(
    words: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    FP4: tl.constexpr,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_row, first_column = tl.program_id(0) * 4, tl.program_id(1) * DEPTH
    tile = _unpack_tile(words, scale, zeros, FP4, first_row, first_column, N, K, GROUP, 4, DEPTH)
    rows = first_row + tl.arange(0, 4)[:, None]
    columns = first_column + tl.arange(0, DEPTH)[None, :]
    if row_scale is not None:
        tile *= tl.load(row_scale + rows)
    tl.store(out + rows.to(tl.int64) * K + columns, tile, mask=columns < K)


def unpack(packed: Packed, out: Tensor) -> None:
    """Write the whole matrix to `out`, for a product so large that unpacking once beats unpacking for each tile."""
    (n, k), depth = packed.shape, 1024
    launch(_unpack_kernel, (n // 4, triton.cdiv(k, depth)), *packed, out, n, k, packed.group, depth)
