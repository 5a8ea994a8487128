"""The dense feed-forward blocks."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.elementwise.layer_norm import AnyNorm
from everyflop.kernels.elementwise.pointwise import pointwise
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class GatedMlp:
    norm: AnyNorm | None
    gate_up: Linear
    down: Linear

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        activated = self.gate_up(x, self.norm, adapter_tiles=batch.adapter_tiles)
        self.down.write(activated, out, accumulate, batch.adapter_tiles)


@dataclass(frozen=True)
class UngatedMlp:
    """`activation` is one of core/activations.py."""

    norm: AnyNorm
    up: Linear
    down: Linear
    activation: int

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        activated = pointwise(self.up(x, self.norm, adapter_tiles=batch.adapter_tiles), self.activation)
        self.down.write(activated, out, accumulate, batch.adapter_tiles)
