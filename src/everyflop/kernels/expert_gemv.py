"""One token through its experts, in two kernels of pure weight streaming.

Every block makes the choice of experts for itself from the router's logits, which is quicker than waiting for a kernel
to make it. The second kernel also weighs the experts and adds them to the output.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from everyflop.hardware.chip import Chip
from everyflop.kernels.expert_stack import Stack
from everyflop.kernels.gating import Gating, apply_gate
from everyflop.kernels.gemv import GemvTile
from everyflop.kernels.launch import await_inputs, launch
from everyflop.kernels.norm import Norm
from everyflop.kernels.routing import Routing, best_experts, finish_token, weigh_experts


def suits(stack: Stack) -> bool:
    """It takes plain weights, and 8-bit ones with a scale a row."""
    return not stack.packed and stack.group == stack.shape[2]


def choose_tiles(hidden: int, width: int, top_k: int) -> tuple[GemvTile, GemvTile]:
    columns = min(1024, triton.next_power_of_2(max(hidden, 8)))
    # The second kernel's block takes the same rows of every chosen expert, and gives each expert whole warps.
    warps = 8 if width * top_k > 8192 else 4
    share = 256 * max(1, warps // triton.next_power_of_2(top_k))
    return GemvTile(8, columns, 4), GemvTile(4, min(share, triton.next_power_of_2(max(width, 8))), warps)


@triton.jit
def _gate_up_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    logits: tl.tensor,
    correction: tl.tensor,
    cache_slots: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    OWNED: tl.constexpr,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    GATING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    choice, first_row = tl.program_id(1), tl.program_id(0) * ROWS
    if PDL:
        # In this order, so that the next kernel may read the logits as soon as it starts.
        gdc_wait()
        gdc_launch_dependents()
    real = tl.load(cache_slots) >= 0
    best = best_experts(logits, correction, EXPERTS, RULE, WARPS)
    expert = tl.max(tl.where(tl.arange(0, best.shape[0]) == choice, best, 0)) - FIRST
    if not real or expert < 0 or expert >= OWNED:
        return

    rows = expert.to(tl.int64) * N + tl.minimum(first_row + tl.arange(0, ROWS), N - 1)[None, :]
    lanes = tl.arange(0, COLUMNS // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    sums = tl.zeros((COLUMNS // 8, ROWS), tl.float32)
    squares = tl.zeros((COLUMNS // 8, 1), tl.float32)
    for start in tl.static_range(0, K, COLUMNS):
        columns = start + lanes
        inside = columns < K
        tile = tl.load(values + rows[:, :, None] * K + columns, mask=inside, other=0.0, eviction_policy="evict_first")
        inputs = tl.load(x + columns, mask=inside, other=0.0).to(tl.float32)
        squares += tl.sum(inputs * inputs, 2)
        inputs *= tl.load(norm_weight + columns, mask=inside, other=0.0).to(tl.float32)
        sums += tl.sum(tile.to(tl.float32) * inputs, 2)

    result = tl.sum(sums, 0)[None, :] * tl.rsqrt(tl.sum(squares) / K + eps)
    if scale is not None:
        result *= tl.load(scale + rows)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    outputs = first_row // 2 + tl.arange(0, ROWS // 2)[None, :]
    tl.store(out + choice * (N // 2) + outputs, apply_gate(result, GATING), mask=outputs < N // 2)


@triton.jit
def _down_kernel(
    x: tl.tensor,
    logits: tl.tensor,
    correction: tl.tensor,
    expert_scale: tl.tensor,
    cache_slots: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    FIRST: tl.constexpr,
    OWNED: tl.constexpr,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    choices = tl.arange(0, triton.next_power_of_2(RULE.top_k))[:, None]
    real = tl.load(cache_slots) >= 0
    best = best_experts(logits, correction, EXPERTS, RULE, WARPS)
    experts = best[:, None] - FIRST
    used = real & (experts >= 0) & (experts < OWNED)

    first_row = tl.program_id(0) * ROWS
    rows = experts.to(tl.int64) * N + tl.minimum(first_row + tl.arange(0, ROWS), N - 1)[None, :]
    # Tiles are [thread, choice, row, vector].
    lanes = tl.arange(0, COLUMNS // 8)[:, None, None, None] * 8 + tl.arange(0, 8)[None, None, None, :]
    starts, readable = values + rows[None, :, :, None] * K + lanes, used[None, :, :, None]
    # The weights do not depend on the previous kernel: memory stays busy while that one drains.
    tiles: tl.tuple = ()
    for start in tl.static_range(0, EARLY * COLUMNS, COLUMNS):
        tiles += (tl.load(starts + start, readable & (lanes < K - start), 0.0, eviction_policy="evict_first"),)
    weights = weigh_experts(logits, best, expert_scale, EXPERTS, RULE)[:, None]
    await_inputs(PDL)

    sums = tl.zeros((COLUMNS // 8, choices.shape[0], ROWS), tl.float32)
    for start in tl.static_range(0, K, COLUMNS):
        inside = readable & (lanes < K - start)
        if start < EARLY * COLUMNS:
            tile = tiles[start // COLUMNS]
        else:
            tile = tl.load(starts + start, inside, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + choices[None, :, :, None] * K + start + lanes, inside, 0.0)
        sums += tl.sum(tile.to(tl.float32) * inputs.to(tl.float32), 3)

    results = tl.sum(sums, 0)
    if scale is not None:
        results *= tl.load(scale + rows, mask=used, other=0.0)
    if bias is not None:
        results += tl.load(bias + rows, mask=used, other=0.0).to(tl.float32)
    total = tl.sum(tl.where(used, results * weights, 0.0), 0)
    finish_token(total, 0, first_row + tl.arange(0, ROWS), shared, shared_gate, out, ACCUMULATE, N)


def expert_gemv(
    chip: Chip,
    x: Tensor,
    norm: Norm,
    logits: Tensor,
    routing: Routing,
    cache_slots: Tensor,
    gate_up: Stack,
    gating: Gating,
    down: Stack,
    shared: Tensor | None,
    shared_gate: Tensor | None,
    out: Tensor,
    accumulate: bool,
    tiles: tuple[GemvTile, GemvTile] | None = None,
    early: int = 3,
) -> None:
    """`x` is [1, hidden], and is not quantised for 8-bit weights. The last arguments are those of `combine`."""
    (_, hidden, width), (rule, owned, correction, expert_scale) = down.shape, routing
    first, second = tiles or choose_tiles(hidden, width, rule.top_k)
    activated = x.new_empty(rule.top_k, width)
    choosing = owned.start, len(owned), logits.shape[1], rule
    launch(
        _gate_up_kernel,
        (triton.cdiv(2 * width, first.rows), rule.top_k),
        *(x, *norm, logits, correction, cache_slots, gate_up.values, gate_up.scale, gate_up.bias, activated),
        *(*choosing, gating, 2 * width, hidden, *first),
        PDL=chip.has_dependent_launch,
        num_warps=first.warps,
    )
    launch(
        _down_kernel,
        (triton.cdiv(hidden, second.rows),),
        *(activated, logits, correction, expert_scale, cache_slots, down.values, down.scale, down.bias),
        *(shared, shared_gate, out, accumulate, *choosing, hidden, width, *second),
        EARLY=min(early, triton.cdiv(width, second.columns)),
        PDL=chip.has_dependent_launch,
        num_warps=second.warps,
    )
