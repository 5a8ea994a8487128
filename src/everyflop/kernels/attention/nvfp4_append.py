"""Stores a step's keys and values in an NVFP4 cache.

A few channels of a key are far larger than the rest, and would set the scale of their blocks. So keys are divided by
the cache's smoothing and turned by a Hadamard matrix. Queries are multiplied and turned alike, which keeps the scores.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.attention import nvfp4_pages
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_pages import SHORTFALL, codes_and_scales, pack_reference
from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch

MAX_ROTATED = 128
# Up to here a step waits for the slowest block, and past it for all of them.
FEW_TOKENS = 256
_SCALE_STEPS, _ATTEMPTS = tl.constexpr(nvfp4_pages.SCALE_STEPS), tl.constexpr(len(nvfp4_pages.SCALE_STEPS))
_LARGEST_SCALE = tl.constexpr(nvfp4_pages.LARGEST_SCALE)


def rotated_width(head_dim: int) -> int:
    """A head is turned in runs of this many channels."""
    return min(head_dim & -head_dim, MAX_ROTATED)


@cache
def _hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of ones and minus ones, which every type holds exactly."""
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]), matrix)
    return matrix.to(device, dtype)


def rotate_reference(x: Tensor) -> Tensor:
    width = rotated_width(x.shape[-1])
    return (x.unflatten(-1, (-1, width)) @ _hadamard(width, x.dtype, x.device)).flatten(-2) * width**-0.5


