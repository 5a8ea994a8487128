"""Launches the GEMV for a matrix so small that it waits for its input in registers."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.runtime.driver import CudaKernel
from everyflop.kernels.runtime.launch import avoids, launch
from everyflop.kernels.runtime.operands import VECTOR_BYTES

# Of an SM's 256 KiB of registers.
MAX_BYTES_AN_SM = 160 << 10
MAX_COLUMNS = 4096


class ResidentTile(NamedTuple):
    """A block has 2, 4 or 8 `rows`. With a `pace`, a thread has only so many loads on their way at once."""

    rows: int
    warps: int
    pace: int = 0


def dots_bytes(rows: int, warps: int) -> int:
    """The shared memory of row_dots.cuh."""
    return 4 * (rows + 1) * (8 * warps + 32 // rows)


def suits(chip: Chip, x: Tensor, weight: Tensor, norm: Norm | None, epilogue: Epilogue) -> bool:
    (n, k), (out, bias, gated, accumulate) = weight.shape, epilogue
    if not chip.has_dependent_launch or gated or weight.nbytes > MAX_BYTES_AN_SM * chip.sm_count:
        return False
    halves = x, weight, bias, norm.weight if norm else None, out if accumulate or out.dtype != torch.float32 else None
    is_bf16 = all(tensor is None or tensor.dtype == torch.bfloat16 for tensor in halves)
    is_aligned = k % 8 == 0 and (x.data_ptr() | weight.data_ptr()) % VECTOR_BYTES == 0
    return is_bf16 and is_aligned and n % 4 == 0 and k <= MAX_COLUMNS and not avoids("gemm/resident_gemv")


def choose_tile(n: int, epilogue: Epilogue) -> ResidentTile:
    # A router is too small to hold anything up.
    return ResidentTile(2, 4) if n < 1024 else ResidentTile(4, 4, 4 if epilogue.accumulate else 2)


def resident_gemv(chip: Chip, x: Tensor, weight: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
    (n, k), tile = weight.shape, choose_tile(len(weight), epilogue)
    kernel = CudaKernel.of(
        *("gemm/resident_gemv.cu", "resident_gemv", chip, 32 * tile.warps, dots_bytes(tile.rows, tile.warps)),
        K=k,
        PACE=tile.pace,
        ROWS=tile.rows,
        WARPS=tile.warps,
        NORM=int(norm is not None),
        ACCUMULATE=int(epilogue.accumulate),
        WIDE_OUT=int(epilogue.out.dtype == torch.float32),
    )
    norm_weight, eps = norm or (None, 0.0)
    arguments = x, weight, norm_weight, ctypes.c_float(eps), epilogue.bias, epilogue.out, 0
    launch(kernel, (n // tile.rows,), *arguments, launch_pdl=True)
