"""The launcher of decode.cu, and how a step is cut for it."""

import ctypes
import math
import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.core.step import bucket_sizes
from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.tiles import MIN_SPLIT_CONTEXT, DecodeTile, TilePlanner
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import SPARING_SHARED_PERCENT, launch, spares_l1

# Steps beyond this are all cut alike.
MANY_TOKENS = 256
# Each block rotates all of a step's new keys, which pays only while they are few.
MAX_APPENDED_TOKENS = 16
MAX_CLUSTER = 8
TILE_ROWS = 16
CHUNK_BYTES = 16


class Append(NamedTuple):
    """What `rope_append` takes. `head_norms` has a row for the queries and one for the keys."""

    kv_slots: Tensor
    rotations: Tensor
    rotation_rows: Tensor
    head_norms: Norm | None


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "values", "out", "page_table", "tiles")),
        *((name, ctypes.c_void_p) for name in ("partials", "log_totals", "counters", "sinks", "out_log_totals")),
        *((name, ctypes.c_void_p) for name in ("kv_slots", "rotation_rows", "rotations", "norm_weights")),
        ("page_chunks", ctypes.c_int64),
        ("table_stride", ctypes.c_int),
        *((name, ctypes.c_float) for name in ("scale_log2", "value_scale", "to_stored_key", "to_stored_value", "eps")),
    )


def with_decode_kernel(chip: Chip, planner: TilePlanner, dtype: torch.dtype, keys: Tensor) -> TilePlanner:
    """The planner whose short tiles take this kernel, if it suits queries of `dtype` and these pages of keys."""
    _, kv_heads, page_size, head_dim = keys.shape
    fits = head_dim in (64, 128) and page_size % 16 == 0 and planner.short_rows == TILE_ROWS and not planner.repeatable
    if not (chip.has_wgmma and fits and dtype.itemsize == 2 and keys.dtype in (dtype, torch.float8_e4m3fn)):
        return planner
    step_keys = 32 if head_dim * keys.element_size() <= 128 and page_size % 32 == 0 else 16
    by_size = []
    for tokens in (*bucket_sizes(MANY_TOKENS), sys.maxsize):
        tile, blocks_per_sm, least_share = choose_tile(chip, tokens * kv_heads, step_keys, planner.window)
        spare_tiles = min(
            max(1, int(blocks_per_sm * chip.sm_count) // (kv_heads * tile.cluster)), planner.split_tiles // 2
        )
        # The buffers for splits are sized for `planner`, so no step may have more split tiles than it allows.
        sized = replace(planner, spare_tiles=spare_tiles, spare_factor=planner.split_tiles // (2 * spare_tiles))
        by_size.append((tokens, replace(sized, decode=tile, least_share=least_share, spare_per_tile=1)))
    return replace(planner, by_size=tuple(by_size))


def choose_tile(chip: Chip, clusters: int, step_keys: int, window: int | None) -> tuple[DecodeTile, float, int]:
    """Also the blocks an SM that splitting aims at, and the fewest keys that are worth a split."""
    cluster = min(MAX_CLUSTER, 1 << max(1, chip.sm_count // clusters).bit_length() - 1)
    if cluster == MAX_CLUSTER:
        # Small blocks leave room for the GEMMs before and after. About 2.7 fit an SM, and splits may round up.
        blocks_per_sm = 2.5 if 2 * cluster * clusters <= chip.sm_count else 2
        return DecodeTile(cluster, 4, step_keys, 1, prefetches=True), blocks_per_sm, 4 * cluster * step_keys
    if clusters <= chip.sm_count:
        return DecodeTile(cluster, 4, step_keys, 2), 1, max(MIN_SPLIT_CONTEXT, 8 * cluster * step_keys)
    if clusters <= 4 * chip.sm_count:
        # An SM holds only two of these. Smaller blocks would crowd onto the SMs that fall free first.
        return DecodeTile(1, 4, step_keys, 3), 2, MIN_SPLIT_CONTEXT
    if clusters <= 16 * chip.sm_count:
        # A part-empty last wave must keep memory busy alone.
        return DecodeTile(1, 2, step_keys, 3), 2, MIN_SPLIT_CONTEXT
    # Many small blocks hide each other's starts and ends.
    is_brief = window is not None and window <= MIN_SPLIT_CONTEXT
    return DecodeTile(1, 1 if is_brief else 2, step_keys, 2), 2, MIN_SPLIT_CONTEXT


def decode_attention(
    chip: Chip,
    tile: DecodeTile,
    queries: Tensor,
    cache: KVCache,
    page_table: Tensor,
    tiles: Tensor,
    splits: tuple[Tensor, ...],
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    out: Tensor,
    log_totals: Tensor | None = None,
    append: Append | None = None,
) -> None:
    """`splits` are the buffers for split tiles. With `append`, `queries` is the QKV projection, not yet rotated."""
    (tokens, heads, _), (_, kv_heads, page_size, head_dim) = out.shape, cache.keys.shape
    kv_slots, rotations, rotation_rows, head_norms = append or (None,) * 4
    norm_weights, eps = head_norms or (None, 0.0)
    shape = _Shape(kv_heads, heads // kv_heads, head_dim, page_size, window or 0, cache.keys.element_size())
    appended = tokens if append else 0
    kernel = _kernel(chip, tile, shape, out.dtype, appended, head_norms is not None, spares_l1(chip, tokens))
    tensors = queries, cache.keys, cache.values, out, page_table, tiles, *splits, sinks, log_totals
    tensors += kv_slots, rotation_rows, rotations, norm_weights
    problem = Problem(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(cache.keys.stride(0) * shape.cache_bytes // CHUNK_BYTES, page_table.stride(0)),
        *(scale * cache.key_scale * math.log2(math.e), cache.value_scale, 1 / cache.key_scale, 1 / cache.value_scale),
        eps,
    )
    launch(kernel, (len(tiles) * kv_heads * tile.cluster,), problem, launch_pdl=True)


class _Shape(NamedTuple):
    kv_heads: int
    group: int
    head: int
    page_size: int
    window: int
    cache_bytes: int


@cache
def _kernel(
    chip: Chip, tile: DecodeTile, shape: _Shape, dtype: torch.dtype, appended: int, norms: bool, spare_l1: bool
) -> CudaKernel:
    rows = min(appended or TILE_ROWS, TILE_ROWS // shape.group) * shape.group
    row_bytes = shape.head * shape.cache_bytes
    warp_bytes = max(2 * tile.stages * tile.keys * row_bytes, rows * (4 * shape.head + CHUNK_BYTES + 4) + 127)
    shared_bytes = tile.warps * warp_bytes + 256
    shared_bytes += rows * (2 * shape.head + CHUNK_BYTES) + 2 * appended * row_bytes if appended else 0
    shared_bytes += rows * shape.head * 5 if tile.cluster > 1 else 0

    defines = {name.upper(): int(value) for name, value in (shape._asdict() | tile._asdict()).items()}
    defines |= {"ROWS": rows, "APPENDED": appended, "NORMS": int(norms), "BF16_MODEL": int(dtype == torch.bfloat16)}
    defines |= {"BLOCKS_PER_SM": max(1, 12 // tile.warps)}
    if shape.cache_bytes == 1 or dtype == torch.float16:
        defines["FLOAT16"] = 1
    kernel = CudaKernel.of("attention/decode.cu", "decode_attention", chip, 32 * tile.warps, shared_bytes, **defines)
    return replace(kernel, shared_percent=SPARING_SHARED_PERCENT) if spare_l1 else kernel
