"""The engine's paged attention for callers whose lengths are on the device: a small kernel cuts the tiles there."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.core.step import MAX_SHORT_QUERY
from everyflop.kernels.attention.choice import tile_planner
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import AttentionPlan, paged_attention, paged_attention_reference
from everyflop.kernels.attention.tiles import MAX_SPLITS, MIN_SPLIT_CONTEXT, TILE_FIELDS, Sequences
from everyflop.kernels.runtime.launch import kernel_chip, launch

BLOCK = 128


def paged_batch_reference(
    q: Tensor,
    cache: KVCache,
    page_table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computed and returned in float32."""
    tokens, ends = q.shape[1], lengths.cpu().numpy()
    counts = ends.clip(0, tokens)
    sequences = Sequences(np.arange(len(q), dtype=np.int32), counts, ends - counts)
    plan = AttentionPlan(sequences, page_table, page_table[:0], page_table[:0])
    present = torch.arange(tokens, device=q.device) >= tokens - lengths[:, None]
    out = q.new_zeros(*q.shape[:3], cache.values.shape[3], dtype=torch.float32)
    out[present] = paged_attention_reference(q[present].float(), cache, plan, scale, window, sinks=sinks)
    return out


@triton.jit(do_not_specialize=["total", "tokens", "tile_tokens", "most_splits", "capacity"])
def _cut_tiles_kernel(
    lengths: tl.tensor,
    tiles: tl.tensor,
    counters: tl.tensor,
    total: int,
    tokens: int,
    tile_tokens: int,
    most_splits: int,
    capacity: int,
    SPLIT_CONTEXT: tl.constexpr,
    FIELDS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    pieces = tl.cdiv(tokens, tile_tokens)
    sequence, piece, split = index // most_splits // pieces, index // most_splits % pieces, index % most_splits
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence, mask=live, other=0), 0), capacity)
    # A query at position -1 sees nothing and gets zeros. Any before it are left out.
    first = tl.maximum(piece * tile_tokens, tokens - length - 1)
    count = tl.maximum(tl.minimum(piece * tile_tokens + tile_tokens, tokens) - first, 0)
    splits = tl.minimum(tl.maximum(length // SPLIT_CONTEXT, 1), most_splits)
    count = tl.where(split < splits, count, 0)
    fields = sequence, sequence * tokens + first, count, length - tokens + first, split, splits
    for field in tl.static_range(6):
        tl.store(tiles + index * FIELDS + field, fields[field], mask=live)
    for group in range(GROUPS):
        tl.store(counters + group * total + index, 0, mask=live)


def paged_batch(
    q: Tensor,
    cache: KVCache,
    page_table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    repeatable: bool = False,
) -> Tensor:
    """`q` is [batch, tokens, heads, head_dim]: the last `tokens` of each sequence, whose keys are already stored."""
    batch, tokens, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = cache.keys.shape
    chip = kernel_chip(q)
    if 0 in (q.numel(), pages, page_table.numel()):
        return q.new_zeros(q.shape)
    if chip is None:
        return paged_batch_reference(q, cache, page_table, lengths, scale, window, sinks).to(q.dtype)

    planner = tile_planner(chip, heads, kv_heads, q.dtype, head_dim)
    is_long = tokens > MAX_SHORT_QUERY and planner.long_rows >= planner.group
    tile_tokens = (planner.long_rows if is_long else planner.short_rows) // planner.group
    whole_tiles, capacity = batch * triton.cdiv(tokens, tile_tokens), page_table.shape[1] * page_size
    # Lengths may be uneven, so take all the splits that the kernel has buffers for: twice the spare tiles.
    most_splits = min(2 * planner.spare_tiles // whole_tiles, capacity // MIN_SPLIT_CONTEXT, MAX_SPLITS)
    splits = 1 if is_long or repeatable else max(1, most_splits)
    tiles = lengths.new_empty(whole_tiles * splits, TILE_FIELDS)
    # Each call has counters of its own, since callers may run it on several streams at once.
    groups = heads // planner.group
    counters = lengths.new_empty(len(tiles) * groups)
    sizes = len(tiles), tokens, tile_tokens, splits, capacity, MIN_SPLIT_CONTEXT, TILE_FIELDS, groups, BLOCK
    launch(_cut_tiles_kernel, (triton.cdiv(len(tiles), BLOCK),), lengths.contiguous(), tiles, counters, *sizes)
    # This launch must stand between the two: the attention kernel reads its tiles before its predecessor has ended.
    page_table = page_table.clamp(0, pages - 1).contiguous()

    unread = Sequences(*np.zeros((3, 0), np.int32))
    plan = AttentionPlan(
        unread, page_table, *((tiles[:0], tiles) if is_long else (tiles, tiles[:0])), repeatable, counters
    )
    out = paged_attention(q.flatten(0, 1).contiguous(), cache, plan, scale, window, sinks=sinks).unflatten(
        0, (batch, tokens)
    )
    if tokens > 1:
        absent = torch.arange(tokens, device=q.device) < tokens - lengths[:, None]
        out.masked_fill_(absent[:, :, None, None], 0)
    return out
