"""The one decoder that every family runs on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.kernels.embedding import embed
from everyflop.kernels.kv_cache import KVCache
from everyflop.kernels.norm import Norm
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear
from everyflop.layers.mlp import GatedMlp
from everyflop.layers.weights import kind_of
from everyflop.models.spec import ModelSpec


class Layer(NamedTuple):
    attention: Attention
    mlp: GatedMlp

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *self.attention.linears, *self.mlp.linears

    def with_linears(self, qkv: Linear, output: Linear, gate_up: Linear, down: Linear) -> "Layer":
        return Layer(replace(self.attention, qkv=qkv, output=output), replace(self.mlp, gate_up=gate_up, down=down))

    @property
    def kind(self) -> Hashable:
        """Layers of one kind launch the same kernels."""
        return self.attention.window, self.attention.rotations is None, kind_of(self.linears)


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear

    def forward(self, batch: Batch, caches: list[KVCache], last_tokens: Tensor, residual: Tensor) -> None:
        """Leave each token's last hidden state, not yet normalised, in `residual`."""
        embed(batch.token_ids, last_tokens, self.embedding, residual)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.attention.add_to(residual, batch, cache)
            layer.mlp.add_to(residual, batch.adapter_tiles)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.final_norm, torch.float32)

    def map_linears(self, change: Callable[[Linear], Linear]) -> "Decoder":
        layers = tuple(layer.with_linears(*map(change, layer.linears)) for layer in self.layers)
        return replace(self, layers=layers, head=change(self.head))
