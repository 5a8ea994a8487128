"""The forms that a matrix takes in device memory."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from everyflop.kernels.epilogue import Epilogue
from everyflop.kernels.linear import dense_linear, scaled_linear
from everyflop.kernels.norm import Norm


class Weight(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None: ...


@dataclass(frozen=True)
class DenseWeight:
    values: Tensor

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        dense_linear(x, self.values, norm, epilogue)


@dataclass(frozen=True)
class ScaledWeight:
    """FP8 or INT8 `values` [n, k] times float32 `scale` [groups, n]. A group is all of k, or 32, 64 or 128 columns."""

    values: Tensor
    scale: Tensor

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scale.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        scaled_linear(x, self.values, self.scale, norm, epilogue)
