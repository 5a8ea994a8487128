"""Gemma 4's small models give every layer a narrow embedding of the token, besides the residual."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm, add_norm
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear
from everyflop.layers.weights import GgufWeight, look_up


@dataclass(frozen=True)
class LayerInputs:
    """A row of `table` holds a token's inputs to all layers. A projection of its main embedding is mixed in."""

    table: Tensor | GgufWeight
    table_scale: float
    projection: Linear
    norm: Norm

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, width]."""
        width, inputs = len(self.norm.weight), embedded.new_empty(len(embedded), self.projection.weight.rows)
        look_up(batch.token_ids, self.table, inputs, self.table_scale)
        projected = self.projection(embedded, adapter_tiles=batch.adapter_tiles)
        add_norm(inputs.view(-1, width), projected.view(-1, width), self.norm, 2**-0.5)
        return inputs.view(len(inputs), -1, width)


@dataclass(frozen=True)
class InputGate:
    """Lets the residual decide how much of the layer's input it takes. `norm` is for the result."""

    index: int
    gate: Linear
    projection: Linear
    norm: Norm

    def __call__(self, residual: Tensor, layer_inputs: Tensor, batch: Batch) -> Tensor:
        gate = torch.nn.functional.gelu(self.gate(residual, adapter_tiles=batch.adapter_tiles), approximate="tanh")
        return self.projection(gate * layer_inputs[:, self.index], adapter_tiles=batch.adapter_tiles)
