"""BERT and its relatives: three embeddings, and the encoder."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from everyflop.hardware.roofline import Work
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.layers.encoder import Encoder, EncoderBatch
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight
from everyflop.models.linears import LinearSpec
from everyflop.models.loading.checkpoint import Checkpoint, SafetensorsCheckpoint
from everyflop.models.loading.encoder import load_encoder, load_layer_norm
from everyflop.models.pooling.bert_spec import BertSpec
from everyflop.models.pooling.packed import Packed


class BertCheckpoint(SafetensorsCheckpoint):
    def plain_name(self, stored_name: str) -> str:
        """The oldest checkpoints have TensorFlow's names for a norm's two parts."""
        name = stored_name.removeprefix("bert.").removeprefix("roberta.")
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


@dataclass(frozen=True)
class PlainModules:
    """Modules with no quantisation and no adapters."""

    checkpoint: Checkpoint
    dtype: torch.dtype

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(name, shape, self.dtype)

    def linear(self, linear_spec: LinearSpec) -> Linear:
        parts = linear_spec.parts
        weight = torch.cat([self.tensor(f"{name}.weight", rows, linear_spec.columns) for name, rows in parts])
        return Linear(DenseWeight(weight), torch.cat([self.tensor(f"{name}.bias", rows) for name, rows in parts]))


@dataclass(frozen=True)
class Bert:
    """`places` [positions, token types, hidden] has the sum of those two embeddings."""

    spec: BertSpec
    words: Tensor
    places: Tensor
    norm: LayerNorm
    encoder: Encoder

    @classmethod
    def load(cls, spec: BertSpec, checkpoint: Checkpoint, dtype: torch.dtype) -> "Bert":
        modules, hidden = PlainModules(checkpoint, dtype), spec.encoder.hidden_size
        positions, types = (
            checkpoint.tensor(f"embeddings.{name}_embeddings.weight", (rows, hidden), torch.float32)
            for name, rows in (("position", spec.positions), ("token_type", spec.token_types))
        )
        return cls(
            spec,
            modules.tensor("embeddings.word_embeddings.weight", spec.vocab_size, hidden),
            (positions[spec.first_position :, None] + types).to(dtype),
            load_layer_norm(modules, "embeddings.LayerNorm", hidden, spec.encoder.norm_eps),
            load_encoder(modules, spec.encoder),
        )

    def __call__(self, packed: Packed) -> Tensor:
        types = self.spec.token_types
        rows = packed.token_types.add(packed.positions, alpha=types) if types > 1 else packed.positions
        words, places = self.words.index_select(0, packed.token_ids), self.places.flatten(0, 1).index_select(0, rows)
        return self.encoder(layer_norm(words, self.norm, places), EncoderBatch(packed.starts))[0]

    def work(self, lengths: np.ndarray) -> Work:
        encoder = self.spec.encoder
        weights = encoder.layer_count * encoder.hidden_size * (4 * encoder.hidden_size + 2 * encoder.mlp_width)
        attention = 4 * encoder.layer_count * encoder.hidden_size * np.square(lengths, dtype=np.float64).sum()
        return Work(weights * self.words.element_size(), float(2.0 * weights * lengths.sum() + attention))
