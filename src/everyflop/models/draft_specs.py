"""A learned drafter's config.json to a DraftSpec, in its authors' layout or in that of `speculators`. No torch."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from everyflop.core.errors import ModelError
from everyflop.core.speculation import MAX_DRAFT_TOKENS
from everyflop.models.families.common import layer_count, read_attention, read_layer_types, read_mlp, read_model
from everyflop.models.families.gemma import gemma4_assistant
from everyflop.models.fields import Fields
from everyflop.models.layer_specs import AttentionSpec, LayerSpec
from everyflop.models.quantized.config import read_quantization
from everyflop.models.spec import ModelSpec

# Past this, a chain of drafts rarely survives, and a recurrent model's step no longer fits attention's short tiles.
MAX_CHAIN = 7
# These store their head as one more layer, and the others under a name of its own.
HEAD_AS_LAYER_FAMILIES = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
OWN_HEAD_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", *HEAD_AS_LAYER_FAMILIES)


@dataclass(frozen=True, kw_only=True)
class DraftSpec:
    """`kind` is eagle3, mtp, assistant or dflash. `taps` are the target's layers whose inputs it reads."""

    kind: str
    model: ModelSpec
    taps: tuple[int, ...] = ()
    draft_vocab_size: int
    most_drafts: int = MAX_CHAIN
    # EAGLE-3.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # DFlash. For each layer, whether a block's tokens see only those before them.
    mask_token: int = 0
    causal: tuple[bool, ...] = ()
    input_scale: float = 1.0
    logit_scale: float = 1.0
    # Gemma's assistant: the target's layer whose cache each layer reads, and the clusters of its vocabulary.
    borrowed: tuple[int, ...] = ()
    clusters: int = 0
    kept_clusters: int = 0

    @property
    def method(self) -> str:
        return "mtp" if self.kind == "assistant" else self.kind

    @property
    def paged(self) -> ModelSpec | None:
        """The layers that need KV pages of their own. A chain starts one token back, so its windows are one wider."""
        if self.borrowed:
            return None
        mixers = [replace(own.mixer, window=own.mixer.window and own.mixer.window + 1) for own in self.model.layers]
        pairs = zip(self.model.layers, mixers, strict=True)
        return replace(self.model, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in pairs))


class DrafterNeeds(NamedTuple):
    """Of memory: pages for the `paged` layers, and room for as many of the target's hidden states as it has `taps`."""

    paged: ModelSpec | None = None
    taps: int = 0


def method_of(config: Fields) -> str:
    """What kind of drafter a folder holds, if the settings do not say."""
    if config.get("speculators_model_type") is not None:
        return config.choice("speculators_model_type", ("eagle3", "dflash"))
    names = str(config.get("architectures", "")).lower()
    if (kind := config.get("model_type")) == "gemma4_assistant":
        return "mtp"
    if "dflash" in names or config.get("dflash_config"):
        return "dflash"
    return "eagle3" if "eagle3" in names or config.get("draft_vocab_size") or kind == "eagle3" else "draft_model"


def read_draft_spec(config: Fields, method: str, name: str, target: ModelSpec, target_name: str) -> DraftSpec:
    """A drafter that was made for another model is refused, with both named."""
    if (found := method_of(config)) != method:
        raise ModelError(f"The method is {method}, and {name} holds a drafter of the kind {found}.")
    spec, width = {"eagle3": _eagle3, "dflash": _dflash, "mtp": _assistant}[method](config, target)
    if config.get("quantization_config"):
        spec = replace(
            spec, model=replace(spec.model, quantization=read_quantization(config.nested("quantization_config")))
        )
    made_for = {
        "hidden size": (width, target.hidden_size),
        "vocabulary": (spec.model.vocab_size, target.vocab_size),
        "count of layers": (config.count("num_target_layers", len(target.layers)), len(target.layers)),
    }
    if max(spec.taps, default=0) > len(target.layers):
        made_for["least count of layers"] = max(spec.taps), len(target.layers)
    for own, source in zip(spec.model.layers, spec.borrowed, strict=False):
        made_for |= _cache_sizes(own.mixer, target.layers[source].mixer)
    for what, (wanted, present) in made_for.items():
        if wanted != present:
            raise ModelError(
                f"The drafter {name} was made for a {what} of {wanted:,}, and {target_name} has {present:,}."
            )
    if spec.model.rope_switch is not None:
        raise ModelError(f"The drafter {name} uses longrope, which is not supported in a drafter.")
    return spec


def own_head_spec(target: ModelSpec, target_name: str) -> DraftSpec:
    """The multi-token prediction head that a checkpoint stores beside its model. It is shaped like the last layer."""
    if target.family not in OWN_HEAD_FAMILIES:
        known = "Qwen3-Next, GLM's expert models, Qwen3.5 or DeepSeek V3"
        raise ModelError(f"mtp with no model needs {known}, and {target_name} is {target.family}.")
    attention = next(layer.mixer for layer in reversed(target.layers) if layer.mixer.paged)
    model = replace(target, layers=(replace(target.layers[-1], mixer=attention),))
    return DraftSpec(kind="mtp", model=model, draft_vocab_size=target.vocab_size)


