"""The bidirectional encoder of BERT and the vision towers. Sequences are packed end to end, with no padding."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from everyflop.kernels.attention.contiguous import attention
from everyflop.kernels.attention.problem import UNLIMITED, AttentionProblem
from everyflop.kernels.attention.rotate_heads import Rotations, rotate_heads
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.elementwise.pointwise import pointwise
from everyflop.kernels.gemm.activated import activated_linear
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight

Bounds = tuple[float, float]


class EncoderBatch(NamedTuple):
    """`starts` is int32: 0, and then the end of each sequence. A token sees all of its own sequence, and no other."""

    starts: Tensor
    adapter_tiles: Tensor | None = None
    rotations: Rotations | None = None


class Projection(Protocol):
    def __call__(self, x: Tensor, *, adapter_tiles: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class ClippedLinears:
    """Their results side by side. Each clamps the input in its own way, so they cannot share a GEMM."""

    parts: tuple[Linear, ...]
    inputs: tuple[Bounds, ...]
    outputs: tuple[Bounds, ...]

    def __call__(self, x: Tensor, *, adapter_tiles: Tensor | None = None) -> Tensor:
        results = [
            part(x.clamp(*before), adapter_tiles=adapter_tiles).clamp_(*after)
            for part, before, after in zip(self.parts, self.inputs, self.outputs, strict=True)
        ]
        return torch.cat(results, 1) if len(results) > 1 else results[0]


@dataclass(frozen=True)
class SelfAttention:
    """`qk_norms` span all heads. `head_norms` go with the batch's rotations."""

    qkv: Projection
    output: Projection
    head_dim: int
    scale: float
    qk_norms: tuple[Norm, ...] = ()
    head_norms: Norm | None = None

    def __call__(self, x: Tensor, batch: EncoderBatch) -> Tensor:
        qkv = self.qkv(x, adapter_tiles=batch.adapter_tiles).view(len(x), 3, -1)
        for part, norm in enumerate(self.qk_norms):
            qkv[:, part] = rms_norm(qkv[:, part].contiguous(), norm)
        qkv = qkv.view(1, len(x), 3, -1, self.head_dim)
        if batch.rotations:
            rotate_heads(qkv[0], batch.rotations, self.head_norms)
        if x.is_cpu and kernel_chip(x) is None:
            attended = _attend_on_cpu(qkv, batch.starts, self.scale)
        else:
            (q, k, v), starts = qkv.unbind(2), batch.starts
            attended, _ = attention(AttentionProblem(q, k, v, starts, starts, UNLIMITED, UNLIMITED, self.scale))
        return self.output(attended.reshape(len(x), -1), adapter_tiles=batch.adapter_tiles)


def _attend_on_cpu(qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
    """The kernel's reference also makes masks and log-sums, which takes three times as long."""
    sequences = qkv.permute(2, 0, 3, 1, 4).split(starts.diff().tolist(), 3)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(q, k, v, scale=scale)[0].transpose(0, 1) for q, k, v in sequences])


def activated(linear: Projection, x: Tensor, activation: int, adapter_tiles: Tensor | None = None) -> Tensor:
    """`activation` is one of core/activations.py."""
    if adapter_tiles is None and isinstance(linear, Linear):
        weight = linear.weight
        if isinstance(weight, DenseWeight) and not weight.repeatable:
            return activated_linear(x, weight.values, linear.bias, activation)
    return pointwise(linear(x, adapter_tiles=adapter_tiles), activation)


@dataclass(frozen=True)
class PlainMlp:
    """An MLP with no gate."""

    up: Projection
    down: Projection
    activation: int

    def __call__(self, x: Tensor, adapter_tiles: Tensor | None = None) -> Tensor:
        return self.down(activated(self.up, x, self.activation, adapter_tiles), adapter_tiles=adapter_tiles)


@dataclass(frozen=True)
class GatedEncoderMlp:
    """With no `activation`, `gate_up` applies its own. Otherwise it gives the gates, and then what they open."""

    gate_up: Projection
    down: Projection
    activation: int | None

    def __call__(self, x: Tensor, adapter_tiles: Tensor | None = None) -> Tensor:
        x = self.gate_up(x, adapter_tiles=adapter_tiles)
        if self.activation is not None:
            gates, values = x.chunk(2, 1)
            x = pointwise(gates.contiguous(), self.activation).mul_(values)
        return self.down(x, adapter_tiles=adapter_tiles)


@dataclass(frozen=True)
class EncoderLayer:
    """In a pre-norm encoder, each block's result may pass a norm or a factor of its own: `endings`."""

    attention_norm: LayerNorm
    attention: SelfAttention
    mlp_norm: LayerNorm
    mlp: PlainMlp | GatedEncoderMlp
    endings: tuple[LayerNorm | Tensor, ...] = ()

    def ended(self, update: Tensor, block: int) -> Tensor:
        if not self.endings:
            return update
        ending = self.endings[block]
        return update.mul_(ending) if isinstance(ending, Tensor) else layer_norm(update, ending)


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
        out, tapped = x, []
        for index, result in enumerate(self.layer_by_layer(x, batch)):
            out = result
            if index in taps:
                tapped.append(x.clone())
        return out, tapped

    def layer_by_layer(self, x: Tensor, batch: EncoderBatch) -> Iterator[Tensor]:
        """For a pre-norm encoder. After each layer `x` holds its output. The last tensor is the encoder's.

        Each block's result joins the residual in the kernel of the norm that comes next.
        """
        next_norms = (*(layer.attention_norm for layer in self.layers[1:]), self.final_norm)
        normed = layer_norm(x, self.layers[0].attention_norm)
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            normed = layer_norm(x, layer.mlp_norm, layer.ended(layer.attention(normed, batch), 0), keep_sum=True)
            update = layer.ended(layer.mlp(normed, batch.adapter_tiles), 1)
            normed = layer_norm(x, next_norm, update, keep_sum=True) if next_norm else x.add_(update)
            yield normed
