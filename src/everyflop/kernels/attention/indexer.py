"""DeepSeek's sparse attention: which keys each token attends to.

Every token has a narrow index key in the cache. A query scores a key as the sum over its index heads of
weight * relu(query . key), and keeps the best. One kernel writes the scores, and another finds the least that is kept,
four bits at a time. Both read lengths from the device, and have nothing to do while a context is short.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.attention.choice import padded
from everyflop.kernels.attention.paged import AttentionPlan
from everyflop.kernels.attention.tiles import MAX_SPLITS, TILE_FIELDS
from everyflop.kernels.runtime.launch import kernel_chip, launch

# A long step is scored in slices of tokens, each with at most this many float32 scores.
MAX_SCORES = 1 << 25
MAX_TILE_TOKENS = 64


class Selection(NamedTuple):
    """A token attends to the first `counts` of its row of `kv_slots`, which are in the order of their positions."""

    kv_slots: Tensor
    counts: Tensor


def select_keys_reference(queries: Tensor, weights: Tensor, keys: Tensor, plan: AttentionPlan, kept: int) -> Selection:
    kv_slots, page_size, token = plan.page_table.new_zeros(len(queries), kept), keys.shape[2], 0
    counts = kv_slots.new_zeros(len(queries))
    for row, count, first in zip(*(field.tolist() for field in plan.sequences), strict=True):
        positions = torch.arange(first + count, device=keys.device)
        pages, offsets = plan.page_table[row, positions // page_size], positions % page_size
        stored = keys[pages, 0, offsets].float()
        for length in range(first + 1, first + count + 1):
            scores = weights[token] @ (queries[token].float() @ stored[:length].T).relu()
            best = scores.argsort(descending=True, stable=True)[:kept].sort().values
            kv_slots[token, : len(best)], counts[token] = pages[best] * page_size + offsets[best], len(best)
            token += 1
    return Selection(kv_slots, counts)


@triton.jit
def _open_tiles_kernel(tiles: tl.tensor, places: tl.tensor, FIELDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """A token's place is its row of the page table, and the length of its context."""
    tile, offsets = tiles + tl.program_id(0) * FIELDS, tl.arange(0, BLOCK)
    own, live = places + 2 * (tl.load(tile + 1) + offsets), offsets < tl.load(tile + 2)
    tl.store(own, tl.load(tile), mask=live)
    tl.store(own + 1, tl.load(tile + 3) + offsets + 1, mask=live)


@triton.jit(do_not_specialize=["first", "table_stride", "capacity"])
def _score_keys_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    places: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    first: int,
    capacity: int,
    KEPT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = (first + tl.program_id(0)).to(tl.int64)
    pages = page_table + tl.load(places + 2 * token).to(tl.int64) * table_stride
    length = tl.minimum(tl.load(places + 2 * token + 1), capacity)
    if length > KEPT:
        heads, dims = tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
        has_query = (heads < HEADS)[:, None] & (dims < DIM)
        query = tl.load(queries + (token * HEADS + heads)[:, None] * DIM + dims, mask=has_query, other=0.0)
        weight = tl.load(weights + token * HEADS + heads, mask=heads < HEADS, other=0.0)
        for start in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
            positions = start + tl.arange(0, KEYS)
            stored = tl.minimum(positions, length - 1)
            offsets = tl.load(pages + stored // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE + stored % PAGE_SIZE * DIM
            key = tl.load(keys + offsets[:, None] + dims, mask=dims < DIM, other=0.0).to(query.dtype)
            matches = tl.maximum(tl.dot(key, query.T, input_precision="ieee"), 0.0)
            own = scores + tl.program_id(0) * capacity + positions
            tl.store(own, tl.sum(matches * weight[None, :], 1), mask=positions < length)


@triton.jit
def _ranks(scores: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, and 0 past the end."""
    bits = tl.load(scores + positions, mask=positions < length, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(positions < length, bits ^ (bits >> 31 | -(2**31)), 0).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first", "table_stride", "capacity"])
def _keep_best_kernel(
    kv_slots: tl.tensor,
    scores: tl.tensor,
    places: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    first: int,
    capacity: int,
    KEPT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, offsets = (first + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    pages = page_table + tl.load(places + 2 * token).to(tl.int64) * table_stride
    length = tl.minimum(tl.load(places + 2 * token + 1), capacity)
    scores += tl.program_id(0) * capacity
    # Where all are kept none has a score, and all tie at 0.
    scored = tl.where(length > KEPT, length, 0)
    least, digits = tl.zeros((1,), tl.uint32), tl.arange(0, 16).to(tl.uint32)
    for place in tl.static_range(8):
        candidates, reached = least + (digits << (28 - 4 * place)), tl.zeros((16, BLOCK), tl.int32)
        for start in range(0, scored, BLOCK):
            reached += (_ranks(scores, start + offsets, scored)[None, :] >= candidates[:, None]).to(tl.int32)
        least = tl.max(tl.where(tl.sum(reached, 1) >= KEPT, candidates, least), 0, keep_dims=True)

    ties_left, taken = tl.full((), KEPT, tl.int32), 0
    for start in range(0, scored, BLOCK):
        ties_left -= tl.sum((_ranks(scores, start + offsets, scored) > least).to(tl.int32))
    for start in range(0, length, BLOCK):
        positions = start + offsets
        ranks = _ranks(scores, positions, scored)
        ties = ((ranks == least) & (positions < length)).to(tl.int32)
        chosen = (ranks > least) | ((ties > 0) & (tl.cumsum(ties) <= ties_left))
        page = tl.load(pages + positions // PAGE_SIZE, mask=chosen, other=0)
        targets = kv_slots + token * KEPT + taken + tl.cumsum(chosen.to(tl.int32)) - 1
        tl.store(targets, page * PAGE_SIZE + positions % PAGE_SIZE, mask=chosen)
        ties_left -= tl.sum(ties)
        taken += tl.sum(chosen.to(tl.int32))


def select_keys(queries: Tensor, weights: Tensor, keys: Tensor, plan: AttentionPlan, kept: int) -> Selection:
    """`queries` is [tokens, heads, size], `weights` float32 [tokens, heads], and `keys` [pages, 1, page size, size].

    Of equal scores, the earlier key is kept. Padding keeps none.
    """
    chip = kernel_chip(queries)
    if chip is None:
        return select_keys_reference(queries, weights, keys, plan, kept)
    (tokens, heads, size), table, page_size = queries.shape, plan.page_table, keys.shape[2]
    places, kv_slots = table.new_zeros(tokens, 2), table.new_empty(tokens, kept)
    for tiles in (plan.short_tiles, plan.long_tiles):
        launch(_open_tiles_kernel, (len(tiles),), tiles, places, TILE_FIELDS, MAX_TILE_TOKENS)
    capacity = table.shape[1] * page_size
    scores = weights.new_empty(min(tokens, max(MAX_SCORES // capacity, 1)), capacity)
    for first in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - first)
        shared = scores, places, table, table.stride(0), first, capacity, kept, page_size
        grid = count, min(triton.cdiv(4 * chip.sm_count, count), MAX_SPLITS)
        sizes = keys.stride(0), heads, size, padded(heads), padded(size), 128 // queries.element_size()
        launch(_score_keys_kernel, grid, queries, weights, keys, *shared, *sizes)
        launch(_keep_best_kernel, (count,), kv_slots, *shared, BLOCK=1024, num_warps=8)
    return Selection(kv_slots, places[:, 1].clamp(max=kept))
