"""The bidirectional encoder of BERT and the vision towers. Sequences are packed end to end, with no padding."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from everyflop.kernels.attention.contiguous import attention
from everyflop.kernels.attention.problem import UNLIMITED, AttentionProblem
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.kernels.elementwise.pointwise import pointwise
from everyflop.kernels.gemm.activated import activated_linear
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight


class EncoderBatch(NamedTuple):
    """`starts` is int32: 0, and then the end of each sequence. A token sees all of its own sequence, and no other."""

    starts: Tensor
    adapter_tiles: Tensor | None = None


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    output: Linear
    head_dim: int
    scale: float

    def __call__(self, x: Tensor, batch: EncoderBatch) -> Tensor:
        qkv = self.qkv(x, adapter_tiles=batch.adapter_tiles)
        q, k, v = qkv.view(1, len(x), 3, -1, self.head_dim).unbind(2)
        attended, _ = attention(AttentionProblem(q, k, v, batch.starts, batch.starts, UNLIMITED, UNLIMITED, self.scale))
        return self.output(attended.reshape(len(x), -1), adapter_tiles=batch.adapter_tiles)


@dataclass(frozen=True)
class PlainMlp:
    """An MLP with no gate. `activation` is one of core/activations.py."""

    up: Linear
    down: Linear
    activation: int

    def __call__(self, x: Tensor, adapter_tiles: Tensor | None = None) -> Tensor:
        weight = self.up.weight
        if adapter_tiles is None and isinstance(weight, DenseWeight) and not weight.repeatable:
            activated = activated_linear(x, weight.values, self.up.bias, self.activation)
        else:
            activated = pointwise(self.up(x, adapter_tiles=adapter_tiles), self.activation)
        return self.down(activated, adapter_tiles=adapter_tiles)


@dataclass(frozen=True)
class EncoderLayer:
    attention_norm: LayerNorm
    attention: SelfAttention
    mlp_norm: LayerNorm
    mlp: PlainMlp


@dataclass(frozen=True)
class Encoder:
    """With `post_norm` a norm follows each residual add, as in BERT. Otherwise it precedes each block, as in ViT."""

    layers: tuple[EncoderLayer, ...]
    post_norm: bool
    final_norm: LayerNorm | None = None

    def __call__(self, x: Tensor, batch: EncoderBatch, taps: Collection[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The output for `x` [tokens, hidden], which is overwritten, and that of each layer listed in `taps`."""
        run = self._run_post_norm if self.post_norm else self._run_pre_norm
        return run(x, batch, taps)

    def _run_post_norm(self, x: Tensor, batch: EncoderBatch, taps: Collection[int]) -> tuple[Tensor, list[Tensor]]:
        tapped = []
        for index, layer in enumerate(self.layers):
            x = layer_norm(x, layer.attention_norm, layer.attention(x, batch))
            x = layer_norm(x, layer.mlp_norm, layer.mlp(x, batch.adapter_tiles))
            if index in taps:
                tapped.append(x)
        return layer_norm(x, self.final_norm) if self.final_norm else x, tapped

    def _run_pre_norm(self, x: Tensor, batch: EncoderBatch, taps: Collection[int]) -> tuple[Tensor, list[Tensor]]:
        """Each block's result joins the residual in the kernel of the norm that comes next."""
        next_norms = (*(layer.attention_norm for layer in self.layers[1:]), self.final_norm)
        normed, tapped = layer_norm(x, self.layers[0].attention_norm), []
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            normed = layer_norm(x, layer.mlp_norm, layer.attention(normed, batch), keep_sum=True)
            update = layer.mlp(normed, batch.adapter_tiles)
            normed = layer_norm(x, next_norm, update, keep_sum=True) if next_norm else x.add_(update)
            if index in taps:
                tapped.append(x.clone())
        return normed, tapped
