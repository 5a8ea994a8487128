"""A GGUF file's metadata as a config.json, which the usual families then read."""

from collections.abc import Callable
from typing import Any

from everyflop.core.errors import ModelError
from everyflop.models.families.common import FULL, MAX_LAYERS, SLIDING
from everyflop.models.fields import Fields
from everyflop.models.gguf.file import GgufFile

Config = dict[str, Any]

# Each changes the output, in a way that no architecture below has.
_UNSUPPORTED_KEYS = (
    *("attention.temperature_scale", "attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"),
    *("attn_logit_softcapping", "logit_scale", "residual_scale", "embedding_scale", "rope.scaling.alpha"),
)
# A file names one end token. These end a turn too, wherever they are control tokens.
_END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<eos>"}
_END_TOKENS |= {"<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {name: name for name in ("top_k", "top_p", "min_p")}
# By layers and experts: the groups that DeepSeek's own models have, which older files leave out.
_DEEPSEEK_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
_NORMAL_TOKEN, _SIGMOID, _LINEAR = 1, 2, "linear_attention"


def gguf_config(file: GgufFile) -> Fields:
    metadata = file.metadata
    if (kind := metadata.get("general.type", "model")) != "model" or metadata.get("general.architecture") == "clip":
        raise ModelError(f"{file.paths[0]} holds no language model: it is of the type {str(kind)!r:.40}.")
    name = metadata.choice("general.architecture", tuple(ARCHITECTURES))
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.values.items() if key.startswith(f"{name}.")}
    keys = Fields(own, f"{metadata.prefix}{name}.")
    keys.forbid(*_UNSUPPORTED_KEYS)
    if keys.get("pooling_type"):
        keys.refuse("pooling_type", "an embedding model runs only from its safetensors")
    keys.choice("attention.causal", (True,), True)
    metadata.forbid(*(key for key in metadata.values if "hadamard" in key))
    config = _common(file, keys)
    return Fields(config | ARCHITECTURES[name](file, keys, config), metadata.prefix)


def gguf_sampling_defaults(file: GgufFile) -> Config:
    """By the names of generation_config.json."""
    stored = {theirs: file.metadata.get(f"general.sampling.{ours}") for ours, theirs in _SAMPLING_NAMES.items()}
    return {name: _decimal(value) for name, value in stored.items()}


def end_tokens(metadata: Fields) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens, types = (metadata.get(f"tokenizer.ggml.{name}", []) for name in ("tokens", "token_type"))
    pairs = zip(tokens, types, strict=False) if isinstance(tokens, list) and isinstance(types, list) else ()
    known = {text: id_ for id_, (text, kind) in enumerate(pairs) if kind != _NORMAL_TOKEN and text in _END_TOKENS}
    if "<|return|>" in known:
        # In harmony it ends a message, and the turn goes on.
        known.pop("<|end|>", None)
    return [*(token for token in named if token is not None), *known.values()]


