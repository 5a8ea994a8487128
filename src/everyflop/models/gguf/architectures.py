"""What each of llama.cpp's architectures adds to the config that all share. `keys` are those under its name."""

from collections.abc import Callable
from typing import Any

from everyflop.core.errors import ModelError
from everyflop.models.families.common import FULL, SLIDING
from everyflop.models.fields import Fields
from everyflop.models.gguf.file import GgufFile

Config = dict[str, Any]

# By layers and experts: the groups that DeepSeek's own models have, which older files leave out.
_DEEPSEEK_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
_SIGMOID, _LINEAR = 2, "linear_attention"


def as_written(value: Any) -> Any:
    """The number that was written, before float32 rounded it."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def stored_numbers(file: GgufFile, name: str) -> list[float]:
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


def _mistral3(file: GgufFile, keys: Fields, config: Config) -> Config:
    if not (rate := keys.get("attention.temperature_scale")):
        return _llama(file, keys, config)
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": as_written(rate)}
    gains = {"mscale": 1.0, "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier")}
    return {"model_type": "ministral3", "rope_parameters": rope | gains}


def _llama4(file: GgufFile, keys: Fields, config: Config) -> Config:
    # The chunks and the queries' growth have no keys. Of the published models, only Maverick has no norms in its heads.
    return {
        "model_type": "llama4_text",
        "num_local_experts": keys.count("expert_count"),
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "intermediate_size_mlp": keys.count("feed_forward_length"),
        "interleave_moe_layer_step": keys.count("interleave_moe_layer_step"),
        "no_rope_layers": _flags(keys, "attention.rope_pattern"),
        "attention_chunk_size": keys.get("attention.sliding_window", 8192) or None,
        "use_qk_norm": keys.count("expert_count") != 128,
    }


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


def _glm(model_type: str) -> Callable[[GgufFile, Fields, Config], Config]:
    def read(file: GgufFile, keys: Fields, config: Config) -> Config:
        # The vision models' files rotate other pairs.
        keys.forbid("rope.dimension_sections")
        biased = any(f"blk.0.attn_{name}.bias" in file.tensors for name in ("q", "qkv"))
        own = {
            "model_type": model_type,
            "attention_bias": biased,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
        }
        return own | (_routing(keys) if "num_experts" in config else {})

    return read


def _routing(keys: Fields, usual_groups: tuple[int, int] = (1, 1)) -> Config:
    """DeepSeek's, which others have taken over."""
    return {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "routed_scaling_factor": as_written(keys.get("expert_weights_scale") or 1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "n_group": keys.count("expert_group_count", usual_groups[0]),
        "topk_group": keys.count("expert_group_used_count", usual_groups[1]),
    }


def _by_layer(keys: Fields, name: str) -> list[Any]:
    layers = keys.count("block_count")
    return keys.items(name, layers) if isinstance(keys.get(name), list) else [keys.count(name, least=0)] * layers


def _nemotron_h(file: GgufFile, keys: Fields, config: Config) -> Config:
    """A layer's tensors show its kind. The widths that would are wrong in some files."""
    heads, kinds = keys.count("ssm.time_step_rank"), {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}
    pattern = [
        next((kind for name, kind in kinds.items() if f"blk.{index}.{name}.weight" in file.tensors), "-")
        for index in range(config["num_hidden_layers"])
    ]
    kv_heads = _by_layer(keys, "attention.head_count_kv")
    return _routing(keys) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": kv_heads[pattern.index("*")] if "*" in pattern else None,
        "intermediate_size": file.tensor(f"blk.{pattern.index('-')}.ffn_up.weight").rows if "-" in pattern else None,
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.count("ssm.inner_size") // heads,
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in file.tensors),
        "mlp_bias": any(name.endswith("ffn_down.bias") for name in file.tensors),
        "moe_shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size"),
    }


def _gpt2(file: GgufFile, keys: Fields, config: Config) -> Config:
    return {"model_type": "gpt2", "n_inner": keys.count("feed_forward_length")}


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
    routing, rope = _routing(keys, usual_groups), config["rope_parameters"]
    if gain := keys.get("rope.scaling.yarn_log_multiplier"):
        gain = as_written(10 * keys.number("rope.scaling.yarn_log_multiplier"))
    # The earliest files of V3 have no gating function, but they have its correction.
    corrects = any(name.endswith("exp_probs_b.bias") for name in file.tensors)
    sigmoid = keys.choice("expert_gating_func", (1, _SIGMOID), _SIGMOID if corrects else 1) == _SIGMOID
    return routing | {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy" if routing["n_group"] > 1 else "greedy",
        "num_key_value_heads": None,
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "partial_rotary_factor": 1.0,
        "rope_parameters": rope | ({"mscale": gain, "mscale_all_dim": gain} if gain else {}),
    }


def _deepseek32(file: GgufFile, keys: Fields, config: Config) -> Config:
    return _deepseek2(file, keys, config) | {
        "model_type": "deepseek_v32",
        "index_n_heads": keys.count("attention.indexer.head_count"),
        "index_head_dim": keys.count("attention.indexer.key_length"),
        "index_topk": keys.count("attention.indexer.top_k"),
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


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    """No key holds it. Of the published models, only the 27B ones do not use their heads' size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]


def _gemma2(file: GgufFile, keys: Fields, config: Config) -> Config:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(config, 46),
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "layer_types": _window_types(keys, 2),
        **{name: keys.get(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    }


def _gemma3(file: GgufFile, keys: Fields, config: Config) -> Config:
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": _query_scalar(config, 62)}
    return _gemma(keys, config["rope_parameters"]) | own


def _gemma4(file: GgufFile, keys: Fields, config: Config) -> Config:
    divisors = stored_numbers(file, "rope_freqs.weight")
    turning = divisors.count(1.0)
    if min(divisors[turning:], default=1e30) < 1e20:
        raise ModelError(f"{file.paths[0]}: rope_freqs.weight must hold ones, then 1e30 for what is not rotated.")
    share = min((2 * turning + 0.5) / config["head_dim"], 1.0)
    rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base"), "partial_rotary_factor": share}
    gemma, local_dim = _gemma(keys, rope), keys.count("attention.key_length_swa")
    keys.choice("rope.dimension_count_swa", (local_dim,), local_dim)
    widths, types = _by_layer(keys, "feed_forward_length"), gemma["layer_types"]
    sizes = {
        str(index): {"head_dim": config["head_dim"] if kind == FULL else local_dim, "num_key_value_heads": heads}
        for index, (kind, heads) in enumerate(zip(types, _by_layer(keys, "attention.head_count_kv"), strict=True))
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
    "llama4": _llama4,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "phi3": _phi3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _plain("qwen2")),
    **dict.fromkeys(("qwen3", "qwen3vl"), _plain("qwen3")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen3_5),
    "chatglm": _glm("glm"),
    "glm4": _glm("glm4"),
    "glm4moe": _glm("glm4_moe"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "deepseek32": _deepseek32,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
