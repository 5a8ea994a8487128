"""Tiny random checkpoints of each model family, with a byte-level tokenizer and a ChatML template that knows tools."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3")
VOCAB_SIZE = 320
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_TOKEN_ID = 2
MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:\n' }}
    {%- for tool in tools %}{{ tool.function | tojson }}{{ '\n' }}{% endfor %}
    {{- 'Call one between <tool_call> and </tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

# Each is merged letter by letter until the vocabulary is full. Ġ is byte-level BPE's space.
_WORDS = ("Ġthe", "Ġand", "Ġof", "Ġto", "Ġin", "Ġis", "ing", "er", "on", "user", "assistant", "system", "Ġthat")
_MORE_WORDS = ("Ġwith", "Ġfor", "Ġyou", "Ġwas", "Ġit", "es", "ed", "or", "an", "al", "at", "en", "ar", "re", "le", "ou")

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = _LATENT | _ROUTED
_INDEXER = {"index_topk": 24, "index_head_dim": 32, "index_n_heads": 16}
_MAMBA = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 16, "n_groups": 2}
_GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA = {
    "head_dim": 16,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_hidden_layers": 3,
}
_BY_FAMILY = {
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 16},
    "phi3": {"original_max_position_embeddings": 512},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "qwen3_moe": _EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "head_dim": 16,
        "sliding_window": 20,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 32, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt2": {"n_inner": 128},
    "opt": {"ffn_dim": 128},
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0},
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 32},
    "glm": {"head_dim": 32},
    "glm4": {"head_dim": 32},
    "glm4_moe": _ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 32},
    "deepseek_v32": _DEEPSEEK
    | _INDEXER
    | {"q_lora_rank": 32, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    "ministral": _GEMMA,
    "ministral3": {"head_dim": 16, "rope_parameters": _GROWING_QUERIES},
    "llama4_text": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "intermediate_size": 96,
        "intermediate_size_mlp": 128,
        "attention_chunk_size": 20,
        "floor_scale": 12,
    },
    "nemotron_h": _ROUTED | _MAMBA | {"hybrid_override_pattern": "M-*EM", "moe_shared_expert_intermediate_size": 64},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
}


def save_tiny_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """Write only the tokenizer's files, which needs neither torch nor transformers."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [*SPECIAL_TOKENS, *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in _WORDS + _MORE_WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < VOCAB_SIZE:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    assert len(tokens) == VOCAB_SIZE
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(chat_template)
    return folder


def tiny_settings(family, **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": EOS_TOKEN_ID,
    }
    return settings | _BY_FAMILY.get(family, {}) | overrides


def save_tiny_model(folder, family="llama", seed=0, **config_overrides):
    """Write a float32 checkpoint whose logits are far apart and depend on the whole context."""
    import transformers

    config = transformers.AutoConfig.for_model(family, **tiny_settings(family, **config_overrides))
    return save_random_model(folder, transformers.AutoModelForCausalLM, config, seed)


def save_random_model(folder, model_class, config, seed=0):
    import torch
    import transformers

    with torch.random.fork_rng(devices=[]):
        model = model_class.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    stored_buffers = [pair for pair in model.named_buffers() if pair[0].endswith(("correction_bias", "layer_scalar"))]
    # These families store a norm's weights less 1.
    usual_norm = 0 if config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) else 1
    for name, weight in [*model.named_parameters(), *stored_buffers]:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.data = noise - 2
        elif name.endswith("bias"):
            weight.data = 0.3 * noise
        elif weight.ndim == 1:
            weight.data = 0.3 * noise + (1 if "linear_attn" in name else usual_norm)
        else:
            gain = 4 if "embed_tokens" in name or "lm_head" in name else 1.3
            weight.data = noise * gain / max(weight.shape[-1], 1) ** 0.5
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    return save_tiny_tokenizer(folder)
