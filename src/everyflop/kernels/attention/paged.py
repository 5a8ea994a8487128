"""Causal attention over paged keys and values. One kernel serves decode and prefill, with different tiles."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention import nvfp4_decode
from everyflop.kernels.attention.choice import AttentionTile, choose_tiles, padded, tile_planner
from everyflop.kernels.attention.decode import MAX_APPENDED_TOKENS, Append, decode_attention, with_decode_kernel
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_pages import load_rows
from everyflop.kernels.attention.paged_reference import Gather, attend_gathered, plan_gathers
from everyflop.kernels.attention.prefill import Prompts, attend_prompts, plan_prompts, suits_prompts
from everyflop.kernels.attention.rope import PLAIN_HEADS, HeadLayout
from everyflop.kernels.attention.shared_tiles import SharedTiles
from everyflop.kernels.attention.tiles import TILE_FIELDS, DecodeTile, Sequences, TilePlanner
from everyflop.kernels.runtime.launch import (
    MAX_COUNTERS,
    arrival_counters,
    arrives_last,
    await_inputs,
    kernel_chip,
    launch,
    prefetch,
    spares_l1,
)

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_NOTHING = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class AttentionPlan:
    """What a step attends to. The reference reads `sequences`; the kernel reads the tiles cut from them."""

    sequences: Sequences
    page_table: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    repeatable: bool = False
    # Zeros, one for each short tile and group of heads. The default is shared by all plans, so it serves one stream.
    counters: Tensor | None = None
    # For each token, how many later ones it sees as well. They are in the same step.
    ahead: Tensor | None = None
    # Set where the short tiles were cut for decode.cu.
    decode: DecodeTile | None = None
    # Another way to cut the short tiles, which `shared_prefix_attention` takes.
    shared: SharedTiles[Tensor] | None = None
    # The reference's indices for each window and layout, made by the first layer that needs them.
    gathers: dict[Hashable, list[Gather]] = field(default_factory=dict)
    # Likewise for the long chunks that Hopper's own kernel takes.
    prompts: dict[Hashable, Prompts | None] = field(default_factory=dict)


def plan_attention(
    sequences: Sequences, page_table: Tensor, queries: Tensor, cache: KVCache, window: int | None = None
) -> AttentionPlan:
    """A plan in tensors of its own. The engine fills fixed buffers in place of this."""
    chip = kernel_chip(queries)
    if chip is None:
        return AttentionPlan(sequences, page_table, page_table[:0], page_table[:0])
    tokens, planner = len(queries), planner_for(chip, queries, cache, window)
    short, long = (torch.empty(count, TILE_FIELDS, dtype=torch.int32) for count in planner.capacity(tokens))
    planner.plan(sequences, short.numpy(), long.numpy())
    return AttentionPlan(
        sequences, page_table, short.to(queries.device), long.to(queries.device), decode=planner.decode
    )


def planner_for(chip: Chip, queries: Tensor, cache: KVCache, window: int | None = None) -> TilePlanner:
    tokens, heads, head_dim = queries.shape
    planner = tile_planner(chip, heads, cache.keys.shape[1], queries.dtype, head_dim, window, cache.is_nvfp4)
    return with_decode_kernel(chip, planner, queries.dtype, cache.keys).for_tokens(tokens)


def split_buffers(planner: TilePlanner, plan: AttentionPlan, queries: Tensor, width: int) -> tuple[Tensor, ...]:
    """Where splits leave their results and the logarithms of their totals, and count their arrivals."""
    blocks = max(1, min(len(plan.short_tiles), planner.split_tiles)) * (queries.shape[1] // planner.group)
    assert blocks <= MAX_COUNTERS
    log_totals = queries.new_empty(blocks * planner.short_rows, dtype=torch.float32)
    counters = arrival_counters(queries.device) if plan.counters is None else plan.counters
    return log_totals.new_empty(len(log_totals), width), log_totals, counters


def paged_attention_reference(
    queries: Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scale: float,
    window: int | None = None,
    *,
    sinks: Tensor | None = None,
    cap: float | None = None,
    chunked: bool = False,
) -> Tensor:
    key = window, chunked, cache.keys.shape, cache.keys.stride()
    if key not in plan.gathers:
        plan.gathers[key] = plan_gathers(plan.sequences, plan.page_table, cache, window, plan.ahead, chunked)
    return attend_gathered(queries, cache, plan.gathers[key], scale, sinks, cap)


@triton.jit
def attend_keys(
    state: tl.tuple,
    query: tl.tensor,
    query_tail: tl.tensor,
    positions: tl.tensor,
    newest: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Online softmax over blocks of keys from `start` to `end`. Nothing outside [begin, end) is read: it may be NaN."""
    weighted, peak, total = state
    dims = tl.arange(0, query.shape[1])[None, :]
    for block in range(start, end, KEYS):
        indices = tl.multiple_of(block, KEYS) + tl.arange(0, KEYS)
        if PAGE_SIZE >= KEYS:
            page = tl.load(pages + block // PAGE_SIZE)
        else:
            page = tl.load(pages + tl.minimum(indices, end - 1) // PAGE_SIZE)
        # page * stride passes 2**31 once a layer's cache exceeds 4 GiB.
        key_offsets = (page.to(tl.int64) * PAGE_STRIDE + indices % PAGE_SIZE * (HEAD_DIM + TAIL))[:, None]
        offsets = key_offsets + dims
        stored = indices < end
        if WINDOW:
            stored &= indices >= begin
        if keys.dtype.element_ty == tl.uint8:
            shares = (tl.broadcast_to(page, (KEYS,)).to(tl.int64) * PAGE_STRIDE)[:, None]
            tokens, live = (indices % PAGE_SIZE)[:, None], stored[:, None] if MASKED else None
            key = load_rows(keys + shares, tokens, live, PAGE_SIZE, HEAD_DIM, query.shape[1])
            value = load_rows(values + shares, tokens, live, PAGE_SIZE, HEAD_DIM, query.shape[1])
        elif MASKED or query.shape[1] != HEAD_DIM:
            readable = stored[:, None] & (dims < HEAD_DIM)
            key = tl.load(keys + offsets, mask=readable, other=0.0)
            value = key if TAIL else tl.load(values + offsets, mask=readable, other=0.0)
        else:
            key = tl.load(keys + offsets)
            value = key if TAIL else tl.load(values + offsets)

        scores = tl.dot(query, key.to(query.dtype).T, input_precision="ieee")
        if TAIL:
            tail_dims = tl.arange(0, query_tail.shape[1])[None, :]
            tail = tl.load(
                keys + key_offsets + HEAD_DIM + tail_dims, mask=stored[:, None] & (tail_dims < TAIL), other=0.0
            )
            scores = tl.dot(query_tail, tail.to(query.dtype).T, scores, input_precision="ieee")
        if CAP is not None:
            # tanh(z) is 2 sigmoid(2 z) - 1. Like `scale`, the cap is in powers of two.
            scores = (2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1) * (CAP / scale)
        if MASKED:
            distance = positions[:, None] - indices[None, :]
            visible = newest[:, None] - indices[None, :] >= 0
            if CHUNKED:
                visible &= distance <= (positions % WINDOW)[:, None]
            elif WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, _NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        base = tl.where(new_peak == _NOTHING, 0.0, new_peak) if MASKED else new_peak
        weights = tl.exp2(scores * scale - base[:, None])
        decay = tl.exp2(peak - base)
        total = total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(query.dtype), value.to(query.dtype), weighted, input_precision="ieee")
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _add_sink(state: tl.tuple, sink: tl.tensor) -> tl.tuple:
    weighted, peak, total = state
    new_peak = tl.maximum(peak, sink)
    base = tl.where(new_peak == _NOTHING, 0.0, new_peak)
    decay = tl.exp2(peak - base)
    return weighted * decay[:, None], new_peak, total * decay + tl.exp2(sink - base)


@triton.jit
def _merge_splits(
    partials: tl.tensor, log_totals: tl.tensor, splits: tl.tensor, live: tl.tensor, ROW_STRIDE: tl.constexpr
) -> tl.tuple:
    """The pointers address the first split's rows. Four splits are loaded at a time, to overlap their latency."""
    merged = tl.zeros(partials.shape, tl.float32)
    peak = tl.full(log_totals.shape, _NOTHING, tl.float32)
    total = tl.zeros(log_totals.shape, tl.float32)
    for first in tl.range(0, splits, 4, num_stages=1):
        for offset in tl.static_range(4):
            row = (first + offset) * ROW_STRIDE
            present = live & (first + offset < splits)
            log_total = tl.load(log_totals + row, mask=present, other=_NOTHING, cache_modifier=".cg")
            part = tl.load(partials + row * partials.shape[1], mask=present, other=0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, log_total)
            base = tl.where(new_peak == _NOTHING, 0.0, new_peak)
            decay, weight = tl.exp2(peak - base), tl.exp2(log_total - base)
            merged = merged * decay + part * weight
            total = total * decay + weight
            peak = new_peak
    total = tl.where(live, total, 1.0)
    return merged / total, peak + tl.log2(total)


@triton.jit(do_not_specialize=["table_stride"])
def _paged_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    tiles: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    counters: tl.tensor,
    out_log_totals: tl.tensor,
    sinks: tl.tensor,
    ahead: tl.tensor,
    scale: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    TAIL_DIMS: tl.constexpr,
    LONG: tl.constexpr,
    SPARE_L1: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A KV head whose queries are cut into PARTS counts that often. With a TAIL, a key is its value and TAIL more."""
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tiles + tl.program_id(0) // KV_HEADS * _TILE_FIELDS
    pages = page_table + tl.load(tile).to(tl.int64) * table_stride
    first_token, count, first_position = tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    split, splits = tl.load(tile + 4), tl.load(tile + 5)
    if count == 0:
        # One block must wait even so: this kernel's end is what tells the next one that all before it have ended.
        if tl.program_id(0) == 0:
            await_inputs(PDL)
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    live = (rows // GROUP < count)[:, None]
    positions = first_position + tl.minimum(rows // GROUP, count - 1)
    heads = ((first_token + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    offsets = heads[:, None] * HEAD_DIM + dims

    begin = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    if CHUNKED:
        begin = first_position // WINDOW * WINDOW
    if out_log_totals is not None:
        begin = tl.load(tile + 6)
    start, end = begin // KEYS * KEYS, first_position + count
    newest = positions
    if ahead is not None:
        newest = positions + tl.load(ahead + first_token + tl.minimum(rows // GROUP, count - 1))
        end = tl.max(newest, 0) + 1
    if partials is not None:
        share = tl.cdiv(tl.cdiv(end - start, KEYS), splits) * KEYS
        start += split * share
        end = tl.minimum(end, start + share)

    NVFP4: tl.constexpr = keys.dtype.element_ty == tl.uint8
    KEY_DIM: tl.constexpr = HEAD_DIM // 16 * 9 if NVFP4 else HEAD_DIM + TAIL
    keys += kv_head // PARTS * PAGE_SIZE * KEY_DIM
    values += kv_head // PARTS * PAGE_SIZE * KEY_DIM
    if PDL and KEYS == 128 and not TAIL and not NVFP4:
        # With so few blocks memory latency is the whole cost, and it can pass while the QKV GEMM ends.
        ahead = tl.minimum(start + tl.arange(0, 256), first_position)
        lines = tl.load(pages + ahead // PAGE_SIZE).to(tl.int64) * STRIDE + ahead % PAGE_SIZE * HEAD_DIM
        for column in tl.static_range(0, HEAD_DIM, 1024 // keys.dtype.element_ty.primitive_bitwidth):
            prefetch(keys + lines + column)
            prefetch(values + lines + column)
    await_inputs(PDL)

    if TAIL:
        queries += heads[:, None] * TAIL
    query = tl.load(queries + offsets, mask=live & (dims < HEAD_DIM), other=0.0)
    if keys.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
        # FP8 widens to float16 in one instruction, and to bfloat16 in three.
        query = query.to(tl.float16)
    query_tail = query
    if TAIL:
        tail_dims = tl.arange(0, TAIL_DIMS)[None, :]
        tails = queries + (heads[:, None] + 1) * HEAD_DIM + tail_dims
        query_tail = tl.load(tails, mask=live & (tail_dims < TAIL), other=0.0).to(query.dtype)
    state = tl.zeros((ROWS, DIMS), tl.float32), tl.full((ROWS,), _NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
    inputs = query, query_tail, positions, newest, keys, values, pages
    if LONG and not WINDOW:
        # Every row sees the blocks before the tile's first position, so they need no mask.
        start = (first_position + 1) // KEYS * KEYS
        state = attend_keys(
            state, *inputs, 0, 0, start, scale, STRIDE, PAGE_SIZE, HEAD_DIM, TAIL, KEYS, WINDOW, CHUNKED, CAP, False
        )
    state = attend_keys(
        state, *inputs, start, begin, end, scale, STRIDE, PAGE_SIZE, HEAD_DIM, TAIL, KEYS, WINDOW, CHUNKED, CAP, True
    )
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + rows % GROUP) * 1.4426950408889634
        state = _add_sink(state, tl.where(split == 0, sink, _NOTHING))
    weighted, peak, total = state
    total = tl.where(total == 0.0, 1.0, total)
    result = weighted * (value_scale / total)[:, None]
    log_total = (peak + tl.log2(total))[:, None]

    if partials is not None and splits > 1:
        first_block = tl.program_id(0) - split * KV_HEADS
        first_rows = (first_block * ROWS + rows)[:, None]
        own_rows = first_rows + split * KV_HEADS * ROWS
        tl.store(partials + own_rows * DIMS + dims, result, mask=live)
        tl.store(log_totals + own_rows, log_total, mask=live)
        if arrives_last(counters + first_block, splits):
            merged, merged_log_total = _merge_splits(
                partials + first_rows * DIMS + dims, log_totals + first_rows, splits, live, KV_HEADS * ROWS
            )
            tl.store(out + offsets, merged, mask=live & (dims < HEAD_DIM))
            if out_log_totals is not None:
                tl.store(out_log_totals + heads[:, None], merged_log_total, mask=live)
    else:
        tl.store(out + offsets, result, mask=live & (dims < HEAD_DIM))
        if out_log_totals is not None:
            tl.store(out_log_totals + heads[:, None], log_total, mask=live)


def paged_attention(
    queries: Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scale: float,
    window: int | None = None,
    tiles: tuple[AttentionTile, AttentionTile] | None = None,
    *,
    sinks: Tensor | None = None,
    cap: float | None = None,
    chunked: bool = False,
    log_totals: Tensor | None = None,
) -> Tensor:
    """`queries` is contiguous [tokens, heads, head_dim]. Rows that belong to no sequence are left unwritten.

    With `window`, a token sees itself and the `window - 1` before it. `sinks` is float32 [heads]: a score that joins
    each of a head's softmaxes and has no value. In a latent cache the values are a view of each key's first part.
    If `chunked`, a token sees no further back than the last multiple of `window`. A score s is `cap * tanh(s / cap)`.
    With `log_totals`, short tiles begin at their first key, and leave there the base-2 logarithm of each row's total.
    """
    chip = kernel_chip(queries)
    if chip is None:
        return paged_attention_reference(queries, cache, plan, scale, window, sinks=sinks, cap=cap, chunked=chunked)
    (tokens, heads, key_dim), (_, kv_heads, page_size, _), head_dim = queries.shape, cache.values.shape, cache.head_dim
    planner = tile_planner(chip, heads, kv_heads, queries.dtype, key_dim, None, cache.is_nvfp4)
    groups, tail = heads // planner.group, key_dim - head_dim
    dims, tail_dims = padded(head_dim), padded(tail)
    short, long = tiles or choose_tiles(chip, planner, queries, cache, plan.repeatable)
    out = queries.new_empty(tokens, heads, head_dim)

    long_tiles = plan.long_tiles
    if suits_prompts(chip, queries, cache) and len(long_tiles) and plan.ahead is None and not (cap or chunked):
        if (key := (window, heads, kv_heads, head_dim)) not in plan.prompts:
            plan.prompts[key] = plan_prompts(plan.sequences, queries, kv_heads, window)
        if prompts := plan.prompts[key]:
            attend_prompts(chip, prompts, queries, cache, plan.page_table, scale, window, sinks, out)
            long_tiles = long_tiles[:0] if len(prompts.runs) else long_tiles

    splits = split_buffers(planner, plan, queries, dims)
    for table, tile, buffers in ((long_tiles, long, (None,) * 4), (plan.short_tiles, short, (*splits, log_totals))):
        is_causal_short = len(table) and table is plan.short_tiles and plan.ahead is None
        if is_causal_short and plan.decode and not (cap or chunked or tiles or tail):
            step = queries, cache, plan.page_table, table, splits
            decode_attention(chip, plan.decode, *step, scale, window, sinks, out, log_totals)
        elif is_causal_short and nvfp4_decode.suits(chip, planner, queries, cache):
            step = queries, cache, plan.page_table, table, splits
            nvfp4_decode.nvfp4_decode(chip, planner.group, *step, scale, window, sinks, cap, chunked, out, log_totals)
        elif len(table):
            launch(
                _paged_attention_kernel,
                (len(table) * groups,),
                *(queries, cache.keys, cache.values, out, plan.page_table, plan.page_table.stride(0), table, *buffers),
                *(sinks, plan.ahead, scale * cache.key_scale * math.log2(math.e), cache.value_scale),
                *(groups, groups // kv_heads, planner.group, head_dim, tail, page_size, cache.keys.stride(0)),
                *(window or 0, chunked, cap and cap * math.log2(math.e), tile.rows, tile.keys, dims, tail_dims),
                LONG=table is long_tiles,
                SPARE_L1=spares_l1(chip, len(queries)),
                PDL=chip.has_dependent_launch,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
    return out


def appends_itself(qkv: Tensor, cache: KVCache, plan: AttentionPlan, append: Append, layout: HeadLayout) -> bool:
    """Whether `append_and_attend` can take the place of `rope_append` and `paged_attention`."""
    is_small = plan.decode is not None and len(qkv) <= MAX_APPENDED_TOKENS
    if not is_small or plan.ahead is not None or plan.shared or layout != PLAIN_HEADS:
        return False
    weights = append.head_norms and append.head_norms.weight
    plain_norms = weights is None or (len(weights) == 2 and weights.dtype == torch.float32)
    return plain_norms and append.rotations.shape[1] == cache.keys.shape[3]


def append_and_attend(
    qkv: Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    append: Append,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One kernel for a small step. It reads old keys early, so no dependent launch before it may write any."""
    chip, (_, kv_heads, _, head_dim) = kernel_chip(qkv), cache.keys.shape
    assert chip is not None and plan.decode is not None
    out = qkv.new_empty(len(qkv), PLAIN_HEADS.query_heads(qkv, cache), head_dim)
    splits = split_buffers(tile_planner(chip, out.shape[1], kv_heads, qkv.dtype, head_dim), plan, out, head_dim)
    inputs = qkv, cache, plan.page_table, plan.short_tiles, splits, scale, window, sinks
    decode_attention(chip, plan.decode, *inputs, out, append=append)
    return out
