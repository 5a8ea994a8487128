"""From a router's logits to each token's experts, and from those to each expert's tokens. Sizes stay on the device.

A pair is one of a token's choices, numbered `token * top_k + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

# Logits are read past L1, unless the kernel has waited for the one that wrote them.
_L2 = tl.constexpr(".cg")


class Rule(NamedTuple):
    """Scores are the softmax of the logits, or their `sigmoid`. A softmax after the choice is `renormalize`.

    Only experts of the `top_groups` best `groups` are chosen. A group counts as the sum of its `group_best` best.
    """

    top_k: int
    sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1


class Routing(NamedTuple):
    """`correction` changes only which experts are chosen, and `expert_scale` only their weights. Both are float32.

    Experts are numbered from the first of `owned`.
    """

    rule: Rule
    owned: range
    correction: Tensor | None = None
    expert_scale: Tensor | None = None


class Choices(NamedTuple):
    """Both are [tokens, top_k]. The expert is -1 for padding, and where it is not owned."""

    experts: Tensor
    weights: Tensor


class Groups(NamedTuple):
    """The first `counts[e]` of `pairs[e]` are the pairs of expert e, ascending. `pairs` is [experts, tokens].

    `spread` is the number of experts that pairs go to, here and on other ranks. With `places`, the matrices of expert e
    are at the index `places[e]`.
    """

    counts: Tensor
    pairs: Tensor
    top_k: int
    spread: int
    places: Tensor | None = None


def choose_experts_reference(logits: Tensor, routing: Routing, kv_slots: Tensor) -> Choices:
    rule, owned = routing.rule, routing.owned
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    merits = scores if rule.sigmoid or rule.group_best > 1 else logits
    if routing.correction is not None:
        merits = scores + routing.correction
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        best = _best(grouped.topk(rule.group_best).values.sum(2), rule.top_groups)
        allowed = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
        merits = grouped.masked_fill(~allowed[..., None], -torch.inf).flatten(1)
    experts = _best(merits, rule.top_k)
    weights = scores.gather(1, experts)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if routing.expert_scale is not None:
        weights = weights * routing.expert_scale[experts]
    used = (kv_slots[:, None] >= 0) & (experts >= owned.start) & (experts < owned.stop)
    return Choices(torch.where(used, experts - owned.start, -1).int(), torch.where(used, weights * rule.scale, 0.0))


def _best(merits: Tensor, count: int) -> Tensor:
    """Of equals, the first."""
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]


def group_pairs_reference(experts: Tensor, count: int, spread: int) -> Groups:
    members = experts.flatten() == torch.arange(count, device=experts.device)[:, None]
    pairs = (~members).argsort(dim=1, stable=True)[:, : len(experts)]
    return Groups(members.sum(1).int(), pairs.int(), experts.shape[1], spread)


@triton.jit
def _keys(merits: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Distinct unsigned integers in the order of the floats, NaN included. The lowest bits give way to the index."""
    LAST: tl.constexpr = merits.shape[1] - 1
    bits = merits.to(tl.int32, bitcast=True)
    ordered = tl.where(allowed, bits ^ (bits >> 31 | -(2**31)), 0)
    return (ordered & ~LAST | LAST - tl.arange(0, LAST + 1)[None, :]).to(tl.uint32, bitcast=True)


