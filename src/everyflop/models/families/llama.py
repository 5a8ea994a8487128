"""Llama, and the families that differ from it in a setting or two."""

from dataclasses import replace

from everyflop.models.families.common import (
    all_but_every,
    layer_count,
    read_attention,
    read_expert_counts,
    read_gate,
    read_mlp,
    read_model,
    read_window,
    with_windows,
)
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import JOINED_MLP, AttentionNames, ExpertSpec, LayerSpec, QueryGain
from everyflop.models.rope_config import rope_fields
from everyflop.models.spec import ModelSpec


def llama(config: Fields) -> ModelSpec:
    layer = LayerSpec(read_attention(config, config.flag("attention_bias")), read_mlp(config, config.flag("mlp_bias")))
    return read_model(config, [layer] * layer_count(config))


def mistral(config: Fields) -> ModelSpec:
    mixers = with_windows(config, read_attention(config), read_window(config, 4096), [True] * layer_count(config))
    mlp = read_mlp(config)
    return read_model(config, [LayerSpec(mixer, mlp) for mixer in mixers])


def ministral3(config: Fields) -> ModelSpec:
    """Its queries grow past the length that it was first trained on. Mistral's own config says so in another place."""
    rope = rope_fields(config)
    given, rate = (
        (config.nested("llama_4_scaling"), "beta") if config.get("llama_4_scaling") else (rope, "llama_4_scaling_beta")
    )
    gain = None
    if given.get(rate) != 0:
        gain = QueryGain(given.number(rate), given.count("original_max_position_embeddings"))
    rope = rope.with_values(llama_4_scaling_beta=None, max_position_embeddings=None)
    config = config.with_values(rope_parameters=rope.values, rope_scaling=None, llama_4_scaling=None)
    attention = replace(read_attention(config.with_defaults(head_dim=128)), query_gain=gain)
    mixers = with_windows(config, attention, read_window(config, None), [True] * layer_count(config))
    return read_model(config, [LayerSpec(mixer, read_mlp(config)) for mixer in mixers], default_eps=1e-5)


def mixtral(config: Fields) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6)
    count, active = read_expert_counts(config)
    width = config.count("intermediate_size")
    experts = ExpertSpec(count=count, active=active, width=width, naming="mixtral", gate=read_gate(config))
    layer = LayerSpec(replace(read_attention(config), window=read_window(config, None)), experts=experts)
    return read_model(config, [layer] * layer_count(config), default_eps=1e-5)


def phi3(config: Fields) -> ModelSpec:
    attention = replace(
        read_attention(config), window=read_window(config, None), names=AttentionNames(joined="qkv_proj")
    )
    layer = LayerSpec(attention, replace(read_mlp(config), names=JOINED_MLP))
    return read_model(config, [layer] * layer_count(config), default_eps=1e-5)


def smollm3(config: Fields) -> ModelSpec:
    config = config.with_defaults(tie_word_embeddings=True, rope_theta=2e6)
    rotary = all_but_every(config.count("no_rope_layer_interval", 4), layer_count(config))
    if config.get("no_rope_layers") is not None:
        rotary = [bool(flag) for flag in config.items("no_rope_layers", len(rotary))]
    windowed = [config.flag("use_sliding_window") and not flag for flag in rotary]
    attention, mlp = read_attention(config, config.flag("attention_bias")), read_mlp(config, config.flag("mlp_bias"))
    mixers = zip(with_windows(config, attention, read_window(config, None), windowed), rotary, strict=True)
    return read_model(
        config, [LayerSpec(mixer if turns else replace(mixer, rope=None), mlp) for mixer, turns in mixers]
    )
