"""Nemotron-H, and the Nemotron Nano and Nemotron 3 models of its type. A layer is one block, of any kind."""

from collections.abc import Callable
from dataclasses import replace

from everyflop.core.gates import UNGATED
from everyflop.models.families.common import (
    MAX_CONV_WIDTH,
    MAX_LAYERS,
    read_activation,
    read_attention,
    read_model,
    read_ungated_mlp,
)
from everyflop.models.families.deepseek import sigmoid_experts
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionNames, LayerSpec, MambaSpec, MlpNames, NoMixerSpec
from everyflop.models.spec import ModelSpec, NormNames

MAX_STATE_SIZE, MAX_HEAD_SIZE = 256, 128


def nemotron_h(config: Fields) -> ModelSpec:
    config = config.with_defaults(mlp_hidden_act="relu2")
    config.forbid("sliding_window")
    readers = _layer_readers(config)
    layers = {read: read(config) for read in dict.fromkeys(readers)}
    if _attention not in layers:
        config.refuse(_kinds_field(config), "at least one layer must be attention")
    spec = read_model(config, [layers[read] for read in readers])
    eps = config.number("layer_norm_epsilon", 1e-5)
    return replace(spec, norm_eps=eps, norm_names=NormNames("norm", "norm"), unused_tensors=("mtp.",))


def _kinds_field(config: Fields) -> str:
    return next((name for name in ("layers_block_type", "layer_types") if config.get(name)), "hybrid_override_pattern")


def _layer_readers(config: Fields) -> list[Callable[[Fields], LayerSpec]]:
    known: dict[str, Callable[[Fields], LayerSpec]] = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
        **dict.fromkeys(("*", "attention", "full_attention"), _attention),
        **dict.fromkeys(("-", "mlp"), _mlp),
        **dict.fromkeys(("E", "moe"), _experts),
    }
    kinds = config.get(name := _kinds_field(config))
    if not isinstance(kinds, str | list) or len(kinds) > MAX_LAYERS or not all(str(kind) in known for kind in kinds):
        config.refuse(name, f"it must list up to {MAX_LAYERS:,} layers, each one of {', '.join(known)}")
    return [known[kind] for kind in kinds]


def _attention(config: Fields) -> LayerSpec:
    config = config.with_defaults(head_dim=config.get("attention_head_dim", 128))
    config.forbid("attention_bias")
    return LayerSpec(replace(read_attention(config), rope=None, names=AttentionNames("mixer")))


def _mamba(config: Fields) -> LayerSpec:
    config.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    config.forbid("use_bias", "mamba_proj_bias")
    match config.get("mamba_dt_limit", config.get("time_step_limit")):
        case None | [0, {"__float__": "Infinity"} | None]:
            pass
        case [0, int(most) | float(most)] if most > 1e9:
            pass
        case _:
            config.refuse("time_step_limit", "steps cannot be limited")
    spec = MambaSpec(
        heads=config.count("mamba_num_heads", 128),
        groups=config.count("mamba_n_groups", config.count("n_groups", 8)),
        head_dim=config.count("mamba_head_dim", 64, most=MAX_HEAD_SIZE),
        state_dim=config.count("ssm_state_size", 128, most=MAX_STATE_SIZE),
        conv_width=config.count("mamba_d_conv", config.count("conv_kernel", 4), least=2, most=MAX_CONV_WIDTH),
        conv_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
    )
    if spec.heads % spec.groups:
        config.refuse("n_groups", f"it must divide the {spec.heads} heads")
    return LayerSpec(spec)


def _mlp(config: Fields) -> LayerSpec:
    names, biased = MlpNames("mixer", ("up_proj",)), config.flag("mlp_bias")
    return LayerSpec(NoMixerSpec(), read_ungated_mlp(config, "intermediate_size", "mlp_hidden_act", biased, names))


def _experts(config: Fields) -> LayerSpec:
    config.forbid("mlp_bias")
    config.choice("n_shared_experts", (1,), 1)
    experts = replace(
        sigmoid_experts(config.with_defaults(n_group=1, topk_group=1, routed_scaling_factor=1.0)),
        naming="nemotron",
        gate=UNGATED,
        activation=read_activation(config, "mlp_hidden_act"),
        shared_width=config.count("moe_shared_expert_intermediate_size"),
        latent_size=config.count("moe_latent_size", 0, least=0),
    )
    return LayerSpec(NoMixerSpec(), experts=experts)
