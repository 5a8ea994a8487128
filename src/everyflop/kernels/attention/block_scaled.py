"""Attention with both GEMMs in NVFP4, on the block-scaled MMA of sm_120 and sm_121. After SageAttention3.

Four bits cannot hold a large mean and what varies around it. So the mean of each 16 queries and of each 64 keys and
values is taken out before rounding, and its part is computed in 16 bits:

    q . k = (q - mean q) . (k - mean k)  +  mean q . (k - mean k)  +  q . mean k
    p @ v = p @ (v - mean v)  +  sum(p) mean v

Only the first term of each line is in NVFP4.
"""

import ctypes
import math

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.problem import AttentionProblem
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import kernel_chip, launch
from everyflop.kernels.runtime.operands import with_aligned_rows

MAX_HEAD_DIM = 128
BLOCK, WARP_QUERIES, BLOCK_QUERIES, TILE_KEYS, THREADS = 16, 16, 128, 64, 256
FULL_RANGE, LEAST_PEAK = 6 * 448.0, 1e-30
CHUNK_VALUES = 8


class Rows(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch_stride", "token_stride", "head_stride")),
        *((name, ctypes.c_int) for name in ("tokens", "heads", "chunks")),
    )


class Problem(ctypes.Structure):
    _fields_ = (
        ("q", Rows),
        *((name, ctypes.c_void_p) for name in ("tiles", "out", "log_sum_exp")),
        *((name, ctypes.c_int) for name in ("keys", "kv_heads", "behind", "ahead")),
        ("scale_log2", ctypes.c_float),
    )


def has_nvfp4_mma(chip: Chip) -> bool:
    return chip.capability in (120, 121)


def round_to_nvfp4(x: Tensor, shared: tuple[int, ...]) -> Tensor:
    """float32, in blocks along the last axis. One float32 scale covers the axes `shared`."""
    peak = x.abs().amax(shared, keepdim=True).clamp(min=LEAST_PEAK)[..., None]
    gain = torch.full_like(peak, FULL_RANGE) / peak
    blocks = pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scale = (blocks.abs().amax(-1, keepdim=True) * gain * (1 / 6)).clamp(max=448).to(torch.float8_e4m3fn).float()
    scaled = (blocks * torch.where(scale > 0, gain / scale, 0)).clamp(-6, 6)
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / spacing).round() * spacing * scale * (peak / FULL_RANGE)).flatten(-2)[..., : x.shape[-1]]


def _centred(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The tokens in runs, as float32 [batch, heads, runs, size, head_dim] less their means; and the means."""
    tokens = torch.arange(cdiv(x.shape[1], size) * size, device=x.device).clamp(max=x.shape[1] - 1)
    runs = x[:, tokens].transpose(1, 2).unflatten(2, (-1, size)).float()
    means = runs.mean(3, keepdim=True).to(x.dtype).float()
    return runs - means, means


def nvfp4_attention_reference(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in float32, with the kernel's roundings."""
    q, k, v, _, _, behind, ahead, scale = problem
    out = q.new_zeros(q.shape, dtype=torch.float32)
    log_sum_exp = q.new_full(q.shape[:3], -math.inf, dtype=torch.float32)
    if not k.numel():
        return out, log_sum_exp
    keys, key_means, values, value_means = (
        part.repeat_interleave(problem.group, 1) for x in (k, v) for part in _centred(x, TILE_KEYS)
    )
    narrow_keys, wide_keys = round_to_nvfp4(keys, (3, 4)).flatten(2, 3), keys.to(k.dtype).float().flatten(2, 3)
    narrow_values = round_to_nvfp4(values.mT, (3, 4)).mT.flatten(2, 3)
    key_positions = torch.arange(narrow_keys.shape[2], device=q.device)
    for first in range(0, q.shape[1], BLOCK_QUERIES):
        own = q[:, first : first + BLOCK_QUERIES]
        count, (queries, query_means) = own.shape[1], _centred(own, WARP_QUERIES)
        corrections = (query_means.squeeze(3) @ wide_keys.mT).repeat_interleave(WARP_QUERIES, 2)
        scores = (round_to_nvfp4(queries, (4,)).flatten(2, 3) @ narrow_keys.mT + corrections)[:, :, :count]
        scores += (own.transpose(1, 2).float() @ key_means.squeeze(3).mT).repeat_interleave(TILE_KEYS, 3)
        distance = (
            torch.arange(first, first + count, device=q.device)[:, None] + k.shape[1] - q.shape[1] - key_positions
        )
        scores = (scores * scale).masked_fill_(
            (distance > behind) | (distance < -ahead) | (key_positions >= k.shape[1]), -math.inf
        )
        log_sums = scores.logsumexp(3)
        weights = scores.softmax(3).masked_fill_(log_sums.isneginf()[..., None], 0).unflatten(3, (-1, TILE_KEYS))
        attended = round_to_nvfp4(weights, (4,)).flatten(3) @ narrow_values + weights.sum(4) @ value_means.squeeze(3)
        out[:, first : first + count], log_sum_exp[:, first : first + count] = attended.transpose(1, 2), log_sums.mT
    return out, log_sum_exp


def nvfp4_attention(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    """For a batch of sequences of one length, in 16 bits."""
    if (chip := kernel_chip(problem.q)) is None or not has_nvfp4_mma(chip):
        out, log_sum_exp = nvfp4_attention_reference(problem)
        return out.to(problem.q.dtype), log_sum_exp
    q, k, v = map(with_aligned_rows, problem[:3])
    (batch, queries, heads, head_dim), (keys, kv_heads) = q.shape, k.shape[1:3]
    width = 64 if head_dim <= 64 else 128
    # The keys in 16 bits, both in NVFP4, both means, and two steps.
    tile_bytes = width * (2 * TILE_KEYS + 2 * TILE_KEYS * 9 // BLOCK + 6) + 16
    defines = {"HEAD": width, "TILE_BYTES": tile_bytes} | ({"FLOAT16": 1} if q.dtype == torch.float16 else {})
    tiles = q.new_empty(batch * kv_heads * cdiv(keys, TILE_KEYS), tile_bytes, dtype=torch.uint8)
    out, log_sum_exp = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)

    staging_bytes = 4 * (TILE_KEYS * (width + 1) + 2 * width)
    rounding = CudaKernel.of(
        "attention/block_scaled_tiles.cu", "nvfp4_attention_tiles", chip, THREADS, staging_bytes, **defines
    )
    launch(rounding, (len(tiles),), _rows(k), _rows(v), tiles)
    shared_bytes = 2 * tile_bytes + THREADS // 32 * (2 * width + 4 * (TILE_KEYS + 4))
    launch(
        CudaKernel.of("attention/block_scaled.cu", "nvfp4_attention", chip, THREADS, shared_bytes, **defines),
        (batch * heads * cdiv(queries, BLOCK_QUERIES),),
        Problem(
            *(_rows(q), tiles.data_ptr(), out.data_ptr(), log_sum_exp.data_ptr(), keys, kv_heads),
            *(problem.behind, problem.ahead, problem.scale * math.log2(math.e)),
        ),
    )
    return out, log_sum_exp


def _rows(x: Tensor) -> Rows:
    strides = (stride // CHUNK_VALUES for stride in x.stride()[:3])
    return Rows(x.data_ptr(), *strides, *x.shape[1:3], x.shape[3] // CHUNK_VALUES)
