"""Launches the CUDA C++ GEMMs, the library's and the ladder's alike. All compute `a @ weight.T`."""

import ctypes
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from everyflop.hardware.chip import Chip
from everyflop.kernels.runtime.driver import TMA_ROW_BYTES, CudaKernel, TensorMap
from everyflop.kernels.runtime.launch import launch
from everyflop.kernels.runtime.operands import with_aligned_rows

# A Hopper kernel's barriers, rounded up to the alignment of its tiles; and one buffer of each warp's Outbox.
BARRIER_BYTES = 1024
OUT_BUFFER_BYTES = 8 * 16 * TMA_ROW_BYTES
# Rows of tiles that run together. With 132 SMs, 16 makes the part of C in flight about square.
BAND = 16


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("stride", ctypes.c_int64),
        ("rows", ctypes.c_int),
        ("columns", ctypes.c_int),
    )


class Scales(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        ("step_stride", ctypes.c_int64),
        ("rows", ctypes.c_int),
    )


@dataclass(frozen=True)
class Step:
    """`stages` is the most tiles of A and B that it holds in dynamic shared memory; a chip with less gets fewer."""

    source: str
    tile_m: int
    tile_n: int
    threads: int
    stages: int = 0
    hopper: bool = False
    persistent: bool = False
    fp8: bool = False
    cluster: int = 1

    @property
    def name(self) -> str:
        return self.source.rpartition("/")[2].removesuffix(".cu").lstrip("0123456789_")

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_wgmma or not self.hopper

    def kernel(
        self, chip: Chip, out_dtype: torch.dtype = torch.bfloat16, gated: bool = False, accumulate: bool = False
    ) -> CudaKernel:
        stage_bytes = (self.tile_m + self.tile_n) * TMA_ROW_BYTES
        stages = min(self.stages, chip.shared_memory_bytes // stage_bytes)
        shared_bytes = stages * stage_bytes
        defines = {"TILE_M": self.tile_m, "TILE_N": self.tile_n, "THREADS": self.threads, "STAGES": stages}
        if self.hopper:
            defines |= {"CLUSTER": self.cluster, "BAND": BAND}
            shared_bytes += BARRIER_BYTES
        if self.persistent:
            defines["OUT_BUFFERS"] = (chip.shared_memory_bytes - shared_bytes) // OUT_BUFFER_BYTES
            shared_bytes += defines["OUT_BUFFERS"] * OUT_BUFFER_BYTES
        flags = {"FP8": self.fp8, "FLOAT16": out_dtype == torch.float16, "GATED": gated, "ACCUMULATE": accumulate}
        defines |= {name: 1 for name, wanted in flags.items() if wanted}
        return CudaKernel.of(self.source, self.name, chip, self.threads, shared_bytes, **defines)


PERSISTENT = Step("gemm/persistent_clusters.cu", 128, 256, 384, 4, hopper=True, persistent=True, cluster=2)
FP8 = Step("gemm/fp8.cu", 128, 256, 384, 4, hopper=True, persistent=True, fp8=True, cluster=2)
BLOCK_SCALED = Step("gemm/block_scaled_matmul.cu", 128, 256, 384, 4, hopper=True, persistent=True, fp8=True, cluster=2)


def run_step(
    step: Step,
    chip: Chip,
    a: Tensor,
    weight: Tensor,
    scales: tuple[Tensor, ...] = (),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`a` is [m, k] and `weight` [n, k]. An FP8 step takes their float32 `scales`, each [rows or blocks, blocks of k].

    Operands whose rows are not aligned are copied first.
    """
    (m, k), n = a.shape, len(weight)
    if 0 in (m, n, k):
        return a.new_zeros(m, n, dtype=out_dtype)
    a, weight = with_aligned_rows(a), with_aligned_rows(weight)
    out = a.new_empty(m, n + -n % 8, dtype=out_dtype)[:, :n]
    write_step(step, chip, a, weight, scales, out)
    return out.contiguous()


def write_step(
    step: Step,
    chip: Chip,
    a: Tensor,
    weight: Tensor,
    scales: tuple[Tensor, ...],
    out: Tensor,
    gated: bool = False,
    accumulate: bool = False,
    dependent: bool = False,
) -> None:
    """All rows must be aligned. A persistent step can apply SwiGLU to pairs of columns, or add to `out`.

    It can also be a `dependent` launch.
    """
    (m, k), n = a.shape, len(weight)
    blocks = cdiv(m, step.tile_m * step.cluster) * step.cluster * cdiv(n, step.tile_n)

    args: list[object]
    if not step.hopper:
        args = [_matrix(a), _matrix(weight), _matrix(out)]
    else:
        args = [_tensor_map(a, step.tile_m), _tensor_map(weight, step.tile_n // step.cluster)]
        args += [_tensor_map(out, 16, accumulate), m, n, k] if step.persistent else [_matrix(out), k]
        args += [Scales(scale.data_ptr(), *scale.stride(), len(scale)) for scale in scales]
    if step.persistent:
        blocks = min(blocks, chip.sm_count // step.cluster * step.cluster)
    launch(_kernel(step, chip, out.dtype, gated, accumulate), (blocks,), *args, launch_pdl=dependent)


_kernel = cache(Step.kernel)


def _matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor.data_ptr(), tensor.stride(0), *tensor.shape)


def _tensor_map(tensor: Tensor, box_rows: int, summed: bool = False) -> TensorMap:
    (rows, columns), size = tensor.shape, tensor.element_size()
    strides, sum_type = (tensor.stride(0) * size,) * 3, tensor.dtype if summed else None
    return TensorMap(tensor.data_ptr(), size, (columns, rows, 1, 1), strides, box_rows, sum_type)
