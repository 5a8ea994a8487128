"""The text model of Llama 4."""

from dataclasses import replace

from everyflop.models.families.common import (
    all_but_every,
    layer_count,
    read_attention,
    read_expert_counts,
    read_gate,
    read_layer_types,
    read_model,
)
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, ExpertSpec, LayerSpec, MlpNames, MlpSpec, QueryGain
from everyflop.models.spec import ModelSpec


def llama4(config: Fields) -> ModelSpec:
    config = config.with_defaults(head_dim=128, rope_theta=500_000.0, num_local_experts=16, num_experts_per_tok=1)
    (count, active), width, gate = read_expert_counts(config), config.count("intermediate_size"), read_gate(config)
    experts = ExpertSpec(count=count, active=active, width=width, naming="llama4", gate=gate, shared_width=width)
    experts = replace(experts, scoring="sigmoid", renormalize=False, weighs_inputs=True)
    mlp = MlpSpec(config.count("intermediate_size_mlp", 16_384), gate, names=MlpNames("feed_forward"))
    step = config.count("interleave_moe_layer_step", 1)
    routed = config.get("moe_layers", list(range(step - 1, layer_count(config), step)))
    if not isinstance(routed, list):
        config.refuse("moe_layers", "it must be a list of layer numbers")
    layers = [
        LayerSpec(mixer, experts=experts) if index in routed else LayerSpec(mixer, mlp)
        for index, mixer in enumerate(_mixers(config))
    ]
    return read_model(config, layers, default_eps=1e-5)


def _mixers(config: Fields) -> list[AttentionSpec]:
    """Layers that rotate see only their own chunk. The others see everything, with queries that grow with length."""
    attention = read_attention(config, config.flag("attention_bias"))
    normed = config.flag("use_qk_norm", True)
    near = replace(attention, interleaved=True, qk_norm=normed, weightless_norms=normed)
    if normed and attention.rope and attention.rope.amplitude != 1:
        config.refuse("use_qk_norm", "it cannot go with rotary scaling that changes the heads' length")
    gain = QueryGain(config.number("attn_scale", 0.1), config.count("floor_scale", 8192), first_position=1)
    # The first configs give this flag as a number.
    far = replace(attention, rope=None, query_gain=gain if config.get("attn_temperature_tuning", True) else None)

    rotary = all_but_every(config.count("no_rope_layer_interval", 4), layer_count(config))
    if config.get("no_rope_layers"):
        rotary = [bool(flag) for flag in config.items("no_rope_layers", len(rotary))]
    chunk = config.values.get("attention_chunk_size", 8192) and config.count("attention_chunk_size", 8192)
    chunked = read_layer_types(
        config, [flag and bool(chunk) for flag in rotary], "chunked_attention" if chunk else None
    )
    return [
        replace(near if turns else far, window=chunk if in_chunks else None, chunked=in_chunks)
        for turns, in_chunks in zip(rotary, chunked, strict=True)
    ]
