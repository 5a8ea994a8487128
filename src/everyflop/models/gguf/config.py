"""A GGUF file's metadata as a config.json, which the usual families then read."""

from difflib import get_close_matches

from everyflop.core.errors import ModelError
from everyflop.models.families.common import MAX_LAYERS
from everyflop.models.fields import Fields
from everyflop.models.gguf.architectures import ARCHITECTURES, Config, as_written, stored_numbers
from everyflop.models.gguf.file import GgufFile

# Each changes the output.
_UNSUPPORTED_KEYS = (
    *("attention.temperature_scale", "attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"),
    *("attn_logit_softcapping", "logit_scale", "residual_scale", "embedding_scale", "rope.scaling.alpha"),
)
_HONOURED_KEYS = {("mistral3", "attention.temperature_scale"), ("gemma2", "attn_logit_softcapping")}
# A file names one end token. These end a turn too, wherever they are control tokens.
_END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<eos>"}
_END_TOKENS |= {"<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|eot|>", "<|eom|>"}
_END_TOKENS |= {"<|observation|>"}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {name: name for name in ("top_k", "top_p", "min_p")}
_NORMAL_TOKEN = 1


def gguf_config(file: GgufFile) -> Fields:
    metadata = file.metadata
    if (kind := metadata.get("general.type", "model")) != "model" or metadata.get("general.architecture") == "clip":
        raise ModelError(f"{file.paths[0]} holds no language model: it is of the type {str(kind)!r:.40}.")
    if (name := str(metadata.get("general.architecture"))) not in ARCHITECTURES:
        (nearest,) = get_close_matches(name[:80], ARCHITECTURES, 1, 0.6) or ["llama"]
        metadata.refuse("general.architecture", f"the nearest that runs is {nearest}, of {', '.join(ARCHITECTURES)}")
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.values.items() if key.startswith(f"{name}.")}
    keys = Fields(own, f"{metadata.prefix}{name}.")
    keys.forbid(*(key for key in _UNSUPPORTED_KEYS if (name, key) not in _HONOURED_KEYS))
    if keys.get("pooling_type"):
        keys.refuse("pooling_type", "an embedding model runs only from its safetensors")
    keys.choice("attention.causal", (True,), True)
    metadata.forbid(*(key for key in metadata.values if "hadamard" in key))
    config = _common(file, keys)
    return Fields(config | ARCHITECTURES[name](file, keys, config), metadata.prefix)


def gguf_sampling_defaults(file: GgufFile) -> Config:
    """By the names of generation_config.json."""
    stored = {theirs: file.metadata.get(f"general.sampling.{ours}") for ours, theirs in _SAMPLING_NAMES.items()}
    return {name: as_written(value) for name, value in stored.items()}


def end_tokens(metadata: Fields) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens, types = (metadata.get(f"tokenizer.ggml.{name}", []) for name in ("tokens", "token_type"))
    pairs = zip(tokens, types, strict=False) if isinstance(tokens, list) and isinstance(types, list) else ()
    known = {text: id_ for id_, (text, kind) in enumerate(pairs) if kind != _NORMAL_TOKEN and text in _END_TOKENS}
    if "<|return|>" in known:
        # In harmony it ends a message, and the turn goes on.
        known.pop("<|end|>", None)
    if "<|observation|>" in known:
        # GLM ends its turn by beginning another's.
        known |= {"<|user|>": tokens.index("<|user|>")} if "<|user|>" in tokens else {}
    return [*(token for token in named if token is not None), *known.values()]


def _common(file: GgufFile, keys: Fields) -> Config:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    # The layers that predict further tokens are counted, and stored last.
    layers = keys.count("block_count", most=MAX_LAYERS) - keys.count("nextn_predict_layers", 0, least=0)
    head_dim = keys.count("attention.key_length", max(hidden // heads, 1))
    eps = keys.number("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon"))
    config = {
        "vocab_size": file.tensor("token_embd.weight").rows,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv"),
        "head_dim": head_dim,
        "intermediate_size": keys.get("feed_forward_length"),
        "max_position_embeddings": keys.count("context_length"),
        **dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon"), as_written(eps)),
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
        factors = {f"{run}_factor": stored_numbers(file, f"rope_factors_{run}.weight") for run in ("short", "long")}
        gain = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": gain}
    keys.choice("rope.scaling.attn_factor", (1.0,), 1.0)
    if "rope_freqs.weight" in file.tensors:
        if factor != 1.0:
            keys.refuse("rope.scaling.factor", "rope_freqs.weight already scales the rotation")
        return rope | {"rope_type": "divided", "divisors": stored_numbers(file, "rope_freqs.weight")}
    if kind == "yarn":
        keys.choice("rope.scaling.yarn_ext_factor", (1.0, -1.0), 1.0)
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
        names["attn_factor"] = "attention_factor"
        given = {theirs: keys.get(f"rope.scaling.yarn_{ours}") for ours, theirs in names.items()}
        return rope | original | given | {"rope_type": "yarn", "factor": factor}
    return rope if factor == 1.0 else rope | {"rope_type": "linear", "factor": factor}
