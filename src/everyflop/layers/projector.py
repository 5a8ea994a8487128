"""The steps that take a vision tower's patches to the language model's embeddings. A token's patches are adjacent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from everyflop.core.activations import IDENTITY
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.layers.encoder import activated
from everyflop.layers.linear import Linear

# Gives the adapter's tiles for a number of rows.
AdapterTiles = Callable[[int], Tensor | None]


class ProjectorStep(Protocol):
    def __call__(self, x: Tensor, adapter_tiles: AdapterTiles) -> Tensor: ...


@dataclass(frozen=True)
class Normalize:
    norm: LayerNorm

    def __call__(self, x: Tensor, adapter_tiles: AdapterTiles) -> Tensor:
        return layer_norm(x, self.norm)


@dataclass(frozen=True)
class Merge:
    kind: str
    patches: int

    def __call__(self, x: Tensor, adapter_tiles: AdapterTiles) -> Tensor:
        squares = x.view(-1, self.patches, x.shape[1])
        if self.kind == "mean":
            return squares.mean(1)
        return (squares.mT if self.kind == "by_channel" else squares).flatten(1)


@dataclass(frozen=True)
class Project:
    linear: Linear
    activation: int

    def __call__(self, x: Tensor, adapter_tiles: AdapterTiles) -> Tensor:
        if self.activation == IDENTITY:
            return self.linear(x, adapter_tiles=adapter_tiles(len(x)))
        return activated(self.linear, x, self.activation, adapter_tiles(len(x)))


@dataclass(frozen=True)
class Standardize:
    gain: float
    bias: Tensor | float = 0.0
    scale: Tensor | float = 1.0

    def __call__(self, x: Tensor, adapter_tiles: AdapterTiles) -> Tensor:
        # The bias cancels values that are too large for 16 bits.
        return ((x.float() * self.gain - self.bias) * self.scale).to(x.dtype)
