"""GLM-4, and its expert models from GLM-4.5 on."""

from dataclasses import replace

from everyflop.models.families.common import layer_count, read_attention, read_mlp, read_model
from everyflop.models.families.deepseek import prediction_layers, read_latent, sigmoid_experts, with_first_dense
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import JOINED_MLP, LayerSpec, MixerSpec
from everyflop.models.spec import ModelSpec, NormNames


def glm(config: Fields) -> ModelSpec:
    config = config.with_defaults(head_dim=128, num_key_value_heads=2, partial_rotary_factor=0.5)
    attention = replace(read_attention(config), qkv_bias=config.flag("attention_bias", True), interleaved=True)
    layer = LayerSpec(attention, replace(read_mlp(config), names=JOINED_MLP))
    return read_model(config, [layer] * layer_count(config), default_eps=1.5625e-7)


def glm4(config: Fields) -> ModelSpec:
    return replace(glm(config), norm_names=NormNames(after=("post_self_attn_layernorm", "post_mlp_layernorm")))


def glm4_moe(config: Fields) -> ModelSpec:
    attention = read_attention(config.with_defaults(partial_rotary_factor=0.5))
    attention = replace(attention, qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
    return _with_experts(config.with_defaults(routed_scaling_factor=1.0), attention)


def glm4_moe_lite(config: Fields) -> ModelSpec:
    config = config.with_defaults(qk_nope_head_dim=192, v_head_dim=256, routed_scaling_factor=1.8)
    config = Fields({"q_lora_rank": 768} | config.values, config.prefix)
    return _with_experts(config, read_latent(config, config.flag("rope_interleave", True)))


def _with_experts(config: Fields, mixer: MixerSpec) -> ModelSpec:
    experts = sigmoid_experts(config.with_defaults(n_group=1, topk_group=1))
    spec = read_model(config, with_first_dense(config, mixer, experts, 1), default_eps=1e-5)
    return replace(spec, unused_tensors=prediction_layers(config))
