"""Everything between the QKV GEMM and attention, in one pass: head norms, rotary embedding, and the KV append."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.attention.kv_cache import KVCache, to_cache_type
from everyflop.kernels.attention.nvfp4_append import nvfp4_append
from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

HEADS_PER_BLOCK = 16


class HeadLayout(NamedTuple):
    """How a QKV GEMM differs from all query heads, then all key heads, then all value heads."""

    # Each query head is followed by a gate of its size.
    gated: bool = False
    # How many of the two parts after the queries are there. With 1 the keys serve as values, and with 0 none is stored.
    kv_parts: int = 2
    # Rotated pairs are neighbours, not halves.
    interleaved: bool = False
    stores_values: bool = True

    def query_heads(self, qkv: Tensor, cache: KVCache) -> int:
        _, kv_heads, _, head_dim = cache.keys.shape
        return (qkv.shape[1] // head_dim - self.kv_parts * kv_heads) // (1 + self.gated)


PLAIN_HEADS = HeadLayout()


def rope_append_reference(
    qkv: Tensor,
    cache: KVCache,
    kv_slots: Tensor | None,
    rotations: Tensor | None,
    rotation_rows: Tensor,
    head_norms: Norm | None = None,
    layout: HeadLayout = PLAIN_HEADS,
    query_gains: Tensor | None = None,
) -> Tensor:
    _, kv_heads, page_size, head_dim = cache.keys.shape
    heads, count = qkv.view(len(qkv), -1, head_dim), layout.query_heads(qkv, cache)
    rotated = heads[:, : count + (kv_heads if layout.kv_parts else 0)]
    if layout.gated:
        rotated = torch.cat([heads[:, : 2 * count : 2], heads[:, 2 * count : 2 * count + kv_heads]], 1)
    values = heads[:, -kv_heads:]
    if head_norms:
        is_key = torch.arange(rotated.shape[1], device=qkv.device) >= count
        rotated = rms_norm_reference(rotated, Norm(head_norms.weight[is_key.long()], head_norms.eps))
        if len(head_norms.weight) == 3:
            values = rms_norm_reference(values, Norm(head_norms.weight[2], head_norms.eps))
    if rotations is not None:
        cos, sin = rotations[rotation_rows].unsqueeze(1).chunk(2, -1)
        half = cos.shape[-1]
        first, second, rest = rotated.split([half, half, head_dim - 2 * half], -1)
        if layout.interleaved:
            first, second = rotated[..., : 2 * half].unflatten(-1, (half, 2)).unbind(-1)
        turned = first * cos - second * sin, second * cos + first * sin
        rotated = torch.cat([torch.stack(turned, -1).flatten(-2), rest] if layout.interleaved else [*turned, rest], -1)
    queries, keys = rotated[:, :count], rotated[:, count:]
    if query_gains is not None:
        queries = queries * query_gains[rotation_rows][:, None, None]
    if layout.kv_parts:
        if kv_slots is None:
            kv_slots = torch.arange(len(qkv), device=qkv.device)
        elif kv_slots.min() < 0:
            real = kv_slots >= 0
            kv_slots, keys, values = kv_slots[real], keys[real], values[real]
        pages, offsets = kv_slots // page_size, kv_slots % page_size
        cache.keys[pages, :, offsets] = to_cache_type(keys, cache.key_scale, cache.keys.dtype)
        if layout.stores_values:
            cache.values[pages, :, offsets] = to_cache_type(values, cache.value_scale, cache.values.dtype)
    return queries.to(qkv.dtype).contiguous()


@triton.jit
def _store_part(
    part: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    query_starts: tl.tensor,
    is_query: tl.tensor,
    cache_starts: tl.tensor,
    is_cached: tl.tensor,
    to_stored: tl.tensor,
) -> None:
    tl.store(query_starts + columns, part, mask=is_query & inside)
    # Triton's cast to FP8 saturates.
    tl.store(cache_starts + columns, (part * to_stored).to(cache_starts.dtype.element_ty), mask=is_cached & inside)


@triton.jit
def _rope_append_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: float,
    value_scale: float,
    kv_slots: tl.tensor,
    rotations: tl.tensor,
    rotation_rows: tl.tensor,
    query_gains: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HALF: tl.constexpr,
    GATED: tl.constexpr,
    KV_PARTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    STORES_VALUES: tl.constexpr,
    NORMS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    is_head = heads < HEADS + ((2 if STORES_VALUES else 1) * KV_HEADS if KV_PARTS else 0)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = pairs < HALF
    kv_slot = token if kv_slots is None else tl.load(kv_slots + token).to(tl.int64)
    if rotations is not None:
        angles = rotations + tl.load(rotation_rows + token).to(tl.int64) * 2 * HALF + pairs
        cos = tl.load(angles, mask=in_half, other=0.0)
        sin = tl.load(angles + HALF, mask=in_half, other=0.0)
    APART: tl.constexpr = 1 if INTERLEAVED else HALF
    if INTERLEAVED:
        pairs *= 2
    await_inputs(PDL)

    places = heads + tl.minimum(heads, HEADS) if GATED else heads
    if KV_PARTS == 1:
        places -= tl.where(is_value, KV_HEADS, 0)
    sources = qkv + (token * ((2 if GATED else 1) * HEADS + KV_PARTS * KV_HEADS) + places) * HEAD_DIM
    first = tl.load(sources + pairs, mask=is_head & in_half, other=0.0).to(tl.float32)
    second = tl.load(sources + APART + pairs, mask=is_head & in_half, other=0.0).to(tl.float32)
    if BLOCK_REST:
        unrotated = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        in_rest = unrotated < HEAD_DIM
        rest = tl.load(sources + unrotated, mask=is_head & in_rest, other=0.0).to(tl.float32)
    if norm_weights is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        if BLOCK_REST:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares / HEAD_DIM + eps)
        part = tl.where(is_query, 0, tl.where(is_value, 2, 1))
        normed, weights = part < NORMS, norm_weights + tl.minimum(part, NORMS - 1) * HEAD_DIM
        first *= tl.where(normed, factor * tl.load(weights + pairs, mask=in_half, other=0.0), 1.0)
        second *= tl.where(normed, factor * tl.load(weights + APART + pairs, mask=in_half, other=0.0), 1.0)
        if BLOCK_REST:
            rest *= tl.where(normed, factor * tl.load(weights + unrotated, mask=in_rest, other=0.0), 1.0)
    if rotations is not None:
        turned = tl.where(is_value, first, first * cos - second * sin)
        second = tl.where(is_value, second, second * cos + first * sin)
        first = turned
    if query_gains is not None:
        gain = tl.where(is_query, tl.load(query_gains + tl.load(rotation_rows + token)), 1.0)
        first, second = first * gain, second * gain
        if BLOCK_REST:
            rest *= gain

    query_starts = queries + (token * HEADS + heads) * HEAD_DIM
    kv_head = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS)
    offsets = kv_slot // PAGE_SIZE * PAGE_STRIDE + (kv_head * PAGE_SIZE + kv_slot % PAGE_SIZE) * HEAD_DIM
    cache_starts = tl.where(is_value, values, keys) + offsets
    is_cached = is_head & ~is_query & (kv_slot >= 0)
    to_stored = 1.0 / tl.where(is_value, value_scale, key_scale)
    _store_part(first, pairs, in_half, query_starts, is_query, cache_starts, is_cached, to_stored)
    _store_part(second, APART + pairs, in_half, query_starts, is_query, cache_starts, is_cached, to_stored)
    if BLOCK_REST:
        _store_part(rest, unrotated, in_rest, query_starts, is_query, cache_starts, is_cached, to_stored)


def rope_append(
    qkv: Tensor,
    cache: KVCache,
    kv_slots: Tensor | None,
    rotations: Tensor | None,
    rotation_rows: Tensor,
    head_norms: Norm | None = None,
    layout: HeadLayout = PLAIN_HEADS,
    query_gains: Tensor | None = None,
) -> Tensor:
    """Store each token's key and value at its KV slot, and return the queries as [tokens, heads, head_dim].

    A negative slot marks padding. With no slots, the tokens fill the cache in order.
    A row of `rotations` is float32 cosines, then sines; None leaves positions out.
    `head_norms.weight` has a row of weights for the queries, one for the keys, and perhaps one for the values.
    `query_gains` has a float32 factor for the queries at each of the rotation rows.
    """
    if cache.is_nvfp4:
        assert kv_slots is not None
        # A block's scale needs the whole head turned first, so the step's keys and values wait in pages of one token.
        keys, values = qkv.new_empty(2, len(qkv), cache.keys.shape[1], 1, cache.head_dim)
        queries = rope_append(
            qkv, KVCache(keys, values), None, rotations, rotation_rows, head_norms, layout, query_gains
        )
        return nvfp4_append(queries, keys[:, :, 0], values[:, :, 0], cache, kv_slots if layout.kv_parts else None)
    chip = kernel_chip(qkv)
    if chip is None:
        return rope_append_reference(qkv, cache, kv_slots, rotations, rotation_rows, head_norms, layout, query_gains)
    _, kv_heads, page_size, head_dim = cache.keys.shape
    heads = layout.query_heads(qkv, cache)
    half = (head_dim if rotations is None else rotations.shape[1]) // 2
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    launch(
        _rope_append_kernel,
        (len(qkv), triton.cdiv(heads + (2 * kv_heads if layout.kv_parts else 0), HEADS_PER_BLOCK)),
        *(qkv, queries, *cache[:4], kv_slots, rotations, rotation_rows, query_gains, *(head_norms or (None, 0.0))),
        *(heads, kv_heads, head_dim, page_size, cache.keys.stride(0), half, *layout),
        NORMS=len(head_norms.weight) if head_norms else 0,
        BLOCK_HALF=triton.next_power_of_2(half),
        BLOCK_REST=triton.next_power_of_2(head_dim - 2 * half) if head_dim > 2 * half else 0,
        BLOCK_HEADS=HEADS_PER_BLOCK,
        PDL=chip.has_dependent_launch,
    )
    return queries
