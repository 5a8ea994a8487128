"""The launcher of hopper.cu."""

import ctypes
import math

import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.problem import AttentionProblem
from everyflop.kernels.gemm.cuda_gemm import BARRIER_BYTES, OUT_BUFFER_BYTES
from everyflop.kernels.runtime.driver import CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import launch

TILE_QUERIES = 128
STAGES = 2
NARROW_DIMS = 80
# Keys and values that the blocks in flight may share. An H100 has 50 MB of L2.
L2_BUDGET_BYTES = 32 << 20


class Sequences(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("count", ctypes.c_int), ("length", ctypes.c_int))


class Problem(ctypes.Structure):
    _fields_ = (
        ("queries", Sequences),
        ("keys", Sequences),
        ("log_sum_exp", ctypes.c_void_p),
        ("sinks", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("heads", "group", "behind", "ahead", "tile_count", "band")),
        ("scale_log2", ctypes.c_float),
    )


def suits_hopper(chip: Chip, problem: AttentionProblem) -> bool:
    """Heads of 136 to 192 leave the last of four panels wholly outside, which a packed tensor map cannot load."""
    empty_panel = problem.query_starts is not None and 128 < problem.q.shape[3] <= 192
    return chip.has_wgmma and problem.q.element_size() == 2 and not empty_panel


def hopper_attention(
    chip: Chip, problem: AttentionProblem, out: Tensor, log_sum_exp: Tensor | None, sinks: Tensor | None = None
) -> None:
    """The tensors' rows must be aligned. `sinks` take their share of the softmax, and none of `log_sum_exp`."""
    q, k, v, query_starts, key_starts = problem[:5]
    heads, head_dim = q.shape[2:]
    width = next(width for width in (64, 128, 256) if head_dim <= width)
    tile_keys = 64 if width == 256 else 128
    dims = NARROW_DIMS if 64 < head_dim <= NARROW_DIMS else width
    defines = {"HEAD": width, "DIMS": dims, "TILE_KEYS": tile_keys, "STAGES": STAGES, "CLUSTER": 1}
    if q.dtype == torch.float16:
        defines["FLOAT16"] = 1
    tile_bytes = (TILE_QUERIES + 2 * STAGES * tile_keys) * width * q.element_size()
    shared_bytes = tile_bytes + 2 * OUT_BUFFER_BYTES + BARRIER_BYTES

    tile_count = problem.tile_count(TILE_QUERIES)
    head_bytes = 2 * k.shape[0] * k.shape[1] * head_dim * k.element_size() // problem.sequences
    band = min(heads, max(1, L2_BUDGET_BYTES // max(1, head_bytes)) * problem.group)

    def sequences(tensor: Tensor, starts: Tensor | None) -> Sequences:
        return Sequences(_address(starts), problem.sequences, tensor.shape[1])

    boxes = ((q, TILE_QUERIES), (k, tile_keys), (v, tile_keys), (out, 16))
    launch(
        CudaKernel.of("attention/hopper.cu", "attention", chip, 384, shared_bytes, **defines),
        (min(heads * tile_count, chip.sm_count) if q.numel() else 0,),
        *(_tensor_map(tensor, rows, packed=query_starts is not None) for tensor, rows in boxes),
        Problem(
            *(sequences(q, query_starts), sequences(k, key_starts), _address(log_sum_exp), _address(sinks)),
            *(heads, problem.group, problem.behind, problem.ahead, tile_count, band, problem.scale * math.log2(math.e)),
        ),
    )


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _tensor_map(tensor: Tensor, box_rows: int, packed: bool) -> TensorMap:
    batch, tokens, heads, head_dim = tensor.shape
    batch_step, token_step, head_step, size = (stride * tensor.element_size() for stride in tensor.stride())
    address = tensor.data_ptr()
    if packed:
        # The rows are the `tokens` tokens before an end that the outer dimension chooses. See Span in the source.
        address, batch, batch_step = address - tokens * token_step, tokens + 1, token_step
    return TensorMap(address, size, (head_dim, tokens, heads, batch), (token_step, head_step, batch_step), box_rows)