def _decimal(value: Any) -> Any:
    """The number that was written, before float32 rounded it."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _common(file: GgufFile, keys: Fields) -> Config:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    # The layers that predict further tokens are counted, and stored last.
    layers = keys.count("block_count", most=MAX_LAYERS) - keys.count("nextn_predict_layers", 0, least=0)
    head_dim = keys.count("attention.key_length", max(hidden // heads, 1))
    config = {
        "vocab_size": file.tensor("token_embd.weight").rows,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv"),
        "head_dim": head_dim,
        "intermediate_size": keys.get("feed_forward_length"),
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": _decimal(keys.number("attention.layer_norm_rms_epsilon")),
        "rope_parameters": _rope(file, keys),
        # Half a dimension more, so that no rounding of the share loses one.
        "partial_rotary_factor": min((keys.count("rope.dimension_count", head_dim) + 0.5) / head_dim, 1.0),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": "float16" if _needs_float16(file) else None,
        "eos_token_id": end_tokens(file.metadata),
    }
    if experts := keys.count("expert_count", 0, least=0):
        config |= {"num_experts": experts, "num_experts_per_tok": keys.count("expert_used_count")}
        config["moe_intermediate_size"] = keys.get("expert_feed_forward_length")
    return config


def _needs_float16(file: GgufFile) -> bool:
    """Most F16 files are of BF16 models, which need that range, and whose weights leave three bits unused."""
    stored = file.tensors.get("blk.0.attn_output.weight")
    if stored is None or stored.kind != "F16" or not stored.nbytes:
        return False
    bits = stored.row_range(0, 1).read().view("<u2")
    return bool((bits[bits & 0x7C00 > 0] & 7).any())


def _rope(file: GgufFile, keys: Fields) -> Config:
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = 1.0 if kind == "none" else keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base")}
    original = {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length")}
    if "rope_factors_long.weight" in file.tensors:
        factors = {f"{run}_factor": _numbers(file, f"rope_factors_{run}.weight") for run in ("short", "long")}
        gain = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": gain}
    keys.choice("rope.scaling.attn_factor", (1.0,), 1.0)
    if "rope_freqs.weight" in file.tensors:
        if factor != 1.0:
            keys.refuse("rope.scaling.factor", "rope_freqs.weight already scales the rotation")
        return rope | {"rope_type": "divided", "divisors": _numbers(file, "rope_freqs.weight")}
    if kind == "yarn":
        keys.choice("rope.scaling.yarn_ext_factor", (1.0, -1.0), 1.0)
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
        names["attn_factor"] = "attention_factor"
        given = {theirs: keys.get(f"rope.scaling.yarn_{ours}") for ours, theirs in names.items()}
        return rope | original | given | {"rope_type": "yarn", "factor": factor}
    return rope if factor == 1.0 else rope | {"rope_type": "linear", "factor": factor}


def _numbers(file: GgufFile, name: str) -> list[float]:
    if (stored := file.tensor(name)).kind != "F32" or stored.nbytes > 4096:
        raise ModelError(f"{file.paths[0]}: {name} must be a short list of float32 numbers.")
    return stored.values().ravel().tolist()


def _flags(keys: Fields, name: str) -> list[bool] | None:
    return None if keys.get(name) is None else [bool(flag) for flag in keys.items(name, keys.count("block_count"))]


def _window_types(keys: Fields, period: int) -> list[str]:
    """The pattern is a flag for each layer, or the distance between those that have no window."""
    name, layers = "attention.sliding_window_pattern", range(keys.count("block_count"))
    if isinstance(keys.get(name), list):
        return [SLIDING if flag else FULL for flag in _flags(keys, name) or ()]
    return [SLIDING if (index + 1) % keys.count(name, period) else FULL for index in layers]


def _llama(file: GgufFile, keys: Fields, config: Config) -> Config:
    if "num_experts" in config:
        return {"model_type": "mixtral"}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_down.bias" in file.tensors}


def _smollm3(file: GgufFile, keys: Fields, config: Config) -> Config:
    rotates = _flags(keys, "attention.rope_pattern")
    return _llama(file, keys, config) | {"model_type": "smollm3", "no_rope_layers": rotates}


def _plain(model_type: str) -> Callable[[GgufFile, Fields, Config], Config]:
    return lambda file, keys, config: {"model_type": model_type}


def _phi3(file: GgufFile, keys: Fields, config: Config) -> Config:
    return {"model_type": "phi3", "sliding_window": keys.get("attention.sliding_window") or None}


def _qwen3_moe(file: GgufFile, keys: Fields, config: Config) -> Config:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(file: GgufFile, keys: Fields, config: Config) -> Config:
    value_heads, recurrent = keys.count("ssm.time_step_rank"), _flags(keys, "attention.recurrent_layers")
    types = [_LINEAR if flag else FULL for flag in recurrent[: config["num_hidden_layers"]]] if recurrent else None
    return {
        "model_type": "qwen3_5_moe_text" if "num_experts" in config else "qwen3_5_text",
        "layer_types": types,
        "full_attention_interval": keys.get("full_attention_interval"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def _gpt_oss(file: GgufFile, keys: Fields, config: Config) -> Config:
    rope = config["rope_parameters"]
    return {
        "model_type": "gpt_oss",
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": _window_types(keys, 2),
        # Older files do not say that the published models leave the ramp's ends unrounded.
        "rope_parameters": rope | ({"truncate": bool(rope["truncate"])} if "truncate" in rope else {}),
    }


def _deepseek2(file: GgufFile, keys: Fields, config: Config) -> Config:
    rotated, suffix = keys.count("rope.dimension_count"), "_mla" if keys.get("attention.key_length_mla") else ""
    usual_groups = _DEEPSEEK_GROUPS.get((config["num_hidden_layers"], keys.count("expert_count")), (1, 1))
    groups, rope = keys.count("expert_group_count", usual_groups[0]), config["rope_parameters"]
    if gain := keys.get("rope.scaling.yarn_log_multiplier"):
        gain = _decimal(10 * keys.number("rope.scaling.yarn_log_multiplier"))
    # The earliest files of V3 have no gating function, but they have its correction.
    corrects = any(name.endswith("exp_probs_b.bias") for name in file.tensors)
    sigmoid = keys.choice("expert_gating_func", (1, _SIGMOID), _SIGMOID if corrects else 1) == _SIGMOID
    return {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy" if groups > 1 else "greedy",
        "num_key_value_heads": None,
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "partial_rotary_factor": 1.0,
        "rope_parameters": rope | ({"mscale": gain, "mscale_all_dim": gain} if gain else {}),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "routed_scaling_factor": _decimal(keys.get("expert_weights_scale") or 1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "n_group": groups,
        "topk_group": keys.count("expert_group_used_count", usual_groups[1]),
    }


def _gemma(keys: Fields, full_rope: Config) -> Config:
    local_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}
    return {
        "rope_parameters": {FULL: full_rope, SLIDING: local_rope},
        "partial_rotary_factor": None,
        "sliding_window": keys.get("attention.sliding_window") or None,
        "layer_types": _window_types(keys, 6 if keys.get("attention.sliding_window") else 1),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gemma3(file: GgufFile, keys: Fields, config: Config) -> Config:
    # No key holds it. Of the published models, only the 27B, with its 62 layers, does not use its heads' size.
    is_27b = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _gemma(keys, config["rope_parameters"]) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(file: GgufFile, keys: Fields, config: Config) -> Config:
    layers, divisors = config["num_hidden_layers"], _numbers(file, "rope_freqs.weight")
    turning = divisors.count(1.0)
    if min(divisors[turning:], default=1e30) < 1e20:
        raise ModelError(f"{file.paths[0]}: rope_freqs.weight must hold ones, then 1e30 for what is not rotated.")
    share = min((2 * turning + 0.5) / config["head_dim"], 1.0)
    rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base"), "partial_rotary_factor": share}
    gemma, local_dim = _gemma(keys, rope), keys.count("attention.key_length_swa")
    keys.choice("rope.dimension_count_swa", (local_dim,), local_dim)

    def by_layer(name: str) -> list[Any]:
        return keys.items(name, layers) if isinstance(keys.get(name), list) else [keys.count(name)] * layers

    widths, types = by_layer("feed_forward_length"), gemma["layer_types"]
    sizes = {
        str(index): {"head_dim": config["head_dim"] if kind == FULL else local_dim, "num_key_value_heads": heads}
        for index, (kind, heads) in enumerate(zip(types, by_layer("attention.head_count_kv"), strict=True))
    }
    first_full = f"blk.{types.index(FULL) if FULL in types else 0}"
    return gemma | {
        "model_type": "gemma4_text",
        "per_layer_config": sizes,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "attention_k_eq_v": not any(f"{first_full}.attn_{name}.weight" in file.tensors for name in ("v", "qkv")),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
    }


# By llama.cpp's names. Mistral and Mixtral go by `llama`, and a vision model's file holds its language model alone.
ARCHITECTURES: dict[str, Callable[[GgufFile, Fields, Config], Config]] = {
    "llama": _llama,
    "mistral3": _llama,
    "smollm3": _smollm3,
    "phi3": _phi3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _plain("qwen2")),
    **dict.fromkeys(("qwen3", "qwen3vl"), _plain("qwen3")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen3_5),
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
