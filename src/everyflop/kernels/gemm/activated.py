"""A 16- or 32-bit linear layer and the ungated activation after it, in one kernel where that pays."""

from torch import Tensor

from everyflop.kernels.elementwise.pointwise import pointwise
from everyflop.kernels.gemm import persistent_gemm as persistent
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import dense_linear
from everyflop.kernels.runtime.launch import kernel_chip

# With fewer, the tiles cannot fill the chip, and the result stays in L2 for a second pass.
MIN_FUSED_TOKENS = 512


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    """`activation(x @ weight.T + bias)`."""
    chip, epilogue = kernel_chip(x, "gemm"), Epilogue(x.new_empty(len(x), len(weight)), bias)
    if chip is not None and len(x) >= MIN_FUSED_TOKENS and persistent.fits(chip, weight, epilogue):
        persistent.persistent_gemm(chip, x, None, weight, None, epilogue, activation=activation)
        return epilogue.out
    dense_linear(x, weight, None, epilogue)
    return pointwise(epilogue.out, activation)
