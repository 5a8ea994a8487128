"""Builds the decoder from a spec and a checkpoint in the Hugging Face naming."""

from collections.abc import Iterable

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.norm import Norm, quantize_rows_reference
from everyflop.layers.attention import Attention
from everyflop.layers.linear import Linear
from everyflop.layers.mlp import GatedMlp
from everyflop.layers.weights import DenseWeight, ScaledWeight
from everyflop.models.checkpoint import Checkpoint
from everyflop.models.decoder import Decoder, Layer
from everyflop.models.rotary import rotation_table
from everyflop.models.spec import LayerSpec, ModelSpec
from everyflop.support.progress import track


def load_decoder(
    spec: ModelSpec, checkpoint: Checkpoint, dtype: torch.dtype, max_length: int, scheme: str | None = None
) -> Decoder:
    decoder = _Loader(spec, checkpoint, dtype, max_length, scheme).decoder()
    # Older checkpoints store the rotary frequencies, which the config already gives.
    if unread := [name for name in checkpoint.unread() if not name.endswith("rotary_emb.inv_freq")]:
        raise ModelError(f"The checkpoint holds {unread[0]}, which the model in config.json has no place for.")
    return decoder


def join_rows(parts: Iterable[Tensor], interleave: bool) -> Tensor:
    """Stack the parts. With `interleave`, the rows of the first half alternate with those of the second."""
    joined = torch.cat(list(parts))
    return joined.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1).contiguous() if interleave else joined


class _Loader:
    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, dtype: torch.dtype, max_length: int, scheme: str | None
    ) -> None:
        self.spec, self.checkpoint, self.dtype, self.scheme = spec, checkpoint, dtype, scheme
        self.rotations = rotation_table(spec.rope, max_length, checkpoint.device)

    def decoder(self) -> Decoder:
        spec = self.spec
        embedding = self.tensor("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        layers = tuple(
            Layer(self.attention(f"model.layers.{index}", layer), self.mlp(f"model.layers.{index}"))
            for index, layer in enumerate(track(spec.layers, "Loading weights"))
        )
        head = embedding
        if not spec.tied_head or "lm_head.weight" in self.checkpoint:
            stored = self.tensor("lm_head.weight", spec.vocab_size, spec.hidden_size)
            head = embedding if spec.tied_head and torch.equal(stored, embedding) else stored
        return Decoder(spec, embedding, layers, self.norm("model.norm"), Linear(DenseWeight(head)))

    def attention(self, layer_name: str, layer: LayerSpec) -> Attention:
        spec, name = self.spec, f"{layer_name}.self_attn"
        query_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        if spec.fused_checkpoint:
            parts = {f"{name}.qkv_proj": spec.qkv_size}
        head_norms = None
        if spec.qk_norm:
            weights = [self.tensor(f"{name}.{part}_norm.weight", spec.head_dim) for part in "qk"]
            head_norms = Norm(torch.stack(weights), spec.norm_eps)
        return Attention(
            norm=self.norm(f"{layer_name}.input_layernorm"),
            qkv=self.linear(parts, spec.hidden_size, spec.qkv_bias),
            output=self.linear({f"{name}.o_proj": spec.hidden_size}, query_size, spec.output_bias),
            scale=spec.head_dim**-0.5,
            rotations=self.rotations if layer.rotary else None,
            head_norms=head_norms,
            window=layer.window,
        )

    def mlp(self, layer_name: str) -> GatedMlp:
        spec, name, width = self.spec, f"{layer_name}.mlp", self.spec.intermediate_size
        parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        if spec.fused_checkpoint:
            parts = {f"{name}.gate_up_proj": 2 * width}
        return GatedMlp(
            norm=self.norm(f"{layer_name}.post_attention_layernorm"),
            gate_up=self.linear(parts, spec.hidden_size, spec.mlp_bias, gated=True),
            down=self.linear({f"{name}.down_proj": spec.hidden_size}, width, spec.mlp_bias),
        )

    def linear(self, parts: dict[str, int], columns: int, biased: bool, gated: bool = False) -> Linear:
        """`parts` maps each module that shares this input to its count of rows."""
        matrix = join_rows((self.tensor(f"{name}.weight", rows, columns) for name, rows in parts.items()), gated)
        bias = join_rows((self.tensor(f"{name}.bias", rows) for name, rows in parts.items()), gated) if biased else None
        if self.scheme == "fp8":
            values, scale = quantize_rows_reference(matrix, torch.float8_e4m3fn)
            return Linear(ScaledWeight(values, scale.T.contiguous()), bias, gated)
        return Linear(DenseWeight(matrix), bias, gated)

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(f"{name}.weight", self.spec.hidden_size), self.spec.norm_eps)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(name, shape, self.dtype)