def own_head_marker(target: ModelSpec) -> str:
    """The name of a tensor that a checkpoint has only if it has its head."""
    as_layer = target.family in HEAD_AS_LAYER_FAMILIES
    return f"model.layers.{len(target.layers)}.enorm.weight" if as_layer else "mtp.norm.weight"


def default_taps(layers: int) -> tuple[int, ...]:
    return tuple(min(max(index, 0), layers) for index in (2, layers // 2, layers - 3))


def _layers(config: Fields, head_norms: bool) -> ModelSpec:
    attention = replace(read_attention(config, config.flag("attention_bias")), qk_norm=head_norms)
    windowed = read_layer_types(config, [False] * layer_count(config))
    windows = [config.count("sliding_window") if has else None for has in windowed]
    layers = [
        LayerSpec(replace(attention, window=window), read_mlp(config, config.flag("mlp_bias"))) for window in windows
    ]
    return read_model(config.with_values(is_causal=None), layers)


def _layer_ids(config: Fields, name: str, shift: int = 0) -> tuple[int, ...]:
    ids = config.get(name, [])
    if (
        not isinstance(ids, list)
        or len(ids) > 64
        or not all(type(index) is int and index + shift >= 0 for index in ids)
    ):
        config.refuse(name, "it must list layers of the target")
    return tuple(index + shift for index in ids)


def _eagle3(config: Fields, target: ModelSpec) -> tuple[DraftSpec, int]:
    is_nested = bool(config.get("transformer_layer_config"))
    own = config.nested("transformer_layer_config") if is_nested else config
    options = config.with_defaults(**config.nested("eagle_config").values)
    options.choice("use_aux_hidden_state", (True,), True)
    model = _layers(own, own.choice("model_type", ("llama", "qwen3", "eagle3"), "qwen3") == "qwen3")
    spec = DraftSpec(
        kind="eagle3",
        model=model,
        taps=_layer_ids(options, "eagle_aux_hidden_state_layer_ids") or default_taps(len(target.layers)),
        draft_vocab_size=config.count("draft_vocab_size", model.vocab_size, most=model.vocab_size),
        norm_before_residual=options.flag("norm_before_residual", is_nested),
        norm_before_fc=options.flag("norm_before_fc"),
        fc_norm=options.flag("fc_norm"),
        norm_output=options.flag("norm_output"),
    )
    return spec, config.count("target_hidden_size", model.hidden_size)


def _dflash(config: Fields, target: ModelSpec) -> tuple[DraftSpec, int]:
    own = config.nested("transformer_layer_config") if config.get("transformer_layer_config") else config
    options = config.with_values(**config.nested("dflash_config").values)
    options.forbid("sample_from_anchor", "selector_rank", "conv_kernel_size")
    model, depth = _layers(own, head_norms=True), len(target.layers)
    count = len(model.layers)
    usual = [depth // 2] if count == 1 else [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]
    taps = _layer_ids(options, "aux_hidden_state_layer_ids") or _layer_ids(
        options.with_defaults(target_layer_ids=usual), "target_layer_ids", 1
    )
    cap = options.number("final_logit_softcapping") if options.get("final_logit_softcapping") else None
    causal = [bool(layer.mixer.window) and not options.flag("sliding_window_non_causal") for layer in model.layers]
    spec = DraftSpec(
        kind="dflash",
        model=replace(model, logit_cap=cap),
        taps=taps,
        draft_vocab_size=config.count("draft_vocab_size", model.vocab_size, most=model.vocab_size),
        most_drafts=min(options.count("block_size", 16, least=2) - 1, MAX_DRAFT_TOKENS),
        mask_token=options.count("mask_token_id", least=0, most=model.vocab_size - 1),
        causal=tuple(own.flag("is_causal", usually) for usually in causal),
        input_scale=options.number("input_embedding_scale", 1.0),
        logit_scale=options.number("output_multiplier", 1.0),
    )
    return spec, config.count("target_hidden_size", model.hidden_size)


def _assistant(config: Fields, target: ModelSpec) -> tuple[DraftSpec, int]:
    model = gemma4_assistant(config.nested("text_config").with_values(model_type="gemma4_assistant"))
    owners = {bool(layer.mixer.window): index for index, layer in enumerate(target.layers) if layer.mixer.paged}
    if target.family != "gemma4_text" or any(bool(layer.mixer.window) not in owners for layer in model.layers):
        raise ModelError(f"Gemma 4's assistant reads the KV cache of a Gemma 4, and the model is {target.family}.")
    clusters = config.count("num_centroids", 2048) if config.flag("use_ordered_embeddings") else 0
    spec = DraftSpec(
        kind="assistant",
        model=replace(model, tied_head=config.flag("tie_word_embeddings", True)),
        draft_vocab_size=model.vocab_size,
        borrowed=tuple(owners[bool(layer.mixer.window)] for layer in model.layers),
        clusters=clusters,
        kept_clusters=min(config.count("centroid_intermediate_top_k", 32), clusters),
    )
    return spec, config.count("backbone_hidden_size", 1536)


def _cache_sizes(own: Any, source: Any) -> dict[str, tuple[int, int]]:
    assert isinstance(own, AttentionSpec) and isinstance(source, AttentionSpec)
    sizes = {"count of KV heads": (own.kv_heads, source.kv_heads), "head size": (own.head_dim, source.head_dim)}
    return {what: pair for what, pair in sizes.items() if pair[0] != pair[1]}
