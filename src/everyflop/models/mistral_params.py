"""Mistral's params.json, as the config.json that says the same. No torch."""

from typing import Any

from everyflop.models.fields import Fields

# What vLLM takes where neither file gives the context.
DEFAULT_CONTEXT = 128_000

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_UNCHANGED = ("head_dim", "dtype", "quantization_config")
_KNOWN = {
    *(*_SIZES, *_UNCHANGED, "norm_eps", "rope_theta", "max_position_embeddings", "max_seq_len", "tied_embeddings"),
    *("sliding_window", "moe", "yarn", "quantization", "vision_encoder", "multimodal", "activation", "model_type"),
    *("causal", "max_batch_size", "llama_4_scaling"),
}


def config_from_params(params: Fields, beside: Fields) -> Fields:
    """`beside` is the text model's part of config.json, if there is one. It fills in what params.json leaves out."""
    params.forbid(*sorted(params.values.keys() - _KNOWN))
    params.choice("model_type", ("transformer",), "transformer")
    params.choice("causal", (True,), True)
    params.nested("multimodal").forbid("whisper_model_args")
    context = params.count("max_seq_len", beside.get("max_position_embeddings", DEFAULT_CONTEXT))
    theta = beside.nested("rope_parameters").get("rope_theta", beside.get("rope_theta"))
    config = {name: params.count(own) for own, name in _SIZES.items()} | {
        **{name: params.get(name, beside.get(name) if name == "dtype" else None) for name in _UNCHANGED},
        "model_type": "mistral",
        "hidden_act": params.choice("activation", ("silu",), "silu"),
        "rms_norm_eps": params.number("norm_eps"),
        "rope_theta": params.number("rope_theta", theta),
        "rope_scaling": _yarn(params.nested("yarn")) if params.get("yarn") else None,
        "max_position_embeddings": params.count("max_position_embeddings", context),
        "tie_word_embeddings": params.flag("tied_embeddings"),
        "eos_token_id": beside.get("eos_token_id"),
        **_windows(params),
    }
    if params.get("llama_4_scaling"):
        config |= {"model_type": "ministral3", "llama_4_scaling": params.get("llama_4_scaling")}
    if params.get("quantization"):
        config["quantization_config"] = _fp8(params.nested("quantization"))
    if params.get("moe"):
        config |= _experts(params)
    if params.get("vision_encoder") or params.get("multimodal"):
        config = {"model_type": "mistral3", "dtype": config["dtype"], "text_config": config}
        config |= _vision(params.nested("vision_encoder"))
    return Fields(config, params.prefix)


def _vision(tower: Fields) -> dict[str, Any]:
    """Mistral 3's. Of an older model, whose projector merges no patches, only the text model runs."""
    if tower.get("mm_projector_id") != "patch_merge":
        return {}
    return {
        "vision_config": tower.values | {"hidden_act": "silu"},
        "spatial_merge_size": tower.get("spatial_merge_size", 1),
        "multimodal_projector_bias": tower.get("adapter_bias", True),
        "image_token_id": tower.get("image_token_id"),
    }


def _windows(params: Fields) -> dict[str, Any]:
    """A list is a pattern that the layers repeat, with null for full attention."""
    pattern = params.get("sliding_window")
    if not isinstance(pattern, list):
        return {"sliding_window": pattern}
    sizes, layers = [size for size in pattern if size is not None], params.count("n_layers")
    if not pattern or layers % len(pattern) or any(size != sizes[0] for size in sizes):
        params.refuse("sliding_window", f"it must repeat evenly over the {layers} layers, with one size of window")
    kinds = ["full_attention" if size is None else "sliding_attention" for size in pattern]
    return {"sliding_window": sizes[0] if sizes else None, "layer_types": kinds * (layers // len(pattern))}


def _yarn(yarn: Fields) -> dict[str, Any]:
    yarn.forbid(
        *sorted(yarn.values.keys() - {"factor", "original_max_position_embeddings", "alpha", "beta", "apply_scale"})
    )
    return {
        "rope_type": "yarn",
        "factor": yarn.number("factor"),
        "original_max_position_embeddings": yarn.count("original_max_position_embeddings"),
        "beta_slow": yarn.number("alpha", 1),
        "beta_fast": yarn.number("beta", 32),
        "attention_factor": None if yarn.flag("apply_scale", True) else 1.0,
    }


def _fp8(settings: Fields) -> dict[str, Any]:
    settings.choice("qformat_weight", ("fp8_e4m3",))
    settings.choice("qscheme_weight", ("TENSOR",), "TENSOR")
    settings.choice("qscheme_act", ("TENSOR", "NO_SCALES"), "TENSOR")
    return {"quant_method": "fp8"}


def _experts(params: Fields) -> dict[str, Any]:
    """Mixtral's alone."""
    moe = params.nested("moe")
    moe.forbid(*sorted(moe.values.keys() - {"num_experts", "num_experts_per_tok"}))
    params.forbid("vision_encoder", "multimodal", "llama_4_scaling")
    if isinstance(params.get("sliding_window"), list):
        params.refuse("sliding_window", "with experts, all layers have the same")
    counts = {"num_local_experts": moe.count("num_experts"), "num_experts_per_tok": moe.count("num_experts_per_tok")}
    return {"model_type": "mixtral", **counts}
