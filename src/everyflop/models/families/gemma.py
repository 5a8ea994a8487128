"""The text models of Gemma 2 to 4. Their configs leave out whatever has transformers' default."""

from dataclasses import replace
from typing import Any

from everyflop.models.families.common import (
    FULL,
    SLIDING,
    all_but_every,
    layer_count,
    read_attention,
    read_expert_counts,
    read_gate,
    read_layer_types,
    read_model,
    read_window,
    with_windows,
)
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, ExpertSpec, LayerSpec, MlpSpec
from everyflop.models.spec import ModelSpec, NormNames

_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_NORMS = NormNames(feed="pre_feedforward_layernorm", after=("post_attention_layernorm", "post_feedforward_layernorm"))
_GEMMA_4_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma2(config: Fields) -> ModelSpec:
    # Here null means no cap, and only an absent field takes the default.
    config = Fields({"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0} | config.values, config.prefix)
    config = config.with_defaults(max_position_embeddings=8192, vocab_size=256_000, num_hidden_layers=26)
    config = config.with_defaults(**_DEFAULTS)
    config.forbid("use_bidirectional_attention")
    attention = replace(
        read_attention(config, config.flag("attention_bias")),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=_cap(config, "attn_logit_softcapping"),
    )
    mixers = with_windows(config, attention, read_window(config, 4096), all_but_every(2, layer_count(config)))
    spec = _model(config, [LayerSpec(mixer, _mlp(config)) for mixer in mixers])
    return replace(spec, norm_offset=1.0, overflows_float16=True)


def gemma3(config: Fields) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, vocab_size=262_208, num_hidden_layers=26, rope_theta=1e6)
    config.forbid("attn_logit_softcapping", "use_bidirectional_attention")
    ropes, scale = config.nested("rope_parameters"), config.number("query_pre_attn_scalar", 256) ** -0.5
    scaled = ropes.nested(FULL).values | config.nested("rope_scaling").values
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4)} | ropes.nested(SLIDING).values
    full, sliding = (replace(_attention(config, rope), scale=scale) for rope in (scaled, local))
    sliding, mlp = replace(sliding, window=config.count("sliding_window", 4096)), _mlp(config)
    windowed = read_layer_types(config, all_but_every(config.count("sliding_window_pattern", 6), layer_count(config)))
    spec = _model(config, [LayerSpec(sliding if has else full, mlp) for has in windowed])
    return replace(spec, norm_offset=1.0, overflows_float16=True)


def gemma4(config: Fields) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, vocab_size=262_144, num_hidden_layers=30, rope_parameters=_GEMMA_4_ROPES)
    # Only image tokens look ahead under "vision".
    config.choice("use_bidirectional_attention", ("vision",), "vision")
    # As in transformers, the last layer never has a window.
    windowed = [*read_layer_types(config, all_but_every(6, layer_count(config)))[:-1], False]
    owners = windowed[: len(windowed) - config.count("num_kv_shared_layers", 0, least=0, most=len(windowed))]
    if set(owners) != set(windowed):
        config.refuse("num_kv_shared_layers", "each type of layer needs one before the shared ones")
    mlp, experts = _mlp(config), _experts(config)
    layers: list[LayerSpec] = []
    for index, has_window in enumerate(windowed):
        layer = LayerSpec(_gemma4_attention(config, index, has_window), mlp, experts)
        if index >= len(owners):
            source = len(owners) - 1 - owners[::-1].index(has_window)
            if layers[source].mixer != layer.mixer:
                config.refuse(
                    "per_layer_config", f"layer {index} must be shaped like layer {source}, whose keys it uses"
                )
            width = mlp.width * (2 if config.flag("use_double_wide_mlp") else 1)
            layer = LayerSpec(replace(layer.mixer, cache_source=source), replace(mlp, width=width), experts)
        layers.append(layer)

    spec = _model(config.with_values(per_layer_config=None), layers)
    if input_size := config.count("hidden_size_per_layer_input", 256, least=0):
        config.choice("vocab_size_per_layer_input", (spec.vocab_size,), 262_144)
        config.choice("hidden_activation", ("gelu_pytorch_tanh",))
    shared = (f"model.layers.{index}.self_attn.{part}_" for index in range(len(owners), len(layers)) for part in "kv")
    return replace(spec, layer_scalars=True, layer_input_size=input_size, unused_tensors=tuple(shared))


def gemma4_unified(config: Fields) -> ModelSpec:
    config = config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    return gemma4(config.with_defaults(sliding_window=1024, max_position_embeddings=262_144))


def gemma4_assistant(config: Fields) -> ModelSpec:
    """Its layers have only queries. Which of the target's caches each reads is for the caller to fill in."""
    config = config.with_defaults(**_DEFAULTS, vocab_size=262_144, num_hidden_layers=30, rope_parameters=_GEMMA_4_ROPES)
    windowed = [*read_layer_types(config, all_but_every(6, layer_count(config)))[:-1], False]
    mixers = [replace(_gemma4_attention(config, index, has), cache_source=0) for index, has in enumerate(windowed)]
    spec = _model(config.with_values(per_layer_config=None), [LayerSpec(mixer, _mlp(config)) for mixer in mixers])
    return replace(spec, layer_scalars=True, logit_cap=None)


def _cap(config: Fields, name: str) -> float | None:
    return None if config.get(name) is None else config.number(name)


def _model(config: Fields, layers: list[LayerSpec]) -> ModelSpec:
    # Gemma's max_position_embeddings already counts what scaling adds.
    spec = replace(read_model(config, layers), max_context=config.count("max_position_embeddings"))
    return replace(spec, norm_names=_NORMS, scaled_embedding=True, logit_cap=_cap(config, "final_logit_softcapping"))


def _mlp(config: Fields) -> MlpSpec:
    return MlpSpec(config.count("intermediate_size"), read_gate(config, "hidden_activation"))


def _experts(config: Fields) -> ExpertSpec | None:
    if not config.flag("enable_moe_block"):
        return None
    count, active = read_expert_counts(config, "top_k_experts")
    width = config.count("moe_intermediate_size", config.get("expert_intermediate_size"))
    return ExpertSpec(count=count, active=active, width=width, naming="gemma", gate=_mlp(config).gate)


def _attention(config: Fields, rope: dict[str, Any]) -> AttentionSpec:
    own = config.with_values(rope_scaling=None, rope_parameters=rope)
    return replace(read_attention(own, config.flag("attention_bias")), qk_norm=True)


def _gemma4_attention(config: Fields, index: int, has_window: bool) -> AttentionSpec:
    config.forbid("rope_scaling")
    rope = config.nested("rope_parameters").nested(SLIDING if has_window else FULL).values
    return replace(
        _attention(config.with_values(**_head_sizes(config, index, has_window)), rope),
        scale=1.0,
        value_norm=True,
        keys_are_values=config.flag("attention_k_eq_v") and not has_window,
        window=config.count("sliding_window", 512) if has_window else None,
    )


def _head_sizes(config: Fields, index: int, has_window: bool) -> dict[str, Any]:
    """Where a layer's heads differ from the model's. Newer configs list layers, and older ones have two fields."""
    if "per_layer_config" in config.values:
        listed = config.nested("per_layer_config")
        own = listed.nested(next((key for key in listed.values if key.isdecimal() and int(key) == index), ""))
        for name in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.refuse(name, "only head_dim and num_key_value_heads may differ by layer")
        return own.values
    if has_window:
        return {}
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return sizes
