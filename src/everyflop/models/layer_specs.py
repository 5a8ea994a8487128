"""The parts of a layer as data. A mixer moves information between tokens; an MLP or experts follow it. No torch."""

from dataclasses import dataclass
from typing import Literal

from everyflop.core.gates import SILU

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class RopeSpec:
    """`kind` is default, linear, llama3, divided, yarn, longrope or proportional. `amplitude` scales the table."""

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
    # The slowest pairs, which do not turn at all (proportional).
    still_pairs: int = 0

    @property
    def switch_length(self) -> int | None:
        """A longrope sequence that grows past this length changes frequencies for all of its positions."""
        return self.original_length if self.kind == "longrope" else None


@dataclass(frozen=True, kw_only=True)
class _Mixer:
    rope: RopeSpec | None = None
    window: int | None = None
    # The earlier layer whose cache this one reads, having none of its own.
    cache_source: int | None = None

    @property
    def paged(self) -> Shapes:
        """What a token adds to the pages: heads and head size, for each tensor."""
        return ()

    @property
    def recurrent(self) -> Shapes:
        """What a sequence keeps whatever its length: a tail in the model's type, and a float32 matrix."""
        return ()

    @property
    def elements_read_per_key(self) -> int:
        return sum(heads * size for heads, size in self.paged)

    @property
    def flops_per_key(self) -> int:
        """The least that one query spends on one key."""
        return 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(_Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    # Values are normalised too, with no weights.
    value_norm: bool = False
    # One projection gives both, before their norms.
    keys_are_values: bool = False
    # Each head has a learned score for attending to nothing.
    sinks: bool = False
    # Each query head is followed by as many values that gate its output.
    gated: bool = False

    @property
    def paged(self) -> Shapes:
        return ((self.kv_heads, self.head_dim),) * 2 if self.cache_source is None else ()

    @property
    def elements_read_per_key(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def flops_per_key(self) -> int:
        return 4 * self.heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentSpec(_Mixer):
    """All heads expand their keys and values from one cached vector. A key is `plain_dim` values, then rotated ones."""

    rope: RopeSpec
    heads: int
    query_rank: int | None
    latent_rank: int
    plain_dim: int
    value_dim: int
    scale: float
    biased: bool = False
    # Rotated pairs are neighbours, not halves.
    interleaved: bool = True

    @property
    def paged(self) -> Shapes:
        return ((1, self.latent_rank + self.rope.dims),)

    @property
    def flops_per_key(self) -> int:
        return 2 * self.heads * (self.plain_dim + self.rope.dims + self.value_dim)


@dataclass(frozen=True, kw_only=True)
class DeltaSpec(_Mixer):
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Queries, keys and values, which all pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def recurrent(self) -> Shapes:
        return (self.conv_width - 1, self.channels), (self.value_heads, self.key_dim, self.value_dim)


MixerSpec = AttentionSpec | LatentSpec | DeltaSpec


@dataclass(frozen=True)
class MlpSpec:
    width: int
    gate: int = SILU
    biased: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    """Each token takes the `active` experts with the best scores. `naming` says how a checkpoint stores them."""

    count: int
    active: int
    width: int
    naming: Literal["qwen", "mixtral", "gpt_oss", "deepseek", "gemma"]
    gate: int = SILU
    # Softmax is over all experts. With `renormalize` that equals a softmax over the chosen ones.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    # Only experts of the `kept_groups` best groups can be chosen. A group scores the sum of its `group_best` best.
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1
    # The router and both linear layers have biases.
    biased: bool = False
    # With a limit, the activation is gate * sigmoid(steepness * gate) * (up + 1), of clamped values.
    limit: float | None = None
    steepness: float = 1.0
    # An MLP that every token passes through, and whether a learned sigmoid weighs it.
    shared_width: int = 0
    shared_gated: bool = False
    # The experts that this rank loads, if not all.
    held: range | None = None
    # The width in the checkpoint, where `width` is only this rank's slice of it.
    whole_width: int | None = None


@dataclass(frozen=True)
class LayerSpec:
    """A layer with both an MLP and experts runs them side by side."""

    mixer: MixerSpec
    mlp: MlpSpec | None = None
    experts: ExpertSpec | None = None
