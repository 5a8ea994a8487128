"""Each pair's input times its expert's matrix, in one launch whose grid covers any spread of pairs over the experts.

The weights are the left operand: few tokens are then the instruction's narrow side, and 4-bit weights go from registers
straight to the tensor cores. K is never split, so a pair's result does not depend on the other pairs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import quantize_rows, quantize_rows_reference
from everyflop.kernels.gemm.gguf_linear import gguf_chip
from everyflop.kernels.gemm.unpacking import FP4_SHORTFALL, add_gemm, widen_weights
from everyflop.kernels.moe import hopper_grouped
from everyflop.kernels.moe.expert_weights import RUN, ExpertWeights, unpack_tile
from everyflop.kernels.moe.gating import Gating, apply_gate, gate_reference
from everyflop.kernels.moe.gguf_experts import gguf_grouped_gemm
from everyflop.kernels.moe.hopper_grouped import Order
from everyflop.kernels.moe.routing import Groups
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch


class GroupedTile(NamedTuple):
    """An expert's last tile may be nearly empty. It is halved up to `halvings` times to fit."""

    tokens: int
    rows: int
    depth: int
    warps: int = 4
    stages: int = 4
    halvings: int = 0


def choose_tile(chip: Chip, share: float, matrices: ExpertWeights, input_bytes: int) -> GroupedTile:
    """`share` is the number of pairs that an expert gets on average."""
    tokens = min(max(triton.next_power_of_2(int(1.5 * share)), 16), 128 if chip.has_wgmma else 64)
    (_, n, k), narrow = matrices.shape, tokens <= 32
    if input_bytes == 4:
        tokens, rows, depth = min(tokens, 32), 64, RUN
    elif matrices.packed:
        rows, depth = (64, 128) if narrow else (128, 64)
    elif matrices.group < k:
        rows, depth = 64, matrices.group
    else:
        rows, depth = (64, 256 // input_bytes) if narrow else (256 if tokens == 128 else 128, 128 // input_bytes)
    rows, depth = min(rows, max(64, triton.next_power_of_2(n))), min(depth, max(RUN, triton.next_power_of_2(k)))
    stage_bytes = (tokens * input_bytes + rows * (1 if matrices.packed else input_bytes)) * depth
    stages = min(4, (chip.shared_memory_bytes - 4096) // stage_bytes)
    return GroupedTile(tokens, rows, depth, 8 if rows == 256 else 4, stages, max(0, tokens.bit_length() - 6))


def grouped_gemm_reference(
    x: Tensor, matrices: ExpertWeights, groups: Groups, out: Tensor, gating: Gating | None, addend: Tensor | None
) -> None:
    pairs_per_input = len(out) // len(x)
    if matrices.rounds_inputs:
        values, x_scale = quantize_rows_reference(x, matrices.values.dtype, matrices.group)
        x = values.float() * x_scale.repeat_interleave(matrices.group, 1)
    for expert, count in enumerate(groups.counts.tolist()):
        if count:
            pairs = groups.pairs[expert, :count].long()
            place = expert if groups.places is None else int(groups.places[expert])
            result = (x[pairs // pairs_per_input] @ matrices.matrix(place).to(x.dtype).T).float()
            if matrices.bias is not None:
                result += matrices.bias[place]
            if addend is not None:
                result += addend[pairs]
            out[pairs] = (gate_reference(result, gating) if gating else result).to(out.dtype)


class _Shape(NamedTuple):
    n: int
    k: int
    group: int
    fp4: bool
    pairs_per_input: int
    rows: int
    depth: int
    wgmma: bool


@triton.jit
def _tile_sums(
    x: tl.tensor,
    x_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    inputs: tl.tensor,
    real: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    expert: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, inputs], with every scale but `row_scale` applied."""
    N: tl.constexpr = SHAPE.n
    K: tl.constexpr = SHAPE.k
    DEPTH: tl.constexpr = SHAPE.depth
    GROUPS: tl.constexpr = K // SHAPE.group
    PACKED: tl.constexpr = values.dtype.element_ty == tl.int32
    FAST: tl.constexpr = x.dtype.element_ty == tl.bfloat16
    values += expert * (N * K // 8 if PACKED else N * K)
    if scale is not None:
        scale += expert * (GROUPS * N)
    if zeros is not None:
        zeros += expert * (GROUPS * N)

    INTEGER: tl.constexpr = x.dtype.element_ty == tl.int8 and GROUPS == 1
    sums = tl.zeros((rows.shape[0], inputs.shape[0]), tl.int32 if INTEGER else tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        inside = columns < K if K % DEPTH else tl.full(columns.shape, True, tl.int1)
        # Were a tile's spare tokens to repeat a real one, all blocks would queue for that one line of the cache.
        tokens = tl.load(x + inputs[:, None] * K + columns, mask=real[:, None] & inside, other=0.0)
        if PACKED:
            RUNS: tl.constexpr = DEPTH // 32
            weights = unpack_tile(
                values, scale, zeros, first_row, step * RUNS, N, K, SHAPE.group, SHAPE.rows, RUNS, SHAPE.fp4, FAST
            )
            sums = add_gemm(sums, weights, tokens, SHAPE.wgmma)
        else:
            weights = tl.load(values + rows[:, None] * K + columns, mask=inside, other=0.0)
            if values.dtype.element_ty == tl.uint8:
                widened = widen_weights(weights).to(tokens.dtype)
                if GROUPS > 1:
                    row_scales = tl.load(scale + step * DEPTH // SHAPE.group * N + rows)
                    sums += tl.dot(widened, tokens.T, input_precision="ieee") * row_scales[:, None]
                else:
                    sums = add_gemm(sums, widened, tokens, SHAPE.wgmma)
            elif GROUPS > 1:
                factors = tl.load(scale + step * N + rows)[:, None] * tl.load(x_scale + inputs * GROUPS + step)[None, :]
                sums += tl.dot(weights, tokens.T).to(tl.float32) * factors
            else:
                sums = tl.dot(weights, tokens.T, sums, input_precision="ieee", out_dtype=sums.dtype)

    result = sums.to(tl.float32)
    if x_scale is not None and GROUPS == 1:
        result *= tl.load(scale + rows)[:, None] * tl.load(x_scale + inputs)[None, :]
    if values.dtype.element_ty == tl.uint8 and GROUPS == 1:
        result *= tl.load(scale + rows)[:, None]
    if SHAPE.fp4 and FAST:
        result *= FP4_SHORTFALL
    return result


@triton.jit
def _write_tile(
    operands: tl.tuple,
    results: tl.tuple,
    members: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    expert: tl.tensor,
    TOKENS: tl.constexpr,
    SHAPE: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    N: tl.constexpr = SHAPE.n
    x, x_scale, values, scale, zeros = operands
    row_scale, bias, addend, out = results
    real = tl.arange(0, TOKENS) < count
    pairs = tl.load(members + tl.arange(0, TOKENS), mask=real, other=0).to(tl.int64)
    rows = first_row + tl.arange(0, SHAPE.rows)
    if N % SHAPE.rows:
        # Unlike a minimum, this leaves runs of rows that the compiler can load as vectors.
        rows %= N
    tile = _tile_sums(
        x, x_scale, values, scale, zeros, pairs // SHAPE.pairs_per_input, real, first_row, rows, expert, SHAPE
    )
    if row_scale is not None:
        tile *= tl.load(row_scale + expert * N + rows)[:, None]
    if bias is not None:
        tile += tl.load(bias + expert * N + rows).to(tl.float32)[:, None]
    tile = tile.T
    if addend is not None:
        tile += tl.load(addend + pairs[:, None] * N + rows[None, :]).to(tl.float32)
    if GATING is not None:
        tile = apply_gate(tile, GATING)
    SHRINK: tl.constexpr = SHAPE.rows // tile.shape[1]
    columns = first_row // SHRINK + tl.arange(0, tile.shape[1])[None, :]
    inside = real[:, None] & (columns < N // SHRINK)
    tl.store(out + pairs[:, None] * (N // SHRINK) + columns, tile, mask=inside)


@triton.jit(do_not_specialize=["capacity"])
def _grouped_gemm_kernel(
    x: tl.tensor,
    x_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    capacity: int,
    EXPERTS: tl.constexpr,
    SHAPE: tl.constexpr,
    GATING: tl.constexpr,
    TOKENS: tl.constexpr,
    HALVINGS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (SHAPE.n + SHAPE.rows - 1) // SHAPE.rows
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    await_inputs(PDL)
    blocks = tl.cdiv(tl.load(counts + experts, mask=experts < EXPERTS, other=0), TOKENS) * ROW_TILES
    earlier = tl.cumsum(blocks) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    # Neighbouring blocks share their weights, so each comes from memory once.
    index, count = tl.program_id(0) - tl.sum(tl.where(earlier, blocks, 0)), tl.load(counts + expert)
    first_token = index % tl.cdiv(count, TOKENS) * TOKENS
    first_row = index // tl.cdiv(count, TOKENS) * SHAPE.rows
    members, count = pairs + expert * capacity + first_token, count - first_token
    if places is not None:
        expert = tl.load(places + expert)
    operands, results = (x, x_scale, values, scale, zeros), (row_scale, bias, addend, out)
    for halving in tl.static_range(HALVINGS + 1):
        fits = count <= TOKENS >> halving or halving == 0
        if fits and (count > TOKENS >> halving + 1 or halving == HALVINGS):
            _write_tile(
                operands, results, members, count, first_row, expert.to(tl.int64), TOKENS >> halving, SHAPE, GATING
            )


def grouped_gemm(
    x: Tensor,
    matrices: ExpertWeights,
    groups: Groups,
    gating: Gating | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
    tile: GroupedTile | None = None,
) -> Tensor:
    """`x` has a row for each token, or for each pair. Returns a row for each pair, written only for those in `groups`.

    `addend` [pairs, n] is added before the gate. Where the weights round their inputs, they do so in their groups.
    """
    (_, n, k), (experts, tokens) = matrices.shape, groups.pairs.shape
    pairs = tokens * groups.top_k
    out = x.new_empty(pairs, n // (2 if gating else 1)) if out is None else out
    chip, x_scale = (gguf_chip if matrices.layout else kernel_chip)(x, "moe"), None
    if chip is None:
        grouped_gemm_reference(x, matrices, groups, out, gating, addend)
        return out
    if matrices.layout:
        gguf_grouped_gemm(chip, x, matrices, groups, out, gating, addend)
        return out
    if tile is None and hopper_grouped.suits(chip, x.dtype, matrices, groups):
        hopper_grouped.hopper_grouped_gemm(chip, x, matrices, groups, out, gating, addend)
        return out
    if matrices.rounds_inputs:
        x, x_scale = quantize_rows(x, matrices.values.dtype, None, matrices.group if matrices.group < k else None)
    tile = tile or choose_tile(chip, pairs / groups.spread, matrices, x.element_size())
    # Each expert that has pairs adds at most one tile that is not full.
    token_tiles = (pairs + min(experts, pairs) * (tile.tokens - 1)) // tile.tokens
    shape = _Shape(n, k, matrices.group, matrices.fp4, pairs // len(x), tile.rows, tile.depth, chip.has_wgmma)
    launch(
        _grouped_gemm_kernel,
        (token_tiles * triton.cdiv(n, tile.rows),),
        *(x, x_scale, *matrices[:5], addend, out, groups.counts, groups.pairs, groups.places),
        *(tokens, experts, shape, gating),
        TOKENS=tile.tokens,
        HALVINGS=tile.halvings,
        PDL=chip.has_dependent_launch,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def grouped_mlp(x: Tensor, gate_up: ExpertWeights, gating: Gating, down: ExpertWeights, groups: Groups) -> Tensor:
    """Both of the experts' GEMMs. On Hopper, the rows between them are sorted by expert, so TMA can fetch them."""
    chip = kernel_chip(x, "moe")
    if chip is None or not all(hopper_grouped.suits(chip, x.dtype, matrices, groups) for matrices in (gate_up, down)):
        return grouped_gemm(grouped_gemm(x, gate_up, groups, gating), down, groups)
    activated, out = (x.new_empty(len(x) * groups.top_k, width) for width in (down.shape[2], down.shape[1]))
    hopper_grouped.hopper_grouped_gemm(chip, x, gate_up, groups, activated, gating, None, Order(results=True))
    hopper_grouped.hopper_grouped_gemm(chip, activated, down, groups, out, None, None, Order(inputs=True))
    return out
