"""The tiles of paged attention, chosen from the chip and the heads."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.tiles import BLOCKS_PER_SM, TilePlanner

# Past this a tile's sums fill the registers, and its operands the shared memory.
MAX_NARROW_HEAD = 256


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# Over a shared prefix, on Hopper. It takes a whole SM.
LARGE_SHARED_TILE = AttentionTile(128, 128, 8, 5)
NVFP4_LONG_TILE = AttentionTile(128, 128, 8, 3)


def padded(width: int) -> int:
    return 1 << (max(width, 16) - 1).bit_length()


@cache
def tile_planner(
    chip: Chip,
    heads: int,
    kv_heads: int,
    dtype: torch.dtype,
    head_dim: int = 128,
    window: int | None = None,
    nvfp4: bool = False,
) -> TilePlanner:
    """Wide heads that share keys may be too many for one tile. Then the planner's group is an equal part of them."""
    group, long_rows = heads // kv_heads, 32 if dtype.itemsize == 4 else 64
    if nvfp4 and chip.has_wgmma and head_dim == 128 and dtype.itemsize == 2:
        # Twice the rows share the unpacking of each key.
        long_rows = NVFP4_LONG_TILE.rows
    if is_wide := head_dim > MAX_NARROW_HEAD:
        group = max(size for size in range(1, long_rows // 2 + 1) if group % size == 0)
        long_rows //= 1 if chip.has_wgmma and dtype.itemsize == 2 else 2
    rows = padded(group)
    spare_tiles = triton.cdiv(BLOCKS_PER_SM * chip.sm_count, heads // group)
    planner = TilePlanner(group, rows, max(rows, long_rows), spare_tiles, window=window)
    if nvfp4:
        # Unpacking holds a lone block far below memory's rate, so the last wave must be short.
        planner = replace(planner, spare_per_tile=2)
    if is_wide:
        return replace(planner, spare_factor=64 // rows, least_share=128)
    if not window:
        is_large = _has_large_shared_tile(chip, dtype, head_dim, rows)
        shared_rows, blocks = (
            (LARGE_SHARED_TILE.rows, chip.sm_count) if is_large else (planner.long_rows, 2 * chip.sm_count)
        )
        planner = replace(planner, shared_rows=shared_rows, shared_tiles=max(1, blocks // kv_heads))
    # With narrow heads a block's time is all latency, so each split takes one bite of keys.
    return replace(planner, least_share=128) if head_dim <= 64 else planner


def choose_tiles(
    chip: Chip, planner: TilePlanner, queries: Tensor, cache: KVCache, repeatable: bool
) -> tuple[AttentionTile, AttentionTile]:
    """The short and the long tile. Page numbers take stages too: five keep two blocks of keys in flight."""
    tokens, heads, head_dim = queries.shape
    short_rows, long_rows = planner.short_rows, planner.long_rows
    blocks_per_sm = 1 if repeatable else tokens * (heads // planner.group) / chip.sm_count
    if head_dim > MAX_NARROW_HEAD:
        return _wide_tiles(chip, planner, cache, few_blocks=blocks_per_sm < 0.1)
    keys = max(16, min(64, 16_384 // (padded(head_dim) * queries.element_size())))
    if queries.element_size() == 4:
        return AttentionTile(short_rows, keys, 4, 2), AttentionTile(long_rows, min(keys, 32), 4, 1)
    long = AttentionTile(long_rows, 32 if head_dim <= 64 else keys, 4, 3)
    if cache.is_nvfp4 and chip.has_wgmma and long_rows == NVFP4_LONG_TILE.rows and head_dim == 128:
        long = NVFP4_LONG_TILE
    if blocks_per_sm < 0.5:
        # Few blocks: latency is all that counts, so take the context in as few bites as possible.
        return AttentionTile(short_rows, 2 * keys, 4, 3), long
    many = 1.5 if cache.keys.element_size() == 1 else 3 if head_dim <= 64 else 6
    if short_rows == 16 and head_dim <= 128 and blocks_per_sm > many:
        # Many blocks: a lone warp needs no barriers, which matters most when FP8 must be widened too.
        return AttentionTile(short_rows, 32, 1, 5), long
    return AttentionTile(short_rows, keys, 4, 3), long


def choose_shared_tile(chip: Chip, planner: TilePlanner, queries: Tensor, cache: KVCache) -> AttentionTile:
    if _has_large_shared_tile(chip, queries.dtype, queries.shape[2], planner.short_rows):
        return LARGE_SHARED_TILE
    return choose_tiles(chip, planner, queries, cache, False)[1]


def _has_large_shared_tile(chip: Chip, dtype: torch.dtype, head_dim: int, short_rows: int) -> bool:
    return chip.has_wgmma and dtype.itemsize == 2 and head_dim <= 128 and short_rows <= LARGE_SHARED_TILE.rows


def _wide_tiles(
    chip: Chip, planner: TilePlanner, cache: KVCache, few_blocks: bool
) -> tuple[AttentionTile, AttentionTile]:
    short_rows, long_rows, item_bytes = planner.short_rows, planner.long_rows, cache.keys.element_size()
    if item_bytes == 4:
        return AttentionTile(short_rows, 16, 8, 1), AttentionTile(long_rows, 16, 8, 1)
    if not chip.has_wgmma:
        return AttentionTile(short_rows, 16, short_rows // 4, 3), AttentionTile(long_rows, 16, 8, 3)
    # A latent cache's values are its keys, which leaves room for twice as many.
    is_roomy = 0 < cache.keys.shape[3] - cache.values.shape[3] <= 64
    long = AttentionTile(long_rows, 64 if is_roomy else 32, 8, 3)
    if few_blocks and is_roomy and item_bytes == 2:
        return AttentionTile(short_rows, 64, 8, 3), long
    return AttentionTile(short_rows, 32, 4, 5 if short_rows == 16 else 3), long
