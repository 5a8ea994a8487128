"""An encoder's sizes, and the names of its modules in a checkpoint. No torch."""

from dataclasses import dataclass
from typing import NamedTuple

from everyflop.models.linears import LinearSpec


class EncoderNames(NamedTuple):
    """Within a layer. `qkv` is three modules, or one that holds all of q, then k, then v."""

    qkv: tuple[str, ...]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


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

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def linears(self, index: int) -> tuple[LinearSpec, LinearSpec, LinearSpec, LinearSpec]:
        """One layer's: q, k and v together, attention's output, and the MLP's two."""
        names, hidden = self.names, self.hidden_size

        def linear(modules: tuple[str, ...], rows: int, columns: int, biased: bool = True) -> LinearSpec:
            parts = tuple((f"{self.prefix}.{index}.{module}", rows // len(modules)) for module in modules)
            return LinearSpec(parts, columns, biased)

        return (
            linear(names.qkv, 3 * hidden, hidden, self.qkv_bias),
            linear((names.output,), hidden, hidden),
            linear((names.up,), self.mlp_width, hidden),
            linear((names.down,), hidden, self.mlp_width),
        )
