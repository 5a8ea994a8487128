"""Builds the decoder from a spec and a checkpoint in the Hugging Face naming."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.attention.rope import HeadLayout
from everyflop.kernels.elementwise.layer_norm import AnyNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.attention import Attention
from everyflop.layers.layer import FeedForward, HalfLayer, Layer, Mixer, NoMixer
from everyflop.layers.layer_inputs import InputGate, LayerInputs
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight, GgufWeight
from everyflop.models.decoder import Decoder
from everyflop.models.layer_specs import (
    AttentionSpec,
    DeltaSpec,
    ExpertSpec,
    LatentSpec,
    MambaSpec,
    MixerSpec,
    NoMixerSpec,
)
from everyflop.models.linears import (
    LinearSpec,
    attention_linears,
    layer_input_linears,
    layer_input_projection,
)
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.delta import load_delta
from everyflop.models.loading.latent import load_latent
from everyflop.models.loading.mamba import load_mamba
from everyflop.models.loading.modules import PLAIN_LAYERS, LayerOptions, ModuleLoader
from everyflop.models.loading.moe import load_experts, load_mlp
from everyflop.models.loading.quantized.head import round_head
from everyflop.models.loading.quantized.reading import read_cache_scales
from everyflop.models.quantized.formats import Quantization
from everyflop.models.spec import ModelSpec
from everyflop.support.progress import track

DUMMY_EMBEDDING_SCALE = 16.0

log = logging.getLogger(__name__)


def load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    max_length: int,
    quantization: Quantization | None = None,
    options: LayerOptions = PLAIN_LAYERS,
) -> Decoder:
    """Dummy and 16-bit weights are rounded to `quantization`. A quantised checkpoint follows its spec."""
    return load_checked(Loader(spec, checkpoint, dtype, max_length, quantization, options))


def load_checked(loader: "Loader") -> Decoder:
    """Refuse a tensor that was not used, and warn of odd or slow modules."""
    decoder = loader.decoder()
    check_all_read(loader)
    for cause, modules in loader.remarks.items():
        others = f" and {len(modules) - 1:,} more" if len(modules) > 1 else ""
        log.warning(f"{modules[0]}{others}: {cause}.")
    return decoder


def check_all_read(loader: "Loader") -> None:
    spec, checkpoint = loader.spec, loader.checkpoint
    # Older checkpoints store the rotary frequencies, which the config already gives.
    unread = [name for name in checkpoint.unread() if not name.endswith("rotary_emb.inv_freq")]
    if unread := [name for name in unread if not name.startswith(spec.unused_tensors)]:
        raise ModelError(f"The checkpoint holds {unread[0]}, which the model in config.json has no place for.")


class Loader(ModuleLoader):
    # Loads the layer of an index, and may move parts of it off the device.
    place: Callable[[Callable[[int], Layer], int], Layer] = staticmethod(lambda load, index: load(index))

    def layers(self, indices: range) -> tuple[Layer, ...]:
        return tuple(self.place(self.layer, index) for index in track(indices, "Loading weights"))

    def decoder(self, with_layers: bool = True) -> Decoder:
        spec, name = self.spec, "lm_head" if self.spec.tied_head else "model.embed_tokens"
        packed = self._packed_table(name, spec.hidden_size)
        embedding = packed.packed.new_empty(0, spec.hidden_size, dtype=self.dtype) if packed else self.embedding()
        layers = self.layers(range(len(self.spec.layers))) if with_layers else ()
        head, final_norm = (
            Linear(packed) if packed and spec.tied_head else self.head(embedding),
            self.residual_norm("model.norm"),
        )
        return Decoder(
            spec,
            embedding,
            layers,
            final_norm,
            head,
            self.embedding_scale(),
            self.layer_inputs(),
            packed,
            self.positions(),
        )

    def embedding(self) -> Tensor:
        return self.tensor("model.embed_tokens.weight", self.spec.vocab_size, self.spec.hidden_size)

    def positions(self) -> Tensor | None:
        if not (rows := self.spec.position_rows):
            return None
        return self.tensor("model.embed_positions.weight", rows.stop, self.spec.hidden_size)[rows.start :]

    def embedding_scale(self) -> float:
        if self.spec.scaled_embedding:
            return self._root(self.spec.hidden_size)
        # Random attention averages a sequence's tokens, until deep layers would send them all to the same experts.
        routes_dummies = isinstance(self.checkpoint, DummyCheckpoint) and any(each.experts for each in self.spec.layers)
        return DUMMY_EMBEDDING_SCALE if routes_dummies and not self.options.reloadable else 1.0

    def layer_inputs(self) -> LayerInputs | None:
        spec, linear_spec = self.spec, layer_input_projection(self.spec)
        if not spec.layer_input_size:
            return None
        norm = self.norm("model.per_layer_projection_norm", spec.layer_input_size)
        name = "model.embed_tokens_per_layer"
        packed = self._packed_table(name, linear_spec.rows)
        return LayerInputs(
            table=packed or self.tensor(f"{name}.weight", spec.vocab_size, linear_spec.rows),
            table_scale=self._root(spec.layer_input_size),
            projection=self.linear(linear_spec),
            # The projection is to be divided by the root of its width, and only the norm's epsilon can tell.
            norm=norm._replace(eps=norm.eps * spec.hidden_size),
        )

    def head(self, embedding: Tensor) -> Linear:
        head = self._stored_head(embedding)
        if self.options.fp8_head and isinstance(head.weight, DenseWeight):
            matrix = replace(round_head(head.weight.values), weight_only=not self._multiplies_fp8)
            return replace(head, weight=matrix.weight(self.options.repeatable))
        return head

    def _stored_head(self, embedding: Tensor) -> Linear:
        spec = self.spec
        if spec.tied_head and not any(f"lm_head.{name}" in self.checkpoint for name in ("weight", "qweight")):
            return Linear(self.dense(embedding))
        head = self._unadapted(LinearSpec((("lm_head", spec.vocab_size),), spec.hidden_size))
        is_copy = spec.tied_head and isinstance(head.weight, DenseWeight) and torch.equal(head.weight.values, embedding)
        return Linear(self.dense(embedding)) if is_copy else head

    def layer(self, index: int) -> Layer:
        return self.named_layer(index, f"model.layers.{index}")

    def named_layer(self, index: int, name: str) -> Layer:
        spec, layer, names = self.spec, self.spec.layers[index], self.spec.norm_names
        mixer, before = self.mixer(name, layer.mixer), f"{name}.{names.feed}"
        feeds: list[FeedForward] = [load_mlp(self, name, layer.mlp, self.residual_norm(before))] if layer.mlp else []
        if layer.experts:
            feeds.append(self.experts(name, layer.experts, self.norm(f"{before}_2" if layer.mlp else before)))
        if not feeds or isinstance(mixer, NoMixer):
            return HalfLayer(mixer, tuple(feeds))
        if not names.after:
            return Layer(mixer, tuple(feeds))
        after = f"{name}.{names.after[1]}"
        return Layer(
            mixer,
            tuple(feeds),
            feed_norms=(self.norm(f"{after}_1"), self.norm(f"{after}_2")) if len(feeds) > 1 else (),
            post_norms=(self.norm(f"{name}.{names.after[0]}"), self.norm(after)),
            input_gate=self.input_gate(name, index),
            scale=self.tensor(f"{name}.layer_scalar", 1).item() if spec.layer_scalars else 1.0,
        )

    def mixer(self, layer_name: str, spec: MixerSpec) -> Mixer:
        norm = f"{layer_name}.{self.spec.norm_names.mixer}"
        match spec:
            case NoMixerSpec():
                return NoMixer()
            case LatentSpec():
                return load_latent(self, layer_name, spec, self.norm(norm))
            case DeltaSpec():
                return load_delta(self, layer_name, spec, self.norm(norm))
            case MambaSpec():
                return load_mamba(self, layer_name, spec, self.norm(norm))
        return self.attention(layer_name, spec, self.residual_norm(norm))

    def attention(self, layer_name: str, spec: AttentionSpec, norm: AnyNorm) -> Attention:
        name, owns_cache = f"{layer_name}.{spec.names.block}", spec.cache_source is None
        qkv, output = attention_linears(spec, self.spec.hidden_size, layer_name)
        head_norms = None
        if spec.weightless_norms:
            head_norms = Norm(torch.ones(2, spec.head_dim, device=self.checkpoint.device), self.spec.norm_eps)
        elif spec.qk_norm:
            weights = [self.norm(f"{name}.{part}_norm", spec.head_dim).weight for part in ("qk" if owns_cache else "q")]
            weights += [torch.ones_like(weights[0])] * (spec.value_norm and owns_cache)
            head_norms = Norm(torch.stack(weights), self.spec.norm_eps)
        return Attention(
            norm=norm,
            qkv=self.linear(qkv),
            output=self.linear(output),
            scale=spec.scale,
            rotations=self.rotations(spec.rope) if spec.rope else None,
            head_norms=head_norms,
            window=spec.window,
            layout=HeadLayout(spec.gated, owns_cache * (1 if spec.keys_are_values else 2), spec.interleaved),
            sinks=self.tensor(f"{name}.sinks", spec.heads).float() if spec.sinks else None,
            cache_scales=read_cache_scales(self.checkpoint, name),
            score_cap=spec.score_cap,
            chunked=spec.chunked,
            query_gains=self.query_gains(spec.query_gain) if spec.query_gain else None,
        )

    def experts(self, layer_name: str, spec: ExpertSpec, norm: Norm) -> FeedForward:
        return load_experts(self, layer_name, spec, norm)

    def input_gate(self, layer_name: str, index: int) -> InputGate | None:
        if not self.spec.layer_input_size:
            return None
        gate, projection = map(self.linear, layer_input_linears(self.spec, layer_name))
        return InputGate(index, gate, projection, self.norm(f"{layer_name}.post_per_layer_input_norm"))

    def _packed_table(self, module: str, width: int) -> GgufWeight | None:
        """Only GGUF's types can be looked up as they are."""
        own = self.stored_as or self.rounded_to
        format_ = own.format_of(module) if own and own.is_kept_in(self.dtype.itemsize) else None
        if format_ is None or not format_.block_type:
            return None
        weight = self.weight(LinearSpec(((module, self.spec.vocab_size),), width))
        return weight if isinstance(weight, GgufWeight) else None

    def _unadapted(self, linear_spec: LinearSpec) -> Linear:
        return Linear(self.weight(linear_spec), self.bias(linear_spec), name=linear_spec.name)

    def _root(self, width: int) -> float:
        """Rounded to the model's type, as it was in training."""
        return torch.tensor(width**0.5, dtype=self.dtype).item()
