"""SwiGLU over interleaved columns (gate, up, gate, up, ...), so that any tile of a product holds whole pairs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.launch import await_inputs, kernel_chip, launch


def swiglu_reference(x: Tensor) -> Tensor:
    return (torch.nn.functional.silu(x[:, 0::2].float()) * x[:, 1::2]).to(x.dtype)


@triton.jit
def gate_pairs(values: tl.tensor) -> tl.tensor:
    """[rows, 2 n] in float32 to [rows, n]."""
    gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu_kernel(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    inputs = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)[None, :]
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    values = tl.load(x + row * 2 * WIDTH + inputs, mask=inputs < 2 * WIDTH, other=0.0)
    tl.store(out + row * WIDTH + outputs, gate_pairs(values.to(tl.float32)), mask=outputs < WIDTH)


def swiglu(x: Tensor, out: Tensor) -> None:
    """[tokens, 2 n] to [tokens, n]."""
    chip = kernel_chip(x)
    if chip is None:
        out.copy_(swiglu_reference(x))
        return
    (rows, width), block = out.shape, 2048
    launch(_swiglu_kernel, (rows, triton.cdiv(width, block)), x, out, width, block, PDL=chip.has_dependent_launch)