@triton.jit
def _next_key(keys: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The largest below `last`, or of all if that is 0. Larger ones wrap around, so this takes a few instructions."""
    return last - 1 - tl.min(last - 1 - keys, 1, keep_dims=True)


@triton.jit
def _in_best_groups(merits: tl.tensor, EXPERTS: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = EXPERTS // RULE.groups
    indices = tl.arange(0, merits.shape[1])[None, :]
    totals = tl.zeros_like(merits)
    for group in range(RULE.groups):
        keys, key = _keys(merits, indices // SIZE == group), tl.zeros((merits.shape[0], 1), tl.uint32)
        for _ in tl.static_range(tl.constexpr(RULE.group_best)):
            key = _next_key(keys, key)
        total = tl.sum(tl.where(keys >= key, merits, 0.0), 1, keep_dims=True)
        totals = tl.where(indices // SIZE == group, total, totals)
    # A group's members have equal totals, so their keys follow each other.
    group_keys, group_key = _keys(totals, indices < EXPERTS), tl.zeros((merits.shape[0], 1), tl.uint32)
    for _ in tl.static_range(tl.constexpr(RULE.top_groups)):
        group_key = _next_key(group_keys, group_key) - (SIZE - 1)
    return group_keys >= group_key


@triton.jit
def _load_logits(logits: tl.tensor, indices: tl.tensor, EXPERTS: tl.constexpr, CACHE: tl.constexpr = _L2) -> tl.tensor:
    return tl.load(logits + indices, mask=indices < EXPERTS, other=-float("inf"), cache_modifier=CACHE)


@triton.jit
def best_experts(
    logits: tl.tensor,
    correction: tl.tensor,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    WARPS: tl.constexpr,
    CACHE: tl.constexpr = _L2,
) -> tl.tensor:
    """One token's experts, best first, padded with -1 to a power of two. Each warp works alone on a copy."""
    indices = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :] + tl.zeros((WARPS, 1), tl.int32)
    merits = _load_logits(logits, indices, EXPERTS, CACHE)
    if RULE.sigmoid:
        merits = tl.sigmoid(merits)
    elif correction is not None or RULE.group_best > 1:
        merits = tl.exp(merits - tl.max(merits, 1, keep_dims=True))
        merits /= tl.sum(merits, 1, keep_dims=True)
    if correction is not None:
        merits += tl.load(correction + indices, mask=indices < EXPERTS, other=0.0)
    allowed = indices < EXPERTS
    if RULE.top_groups < RULE.groups:
        allowed &= _in_best_groups(merits, EXPERTS, RULE)
    keys, key = _keys(merits, allowed), tl.zeros((WARPS, 1), tl.uint32)
    places = tl.arange(0, triton.next_power_of_2(RULE.top_k))[None, :]
    best = tl.zeros((WARPS, places.shape[1]), tl.uint32)
    for place in tl.static_range(tl.constexpr(RULE.top_k)):
        key = _next_key(keys, key)
        best = tl.where(places == place, key, best)
    return tl.max(tl.where(places < RULE.top_k, ~best.to(tl.int32, bitcast=True) & indices.shape[1] - 1, -1), 0)


