"""Adds a bias to every row, in place. torch's broadcast takes more than twice as long."""

import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.runtime.launch import await_inputs, kernel_chip, launch


@triton.jit
def _add_bias_kernel(
    x: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    addends = tl.load(bias + columns, mask=inside).to(tl.float32)
    await_inputs(PDL)
    tl.store(row, tl.load(row, mask=inside).to(tl.float32) + addends, mask=inside)


def add_bias(x: Tensor, bias: Tensor) -> None:
    chip = kernel_chip(x, "elementwise")
    if chip is None or not x.is_contiguous():
        x.add_(bias)
        return
    (rows, width), block = x.shape, min(triton.next_power_of_2(x.shape[1]), 4096)
    launch(_add_bias_kernel, (rows, triton.cdiv(width, block)), x, bias, width, block, PDL=chip.has_dependent_launch)
