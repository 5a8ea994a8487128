"""config.json to a ModelSpec that is right about sizes, even for some models that the engine does not run."""

from dataclasses import replace

from everyflop.core.errors import ModelError
from everyflop.models.config import spec_from_config
from everyflop.models.families import FAMILIES, MULTIMODAL
from everyflop.models.families.common import read_qwen_experts
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import LayerSpec
from everyflop.models.spec import ModelSpec

# Decoders with grouped-query attention and a gated MLP, which cost what a Mistral of their sizes costs.
_LIKE_MISTRAL = ("qwen2_moe", "granite", "olmo2", "gemma")
_SIZE_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings", "layer_types"),
)
_GEMMA_DEFAULTS = {"vocab_size": 256_000, "tie_word_embeddings": True, "max_position_embeddings": 8192}
# The engine refuses some values of these, and none of them changes a size.
_SIZELESS_FIELDS = (
    *("rope_scaling", "rope_parameters", "dual_chunk_attention_config", "use_mrope", "attn_logit_softcapping"),
    *("use_bidirectional_attention", "hidden_act", "hidden_activation", "output_gate_type", "scoring_func"),
    *("topk_method", "norm_topk_prob"),
)


def read_sizes(outer: Fields) -> ModelSpec:
    config = _text_config(outer)
    if config.choice("model_type", (*FAMILIES, *MULTIMODAL, *_LIKE_MISTRAL)) in _LIKE_MISTRAL:
        return _like_mistral(config)
    config = _without(config, "architectures", "quantization_config", "compression_config")
    try:
        return spec_from_config(config)
    except ModelError:
        return spec_from_config(_without(config, *_SIZELESS_FIELDS))


def _text_config(outer: Fields) -> Fields:
    if not outer.get("text_config"):
        return outer
    config = outer.nested("text_config")
    wrapper = MULTIMODAL.get(str(outer.get("model_type")))
    if wrapper and config.get("model_type", wrapper.text_type) == wrapper.text_type:
        config = config.with_values(model_type=wrapper.family)
    if outer.get("tie_word_embeddings") is None:
        return config
    # The engine takes the outer value of the wrappers that it knows.
    tie = config.with_values if wrapper else config.with_defaults
    return tie(tie_word_embeddings=outer.flag("tie_word_embeddings"))


def _without(config: Fields, *names: str) -> Fields:
    return Fields({name: value for name, value in config.values.items() if name not in names}, config.prefix)


def _like_mistral(config: Fields) -> ModelSpec:
    family = config.get("model_type")
    sizes = {name: value for name in _SIZE_FIELDS if (value := config.get(name)) is not None}
    if family == "gemma":
        sizes = _GEMMA_DEFAULTS | sizes
    window = config.get("sliding_window") if config.flag("use_sliding_window", True) else None
    spec = spec_from_config(Fields(sizes | {"model_type": "mistral", "sliding_window": window}, config.prefix))
    if family != "qwen2_moe":
        return spec
    config.forbid("mlp_only_layers")
    config.choice("decoder_sparse_step", (1,), 1)
    shared = config.count("shared_expert_intermediate_size", 0, least=0)
    experts = replace(read_qwen_experts(config), shared_width=shared, shared_gated=shared > 0)
    return replace(spec, layers=tuple(LayerSpec(layer.mixer, experts=experts) for layer in spec.layers))
