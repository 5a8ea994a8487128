"""The families that run here. Each is a function from config.json to a ModelSpec."""

from collections.abc import Callable
from typing import NamedTuple

from everyflop.models.families import deepseek, gemma, glm, gpt2, gpt_oss, llama, llama4, nemotron, qwen
from everyflop.models.fields import Fields
from everyflop.models.spec import ModelSpec


class Family(NamedTuple):
    """`layers` says what sets it apart. One with `real_weights` has been checked with more than random ones."""

    architecture: str
    read: Callable[[Fields], ModelSpec]
    models: str
    layers: str
    real_weights: bool = False


class Multimodal(NamedTuple):
    """`family` is the key of the text model's family, and `text_type` what text_config may call it besides.

    Some sizes of the model have a text model of one of the `other_families`.
    """

    architecture: str
    family: str
    text_type: str = ""
    other_families: tuple[str, ...] = ()


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.llama, "Llama 2 and 3, SmolLM2", "dense", real_weights=True),
    "llama4_text": Family("Llama4ForCausalLM", llama4.llama4, "Llama 4", "experts, chunked attention"),
    "mistral": Family("MistralForCausalLM", llama.mistral, "Mistral, Devstral", "dense, windows"),
    "ministral": Family("MinistralForCausalLM", llama.mistral, "Ministral 8B", "dense, windows"),
    "ministral3": Family("Ministral3ForCausalLM", llama.ministral3, "Ministral 3, Devstral 2", "dense"),
    "mixtral": Family("MixtralForCausalLM", llama.mixtral, "Mixtral", "experts"),
    "phi3": Family("Phi3ForCausalLM", llama.phi3, "Phi-3, Phi-4", "dense, windows"),
    "smollm3": Family("SmolLM3ForCausalLM", llama.smollm3, "SmolLM3", "dense"),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2, "Qwen2, Qwen2.5", "dense"),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3, "Qwen3", "dense"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe, "Qwen3-MoE", "experts"),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen.qwen3_next, "Qwen3-Next", "experts, recurrent"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen.qwen3_5, "Qwen3.5", "dense, recurrent"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen.qwen3_5_moe, "Qwen3.5-MoE", "experts, recurrent"),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss, "gpt-oss", "experts, windows, sinks"),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek.deepseek_v2, "DeepSeek-V2", "experts, latent attention"),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", deepseek.deepseek_v3, "DeepSeek-V3, R1", "experts, latent attention"
    ),
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM", deepseek.deepseek_v32, "DeepSeek-V3.2", "experts, sparse latent attention"
    ),
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2, "Gemma 2", "dense, windows, capped scores"),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3, "Gemma 3", "dense, windows"),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma.gemma4, "Gemma 4", "dense or experts, windows, shared cache"),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", gemma.gemma4_unified, "Gemma 4 Unified", "dense, windows"
    ),
    "glm": Family("GlmForCausalLM", glm.glm, "GLM-4-9B", "dense"),
    "glm4": Family("Glm4ForCausalLM", glm.glm4, "GLM-4-0414, GLM-Z1", "dense"),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm.glm4_moe, "GLM-4.5 to 4.7", "experts"),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", glm.glm4_moe_lite, "GLM-4.7-Flash", "experts, latent attention"),
    "nemotron_h": Family(
        "NemotronHForCausalLM", nemotron.nemotron_h, "Nemotron-H, Nemotron 3", "dense or experts, recurrent"
    ),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2, "GPT-2", "dense, learned positions", real_weights=True),
    "opt": Family("OPTForCausalLM", gpt2.opt, "OPT", "dense, learned positions"),
}

_INTERNVL_FAMILIES = "qwen3", "qwen3_moe", "llama", "gpt_oss"
MULTIMODAL = {
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", "mistral", other_families=("ministral3",)),
    "llama4": Multimodal("Llama4ForConditionalGeneration", "llama4_text"),
    "qwen2_vl": Multimodal("Qwen2VLForConditionalGeneration", "qwen2", "qwen2_vl_text"),
    "qwen2_5_vl": Multimodal("Qwen2_5_VLForConditionalGeneration", "qwen2", "qwen2_5_vl_text"),
    "qwen3_vl": Multimodal("Qwen3VLForConditionalGeneration", "qwen3", "qwen3_vl_text"),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoeForConditionalGeneration", "qwen3_moe", "qwen3_vl_moe_text"),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Multimodal("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "internvl": Multimodal("InternVLForConditionalGeneration", "qwen2", other_families=_INTERNVL_FAMILIES),
    "internvl_chat": Multimodal("InternVLChatModel", "qwen2", other_families=_INTERNVL_FAMILIES),
    "idefics3": Multimodal("Idefics3ForConditionalGeneration", "llama"),
    "smolvlm": Multimodal("SmolVLMForConditionalGeneration", "llama"),
}
