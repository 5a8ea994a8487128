"""Builds the decoder from a spec and a checkpoint in the Hugging Face naming."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.norm import Norm
from everyflop.layers.attention import Attention
from everyflop.layers.linear import Linear
from everyflop.layers.mlp import GatedMlp
from everyflop.layers.weights import DenseWeight, StackedWeight, Weight
from everyflop.models.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.decoder import Decoder, Layer
from everyflop.models.products import Product, attention_products, mlp_products
from everyflop.models.quantized.formats import Quantization
from everyflop.models.quantized.matrix import Matrix, fused_weight, join_rows
from everyflop.models.quantized.reading import is_quantized, read_cache_scales, read_matrix
from everyflop.models.quantized.rounding import round_to_nearest
from everyflop.models.rotary import rotation_table
from everyflop.models.spec import LayerSpec, ModelSpec
from everyflop.support.progress import track

log = logging.getLogger(__name__)


def load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    max_length: int,
    quantization: Quantization | None = None,
) -> Decoder:
    """Dummy and 16-bit weights are rounded to `quantization`. A quantised checkpoint follows its spec."""
    loader = Loader(spec, checkpoint, dtype, max_length, quantization)
    decoder = loader.decoder()
    # Older checkpoints store the rotary frequencies, which the config already gives.
    if unread := [name for name in checkpoint.unread() if not name.endswith("rotary_emb.inv_freq")]:
        raise ModelError(f"The checkpoint holds {unread[0]}, which the model in config.json has no place for.")
    for cause, modules in loader.slow_modules.items():
        others = f" and {len(modules) - 1:,} more" if len(modules) > 1 else ""
        log.warning(f"{modules[0]}{others}: {cause}.")
    return decoder


class Loader:
    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None = None,
    ) -> None:
        self.spec, self.checkpoint, self.dtype = spec, checkpoint, dtype
        self.stored_as = None if isinstance(checkpoint, DummyCheckpoint) else spec.quantization
        self.rounded_to = None if self.stored_as else quantization
        self.rotations = rotation_table(spec.rope, max_length, checkpoint.device)
        # The modules that will run slower than their format suggests, by cause.
        self.slow_modules: dict[str, list[str]] = {}

    def decoder(self) -> Decoder:
        embedding = self.embedding()
        layers = tuple(self.layer(index) for index in track(range(len(self.spec.layers)), "Loading weights"))
        head = self.head(embedding)
        return Decoder(self.spec, embedding, layers, self.norm("model.norm"), head)

    def embedding(self) -> Tensor:
        return self.tensor("model.embed_tokens.weight", self.spec.vocab_size, self.spec.hidden_size)

    def head(self, embedding: Tensor) -> Linear:
        spec = self.spec
        if spec.tied_head and not any(f"lm_head.{name}" in self.checkpoint for name in ("weight", "qweight")):
            return Linear(DenseWeight(embedding))
        head = self.linear(Product((("lm_head", spec.vocab_size),), spec.hidden_size))
        is_copy = spec.tied_head and isinstance(head.weight, DenseWeight) and torch.equal(head.weight.values, embedding)
        return Linear(DenseWeight(embedding)) if is_copy else head

    def layer(self, index: int) -> Layer:
        name = f"model.layers.{index}"
        return Layer(self.attention(name, self.spec.layers[index]), self.mlp(name))

    def attention(self, layer_name: str, layer: LayerSpec) -> Attention:
        spec, name = self.spec, f"{layer_name}.self_attn"
        qkv, output = attention_products(spec, name)
        head_norms = None
        if spec.qk_norm:
            weights = [self.tensor(f"{name}.{part}_norm.weight", spec.head_dim) for part in "qk"]
            head_norms = Norm(torch.stack(weights), spec.norm_eps)
        return Attention(
            norm=self.norm(f"{layer_name}.input_layernorm"),
            qkv=self.linear(qkv),
            output=self.linear(output),
            scale=spec.head_dim**-0.5,
            rotations=self.rotations if layer.rotary else None,
            head_norms=head_norms,
            window=layer.window,
            cache_scales=read_cache_scales(self.checkpoint, name),
        )

    def mlp(self, layer_name: str) -> GatedMlp:
        gate_up, down = mlp_products(self.spec, f"{layer_name}.mlp")
        return GatedMlp(
            norm=self.norm(f"{layer_name}.post_attention_layernorm"),
            gate_up=self.linear(gate_up),
            down=self.linear(down),
        )

    def linear(self, product: Product) -> Linear:
        return Linear(self.weight(product), self.bias(product), product.gated)

    def weight(self, product: Product) -> Weight:
        weight = fused_weight([self.matrix(*part, product.columns) for part in product.parts], product.gated)
        if isinstance(weight, StackedWeight):
            self._slow(product.parts[0][0], "not fused with the modules beside it, whose format or act-order differs")
        return weight

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        if self.stored_as and (format_ := self.stored_as.targeted_format(module)):
            if is_quantized(self.checkpoint, module):
                return read_matrix(self.checkpoint, module, rows, columns, format_)
            if self.stored_as.format_of(module):
                self._slow(module, "stored and run unquantised, though the config does not skip it")
        values = self.tensor(f"{module}.weight", rows, columns)
        if self.rounded_to and (format_ := self.rounded_to.format_of(module)):
            if format_.group and columns % format_.group:
                format_ = replace(format_, group=math.gcd(format_.group, columns))
            return round_to_nearest(values, format_, self.dtype if format_.bits == 4 else torch.float32)
        return Matrix("dense", values)

    def bias(self, product: Product) -> Tensor | None:
        if product.biased:
            return join_rows((self.tensor(f"{name}.bias", rows) for name, rows in product.parts), product.gated)
        for name, rows in product.parts:
            # AutoGPTQ writes a bias of zeros for a layer that has none.
            if self.stored_as and f"{name}.bias" in self.checkpoint and self.tensor(f"{name}.bias", rows).any():
                raise ModelError(f"The checkpoint holds {name}.bias, which the model in config.json has no place for.")
        return None

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(f"{name}.weight", self.spec.hidden_size), self.spec.norm_eps)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(name, shape, self.dtype)

    def _slow(self, module: str, cause: str) -> None:
        self.slow_modules.setdefault(cause, []).append(module)
