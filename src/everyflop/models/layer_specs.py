"""The parts of a layer as data. A mixer moves information between tokens; an MLP or experts follow it. No torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from everyflop.core.activations import IDENTITY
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


class KeyRead(NamedTuple):
    """What a query reads of each of up to `most` keys, and the operations that it spends on one."""

    most: int | None
    elements: int
    flops: int


class QueryGain(NamedTuple):
    """Queries are multiplied by 1 + `rate` * log(1 + position // `period`), counted from `first_position`."""

    rate: float
    period: int
    first_position: int = 0


class AttentionNames(NamedTuple):
    """The modules in a checkpoint. `joined` holds q, k and v, where those are one matrix."""

    block: str = "self_attn"
    joined: str = ""
    output: str = "o_proj"


class MlpNames(NamedTuple):
    """The modules in a checkpoint. With no `block`, they are the layer's own."""

    block: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"


USUAL_ATTENTION, USUAL_MLP, JOINED_MLP = AttentionNames(), MlpNames(), MlpNames(inputs=("gate_up_proj",))


@dataclass(frozen=True, kw_only=True)
class _Mixer:
    rope: RopeSpec | None = None
    window: int | None = None
    # The earlier layer whose cache this one reads, having none of its own.
    cache_source: int | None = None

    @property
    def head_counts(self) -> tuple[int, int] | None:
        """The heads that ranks divide, and the fewer ones that those share."""
        return None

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

    @property
    def reads(self) -> tuple[KeyRead, ...]:
        """Each pass that a query makes over its keys."""
        return (KeyRead(self.window, self.elements_read_per_key, self.flops_per_key),) if self.flops_per_key else ()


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
    # The norms of `qk_norm` have no weights.
    weightless_norms: bool = False
    # Rotated pairs are neighbours, not halves.
    interleaved: bool = False
    # The window begins at the last multiple of its length.
    chunked: bool = False
    score_cap: float | None = None
    query_gain: QueryGain | None = None
    names: AttentionNames = USUAL_ATTENTION

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.kv_heads

    @property
    def paged(self) -> Shapes:
        return ((self.kv_heads, self.head_dim),) * 2 if self.cache_source is None else ()

    @property
    def elements_read_per_key(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def flops_per_key(self) -> int:
        return 4 * self.heads * self.head_dim


class IndexerSpec(NamedTuple):
    """Its `heads` score a cached key of `size` for each token, and attention reads only the `kept` best tokens."""

    heads: int
    size: int
    kept: int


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
    indexer: IndexerSpec | None = None

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, 1

    @property
    def paged(self) -> Shapes:
        return (1, self.latent_rank + self.rope.dims), *([(1, self.indexer.size)] if self.indexer else [])

    @property
    def flops_per_key(self) -> int:
        return 2 * self.heads * (self.plain_dim + self.rope.dims + self.value_dim)

    @property
    def reads(self) -> tuple[KeyRead, ...]:
        if (indexer := self.indexer) is None:
            return super().reads
        scoring = KeyRead(None, indexer.size, 2 * indexer.heads * indexer.size)
        return scoring, KeyRead(indexer.kept, self.latent_rank + self.rope.dims, self.flops_per_key)


@dataclass(frozen=True, kw_only=True)
class DeltaSpec(_Mixer):
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # The checkpoint stores the inputs' rows a key head at a time, in two matrices.
    stored_by_head: bool = False

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.value_heads, self.key_heads

    @property
    def channels(self) -> int:
        """Queries, keys and values, which all pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def recurrent(self) -> Shapes:
        return (self.conv_width - 1, self.channels), (self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True, kw_only=True)
class MambaSpec(_Mixer):
    """Mamba-2. The heads of a group share B and C, and are normalised together."""

    heads: int
    groups: int
    head_dim: int
    state_dim: int
    conv_width: int
    conv_bias: bool

    @property
    def head_counts(self) -> tuple[int, int]:
        """A group is never divided."""
        return self.groups, self.groups

    @property
    def channels(self) -> int:
        """x, B and C, which all pass through the convolution."""
        return self.heads * self.head_dim + 2 * self.groups * self.state_dim

    @property
    def recurrent(self) -> Shapes:
        return (self.conv_width - 1, self.channels), (self.heads, self.state_dim, self.head_dim)


@dataclass(frozen=True, kw_only=True)
class NoMixerSpec(_Mixer):
    """Of a layer that is only an MLP or experts."""


MixerSpec = AttentionSpec | LatentSpec | DeltaSpec | MambaSpec | NoMixerSpec


@dataclass(frozen=True)
class MlpSpec:
    """`activation` is for one with no `gate`."""

    width: int
    gate: int = SILU
    biased: bool = False
    activation: int = IDENTITY
    names: MlpNames = USUAL_MLP


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    """Each token takes the `active` experts with the best scores. `naming` says how a checkpoint stores them."""

    count: int
    active: int
    width: int
    naming: Literal["qwen", "mixtral", "gpt_oss", "deepseek", "gemma", "llama4", "nemotron"]
    gate: int = SILU
    # For experts with no gate, which may also read and write a space of `latent_size` in place of the residual.
    activation: int = IDENTITY
    latent_size: int = 0
    # The score multiplies an expert's input, not its output.
    weighs_inputs: bool = False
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
    """A layer with both an MLP and experts runs them side by side. One with neither is only its mixer."""

    mixer: MixerSpec
    mlp: MlpSpec | None = None
    experts: ExpertSpec | None = None
