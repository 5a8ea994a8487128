"""One token through its experts, in two kernels of pure weight streaming.

Every block makes the choice of experts for itself from the router's logits, which is quicker than waiting for a kernel
to make it. The second kernel also weighs the experts and adds them to the output.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.gemv import GemvTile
from everyflop.kernels.moe import small_experts
from everyflop.kernels.moe.expert_dot import finish_rows, load_rows, multiply_rows, row_shape
from everyflop.kernels.moe.expert_weights import RUN, ExpertWeights
from everyflop.kernels.moe.gating import Gating, apply_gate
from everyflop.kernels.moe.routing import Routing, best_experts, finish_token, weigh_experts
from everyflop.kernels.runtime.launch import avoids, await_inputs, launch

# The second kernel loads this many steps before it waits for the first.
EARLY_STEPS = 3
# The steps are unrolled, and past this size 4-bit ones take a minute to compile. Such experts fill a grouped GEMM.
LARGEST_PACKED_MATRIX = 1 << 23


def suits(gate_up: ExpertWeights, down: ExpertWeights) -> bool:
    fits = not down.packed or down.shape[1] * down.shape[2] <= LARGEST_PACKED_MATRIX
    return fits and not (gate_up.layout or down.layout or avoids("moe/expert_gemv"))


def choose_tiles(down: ExpertWeights, top_k: int) -> tuple[GemvTile, GemvTile]:
    _, hidden, width = down.shape
    # The second kernel's block takes the same rows of every chosen expert, and gives each expert whole warps.
    warps = 8 if width * top_k > 8192 else 4
    share = 256 * max(1, warps // triton.next_power_of_2(top_k))
    columns = [min(most, triton.next_power_of_2(max(k, RUN))) for most, k in ((1024, hidden), (share, width))]
    rows = 16 if down.packed else 8
    return GemvTile(rows, columns[0], 4), GemvTile(rows // 2, columns[1], warps)


@triton.jit
def _gate_up_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    logits: tl.tensor,
    correction: tl.tensor,
    kv_slots: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    OWNED: tl.constexpr,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    GATING: tl.constexpr,
    SHAPE: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    choice, first_row = tl.program_id(1), tl.program_id(0) * SHAPE.rows
    if PDL:
        # In this order, so that the next kernel may read the logits as soon as it starts.
        gdc_wait()
        gdc_launch_dependents()
    real = tl.load(kv_slots) >= 0
    best = best_experts(logits, correction, EXPERTS, RULE, WARPS, ".ca")
    expert = tl.max(tl.where(tl.arange(0, best.shape[0]) == choice, best, 0)) - FIRST
    if not real or expert < 0 or expert >= OWNED:
        return
    if places is not None:
        expert = tl.load(places + expert)

    experts, used = expert + tl.zeros((1,), tl.int32), tl.full((1,), True, tl.int1)
    sums, squares = 0.0, 0.0
    for start in tl.static_range(0, tl.constexpr(SHAPE.k), tl.constexpr(SHAPE.columns)):
        loaded = load_rows((values, scale, zeros), experts, used, first_row, start, SHAPE)
        dots, more_squares = multiply_rows(loaded, x, norm_weight, used, start, SHAPE)
        sums, squares = sums + dots, squares + more_squares
    factor = tl.rsqrt(tl.sum(squares) / (SHAPE.k * SHAPE.side_by_side) + eps)
    activated = apply_gate(finish_rows(sums, factor, row_scale, bias, experts, used, first_row, SHAPE), GATING)
    outputs = first_row // 2 + tl.arange(0, activated.shape[1])[None, :]
    tl.store(out + choice * (SHAPE.n // 2) + outputs, activated, mask=outputs < SHAPE.n // 2)


@triton.jit
def _down_kernel(
    x: tl.tensor,
    logits: tl.tensor,
    correction: tl.tensor,
    expert_scale: tl.tensor,
    kv_slots: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    bias: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    FIRST: tl.constexpr,
    OWNED: tl.constexpr,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    SHAPE: tl.constexpr,
    WARPS: tl.constexpr,
    STEPS: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_row, real = tl.program_id(0) * SHAPE.rows, tl.load(kv_slots) >= 0
    best = best_experts(logits, correction, EXPERTS, RULE, WARPS)
    experts = best - FIRST
    used = real & (experts >= 0) & (experts < OWNED)
    if places is not None:
        experts = tl.load(places + experts, used, 0)
    # The weights do not depend on the previous kernel: memory stays busy while that one drains.
    early: tl.tuple = ()
    for step in tl.static_range(EARLY):
        early += (load_rows((values, scale, zeros), experts, used, first_row, step * SHAPE.columns, SHAPE),)
    weights = weigh_experts(logits, best, expert_scale, EXPERTS, RULE)
    await_inputs(PDL)

    sums = 0.0
    for step in tl.static_range(STEPS):
        if step < EARLY:
            loaded = early[step]
        else:
            loaded = load_rows((values, scale, zeros), experts, used, first_row, step * SHAPE.columns, SHAPE)
        sums += multiply_rows(loaded, x, None, used, step * SHAPE.columns, SHAPE)[0]
    results = finish_rows(sums, 1.0, row_scale, bias, experts, used, first_row, SHAPE)
    total = tl.sum(tl.where(used[:, None], results * weights[:, None], 0.0), 0)
    finish_token(total, 0, first_row + tl.arange(0, total.shape[0]), shared, shared_gate, out, ACCUMULATE, SHAPE.n)


def _matrices(matrices: ExpertWeights) -> tuple[Tensor | None, ...]:
    """One scale for all of an 8-bit row is applied at the end."""
    by_row = not matrices.packed and matrices.group == matrices.shape[2]
    return (matrices.values, None, None, matrices.scale, matrices.bias) if by_row else matrices[:5]


def expert_gemv(
    chip: Chip,
    x: Tensor,
    norm: Norm,
    logits: Tensor,
    routing: Routing,
    kv_slots: Tensor,
    gate_up: ExpertWeights,
    gating: Gating,
    down: ExpertWeights,
    shared: Tensor | None,
    shared_gate: Tensor | None,
    out: Tensor,
    accumulate: bool,
    tiles: tuple[GemvTile, GemvTile] | None = None,
    places: Tensor | None = None,
) -> None:
    """`x` is [1, hidden], and is not quantised for 8-bit weights. The rest is as in `combine` and `Groups`."""
    if tiles is None and small_experts.suits(chip, x, norm, logits.shape[1], routing, gate_up, down):
        operands = x, norm, logits, routing, kv_slots, gate_up, gating, down, shared, shared_gate, out
        return small_experts.small_experts(chip, *operands, accumulate, places)
    (_, hidden, width), (rule, owned, correction, expert_scale) = down.shape, routing
    first, second = tiles or choose_tiles(down, rule.top_k)
    activated = x.new_empty(rule.top_k, width)
    choosing = owned.start, len(owned), logits.shape[1], rule
    launch(
        _gate_up_kernel,
        (triton.cdiv(2 * width, first.rows), rule.top_k),
        *(x, *norm, logits, correction, kv_slots, places, *_matrices(gate_up), activated),
        *(*choosing, gating, row_shape(gate_up, first, 1), first.warps),
        PDL=chip.has_dependent_launch,
        num_warps=first.warps,
    )
    shape, steps = row_shape(down, second, triton.next_power_of_2(rule.top_k)), triton.cdiv(width, second.columns)
    launch(
        _down_kernel,
        (triton.cdiv(hidden, second.rows),),
        *(activated, logits, correction, expert_scale, kv_slots, places, *_matrices(down)),
        *(shared, shared_gate, out, accumulate, *choosing, shape, second.warps),
        STEPS=steps,
        EARLY=min(steps, EARLY_STEPS),
        PDL=chip.has_dependent_launch,
        num_warps=second.warps,
    )
