"""Cascade attention: a prefix is read once for all the sequences that share it, and merged in by log-sum-exp."""

import math
from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.core.step import SharedPrefixes
from everyflop.kernels.attention.choice import choose_shared_tile, padded, tile_planner
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import AttentionPlan, attend_keys, paged_attention, planner_for
from everyflop.kernels.attention.shared_tiles import (
    MEMBER_FIELDS,
    SHARED_FIELDS,
    SharedTiles,
    most_parts,
    plan_shared,
    shared_shapes,
)
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch, spares_l1

_FIELDS = tl.constexpr((SHARED_FIELDS, MEMBER_FIELDS))
_NOTHING = tl.constexpr(float("-inf"))
MERGED_HEADS, MERGED_PARTS = 4, 8


def with_shared_prefixes(
    plan: AttentionPlan, prefixes: SharedPrefixes, queries: Tensor, cache: KVCache
) -> AttentionPlan:
    """For a plan from `plan_attention`. The engine fills fixed buffers in place of this."""
    if (chip := kernel_chip(queries)) is None:
        return plan
    planner = planner_for(chip, queries, cache)
    tables = SharedTiles(*(np.zeros(shape, np.int32) for shape in shared_shapes(planner, len(queries))))
    plan_shared(planner, plan.sequences, prefixes, tables)
    return replace(plan, shared=SharedTiles(*(torch.from_numpy(table).to(queries.device) for table in tables)))


@triton.jit(do_not_specialize=["table_stride"])
def _shared_prefix_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    members: tl.tensor,
    parts: tl.tensor,
    part_log_totals: tl.tensor,
    scale: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    SPARE_L1: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Blocks take the tiles in turn, since a grid with room for the most that a step can have would be mostly idle."""
    kv_head = tl.program_id(0) % KV_HEADS
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    keys += kv_head * HEAD_STRIDE
    values += kv_head * HEAD_STRIDE
    count = tl.load(tile_count)
    await_inputs(PDL)
    for index in range(tl.program_id(0) // KV_HEADS, count, tl.num_programs(0) // KV_HEADS):
        tile = tiles + index * _FIELDS[0]
        pages = page_table + tl.load(tile).to(tl.int64) * table_stride
        member, live = members + (tl.load(tile + 1) + rows // GROUP) * _FIELDS[1], rows // GROUP < tl.load(tile + 2)
        begin, end = tl.load(tile + 3), tl.load(tile + 4)
        heads, inside = kv_head * GROUP + rows % GROUP, live[:, None] & (dims < HEAD_DIM)
        query_rows = tl.load(member, mask=live, other=0).to(tl.int64) * KV_HEADS * GROUP + heads
        query = tl.load(queries + query_rows[:, None] * HEAD_DIM + dims, mask=inside, other=0.0)
        if keys.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
            query = query.to(tl.float16)
        state = (
            tl.zeros((ROWS, DIMS), tl.float32),
            tl.full((ROWS,), _NOTHING, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        inputs = query, query, rows, rows, keys, values, pages, begin, begin, end, scale
        weighted, peak, total = attend_keys(state, *inputs, STRIDE, PAGE_SIZE, HEAD_DIM, 0, KEYS, 0, False, CAP, False)
        part_rows = (tl.load(member + 1, mask=live, other=0) + tl.load(tile + 5)) * KV_HEADS * GROUP + heads
        tl.store(parts + part_rows[:, None] * HEAD_DIM + dims, weighted * (value_scale / total)[:, None], mask=inside)
        tl.store(part_log_totals + part_rows, peak + tl.log2(total), mask=live)


@triton.jit
def _merge_parts_kernel(
    out: tl.tensor,
    log_totals: tl.tensor,
    parts: tl.tensor,
    part_log_totals: tl.tensor,
    part_starts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    first, end = tl.load(part_starts + token), tl.load(part_starts + token + 1)
    await_inputs(PDL)
    if first == end:
        return
    heads, dims = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    own, inside = out + (token * HEADS + heads) * HEAD_DIM + dims, (heads < HEADS) & (dims < HEAD_DIM)
    merged = tl.load(own, mask=inside, other=0.0).to(tl.float32)
    peak = tl.load(log_totals + token * HEADS + heads + 0 * dims, mask=inside, other=0.0)
    total = tl.full(peak.shape, 1.0, tl.float32)
    for start in tl.range(first, end, BLOCK_PARTS, num_stages=1):
        # All the loads come first, to overlap their latency.
        loaded = ()
        for offset in tl.static_range(BLOCK_PARTS):
            rows, present = (start + offset) * HEADS + heads, inside & (start + offset < end)
            log_total = tl.load(part_log_totals + rows + 0 * dims, mask=present, other=_NOTHING)
            loaded += (log_total, tl.load(parts + rows * HEAD_DIM + dims, mask=present, other=0.0))  # type: ignore[assignment]
        for offset in tl.static_range(BLOCK_PARTS):
            new_peak = tl.maximum(peak, loaded[2 * offset])
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(loaded[2 * offset] - new_peak)
            merged, total, peak = merged * decay + weight * loaded[2 * offset + 1], total * decay + weight, new_peak
    tl.store(own, merged / total, mask=inside)


def shared_prefix_attention(
    queries: Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scale: float,
    *,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """What `paged_attention` gives with no window, for a plan that has `shared` tiles."""
    if (chip := kernel_chip(queries)) is None or (shared := plan.shared) is None:
        return paged_attention(queries, cache, plan, scale, sinks=sinks, cap=cap)
    (tokens, heads, head_dim), (_, kv_heads, page_size, _) = queries.shape, cache.keys.shape
    planner = tile_planner(chip, heads, kv_heads, queries.dtype, head_dim)
    tile = choose_shared_tile(chip, planner, queries, cache)
    parts = queries.new_empty(most_parts(planner, tokens), heads, head_dim)
    part_log_totals, log_totals = (
        queries.new_empty(count, heads, dtype=torch.float32) for count in (len(parts), tokens)
    )
    launch(
        _shared_prefix_kernel,
        (planner.shared_tiles * kv_heads,),
        *(queries, cache.keys, cache.values, plan.page_table, plan.page_table.stride(0), *shared[:3]),
        *(parts, part_log_totals, scale * cache.key_scale * math.log2(math.e), cache.value_scale),
        *(kv_heads, planner.group, head_dim, page_size, *cache.keys.stride()[:2], cap and cap * math.log2(math.e)),
        *(tile.rows, tile.keys, padded(head_dim)),
        SPARE_L1=spares_l1(chip, tokens),
        PDL=chip.has_dependent_launch,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    suffixes = replace(plan, short_tiles=shared.suffix_tiles)
    out = paged_attention(queries, cache, suffixes, scale, sinks=sinks, cap=cap, log_totals=log_totals)
    launch(
        _merge_parts_kernel,
        (tokens, triton.cdiv(heads, MERGED_HEADS)),
        *(out, log_totals, parts, part_log_totals, shared.part_starts),
        *(heads, head_dim, padded(head_dim), MERGED_HEADS, MERGED_PARTS),
        PDL=chip.has_dependent_launch,
    )
    return out
