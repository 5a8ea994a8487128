"""OpenAI's gpt-oss."""

from dataclasses import replace

from everyflop.models.families.common import (
    all_but_every,
    layer_count,
    read_attention,
    read_expert_counts,
    read_model,
    read_window,
    with_windows,
)
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import ExpertSpec, LayerSpec
from everyflop.models.spec import ModelSpec

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Fields) -> ModelSpec:
    config = config.with_defaults(head_dim=64, rope_theta=150_000.0, rope_parameters=_USUAL_ROPE)
    config.choice("hidden_act", ("silu", "swish"), "silu")
    count, active = read_expert_counts(config)
    experts = ExpertSpec(
        count=count,
        active=active,
        width=config.count("intermediate_size"),
        naming="gpt_oss",
        biased=True,
        limit=config.number("swiglu_limit", 7.0),
        steepness=config.number("swiglu_alpha", 1.702),
    )
    attention = replace(read_attention(config, config.flag("attention_bias", True)), sinks=True)
    mixers = with_windows(config, attention, read_window(config, 128), all_but_every(2, layer_count(config)))
    return read_model(config, [LayerSpec(mixer, experts=experts) for mixer in mixers], default_eps=1e-5)
