"""Reads the rotary settings, in the older (`rope_scaling`) and the newer (`rope_parameters`) form."""

import math
from dataclasses import replace

from everyflop.models.fields import Fields
from everyflop.models.layer_specs import RopeSpec

# These say what is rotated and how fast, whatever the scaling.
ROTATION_KEYS = ("rope_theta", "partial_rotary_factor")
_COMMON_KEYS = {"type", "rope_type", *ROTATION_KEYS, "original_max_position_embeddings"}
# These share the frequencies among an image's axes. A text token has the same position on all of them.
_IMAGE_KEYS = {"mrope_section", "mrope_interleaved"}
_KEYS = {
    "default": {"factor"},
    "linear": {"factor"},
    "proportional": {"factor"},
    # GGUF holds Llama 3's scaling as what each frequency is divided by.
    "divided": {"divisors"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",
    },
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


def rope_fields(config: Fields) -> Fields:
    """Model cards say to add `rope_scaling` to the config. It replaces the scaling, and keeps the base rotation."""
    parameters = config.nested("rope_parameters")
    if not config.get("rope_scaling"):
        return parameters
    return config.nested("rope_scaling").with_defaults(**{key: parameters.get(key) for key in ROTATION_KEYS})


def read_rope(config: Fields, head_dim: int) -> RopeSpec:
    rope = rope_fields(config)
    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", (*_KEYS, "su", "mrope"), "default")
    # Early Phi-3 configs gave longrope these two names.
    if kind == "su" or (kind == "yarn" and rope.get("short_factor")):
        kind = "longrope"
    kind = "default" if kind == "mrope" else kind
    for key in rope.values.keys() - _COMMON_KEYS - _IMAGE_KEYS - _KEYS[kind]:
        if rope.get(key) is not None:
            rope.refuse(key, f"{kind} scaling has no such setting here")

    dims = int(head_dim * rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)))
    if dims % 2 or not 0 < dims <= head_dim:
        config.refuse("partial_rotary_factor", f"it must leave an even share of the {head_dim} head dimensions")
    longest = config.count("max_position_embeddings")
    original = config.count("original_max_position_embeddings", rope.count("original_max_position_embeddings", longest))
    spec = RopeSpec(kind, rope.number("rope_theta", config.number("rope_theta", 1e4)), dims, original_length=original)

    if kind == "linear":
        return replace(spec, factor=rope.number("factor"))
    if kind == "proportional":
        return replace(spec, dims=head_dim, still_pairs=(head_dim - dims) // 2, factor=rope.number("factor", 1.0))
    if kind == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return replace(spec, factor=rope.number("factor"), slow_turns=slow, fast_turns=fast)
    if kind == "divided":
        return replace(spec, long_factors=_factors(spec, rope, "divisors"))
    if kind == "yarn":
        return _yarn(spec, rope, rope.number("factor", longest / original))
    if kind == "longrope":
        return _longrope(spec, rope, rope.number("factor", longest / original))
    return spec


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(spec: RopeSpec, rope: Fields, factor: float) -> RopeSpec:
    amplitude = yarn_gain(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = yarn_gain(factor, rope.number("mscale")) / yarn_gain(factor, rope.number("mscale_all_dim"))
    return replace(
        spec,
        factor=factor,
        amplitude=rope.number("attention_factor", amplitude),
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        truncate=rope.flag("truncate", True),
    )


def _factors(spec: RopeSpec, rope: Fields, name: str) -> tuple[float, ...]:
    return tuple(Fields({name: value}, rope.prefix).number(name) for value in rope.items(name, spec.dims // 2))


def _longrope(spec: RopeSpec, rope: Fields, factor: float) -> RopeSpec:
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(spec.original_length, 2)))
    return replace(
        spec,
        amplitude=rope.number("attention_factor", amplitude),
        short_factors=_factors(spec, rope, "short_factor"),
        long_factors=_factors(spec, rope, "long_factor"),
    )
