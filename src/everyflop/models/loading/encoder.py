"""Builds an encoder from its spec and a checkpoint's modules."""

from typing import Protocol

from torch import Tensor

from everyflop.kernels.elementwise.layer_norm import LayerNorm
from everyflop.layers.encoder import Encoder, EncoderLayer, PlainMlp, SelfAttention
from everyflop.layers.linear import Linear
from everyflop.models.encoder_spec import EncoderSpec
from everyflop.models.linears import LinearSpec


class Modules(Protocol):
    """What an encoder needs of a `ModuleLoader`."""

    def linear(self, linear_spec: LinearSpec) -> Linear: ...

    def tensor(self, name: str, *shape: int) -> Tensor: ...


def load_layer_norm(modules: Modules, name: str, width: int, eps: float) -> LayerNorm:
    return LayerNorm(modules.tensor(f"{name}.weight", width), modules.tensor(f"{name}.bias", width), eps)


def load_encoder(modules: Modules, spec: EncoderSpec) -> Encoder:
    def norm(name: str) -> LayerNorm:
        return load_layer_norm(modules, name, spec.hidden_size, spec.norm_eps)

    def layer(index: int) -> EncoderLayer:
        qkv, output, up, down = map(modules.linear, spec.linears(index))
        return EncoderLayer(
            norm(f"{spec.prefix}.{index}.{spec.names.attention_norm}"),
            SelfAttention(qkv, output, spec.head_dim, spec.head_dim**-0.5),
            norm(f"{spec.prefix}.{index}.{spec.names.mlp_norm}"),
            PlainMlp(up, down, spec.activation),
        )

    layers = tuple(map(layer, range(spec.layer_count)))
    return Encoder(layers, spec.post_norm, norm(spec.final_norm) if spec.final_norm else None)
