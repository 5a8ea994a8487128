"""The fields of config.json that families share."""

from collections.abc import Sequence
from dataclasses import replace

from everyflop.core.activations import ACTIVATIONS
from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, ExpertSpec, LayerSpec, MlpNames, MlpSpec, RopeSpec
from everyflop.models.rope_config import read_rope
from everyflop.models.spec import ModelSpec

MAX_LAYERS = 1024
MAX_HEAD_DIM = 512
MAX_QUERY_HEADS_PER_KV_HEAD = 64
MAX_EXPERTS = 1024
MAX_ACTIVE_EXPERTS = 32
MAX_CONV_WIDTH = 8
FULL, SLIDING = "full_attention", "sliding_attention"
_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU}


def layer_count(config: Fields) -> int:
    if config.count("num_hidden_layers") > MAX_LAYERS:
        config.refuse("num_hidden_layers", f"the limit is {MAX_LAYERS:,}")
    return config.count("num_hidden_layers")


def read_model(config: Fields, layers: Sequence[LayerSpec], default_eps: float = 1e-6) -> ModelSpec:
    config.choice("is_causal", (True,), True)
    config.forbid("rope_interleaved", "use_mrope", "dual_chunk_attention_config", "per_layer_config", "llama_4_scaling")
    ropes = {layer.mixer.rope for layer in layers if layer.mixer.rope}
    if len({rope.switch_length for rope in ropes}) > 1:
        config.refuse("rope_parameters", "longrope must be the same in every layer")
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(layers),
        norm_eps=config.number("rms_norm_eps", default_eps),
        max_context=max([config.count("max_position_embeddings"), *map(_stretched_length, ropes)]),
        tied_head=config.flag("tie_word_embeddings"),
        checkpoint_dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _stretched_length(rope: RopeSpec) -> int:
    return int(rope.original_length * rope.factor) if rope.kind in ("linear", "yarn") else 0


def read_attention(config: Fields, biased: bool = False) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads or heads // kv_heads > MAX_QUERY_HEADS_PER_KV_HEAD:
        config.refuse(
            "num_key_value_heads",
            f"it must divide the {heads} heads into groups of at most {MAX_QUERY_HEADS_PER_KV_HEAD}",
        )
    head_dim = config.count("head_dim", config.count("hidden_size") // heads)
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        config.refuse("head_dim", f"heads must have an even size of at most {MAX_HEAD_DIM}, not {head_dim}")
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(config, head_dim),
        qkv_bias=biased,
        output_bias=biased,
    )


def read_gate(config: Fields, name: str = "hidden_act") -> int:
    return _GATES[config.choice(name, tuple(_GATES), "silu")]


def read_mlp(config: Fields, biased: bool = False) -> MlpSpec:
    return MlpSpec(config.count("intermediate_size"), read_gate(config), biased)


def read_activation(config: Fields, name: str) -> int:
    return ACTIVATIONS[config.choice(name, tuple(ACTIVATIONS))]


def read_ungated_mlp(config: Fields, width_name: str, activation_name: str, biased: bool, names: MlpNames) -> MlpSpec:
    return MlpSpec(config.count(width_name), UNGATED, biased, read_activation(config, activation_name), names)


def read_expert_counts(config: Fields, active_name: str = "num_experts_per_tok") -> tuple[int, int]:
    """All experts, and the active ones. The first goes by several names, even within a family."""
    names = ("n_routed_experts", "num_local_experts", "num_experts")
    name = next((name for name in names if config.get(name) is not None), names[-1])
    count, active = config.count(name), config.count(active_name)
    if count > MAX_EXPERTS:
        config.refuse(name, f"the limit is {MAX_EXPERTS:,}")
    if active > min(count, MAX_ACTIVE_EXPERTS):
        config.refuse(active_name, f"there are only {count} experts, and at most {MAX_ACTIVE_EXPERTS} can be active")
    return count, active


def read_qwen_experts(config: Fields) -> ExpertSpec:
    count, active = read_expert_counts(config)
    width = config.count("moe_intermediate_size")
    return ExpertSpec(count=count, active=active, width=width, naming="qwen", gate=read_gate(config))


def read_window(config: Fields, default: int | None) -> int | None:
    """Here null means no window, and only an absent field takes the default."""
    return None if config.values.get("sliding_window", default) is None else config.count("sliding_window", default)


def read_layer_types(config: Fields, default: list[bool], other: str | None = SLIDING) -> list[bool]:
    """Whether each layer is of the `other` type, and not full attention."""
    if config.get("layer_types") is None:
        return default
    kinds = config.items("layer_types", len(default))
    if not all(kind == FULL or (other and kind == other) for kind in kinds):
        config.refuse("layer_types", f"each must be {FULL}" + (f" or {other}" if other else ", with no window in use"))
    return [kind == other for kind in kinds]


def all_but_every(period: int, layers: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(layers)]


def with_windows(
    config: Fields, attention: AttentionSpec, window: int | None, default: list[bool]
) -> list[AttentionSpec]:
    windowed = read_layer_types(config, default, SLIDING if window else None)
    return [replace(attention, window=window if has else None) for has in windowed]
