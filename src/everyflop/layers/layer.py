"""One decoder layer: a mixer, then a feed-forward block, each of which adds to the residual."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm, add_norm, rms_norm
from everyflop.layers.batch import Batch
from everyflop.layers.layer_inputs import InputGate
from everyflop.layers.linear import Linear
from everyflop.layers.parts import find_parts


class Mixer(Protocol):
    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: Any) -> None:
        """Normalise `x`, and write the block's result to `out` or add it there. `out` may be `x`."""


class FeedForward(Protocol):
    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None: ...


class AllReduce(Protocol):
    @property
    def rank(self) -> int: ...

    def __call__(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    # Two run side by side, and each has its norm in `feed_norms`.
    feeds: tuple[FeedForward, ...]
    feed_norms: tuple[Norm, ...] = ()
    # For the mixer's output and the feed-forward one. What follows needs them.
    post_norms: tuple[Norm, Norm] | None = None
    input_gate: InputGate | None = None
    scale: float = 1.0
    # Set where each rank holds a share of every block.
    reduce: AllReduce | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(find_parts(self, Linear))

    def forward(self, residual: Tensor, batch: Batch, cache: Any, layer_inputs: Tensor | None = None) -> None:
        if self.post_norms is None:
            self._add(self.mixer, residual, batch, cache)
            self._add(self.feeds[0], residual, batch)
            return
        add_norm(residual, self._output(self.mixer, residual, batch, cache), self.post_norms[0])
        fed = self._output(self.feeds[0], residual, batch)
        if self.feed_norms:
            fed = rms_norm(fed, self.feed_norms[0])
            add_norm(fed, self._output(self.feeds[1], residual, batch), self.feed_norms[1])
        add_norm(residual, fed, self.post_norms[1], 1.0 if self.input_gate else self.scale)
        if self.input_gate and layer_inputs is not None:
            add_norm(residual, self.input_gate(residual, layer_inputs, batch), self.input_gate.norm, self.scale)

    def _add(self, block: Mixer | FeedForward, residual: Tensor, *inputs: Any) -> None:
        # The sum over ranks must hold the residual once, so all but the first write over theirs.
        block.write(residual, residual, self.reduce is None or self.reduce.rank == 0, *inputs)
        if self.reduce is not None:
            self.reduce(residual)

    def _output(self, block: Mixer | FeedForward, residual: Tensor, *inputs: Any) -> Tensor:
        out = torch.empty_like(residual)
        block.write(residual, out, False, *inputs)
        if self.reduce is not None:
            self.reduce(out)
        return out


@dataclass(frozen=True)
class NoMixer:
    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: Any) -> None:
        if not accumulate:
            out.zero_()


@dataclass(frozen=True)
class HalfLayer(Layer):
    """It has a mixer and no feeds, or a feed and `NoMixer`."""

    def forward(self, residual: Tensor, batch: Batch, cache: Any, layer_inputs: Tensor | None = None) -> None:
        if self.feeds:
            self._add(self.feeds[0], residual, batch)
        else:
            self._add(self.mixer, residual, batch, cache)
