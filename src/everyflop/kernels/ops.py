"""The public operations. Each is a torch custom op that checks its arguments; docs/kernels.md is their reference."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from everyflop.core.errors import InputError
from everyflop.kernels.attention.block_scaled import MAX_HEAD_DIM as MAX_NVFP4_HEAD_DIM
from everyflop.kernels.attention.block_scaled import has_nvfp4_mma
from everyflop.kernels.attention.block_scaled import nvfp4_attention as run_nvfp4_attention
from everyflop.kernels.attention.contiguous import MAX_HEAD_DIM
from everyflop.kernels.attention.contiguous import attention as run_attention
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged_batch import paged_batch
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.gemm.matmul import matmul as run_matmul
from everyflop.kernels.gemm.scaled_matmul import scaled_matmul as run_scaled_matmul
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.runtime.operands import (
    FLOATS,
    HALVES,
    require,
    require_one_device,
    require_supported,
    require_tensor,
)
from everyflop.kernels.sampling.top_k import MAX_K
from everyflop.kernels.sampling.top_k import top_k as run_top_k

FP8 = torch.float8_e4m3fn


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for [m, k] and [k, n], summed in float32. Fastest when `b` is a weight's transpose."""
    return _matmul(a, b)


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale)` for FP8 E4M3 [m, k] and [k, n].

    The float32 scales are single values; or [m, 1] and [1, n]; or [m, k / 128] and [k / 128, n / 128], rounded up.
    """
    return _scaled_matmul(a, b, a_scale, b_scale, out_dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over [batch, tokens, heads, head_dim], or [tokens, heads, head_dim] cut at the int32 `cu_seqlens`.

    A sequence's last query stands at its last key. With `window`, a query sees only keys nearer than that.
    Returns the output, or with `return_lse` the output and the float32 log-sum-exp of each query and head.
    """
    out, log_sum_exp = _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, scale)
    return (out, log_sum_exp) if return_lse else out


def nvfp4_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over 16-bit [batch, tokens, heads, head_dim], with both GEMMs in NVFP4. For sm_120 and sm_121."""
    out, log_sum_exp = _nvfp4_attention(q, k, v, causal, window, scale)
    return (out, log_sum_exp) if return_lse else out


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    window: int | None = None,
    scale: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
) -> Tensor:
    """Causal attention of each sequence's newest tokens over pages of [kv_heads, page_size, head_dim].

    `q` is [batch, heads, head_dim] or [batch, tokens, heads, head_dim]. `lengths` counts those tokens too.
    """
    return _paged_attention(q, key_pages, value_pages, page_table, lengths, window, scale, key_scale, value_scale)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest values along the last dimension, in descending order, and their indices. Ties go to the first."""
    return _top_k(x, k)


@custom_op("everyflop::matmul", mutates_args=())
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    _require_factors(a, b, FLOATS)
    with _device_of(a=a, b=b):
        return run_matmul(a, b)


@custom_op("everyflop::scaled_matmul", mutates_args=())
def _scaled_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    _require_factors(a, b, (FP8,))
    require_tensor("a_scale", a_scale, (torch.float32,))
    require_tensor("b_scale", b_scale, (torch.float32,))
    require(out_dtype in FLOATS, f"out_dtype is {out_dtype}, and must be bfloat16, float16 or float32.")
    with _device_of(a=a, b=b, a_scale=a_scale, b_scale=b_scale):
        return run_scaled_matmul(a, b, a_scale, b_scale, out_dtype)


@custom_op("everyflop::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    packed = cu_seqlens_q is not None
    require(packed == (cu_seqlens_k is not None), "Give both cu_seqlens_q and cu_seqlens_k, or neither.")
    _require_heads(q, k, v, FLOATS, packed)
    scale = _checked_scale(q, k.shape[-2], k.shape[-1], window, scale)
    with _device_of(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k):
        if cu_seqlens_q is not None and cu_seqlens_k is not None:
            cu_seqlens_q = _checked_starts("cu_seqlens_q", cu_seqlens_q, len(q))
            cu_seqlens_k = _checked_starts("cu_seqlens_k", cu_seqlens_k, len(k))
            require(len(cu_seqlens_q) == len(cu_seqlens_k), "cu_seqlens_q and cu_seqlens_k differ in length.")
            q, k, v = q[None], k[None], v[None]
        problem = AttentionProblem(q, k, v, cu_seqlens_q, cu_seqlens_k, *reach(causal, window), scale)
        out, log_sum_exp = run_attention(problem)
    return (out[0], log_sum_exp[0]) if packed else (out, log_sum_exp)


@custom_op("everyflop::nvfp4_attention", mutates_args=())
def _nvfp4_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    _require_heads(q, k, v, HALVES, packed=False)
    scale = _checked_scale(q, k.shape[2], k.shape[3], window, scale, MAX_NVFP4_HEAD_DIM)
    with _device_of(q=q, k=k, v=v):
        if q.is_cuda and (chip := kernel_chip(q)) and not has_nvfp4_mma(chip):
            raise InputError(f"{chip.name} is sm_{chip.capability}, and this needs sm_120 or sm_121. Use `attention`.")
        return run_nvfp4_attention(AttentionProblem(q, k, v, None, None, *reach(causal, window), scale))


@custom_op("everyflop::paged_attention", mutates_args=())
def _paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    window: int | None,
    scale: float | None,
    key_scale: float,
    value_scale: float,
) -> Tensor:
    require_tensor("q", q, FLOATS, (3, 4))
    require_tensor("key_pages", key_pages, (q.dtype, FP8) if q.dtype in HALVES else (q.dtype,), (4,))
    require_tensor("value_pages", value_pages, (key_pages.dtype,), (4,))
    require_tensor("page_table", page_table, (torch.int32,), (2,))
    require_tensor("lengths", lengths, (torch.int32,), (1,))
    require(key_pages.shape == value_pages.shape, "key_pages and value_pages must have the same shape.")
    require(key_pages.is_contiguous() and value_pages.is_contiguous(), "key_pages and value_pages must be contiguous.")
    pages, kv_heads, page_size, head_dim = key_pages.shape
    require(page_size.bit_count() == 1, f"A page holds {page_size} tokens, and must hold a power of two.")
    rows = len(q), len(page_table), len(lengths)
    require(len(set(rows)) == 1, f"q, page_table and lengths have {rows} rows; each needs one for every sequence.")
    require(0 < key_scale < math.inf, f"key_scale is {key_scale}, and must be positive and finite.")
    scale = _checked_scale(q, kv_heads, head_dim, window, scale)
    with _device_of(q=q, key_pages=key_pages, value_pages=value_pages, page_table=page_table, lengths=lengths):
        chip, capacity = kernel_chip(q), page_table.shape[1] * page_size
        require(chip is None or chip.has_fp8 or key_pages.dtype != FP8, "FP8 pages need sm_89 or later.")
        if q.is_cpu:
            require(all(0 <= length <= capacity for length in lengths.tolist()), f"lengths must be 0 to {capacity:,}.")
            used = page_table[torch.arange(0, capacity, page_size) < lengths[:, None]]
            require(bool(((used >= 0) & (used < pages)).all()), f"page_table names a page outside 0 to {pages - 1:,}.")
        cache = KVCache(key_pages, value_pages, key_scale, value_scale)
        window = None if window is None or window >= capacity else window
        return paged_batch(q if q.dim() == 4 else q[:, None], cache, page_table, lengths, scale, window).view(q.shape)


@custom_op("everyflop::top_k", mutates_args=())
def _top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    require_tensor("x", x, FLOATS)
    require(x.dim() > 0, "x must have at least one dimension.")
    *outer, width = x.shape
    require(0 <= k <= min(width, MAX_K), f"k is {k:,}, and must be 0 to {min(width, MAX_K):,} for rows of {width:,}.")
    with _device_of(x=x):
        values, indices = run_top_k(x.reshape(math.prod(outer), width).float(), k)
    return values.to(x.dtype).view(*outer, k), indices.view(*outer, k)


_matmul.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
_scaled_matmul.register_fake(lambda a, b, _, __, out_dtype: a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype))
for _op in (_attention, _nvfp4_attention):
    _op.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)))
_paged_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
_top_k.register_fake(lambda x, k: (x.new_empty(*x.shape[:-1], k), x.new_empty(*x.shape[:-1], k, dtype=torch.int64)))


def _device_of(**tensors: Tensor | None) -> AbstractContextManager[Any]:
    """Kernels launch on the current device, so the tensors' own must become current."""
    require_one_device(**tensors)
    device = next(tensor.device for tensor in tensors.values() if tensor is not None)
    require_supported(device)
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _require_factors(a: Tensor, b: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    require_tensor("a", a, dtypes, (2,))
    require_tensor("b", b, (a.dtype,), (2,))
    require(
        a.shape[1] == b.shape[0], f"a is {list(a.shape)} and b {list(b.shape)}: a needs a column for each row of b."
    )


def _require_heads(q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...], packed: bool) -> None:
    for name, tensor, allowed in (("q", q, dtypes), ("k", k, (q.dtype,)), ("v", v, (q.dtype,))):
        require_tensor(name, tensor, allowed, (3 if packed else 4,))
    require(k.shape == v.shape, f"k has shape {list(k.shape)} and v {list(v.shape)}; they must be the same.")
    require(packed or len(q) == len(k), f"q has a batch of {len(q)} and k of {len(k)}; they must be the same.")


def _checked_scale(
    q: Tensor, kv_heads: int, head_dim: int, window: int | None, scale: float | None, widest: int = MAX_HEAD_DIM
) -> float:
    """Checks what every kind of attention asks of its heads and options, and returns the scale of the scores."""
    heads = q.shape[-2]
    require(q.shape[-1] == head_dim, f"The queries' heads are {q.shape[-1]} wide and the keys' {head_dim}.")
    require(
        head_dim % 8 == 0 and 0 < head_dim <= widest,
        f"The heads are {head_dim} wide, and must be a multiple of 8 up to {widest}.",
    )
    require(kv_heads > 0 and heads % kv_heads == 0, f"{heads} query heads cannot share {kv_heads} key heads evenly.")
    require(window is None or window > 0, f"window is {window}, and must be at least 1, or None for no limit.")
    require(scale is None or 0 < scale < math.inf, f"scale is {scale}, and must be positive and finite.")
    return head_dim**-0.5 if scale is None else scale


def _checked_starts(name: str, starts: Tensor, tokens: int) -> Tensor:
    require_tensor(name, starts, (torch.int32,), (1,))
    require(len(starts) > 0, f"{name} is empty. It needs 0, then the end of each sequence.")
    # Reading a GPU's tensor would synchronise. There the kernels clamp, so bad starts reach no memory outside.
    if starts.is_cpu:
        ordered = starts[0] == 0 and starts[-1] <= tokens and (starts.diff() >= 0).all()
        require(bool(ordered), f"{name} must rise from 0 to at most the {tokens:,} tokens given.")
    return starts.contiguous()
