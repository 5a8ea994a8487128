"""Counts the values in a model's matrices and activations. Norms, biases and convolutions are left out. No torch."""

from typing import NamedTuple

from everyflop.models.layer_specs import LatentSpec
from everyflop.models.linears import layer_input_projection, mixer_linears, model_linears, model_routed_linears
from everyflop.models.spec import ModelSpec


class Parameters(NamedTuple):
    """Every token passes through the `dense` ones, and through `routed_active` of the `routed` ones."""

    dense: int
    routed: int
    routed_active: int
    head: int
    # In embeddings that are only looked up.
    tables: int

    @property
    def total(self) -> int:
        return self.dense + self.routed + self.head + self.tables

    @property
    def active_in_layers(self) -> int:
        """Each costs two operations a token."""
        return self.dense + self.routed_active


def count_parameters(spec: ModelSpec) -> Parameters:
    layer_inputs = layer_input_projection(spec)
    routers = sum(each.count + each.shared_gated for layer in spec.layers if (each := layer.experts)) * spec.hidden_size
    routed = [(experts, linear_spec.rows * linear_spec.columns) for experts, linear_spec in model_routed_linears(spec)]
    positions = spec.position_rows.stop * spec.hidden_size if spec.position_rows else 0
    return Parameters(
        dense=routers
        + sum(linear_spec.rows * linear_spec.columns for linear_spec in (*model_linears(spec), layer_inputs)),
        routed=sum(experts.count * size for experts, size in routed),
        routed_active=sum(experts.active * size for experts, size in routed),
        head=spec.head_parameters,
        tables=positions + spec.vocab_size * layer_inputs.rows + (0 if spec.tied_head else spec.head_parameters),
    )


def activation_values(spec: ModelSpec, adapters: bool = True) -> int:
    """A bound on the values that one token holds at once on its way through a layer."""
    hidden, most = spec.hidden_size, 0
    for layer in set(spec.layers):
        mixer = 2 * max((linear_spec.rows for linear_spec in mixer_linears(layer.mixer, hidden, "")), default=0)
        if isinstance(layer.mixer, LatentSpec):
            mixer += 2 * layer.mixer.heads * layer.mixer.elements_read_per_key
            if indexer := layer.mixer.indexer:
                # Two copies of the chosen slots, in int32.
                mixer += 3 * indexer.heads * indexer.size + 4 * indexer.kept
        feeds = 3 * layer.mlp.width if layer.mlp else 0
        if experts := layer.experts:
            # A pair holds its activation, an 8-bit copy of that, and its result. Adapters need as much again.
            pair = (experts.width * 3 // 2 + hidden) * (2 if adapters else 1)
            feeds += experts.active * pair + 3 * experts.shared_width
        most = max(most, mixer + feeds)
    return most + 4 * hidden + 2 * layer_input_projection(spec).rows
