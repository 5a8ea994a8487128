"""The feed-forward half of a decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.norm import Norm
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_up, self.down

    def add_to(self, residual: Tensor, adapter_tiles: Tensor | None = None) -> None:
        self.down.add_to(residual, self.gate_up(residual, self.norm, adapter_tiles=adapter_tiles), adapter_tiles)
