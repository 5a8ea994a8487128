"""An encoder's sizes, and the names of its modules in a checkpoint. No torch."""

from dataclasses import dataclass
from typing import NamedTuple

from everyflop.core.activations import GELU_TANH, SWISH
from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.models.linears import LinearSpec


class EncoderNames(NamedTuple):
    """Within a layer. `qkv` is three modules, or one that holds all of q, then k, then v."""

    qkv: tuple[str, ...]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    gate: str | None = None
    # RMSNorms of queries and keys: over all heads together, or for each head, and then values get one with no weights.
    qk_norms: tuple[str, ...] = ()
    head_norms: tuple[str, ...] = ()
    # What the output of attention, and that of the MLP, passes before it joins the residual: a norm, or a factor.
    output_norms: tuple[str, ...] = ()
    scales: tuple[str, ...] = ()


BERT_NAMES = EncoderNames(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
SIGLIP_NAMES = EncoderNames(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *("self_attn.out_proj", "layer_norm1", "mlp.fc1", "mlp.fc2", "layer_norm2"),
)


@dataclass(frozen=True)
class EncoderSpec:
    """Layer i is named `{prefix}.{i}`. `activation` is one of core/activations.py."""

    prefix: str
    names: EncoderNames
    layer_count: int
    hidden_size: int
    heads: int
    mlp_width: int
    activation: int
    norm_eps: float
    post_norm: bool = False
    # The whole name of the norm after the last layer.
    final_norm: str | None = None
    qkv_bias: bool = True
    # Of the other linear layers.
    biased: bool = True
    # LayerNorm, or else RMSNorm.
    centred: bool = True
    # Scores are divided by the root of the head's size.
    scaled: bool = True
    # Each module clamps its input and its output.
    clipped: bool = False

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def linears(self, index: int) -> tuple[LinearSpec, LinearSpec, LinearSpec, LinearSpec]:
        """One layer's: q, k and v together, attention's output, and the MLP's two."""
        names, hidden = self.names, self.hidden_size

        def linear(modules: tuple[str, ...], rows: int, columns: int, biased: bool = self.biased) -> LinearSpec:
            parts = tuple((f"{self.prefix}.{index}.{module}", rows // len(modules)) for module in modules)
            return LinearSpec(parts, columns, biased)

        up = linear((names.up,), self.mlp_width, hidden)
        if names.gate:
            fused = UNGATED if self.clipped else {SWISH: SILU, GELU_TANH: GELU}.get(self.activation, UNGATED)
            up = linear((names.gate, names.up), 2 * self.mlp_width, hidden)._replace(gated=fused)
        return (
            linear(names.qkv, 3 * hidden, hidden, self.qkv_bias),
            linear((names.output,), hidden, hidden),
            up,
            linear((names.down,), hidden, self.mlp_width),
        )
