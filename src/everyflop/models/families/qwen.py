"""Qwen2 to Qwen3.5."""

from dataclasses import replace

from everyflop.models.families.common import (
    MAX_CONV_WIDTH,
    all_but_every,
    layer_count,
    read_attention,
    read_layer_types,
    read_mlp,
    read_model,
    read_qwen_experts,
    read_window,
    with_windows,
)
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, DeltaSpec, ExpertSpec, LayerSpec, MlpSpec
from everyflop.models.spec import ModelSpec

MAX_DELTA_DIM = 256


def qwen2(config: Fields) -> ModelSpec:
    return _dense(config, replace(read_attention(config), qkv_bias=True))


def qwen3(config: Fields) -> ModelSpec:
    return _dense(config, _normed_attention(config.with_defaults(head_dim=128)))


def qwen3_moe(config: Fields) -> ModelSpec:
    attention = replace(_normed_attention(config), window=_window(config))
    experts = replace(read_qwen_experts(config), renormalize=config.flag("norm_topk_prob"))
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    skipped = all_but_every(config.count("decoder_sparse_step", 1), layer_count(config))
    layers = [
        LayerSpec(attention, read_mlp(config))
        if is_skipped or index in dense
        else LayerSpec(attention, experts=experts)
        for index, is_skipped in enumerate(skipped)
    ]
    return read_model(config, layers)


def qwen3_next(config: Fields) -> ModelSpec:
    config.choice("decoder_sparse_step", (1,), 1)
    experts = replace(_shared_experts(config), renormalize=config.flag("norm_topk_prob", True))
    return _hybrid(config, None, experts, stored_by_head=True)


def qwen3_5(config: Fields) -> ModelSpec:
    return _hybrid(config, read_mlp(config), None)


def qwen3_5_moe(config: Fields) -> ModelSpec:
    config.choice("norm_topk_prob", (True,), True)
    return _hybrid(config, None, _shared_experts(config))


def _shared_experts(config: Fields) -> ExpertSpec:
    shared = config.count("shared_expert_intermediate_size")
    return replace(read_qwen_experts(config), shared_width=shared, shared_gated=True)


def _normed_attention(config: Fields) -> AttentionSpec:
    return replace(read_attention(config, config.flag("attention_bias")), qk_norm=True)


def _window(config: Fields) -> int | None:
    return read_window(config, 4096) if config.flag("use_sliding_window") else None


def _dense(config: Fields, attention: AttentionSpec) -> ModelSpec:
    first, mlp = config.count("max_window_layers", 28, least=0), read_mlp(config)
    mixers = with_windows(config, attention, _window(config), [index >= first for index in range(layer_count(config))])
    return read_model(config, [LayerSpec(mixer, mlp) for mixer in mixers])


def _hybrid(config: Fields, mlp: MlpSpec | None, experts: ExpertSpec | None, stored_by_head: bool = False) -> ModelSpec:
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config.choice("hidden_act", ("silu", "swish"), "silu")
    config.choice("attn_output_gate", (True,), True)
    config.choice("output_gate_type", ("silu", "swish"), "silu")
    config.forbid("mlp_only_layers")
    attention, delta = (
        replace(_normed_attention(config), gated=True),
        replace(_delta(config), stored_by_head=stored_by_head),
    )
    usual = all_but_every(config.count("full_attention_interval", 4), layer_count(config))
    recurrent = read_layer_types(config, usual, "linear_attention")
    spec = read_model(config, [LayerSpec(delta if flag else attention, mlp, experts) for flag in recurrent])
    return replace(spec, norm_offset=1.0, unused_tensors=("mtp.",))


def _delta(config: Fields) -> DeltaSpec:
    spec = DeltaSpec(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_dim=config.count("linear_key_head_dim", 128, most=MAX_DELTA_DIM),
        value_dim=config.count("linear_value_head_dim", 128, most=MAX_DELTA_DIM),
        conv_width=config.count("linear_conv_kernel_dim", 4, least=2, most=MAX_CONV_WIDTH),
    )
    if spec.value_heads % spec.key_heads:
        config.refuse("linear_num_value_heads", f"it must be a multiple of the {spec.key_heads} key heads")
    return spec
