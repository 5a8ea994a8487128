"""Launches the CUDA kernel for attention's short tiles over an NVFP4 cache. Triton's takes the other shapes."""

import ctypes
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_pages import row_bytes
from everyflop.kernels.attention.tiles import TilePlanner
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import INTERPRETER, avoids, launch

ROWS, MAX_UNIT_KEYS = 16, 32
RING_BYTES = 9216


class DecodeTile(NamedTuple):
    """Each warp has a ring of `stages` units of keys. `blocks` an SM bounds the registers."""

    warps: int
    stages: int
    blocks: int


def choose_tile(head_dim: int, page_size: int) -> DecodeTile:
    return DecodeTile(4, max(2, RING_BYTES // _unit_bytes(head_dim, page_size)), 3 if head_dim <= 128 else 2)


def suits(chip: Chip, planner: TilePlanner, queries: Tensor, cache: KVCache) -> bool:
    fits = planner.short_rows == ROWS and queries.shape[2] in (64, 128, 256) and queries.element_size() == 2
    return cache.is_nvfp4 and fits and chip is not INTERPRETER and not avoids("attention/nvfp4_decode")


def nvfp4_decode(
    chip: Chip,
    group: int,
    queries: Tensor,
    cache: KVCache,
    page_table: Tensor,
    tiles: Tensor,
    split_buffers: tuple[Tensor, ...],
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    cap: float | None,
    chunked: bool,
    out: Tensor,
    log_totals: Tensor | None,
) -> None:
    """A block takes `group` query heads. The rest is as for `paged_attention`."""
    (_, heads, head_dim), (_, kv_heads, page_size, _) = queries.shape, cache.keys.shape
    kernel = _kernel(
        chip,
        choose_tile(head_dim, page_size),
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        PAGE_STRIDE=cache.keys.stride(0),
        HEADS=heads // group,
        PARTS=heads // group // kv_heads,
        GROUP=group,
        WINDOW=window or 0,
        CHUNKED=int(chunked),
        CAPPED=int(bool(cap)),
        BFLOAT16_QUERIES=int(queries.dtype == torch.bfloat16),
    )
    factors = scale * cache.key_scale * math.log2(math.e), (cap or 0) * math.log2(math.e), cache.value_scale
    launch(
        kernel,
        (len(tiles) * (heads // group),),
        *(queries, cache.keys, cache.values, out, page_table, page_table.stride(0), tiles, *split_buffers, sinks),
        log_totals,
        *map(ctypes.c_float, factors),
        **({"launch_pdl": True} if chip.has_dependent_launch else {}),
    )


def _unit_bytes(head_dim: int, page_size: int) -> int:
    return 2 * min(page_size, MAX_UNIT_KEYS) * row_bytes(head_dim)


@cache
def _kernel(chip: Chip, tile: DecodeTile, **form: int) -> CudaKernel:
    head_dim = form["HEAD_DIM"]
    warp_bytes = max(tile.stages * _unit_bytes(head_dim, form["PAGE_SIZE"]), 4 * ROWS * (head_dim + 6))
    shared_bytes = tile.warps * warp_bytes + 2 * ROWS * head_dim + 16
    form |= {"WARPS": tile.warps, "STAGES": tile.stages, "BLOCKS_PER_SM": tile.blocks, "FLOAT16": 1}
    return CudaKernel.of("attention/nvfp4_decode.cu", "nvfp4_decode", chip, 32 * tile.warps, shared_bytes, **form)
