"""GPT-2 and OPT: learned positions, LayerNorm, and an MLP with no gate."""

from dataclasses import replace

from everyflop.models.families.common import layer_count, read_attention, read_model, read_ungated_mlp
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionNames, AttentionSpec, LayerSpec, MlpNames
from everyflop.models.spec import ModelSpec, NormNames

# With its own word for each size, and the default.
_GPT2_SIZES = {
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "max_position_embeddings": ("n_positions", 1024),
}
# OPT's table of positions begins with rows that no token uses.
_OPT_SPARE_POSITIONS = 2


def gpt2(config: Fields) -> ModelSpec:
    config = config.with_defaults(**{name: config.count(*own) for name, own in _GPT2_SIZES.items()}, vocab_size=50_257)
    config = config.with_defaults(n_inner=4 * config.count("hidden_size"), activation_function="gelu_new")
    config.forbid("add_cross_attention", "pruned_heads")
    attention = _attention(config, True, AttentionNames("attn", "c_attn", "c_proj"))
    mlp = read_ungated_mlp(config, "n_inner", "activation_function", True, MlpNames("mlp", ("c_fc",), "c_proj"))
    scale = attention.scale if config.flag("scale_attn_weights", True) else 1.0
    by_depth, indices = config.flag("scale_attn_by_inverse_layer_idx"), range(layer_count(config))
    layers = [LayerSpec(replace(attention, scale=scale / (1 + index * by_depth)), mlp) for index in indices]
    spec = _model(config, layers, config.number("layer_norm_epsilon", 1e-5), NormNames("ln_1", "ln_2"), 0)
    # Older checkpoints store the causal mask.
    masks = (f"model.layers.{index}.attn.{name}" for index in indices for name in ("bias", "masked_bias"))
    return replace(spec, unused_tensors=tuple(masks))


def opt(config: Fields) -> ModelSpec:
    config, biased = config.with_defaults(activation_function="relu"), config.flag("enable_bias", True)
    for name in ("do_layer_norm_before", "layer_norm_elementwise_affine"):
        config.choice(name, (True,), True)
    config.forbid("_remove_final_layer_norm")
    config.choice("word_embed_proj_dim", (config.count("hidden_size"),), config.count("hidden_size"))
    mlp = read_ungated_mlp(config, "ffn_dim", "activation_function", biased, MlpNames("", ("fc1",), "fc2"))
    layers = [LayerSpec(_attention(config, biased, AttentionNames(output="out_proj")), mlp)] * layer_count(config)
    return _model(config, layers, 1e-5, NormNames("self_attn_layer_norm", "final_layer_norm"), _OPT_SPARE_POSITIONS)


def _attention(config: Fields, biased: bool, names: AttentionNames) -> AttentionSpec:
    if config.count("hidden_size") % config.count("num_attention_heads"):
        config.refuse("num_attention_heads", "it must divide the model's width")
    config = config.with_values(head_dim=None, num_key_value_heads=None)
    return replace(read_attention(config, biased), rope=None, names=names)


def _model(config: Fields, layers: list[LayerSpec], eps: float, names: NormNames, spare_positions: int) -> ModelSpec:
    spec = read_model(config.with_defaults(tie_word_embeddings=True), layers)
    positions = range(spare_positions, spare_positions + spec.max_context)
    return replace(spec, norm_eps=eps, norm_names=names, centred_norms=True, position_rows=positions)
