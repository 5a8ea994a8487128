"""A decoder that reads whole sequences in one pass, and so keeps no KV cache."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.hardware.roofline import Work
from everyflop.kernels.attention.contiguous import MAX_HEAD_DIM, attention
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import AttentionPlan
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.elementwise.layer_norm import normalize
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear
from everyflop.models.config import spec_from_config
from everyflop.models.decoder import decoder_cost
from everyflop.models.families import FAMILIES
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, MixerSpec
from everyflop.models.loading.checkpoint import Checkpoint, SafetensorsCheckpoint
from everyflop.models.loading.loader import Loader, load_checked
from everyflop.models.pooling.packed import Packed
from everyflop.models.quantized.formats import Quantization
from everyflop.models.spec import ModelSpec

_HEADS = ("lm_head.", "score.")
_NO_SEQUENCES = Sequences(*np.zeros((3, 0), np.int32))


def read_decoder(config: Fields) -> ModelSpec:
    family = FAMILIES[config.choice("model_type", tuple(FAMILIES))].architecture
    stem = family.removesuffix("ForCausalLM")
    known = (family, f"{stem}Model", f"{stem}ForSequenceClassification")
    if not all(name in known for name in config.get("architectures", [])):
        config.refuse("architectures", f"supported: {', '.join(known)}")
    spec = spec_from_config(config.with_values(architectures=[family], is_causal=None))
    if spec.rope_switch or spec.position_rows or not all(_is_plain(layer.mixer) for layer in spec.layers):
        raise ModelError(f"A {spec.family} model cannot pool: that needs plain rotary attention in every layer.")
    return replace(spec, unused_tensors=spec.unused_tensors + _HEADS)


def _is_plain(mixer: MixerSpec) -> bool:
    if not isinstance(mixer, AttentionSpec):
        return False
    is_odd = mixer.sinks or mixer.gated or mixer.score_cap or mixer.chunked
    return mixer.cache_source is None and mixer.head_dim <= MAX_HEAD_DIM and not is_odd


class DecoderCheckpoint(SafetensorsCheckpoint):
    def plain_name(self, stored_name: str) -> str:
        """A model that was saved without its head has no prefix."""
        return stored_name if stored_name.startswith(("model.", *_HEADS)) else f"model.{stored_name}"


class _HeadlessLoader(Loader):
    def head(self, embedding: Tensor) -> Linear:
        return Linear(self.dense(embedding[:0]))


class _Boundaries(NamedTuple):
    starts: Tensor
    causal: bool


@dataclass(frozen=True)
class _PackedAttention:
    inner: Attention
    kv_heads: int
    head_dim: int

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: _Boundaries) -> None:
        # Pages of one token are contiguous keys and values.
        keys, values = x.new_empty(2, len(x), self.kv_heads, 1, self.head_dim)
        _, queries = self.inner.append(x, batch, KVCache(keys, values))
        tensors = queries[None], keys[None, :, :, 0], values[None, :, :, 0]
        limits = reach(cache.causal, self.inner.window)
        attended, _ = attention(AttentionProblem(*tensors, cache.starts, cache.starts, *limits, self.inner.scale))
        self.inner.output.write(attended.reshape(len(x), -1), out, accumulate)


class PackedDecoder:
    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None,
        causal: bool,
    ) -> None:
        decoder = load_checked(_HeadlessLoader(spec, checkpoint, dtype, max_length, quantization))
        layers = []
        for layer, mixer in zip(decoder.layers, (layer.mixer for layer in spec.layers), strict=True):
            assert isinstance(layer.mixer, Attention) and isinstance(mixer, AttentionSpec)
            layers.append(replace(layer, mixer=_PackedAttention(layer.mixer, mixer.kv_heads, mixer.head_dim)))
        self._decoder, self._causal = replace(decoder, layers=tuple(layers)), causal
        self._cost = decoder_cost(decoder, quantization, 0)

    def __call__(self, packed: Packed) -> Tensor:
        decoder, tokens, nothing = self._decoder, packed.token_ids, packed.starts[:0]
        kv_slots = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        batch = Batch(tokens, packed.positions, kv_slots, AttentionPlan(_NO_SEQUENCES, nothing, nothing, nothing))
        residual, count = decoder.embedding.new_empty(len(tokens), decoder.spec.hidden_size), len(decoder.layers)
        decoder.forward([batch] * count, [_Boundaries(packed.starts, self._causal)] * count, residual)
        return normalize(residual, decoder.final_norm)

    def work(self, lengths: np.ndarray) -> Work:
        return self._cost.step(np.zeros_like(lengths), lengths, 0)
