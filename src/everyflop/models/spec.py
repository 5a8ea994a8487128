"""A model as data. Families differ in these values, and share one decoder. No torch."""

from dataclasses import dataclass

from everyflop.models.quantized.formats import Quantization


@dataclass(frozen=True)
class RopeSpec:
    """`kind` is default, linear, llama3, yarn or longrope. `amplitude` multiplies the cosines and sines."""

    kind: str
    theta: float
    dims: int
    factor: float = 1.0
    original_length: int = 0
    amplitude: float = 1.0
    # Dimensions that turn fewer times than `slow_turns` over the original length are stretched in full, and those
    # that turn more than `fast_turns` not at all (llama3 and yarn).
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    @property
    def switch_length(self) -> int | None:
        """A longrope sequence that grows past this length changes frequencies for all of its positions."""
        return self.original_length if self.kind == "longrope" else None


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None
    rotary: bool = True


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    rope: RopeSpec
    norm_eps: float
    max_context: int
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # The checkpoint stores q, k and v as one matrix, and gate and up as another.
    fused_checkpoint: bool = False
    checkpoint_dtype: str | None = None
    eos_token_ids: tuple[int, ...] = ()
    quantization: Quantization | None = None

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """In the matrices of all layers. Each costs two operations a token."""
        per_layer = self.qkv_size + self.heads * self.head_dim + 3 * self.intermediate_size
        return len(self.layers) * self.hidden_size * per_layer

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.head_parameters * (1 if self.tied_head else 2)

    @property
    def kv_elements_per_token(self) -> int:
        return len(self.layers) * 2 * self.kv_heads * self.head_dim
