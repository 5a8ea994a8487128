"""The launcher of streamed.cu, which attends to short tiles on a share of the SMs while GEMMs have the rest."""

import ctypes
import math
from functools import cache

import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.choice import tile_planner
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import AttentionPlan, split_buffers
from everyflop.kernels.runtime.driver import TMA_ROW_BYTES, CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import MAX_COUNTERS, launch

# More bytes in flight would only make the GEMMs beside it wait longer for theirs.
WARPS, STAGES, STAGE_BYTES, BARRIER_BYTES = 11, 2, 8192, 1024
TILE_ROWS = 16
# The size of a plan's `counters`.
COUNTERS = 2 + MAX_COUNTERS


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "out", "page_table", "tiles")),
        *((name, ctypes.c_void_p) for name in ("partials", "log_totals", "counters")),
        *((name, ctypes.c_int) for name in ("table_stride", "tile_count")),
        *((name, ctypes.c_float) for name in ("scale_log2", "value_scale")),
    )


def suits(cache: KVCache, heads: int, dtype: torch.dtype) -> bool:
    _, kv_heads, page_size, head_dim = cache.keys.shape
    row_bytes = head_dim * cache.keys.element_size()
    typed = dtype.itemsize == 2 and cache.keys.dtype in (dtype, torch.float8_e4m3fn)
    shaped = head_dim <= 128 and row_bytes in (TMA_ROW_BYTES, 2 * TMA_ROW_BYTES) and heads // kv_heads <= 8
    return typed and shaped and 2 * page_size * row_bytes % STAGE_BYTES == 0


def streamed_attention(
    chip: Chip, sm_count: int, queries: Tensor, cache: KVCache, plan: AttentionPlan, scale: float, out: Tensor
) -> None:
    """The rows of `out` that the short tiles cover, as in `paged_attention` with no window. Empty tiles come last."""
    assert plan.counters is not None and len(plan.counters) == COUNTERS
    heads, (_, kv_heads, page_size, head_dim) = queries.shape[1], cache.keys.shape
    splits = split_buffers(tile_planner(chip, heads, kv_heads, queries.dtype, head_dim), plan, queries, head_dim)
    problem = Problem(
        *(tensor.data_ptr() for tensor in (queries, out, plan.page_table, plan.short_tiles, *splits)),
        *(plan.page_table.stride(0), len(plan.short_tiles)),
        *(scale * cache.key_scale * math.log2(math.e), cache.value_scale),
    )
    shape = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "HEAD_DIM": head_dim, "PAGE_SIZE": page_size}
    kernel = _kernel(chip, queries.dtype, cache.keys.element_size() == 1, **shape)
    launch(kernel, (sm_count,), _tensor_map(cache.keys), _tensor_map(cache.values), problem, launch_pdl=True)


@cache
def _kernel(chip: Chip, dtype: torch.dtype, is_fp8: bool, **shape: int) -> CudaKernel:
    defines = {"CLUSTER": 1, "WARPS": WARPS, "STAGES": STAGES, "TILE_ROWS": TILE_ROWS, "SPLIT_COUNTERS": MAX_COUNTERS}
    defines |= shape | {"FP8_CACHE": int(is_fp8), "BF16_MODEL": int(dtype == torch.bfloat16)}
    if is_fp8 or dtype == torch.float16:
        defines["FLOAT16"] = 1
    shared_bytes = WARPS * STAGES * STAGE_BYTES + BARRIER_BYTES
    return CudaKernel.of("attention/streamed.cu", "streamed_attention", chip, 32 * WARPS, shared_bytes, **defines)


def _tensor_map(pages: Tensor) -> TensorMap:
    size = pages.element_size()
    strides = tuple(stride * size for stride in pages.stride()[2::-1])
    return TensorMap(pages.data_ptr(), size, tuple(pages.shape[::-1]), strides, STAGE_BYTES // 2 // strides[0])