def nvfp4_append_reference(
    queries: Tensor, keys: Tensor, values: Tensor, cache: KVCache, kv_slots: Tensor | None
) -> Tensor:
    smooth_queries, smooth_keys = queries.float(), keys.float()
    if cache.smoothing is not None:
        smooth_queries = smooth_queries * cache.smoothing.repeat_interleave(queries.shape[1] // keys.shape[1], 0)
        smooth_keys = smooth_keys / cache.smoothing
    if kv_slots is not None:
        _store_reference(cache.keys, rotate_reference(smooth_keys) * (SHORTFALL / cache.key_scale), kv_slots)
        _store_reference(cache.values, values.float() * (SHORTFALL / cache.value_scale), kv_slots)
    return rotate_reference(smooth_queries).to(queries.dtype)


def _store_reference(pages: Tensor, rows: Tensor, kv_slots: Tensor) -> None:
    real, page_size = kv_slots >= 0, pages.shape[2]
    for part, packed in zip(codes_and_scales(pages), pack_reference(rows[real]), strict=True):
        part[kv_slots[real] // page_size, :, kv_slots[real] % page_size] = packed


@triton.jit
def _round_to_e2m1(ratios: tl.tensor) -> tl.tensor:
    """Adding a power of two whose last bit is worth the codes' spacing rounds to them."""
    shifter = (tl.maximum(ratios, 1.0).to(tl.int32, bitcast=True) & 0x7F800000) + (22 << 23)
    return tl.minimum((ratios + shifter.to(tl.float32, bitcast=True)) - shifter.to(tl.float32, bitcast=True), 6.0)


@triton.jit
def _scale_of(byte: tl.tensor) -> tl.tensor:
    return (byte << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _pack(x: tl.tensor) -> tl.tuple:
    """Words of codes [rows, width / 8] and scales [rows, width / 16]."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // 16
    x = tl.reshape(x, (ROWS, BLOCKS, 16))
    sizes = tl.minimum(tl.abs(x), 8 * 448.0)
    peaks = (tl.max(sizes, 2, keep_dims=True) * (1 / (6 * 256))).to(tl.float16)
    nearest = (peaks.to(tl.int16, bitcast=True).to(tl.int32) + 64) >> 7
    best, least = tl.full(nearest.shape, 1, tl.int32), tl.full(nearest.shape, float("inf"), tl.float32)
    for attempt in tl.static_range(_ATTEMPTS):
        byte = tl.minimum(tl.maximum(nearest + _SCALE_STEPS[attempt], 1), _LARGEST_SCALE)
        scale = _scale_of(byte)
        misses = _round_to_e2m1(sizes * (1.0 / scale)) * scale - sizes
        error = tl.sum(misses * misses, 2, keep_dims=True)
        best, least = tl.where(error < least, byte, best), tl.minimum(error, least)
    # As a float16, 2^-14 of a magnitude has its code just above the ninth bit.
    tiny = (_round_to_e2m1(sizes * (1.0 / _scale_of(best))) * 2.0**-14).to(tl.float16)
    codes = tiny.to(tl.int16, bitcast=True).to(tl.int32) >> 9 | tl.where(x < 0.0, 8, 0)
    channels = tl.arange(0, 8)[None, None, :]
    words = tl.sum(tl.reshape(codes, (ROWS, 2 * BLOCKS, 8)) << channels % 2 * 16 + channels // 2 * 4, 2)
    return words, tl.reshape(best, (ROWS, BLOCKS))


@triton.jit
def _rotate(x: tl.tensor, hadamard: tl.tensor) -> tl.tensor:
    """Not yet divided by the square root of the width."""
    return tl.dot(x.to(hadamard.dtype), hadamard, input_precision="tf32x3")


@triton.jit(do_not_specialize=["tokens"])
def _nvfp4_append_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    smoothing: tl.tensor,
    rotation: tl.tensor,
    kv_slots: tl.tensor,
    tokens: int,
    key_factor: float,
    value_factor: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row is WIDTH channels of a KV head. The grid's second axis runs over its queries, its key and its value."""
    RUNS: tl.constexpr = HEAD_DIM // WIDTH
    part, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, first = rows // (KV_HEADS * RUNS), rows // RUNS % KV_HEADS, rows % RUNS * WIDTH
    live, columns = token < tokens, tl.arange(0, WIDTH)[None, :]
    hadamard = tl.load(rotation + tl.arange(0, WIDTH)[:, None] * WIDTH + columns, mask=part <= GROUP, other=0.0)
    gains = 1.0 if smoothing is None else tl.load(smoothing + head * HEAD_DIM + first + columns)
    await_inputs(PDL)

    if part < GROUP:
        own = queries + ((token.to(tl.int64) * KV_HEADS + head) * GROUP + part) * HEAD_DIM + first + columns
        tl.store(own, _rotate(tl.load(own, mask=live, other=0.0) * gains, hadamard) * WIDTH**-0.5, mask=live)
    elif kv_slots is not None:
        kv_slot = tl.load(kv_slots + token, mask=live, other=-1).to(tl.int64)
        offsets = rows.to(tl.int64) * WIDTH + columns
        if part == GROUP:
            key = tl.load(keys + offsets, mask=live, other=0.0) * (1.0 / gains)
            x, pages = _rotate(key, hadamard) * WIDTH**-0.5 * key_factor, key_pages
        else:
            x, pages = tl.load(values + offsets, mask=live, other=0.0).to(tl.float32) * value_factor, value_pages
        words, scales = _pack(x)
        share = pages + kv_slot // PAGE_SIZE * PAGE_STRIDE + head * (PAGE_SIZE * HEAD_DIM // 16 * 9)
        channel = kv_slot % PAGE_SIZE * HEAD_DIM + first
        code_words = share.to(tl.pointer_type(tl.int32)) + channel // 8
        tl.store(code_words + tl.arange(0, WIDTH // 8)[None, :], words, mask=kv_slot >= 0)
        scale_bytes = share + PAGE_SIZE * HEAD_DIM // 2 + channel // 16
        tl.store(scale_bytes + tl.arange(0, WIDTH // 16)[None, :], scales, mask=kv_slot >= 0)


def choose_tile(tokens: int, item_bytes: int) -> tuple[int, int]:
    """A block's rows and warps."""
    return (16, 4) if tokens <= FEW_TOKENS or item_bytes == 4 else (64, 8)


def nvfp4_append(queries: Tensor, keys: Tensor, values: Tensor, cache: KVCache, kv_slots: Tensor | None) -> Tensor:
    """All three are contiguous [tokens, heads, head_dim]. Returns the queries, turned, which may be done in place.

    A negative slot marks padding. With no slots nothing is stored, as in a layer that reads another's cache.
    """
    chip = kernel_chip(queries)
    if chip is None:
        return nvfp4_append_reference(queries, keys, values, cache, kv_slots)
    (tokens, kv_heads, head_dim), page_size = keys.shape, cache.keys.shape[2]
    group, width = queries.shape[1] // kv_heads, rotated_width(head_dim)
    rows, warps = choose_tile(tokens, queries.element_size())
    rotation = _hadamard(width, queries.dtype, queries.device)
    launch(
        _nvfp4_append_kernel,
        (triton.cdiv(keys.numel() // width, rows), group if kv_slots is None else group + 2),
        *(queries, keys, values, cache.keys, cache.values, cache.smoothing, rotation, kv_slots, tokens),
        *(SHORTFALL / cache.key_scale, SHORTFALL / cache.value_scale),
        *(group, kv_heads, head_dim, page_size, cache.keys.stride(0), width, rows),
        PDL=chip.has_dependent_launch,
        num_warps=warps,
    )
    return queries
