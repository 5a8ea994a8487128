"""The families that run here. Each is a function from config.json to a ModelSpec."""

from collections.abc import Callable
from typing import NamedTuple

from everyflop.models.families import deepseek, gemma, gpt_oss, llama, qwen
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
    "mistral": Family("MistralForCausalLM", llama.mistral, "Mistral", "dense, windows"),
    "mixtral": Family("MixtralForCausalLM", llama.mixtral, "Mixtral", "experts"),
    "phi3": Family("Phi3ForCausalLM", llama.phi3, "Phi-3, Phi-4", "dense, windows"),
    "smollm3": Family("SmolLM3ForCausalLM", llama.smollm3, "SmolLM3", "dense"),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2, "Qwen2, Qwen2.5", "dense"),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3, "Qwen3", "dense"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe, "Qwen3-MoE", "experts"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen.qwen3_5, "Qwen3.5", "dense, recurrent"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen.qwen3_5_moe, "Qwen3.5-MoE", "experts, recurrent"),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss, "gpt-oss", "experts, windows, sinks"),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek.deepseek_v2, "DeepSeek-V2", "experts, latent attention"),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", deepseek.deepseek_v3, "DeepSeek-V3, R1", "experts, latent attention"
    ),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3, "Gemma 3", "dense, windows"),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma.gemma4, "Gemma 4", "dense or experts, windows, shared cache"),
}

_INTERNVL_FAMILIES = "qwen3", "qwen3_moe", "llama", "gpt_oss"
MULTIMODAL = {
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", "mistral"),
    "qwen2_vl": Multimodal("Qwen2VLForConditionalGeneration", "qwen2", "qwen2_vl_text"),
    "qwen2_5_vl": Multimodal("Qwen2_5_VLForConditionalGeneration", "qwen2", "qwen2_5_vl_text"),
    "qwen3_vl": Multimodal("Qwen3VLForConditionalGeneration", "qwen3", "qwen3_vl_text"),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoeForConditionalGeneration", "qwen3_moe", "qwen3_vl_moe_text"),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", "gemma4_text"),
    "internvl": Multimodal("InternVLForConditionalGeneration", "qwen2", other_families=_INTERNVL_FAMILIES),
    "internvl_chat": Multimodal("InternVLChatModel", "qwen2", other_families=_INTERNVL_FAMILIES),
    "idefics3": Multimodal("Idefics3ForConditionalGeneration", "llama"),
    "smolvlm": Multimodal("SmolVLMForConditionalGeneration", "llama"),
}
