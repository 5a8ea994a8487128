"""DeepSeek V2 to V3.2."""

from dataclasses import replace

from everyflop.models.families.common import layer_count, read_mlp, read_model, read_qwen_experts
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import ExpertSpec, IndexerSpec, LatentSpec, LayerSpec, MixerSpec
from everyflop.models.rope_config import read_rope, rope_fields, yarn_gain
from everyflop.models.spec import ModelSpec

MAX_LATENT_RANK = 512
MAX_PART_DIM = 256
MAX_INDEX_HEADS, MAX_KEPT_KEYS = 128, 16_384


def deepseek_v2(config: Fields) -> ModelSpec:
    config.choice("scoring_func", ("softmax",), "softmax")
    # DeepSeek's own code and transformers disagree on what this does, and no published V2 sets it.
    config.forbid("norm_topk_prob")
    experts = replace(_experts(config.with_defaults(n_shared_experts=2)), renormalize=False)
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy":
        experts = _in_groups(config, experts, best=1)
    return read_model(config, with_first_dense(config, read_latent(config, interleaved=True), experts, 0))


def deepseek_v3(config: Fields) -> ModelSpec:
    return _v3_model(config, read_latent(config, config.flag("rope_interleave", True)))


def deepseek_v32(config: Fields) -> ModelSpec:
    latent = read_latent(config, config.choice("rope_interleave", (True,), True))
    if not latent.query_rank or latent.rope.switch_length:
        config.refuse("rope_parameters" if latent.query_rank else "q_lora_rank", "the indexer cannot work with that")
    # Were an index key wider than an entry, the entries would have gaps between their pages.
    widest = min(MAX_PART_DIM, latent.latent_rank + latent.rope.dims)
    indexer = IndexerSpec(
        heads=config.count("index_n_heads", 64, most=MAX_INDEX_HEADS),
        size=config.count("index_head_dim", 128, least=latent.rope.dims, most=widest),
        kept=config.count("index_topk", 2048, most=MAX_KEPT_KEYS),
    )
    return _v3_model(config, replace(latent, indexer=indexer))


def _v3_model(config: Fields, latent: LatentSpec) -> ModelSpec:
    experts = sigmoid_experts(config.with_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5))
    spec = read_model(config, with_first_dense(config, latent, experts, 3))
    return replace(spec, unused_tensors=prediction_layers(config))


def sigmoid_experts(config: Fields) -> ExpertSpec:
    """V3's way of routing, which other families have taken over."""
    config.choice("scoring_func", ("sigmoid",), "sigmoid")
    config.choice("topk_method", ("noaux_tc",), "noaux_tc")
    experts = _experts(config.with_defaults(n_shared_experts=1))
    experts = replace(experts, scoring="sigmoid", renormalize=config.flag("norm_topk_prob", True))
    return _in_groups(config, experts, best=2)


def prediction_layers(config: Fields) -> tuple[str, ...]:
    """Those that predict further tokens, which are stored after the model's own."""
    extra = config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 1, least=0), least=0, most=16)
    return tuple(f"model.layers.{layer_count(config) + index}." for index in range(extra))


def with_first_dense(config: Fields, mixer: MixerSpec, experts: ExpertSpec, usual_dense: int) -> list[LayerSpec]:
    config.choice("moe_layer_freq", (1,), 1)
    config.forbid("mlp_bias")
    first = config.count("first_k_dense_replace", usual_dense, least=0)
    kinds = ["dense" if index < first else "sparse" for index in range(layer_count(config))]
    if config.get("mlp_layer_types") is not None:
        kinds = config.items("mlp_layer_types", len(kinds))
    if not all(kind in ("dense", "sparse") for kind in kinds):
        config.refuse("mlp_layer_types", "each must be dense or sparse")
    return [
        LayerSpec(mixer, read_mlp(config)) if kind == "dense" else LayerSpec(mixer, experts=experts) for kind in kinds
    ]


def _experts(config: Fields) -> ExpertSpec:
    experts = read_qwen_experts(config)
    shared = experts.width * config.count("n_shared_experts", 0, least=0)
    return replace(experts, naming="deepseek", scale=config.number("routed_scaling_factor", 1.0), shared_width=shared)


def _in_groups(config: Fields, experts: ExpertSpec, best: int) -> ExpertSpec:
    groups = config.count("n_group")
    if experts.count % groups or experts.count // groups < best:
        config.refuse("n_group", f"it must divide the {experts.count} experts into groups of {best} or more")
    kept = config.count("topk_group", least=-(-experts.active * groups // experts.count), most=groups)
    return replace(experts, groups=groups, kept_groups=kept, group_best=best)


def read_latent(config: Fields, interleaved: bool) -> LatentSpec:
    heads = config.count("num_attention_heads")
    config.choice("num_key_value_heads", (heads,), heads)
    plain_dim = config.count("qk_nope_head_dim", 128, most=MAX_PART_DIM)
    rope = read_rope(config, config.count("qk_rope_head_dim", 64, most=MAX_PART_DIM))
    if rope.dims != config.count("qk_rope_head_dim", 64):
        config.refuse("qk_rope_head_dim", "all of it must be rotated")
    scaling, gain = rope_fields(config), 1.0
    if rope.kind != "default" and scaling.get("mscale_all_dim"):
        gain = yarn_gain(rope.factor, scaling.number("mscale_all_dim"))
    return LatentSpec(
        rope=rope,
        heads=heads,
        query_rank=None if config.values.get("q_lora_rank", 1536) is None else config.count("q_lora_rank", 1536),
        latent_rank=config.count("kv_lora_rank", 512, most=MAX_LATENT_RANK),
        plain_dim=plain_dim,
        value_dim=config.count("v_head_dim", 128, most=MAX_PART_DIM),
        scale=gain**2 * (plain_dim + rope.dims) ** -0.5,
        biased=config.flag("attention_bias"),
        interleaved=interleaved,
    )