@triton.jit
def weigh_experts(
    logits: tl.tensor, experts: tl.tensor, expert_scale: tl.tensor, EXPERTS: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    chosen = _load_logits(logits, tl.where(experts >= 0, experts, EXPERTS), EXPERTS)
    if RULE.sigmoid:
        weights = tl.sigmoid(chosen)
    elif RULE.renormalize:
        weights = tl.exp(chosen - tl.max(chosen))
    else:
        every = _load_logits(logits, tl.arange(0, triton.next_power_of_2(EXPERTS)), EXPERTS)
        weights = tl.exp(chosen - tl.max(every)) / tl.sum(tl.exp(every - tl.max(every)))
    if RULE.renormalize:
        weights /= tl.sum(weights) + 1e-20
    if expert_scale is not None:
        weights *= tl.load(expert_scale + experts, mask=experts >= 0, other=0.0)
    return weights * RULE.scale


@triton.jit
def _choose_kernel(
    logits: tl.tensor,
    correction: tl.tensor,
    expert_scale: tl.tensor,
    kv_slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    FIRST: tl.constexpr,
    OWNED: tl.constexpr,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    await_inputs(PDL)
    real = tl.load(kv_slots + token) >= 0
    best = best_experts(logits + token * EXPERTS, correction, EXPERTS, RULE, 1)
    scores = weigh_experts(logits + token * EXPERTS, best, expert_scale, EXPERTS, RULE)
    used = real & (best >= FIRST) & (best < FIRST + OWNED)
    pairs = token * RULE.top_k + tl.arange(0, best.shape[0])
    tl.store(experts + pairs, tl.where(used, best - FIRST, -1), mask=best >= 0)
    tl.store(weights + pairs, tl.where(used, scores, 0.0), mask=best >= 0)


def choose_experts(logits: Tensor, routing: Routing, kv_slots: Tensor) -> Choices:
    """`logits` is float32 [tokens, experts]. A token with a negative KV slot is padding."""
    chip = kernel_chip(logits, "moe")
    if chip is None:
        return choose_experts_reference(logits, routing, kv_slots)
    (tokens, count), (rule, owned, *tensors) = logits.shape, routing
    choices = Choices(logits.new_empty(tokens, rule.top_k, dtype=torch.int32), logits.new_empty(tokens, rule.top_k))
    launch(
        _choose_kernel,
        (tokens,),
        *(logits, *tensors, kv_slots, *choices, owned.start, len(owned), count, rule),
        PDL=chip.has_dependent_launch,
        num_warps=1,
    )
    return choices


@triton.jit(do_not_specialize=["tokens"])
def _group_kernel(
    experts: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, choices = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    await_inputs(PDL)
    count = 0
    for start in range(0, tokens, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        candidates = rows * TOP_K + choices
        chosen = tl.load(experts + candidates, mask=(rows < tokens) & (choices < TOP_K), other=-1)
        pair = tl.max(tl.where(chosen == expert, candidates, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(found) - 1, pair, mask=pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def group_pairs(experts: Tensor, count: int, spread: int) -> Groups:
    """`experts` is int32 [tokens, top_k], below `count`. A token names no expert twice."""
    chip = kernel_chip(experts, "moe")
    if chip is None:
        return group_pairs_reference(experts, count, spread)
    tokens, top_k = experts.shape
    groups = Groups(experts.new_empty(count), experts.new_empty(count, tokens), top_k, spread)
    block, warps = (128, 4) if tokens <= 256 else (1024, 8)
    launch(
        _group_kernel,
        (count,),
        *(experts, groups.counts, groups.pairs, tokens, top_k, block),
        PDL=chip.has_dependent_launch,
        num_warps=warps,
    )
    return groups


def combine_reference(
    results: Tensor, choices: Choices, shared: Tensor | None, shared_gate: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    parts = results.unflatten(0, choices.experts.shape).float() * choices.weights[..., None]
    total = torch.where(choices.experts[..., None] >= 0, parts, 0.0).sum(1)
    if shared is not None:
        total += shared if shared_gate is None else shared * shared_gate.float().sigmoid()
    out.copy_(total + out if accumulate else total)


@triton.jit
def finish_token(
    total: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add the shared expert to the routed ones' `total`, and store it."""
    offsets, inside = token * WIDTH + columns, columns < WIDTH
    if shared is not None:
        common = tl.load(shared + offsets, mask=inside, other=0.0).to(tl.float32)
        if shared_gate is not None:
            common *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
        total += common
    if ACCUMULATE:
        total += tl.load(out + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, total, mask=inside)


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        result = tl.load(results + pair * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        total += tl.where(tl.load(experts + pair) >= 0, result * tl.load(weights + pair), 0.0)
    finish_token(total, token, columns, shared, shared_gate, out, ACCUMULATE, WIDTH)


def combine(
    results: Tensor, choices: Choices, shared: Tensor | None, shared_gate: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    """Add the pairs' weighted `results` in order, and `shared` times the sigmoid of `shared_gate` [tokens, 1]."""
    chip = kernel_chip(out, "moe")
    if chip is None:
        return combine_reference(results, choices, shared, shared_gate, out, accumulate)
    (tokens, width), block = out.shape, 1024
    launch(
        _combine_kernel,
        (tokens, triton.cdiv(width, block)),
        *(results, *choices, shared, shared_gate, out, accumulate, width, choices.experts.shape[1], block),
        PDL=chip.has_dependent_launch,
    )
