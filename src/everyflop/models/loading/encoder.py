"""Builds an encoder from its spec and a checkpoint's modules."""

from typing import Protocol

import torch
from torch import Tensor

from everyflop.kernels.elementwise.layer_norm import LayerNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.encoder import Encoder, EncoderLayer, GatedEncoderMlp, PlainMlp, Projection, SelfAttention
from everyflop.models.encoder_spec import EncoderSpec
from everyflop.models.linears import LinearSpec


class Modules(Protocol):
    """What an encoder needs of a `ModuleLoader`."""

    def linear(self, linear_spec: LinearSpec) -> Projection: ...

    def tensor(self, name: str, *shape: int) -> Tensor: ...


def load_layer_norm(modules: Modules, name: str, width: int, eps: float) -> LayerNorm:
    return LayerNorm(modules.tensor(f"{name}.weight", width), modules.tensor(f"{name}.bias", width), eps)


def load_encoder(modules: Modules, spec: EncoderSpec) -> Encoder:
    names, hidden = spec.names, spec.hidden_size

    def norm(name: str) -> LayerNorm:
        if spec.centred:
            return load_layer_norm(modules, name, hidden, spec.norm_eps)
        return LayerNorm(modules.tensor(f"{name}.weight", hidden), None, spec.norm_eps, centred=False)

    def attention(name: str, qkv: Projection, output: Projection) -> SelfAttention:
        qk_norms = tuple(Norm(modules.tensor(f"{name}.{own}.weight", hidden), spec.norm_eps) for own in names.qk_norms)
        weights = [modules.tensor(f"{name}.{own}.weight", spec.head_dim) for own in names.head_norms]
        head_norms = Norm(torch.stack([*weights, torch.ones_like(weights[0])]), spec.norm_eps) if weights else None
        scale = spec.head_dim**-0.5 if spec.scaled else 1.0
        return SelfAttention(qkv, output, spec.head_dim, scale, qk_norms, head_norms)

    def layer(index: int) -> EncoderLayer:
        name, linear_specs = f"{spec.prefix}.{index}", spec.linears(index)
        qkv, output, up, down = map(modules.linear, linear_specs)
        unfused = None if linear_specs[2].gated else spec.activation
        return EncoderLayer(
            norm(f"{name}.{names.attention_norm}"),
            attention(name, qkv, output),
            norm(f"{name}.{names.mlp_norm}"),
            GatedEncoderMlp(up, down, unfused) if names.gate else PlainMlp(up, down, spec.activation),
            (
                *(norm(f"{name}.{own}") for own in names.output_norms),
                *(modules.tensor(f"{name}.{own}", hidden) for own in names.scales),
            ),
        )

    layers = tuple(map(layer, range(spec.layer_count)))
    return Encoder(layers, spec.post_norm, norm(spec.final_norm) if spec.final_norm else None)
