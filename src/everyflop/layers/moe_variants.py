"""Blocks of experts that differ from the usual in more than a setting. They run on grouped GEMMs at any batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import rms_norm
from everyflop.kernels.elementwise.pointwise import pointwise
from everyflop.kernels.moe.routing import combine
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear
from everyflop.layers.moe import Experts


@dataclass(frozen=True)
class InputWeighedExperts(Experts):
    """Llama 4's: the router's score multiplies what an expert reads, not what it writes."""

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        shared, normed = self._shared(x, batch), rms_norm(x, self.norm)
        choices, grouping = self._route(x, normed, batch)
        inputs = (normed[:, None] * choices.weights[..., None]).to(x.dtype).flatten(0, 1)
        results = self.down(self.gate_up(inputs, *grouping), *grouping)
        combine(results, choices._replace(weights=torch.ones_like(choices.weights)), *shared, out, accumulate)


@dataclass(frozen=True, kw_only=True)
class UngatedExperts(Experts):
    """Nemotron's: `gate_up` has no gates. The experts may work in a narrower space, between two `latent` layers."""

    activation: int
    latent: tuple[Linear, ...] = ()

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        normed, tiles = rms_norm(x, self.norm), batch.adapter_tiles
        choices, grouping = self._route(x, normed, batch)
        inputs = self.latent[0](normed, adapter_tiles=tiles) if self.latent else normed
        results = self.down(pointwise(self.gate_up(inputs, *grouping), self.activation), *grouping)
        if not self.latent:
            return combine(results, choices, *self._shared(x, batch), out, accumulate)
        combine(results, choices, None, None, routed := torch.empty_like(inputs), False)
        if self.shared is not None:
            self.shared.write(x, out, accumulate, batch)
        self.latent[1].write(routed, out, accumulate or self.shared is not None, tiles)
