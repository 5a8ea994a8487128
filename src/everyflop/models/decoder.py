"""The one decoder that every family runs on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from everyflop.kernels.elementwise.copy_rows import copy_rows
from everyflop.kernels.elementwise.layer_norm import AnyNorm
from everyflop.layers.batch import Batch
from everyflop.layers.layer import Layer
from everyflop.layers.layer_inputs import LayerInputs
from everyflop.layers.linear import Linear
from everyflop.layers.parts import find_parts
from everyflop.layers.weights import GgufWeight, look_up
from everyflop.models.cost import ModelCost
from everyflop.models.quantized.formats import Quantization
from everyflop.models.spec import ModelSpec
from everyflop.support.ranges import named_range

Taps = Sequence[tuple[int, Tensor]]


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: AnyNorm
    head: Linear
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    # Where the embedding stays quantised. `embedding` then has no rows, and gives only the type and the device.
    packed_embedding: GgufWeight | None = None
    # A learned row for each position.
    positions: Tensor | None = None

    @property
    def has_head(self) -> bool:
        """Of a pipeline's stages, only the last has."""
        return self.head.weight.rows > 0

    def forward(self, batches: Sequence[Batch], caches: Sequence[Any], residual: Tensor, taps: Taps = ()) -> None:
        """Leave each token's last hidden state, not yet normalised, in `residual`. A batch and a cache a layer.

        Each of `taps` gets the residual as it enters the layer of that index.
        """
        self.embed(batches[0], residual)
        if images := batches[0].images:
            images.place(residual)
        if self.positions is not None:
            # Padding's position may be any number.
            residual += self.positions.index_select(0, batches[0].rotation_rows.clamp(0, len(self.positions) - 1))
        layer_inputs = self.layer_inputs(residual, batches[0]) if self.layer_inputs else None
        for index, (layer, batch, cache) in enumerate(zip(self.layers, batches, caches, strict=True)):
            with named_range(f"layer {index}"):
                for out in (out for tapped, out in taps if tapped == index):
                    copy_rows(out, residual)
                layer.forward(residual, batch, cache, layer_inputs)
                if images:
                    images.add(residual, index)
        for out in (out for tapped, out in taps if tapped == len(self.layers)):
            copy_rows(out, residual)

    def embed(self, batch: Batch, residual: Tensor) -> None:
        look_up(batch.token_ids, self.packed_embedding or self.embedding, residual, self.embedding_scale)

    def with_whole_embedding(self) -> "Decoder":
        """For a draft head, which reads `embedding` itself."""
        if self.packed_embedding is None:
            return self
        table = self.embedding.new_empty(self.spec.vocab_size, self.spec.hidden_size)
        tokens = torch.arange(len(table), dtype=torch.int32, device=table.device)
        for some, rows in zip(tokens.split(1024), table.split(1024), strict=True):
            look_up(some, self.packed_embedding, rows)
        return replace(self, embedding=table, packed_embedding=None)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden, self.final_norm, torch.float32), self.spec.logit_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def decoder_cost(decoder: Decoder, quantization: Quantization | None, kv_element_bytes: float) -> ModelCost:
    """From the bytes that were really loaded."""
    dense = sum(linear.weight.nbytes for linear in find_parts(decoder, Linear))
    routed = sum(getattr(feed, "routed_bytes", 0) for layer in decoder.layers for feed in layer.feeds)
    # If any layer is 8-bit, all are counted at that rate: the roofline must stay a bound.
    eight_bit = quantization is not None and quantization.multiplies_in_8_bits
    return ModelCost(decoder.spec, dense, kv_element_bytes, eight_bit, routed)
