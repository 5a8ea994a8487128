"""A linear layer. How its matrix is stored and multiplied is the business of its weight format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everyflop.kernels.epilogue import Epilogue
from everyflop.kernels.norm import Norm
from everyflop.layers.weights import Weight


@dataclass(frozen=True)
class Linear:
    """A `gated` layer interleaves gate and up rows, and returns SwiGLU of each pair."""

    weight: Weight
    bias: Tensor | None = None
    gated: bool = False

    def __call__(self, x: Tensor, norm: Norm | None = None, dtype: torch.dtype | None = None) -> Tensor:
        out = x.new_empty(len(x), self.weight.rows // (2 if self.gated else 1), dtype=dtype)
        self.weight.multiply(x, norm, Epilogue(out, self.bias, self.gated))
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self.weight.multiply(x, None, Epilogue(residual, self.bias, accumulate=True))
