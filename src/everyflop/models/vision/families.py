"""The vision towers that run here. Each is a function from config.json and the text model to a VisionSpec. No torch."""

from collections.abc import Callable
from dataclasses import replace
from math import isqrt
from typing import Any

from everyflop.core.activations import GELU_ERF, IDENTITY, activation_named
from everyflop.models.encoder_spec import SIGLIP_NAMES, EncoderNames, EncoderSpec
from everyflop.models.families.common import MAX_LAYERS
from everyflop.models.fields import Fields
from everyflop.models.linears import LinearSpec
from everyflop.models.rope_config import rope_fields
from everyflop.models.spec import ModelSpec
from everyflop.models.vision.spec import (
    AxialRope,
    LinearStep,
    MergeStep,
    NormStep,
    PatchSpec,
    PositionSpec,
    StandardizeStep,
    Step,
    VisionSpec,
)

MAX_HEAD_DIM = 256
GEMMA_4_MOST_TOKENS = 1120

_QWEN_NAMES = EncoderNames(("attn.qkv",), "attn.proj", "norm1", "mlp.linear_fc1", "mlp.linear_fc2", "norm2")
_PIXTRAL_NAMES = EncoderNames(
    *(tuple(f"attention.{part}_proj" for part in "qkv"), "attention.o_proj", "attention_norm"),
    *("feed_forward.up_proj", "feed_forward.down_proj", "ffn_norm"),
    gate="feed_forward.gate_proj",
)
_GEMMA_4_NAMES = EncoderNames(
    *(tuple(f"self_attn.{part}_proj.linear" for part in "qkv"), "self_attn.o_proj.linear", "input_layernorm"),
    *("mlp.up_proj.linear", "mlp.down_proj.linear", "pre_feedforward_layernorm"),
    gate="mlp.gate_proj.linear",
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_INTERN_NAMES = EncoderNames(
    *(tuple(f"attention.{part}_proj" for part in "qkv"), "attention.projection_layer", "layernorm_before"),
    *("mlp.fc1", "mlp.fc2", "layernorm_after"),
    qk_norms=("attention.q_norm", "attention.k_norm"),
    scales=("lambda_1", "lambda_2"),
)
_INTERN_CHAT_NAMES = EncoderNames(
    *(("attn.qkv",), "attn.proj", "norm1", "mlp.fc1", "mlp.fc2", "norm2"),
    qk_norms=("attn.q_norm", "attn.k_norm"),
    scales=("ls1", "ls2"),
)


def qwen3_vl(outer: Fields, text: ModelSpec) -> VisionSpec:
    return _qwen(outer, text, [24, 20, 20], outer.nested("vision_config").get("deepstack_visual_indexes", [8, 16, 24]))


def qwen3_5(outer: Fields, text: ModelSpec) -> VisionSpec:
    return _qwen(outer, text, [11, 11, 10], [])


def gemma3(outer: Fields, text: ModelSpec) -> VisionSpec:
    config = _vision(outer, 768, 3072, 12, 12, image_size=224, patch_size=16, hidden_act="gelu_pytorch_tanh")
    spec = _siglip(config, "vision_tower")
    hidden, side = spec.encoder.hidden_size, config.count("image_size") // spec.patches.side
    tokens = outer.count("mm_tokens_per_image", 256)
    if isqrt(tokens) ** 2 != tokens or side % isqrt(tokens):
        outer.refuse("mm_tokens_per_image", f"it must be a square whose side divides the {side} patches")
    name = "multi_modal_projector"
    projection = _linear(f"{name}.mm_input_projection_weight", text.hidden_size, hidden, biased=False)
    norm = NormStep(f"{name}.mm_soft_emb_norm", hidden, spec.encoder.norm_eps, centred=False, offset=1.0)
    return replace(
        spec,
        prefixes=("vision_tower.", f"{name}."),
        merge=side // isqrt(tokens),
        projector=(MergeStep("mean"), norm, projection._replace(transposed=True)),
        bidirectional="all",
        unused_tensors=("vision_tower.head.",),
    )


def gemma4(outer: Fields, text: ModelSpec) -> VisionSpec:
    config = _vision(outer, 768, 3072, 16, 12, head_dim=64, num_key_value_heads=12)
    config = config.with_values(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"))
    eps, language = config.number("rms_norm_eps", 1e-6), outer.nested("text_config")
    encoder = replace(
        _encoder(config, "vision_tower.encoder.layers", _GEMMA_4_NAMES, eps),
        centred=False,
        qkv_bias=False,
        biased=False,
        scaled=False,
        clipped=config.flag("use_clipped_linears"),
    )
    config.choice("num_key_value_heads", (encoder.heads,))
    hidden, name = encoder.hidden_size, "vision_tower.patch_embedder"
    stored = ("vision_tower.std_bias", "vision_tower.std_scale") if config.flag("standardize") else None
    return VisionSpec(
        prefixes=("vision_tower.", "embed_vision."),
        patches=PatchSpec(f"{name}.input_proj", config.count("patch_size", 16), biased=False, flat=True),
        positions=PositionSpec(
            f"{name}.position_embedding_table", config.count("position_embedding_size", 10_240), by_axis=True
        ),
        rope=AxialRope(_theta(config, 100), column_first=True),
        encoder=encoder,
        merge=config.count("pooling_kernel_size", 3),
        projector=(
            *(MergeStep("mean"), StandardizeStep(hidden**0.5, stored), NormStep(None, hidden, eps, centred=False)),
            _linear("embed_vision.embedding_projection", text.hidden_size, hidden, biased=False),
        ),
        most_tokens=GEMMA_4_MOST_TOKENS,
        bidirectional="windowed" if language.get("use_bidirectional_attention") else "none",
        stand_in_token=language.count("pad_token_id", 0, 0, text.vocab_size - 1) if text.layer_input_size else None,
    )


def mistral3(outer: Fields, text: ModelSpec) -> VisionSpec:
    config = _vision(outer, 1024, 4096, 24, 16, image_size=1024, patch_size=16, hidden_act="gelu")
    config.choice("model_type", ("pixtral",), "pixtral")
    encoder = _encoder(config, "vision_tower.transformer.layers", _PIXTRAL_NAMES, 1e-5)
    encoder, unused = _up_to(replace(encoder, centred=False, qkv_bias=False, biased=False), outer)
    hidden, merge, name = encoder.hidden_size, outer.count("spatial_merge_size", 2), "multi_modal_projector"
    patch, biased = config.count("patch_size"), outer.flag("multimodal_projector_bias")
    return VisionSpec(
        prefixes=("vision_tower.", f"{name}."),
        patches=PatchSpec("vision_tower.patch_conv", patch, biased=False),
        input_norm=NormStep("vision_tower.ln_pre", hidden, 1e-5, centred=False),
        rope=AxialRope(_theta(config, 1e4), alternating=True),
        encoder=encoder,
        merge=merge,
        projector=(
            *(NormStep(f"{name}.norm", hidden, text.norm_eps, centred=False), MergeStep("by_channel")),
            _linear(f"{name}.patch_merger.merging_layer", hidden, hidden * merge**2, biased=False),
            _linear(f"{name}.linear_1", text.hidden_size, hidden, biased, _activation(outer, "projector_hidden_act")),
            _linear(f"{name}.linear_2", text.hidden_size, text.hidden_size, biased),
        ),
        most_tokens=(config.count("image_size") // (patch * merge) + 1) ** 2,
        unused_tensors=unused,
    )


def internvl(outer: Fields, text: ModelSpec) -> VisionSpec:
    config = outer.nested("vision_config")
    outer.choice("vision_feature_select_strategy", ("default",), "default")
    config.choice("use_absolute_position_embeddings", (True,), True)
    names = _INTERN_NAMES if config.flag("use_qk_norm") else _INTERN_NAMES._replace(qk_norms=())
    embeddings = [f"embeddings.{name}" for name in ("patch_embeddings.projection", "position_embeddings", "cls_token")]
    projector = [f"multi_modal_projector.{name}" for name in ("layer_norm", "linear_1", "linear_2")]
    spec = _intern(outer, text, "vision_tower", "encoder.layer", names, embeddings, projector)
    config.choice("use_mean_pooling", (True,), True)
    encoder, unused = _up_to(replace(spec.encoder, qkv_bias=config.flag("attention_bias")), outer)
    return replace(spec, encoder=encoder, unused_tensors=(*unused, "vision_tower.embeddings.mask_token"))


def internvl_chat(outer: Fields, text: ModelSpec) -> VisionSpec:
    """The layout in which InternVL's makers publish it."""
    config = outer.nested("vision_config")
    outer.choice("ps_version", ("v2",), "v1")
    names = _INTERN_CHAT_NAMES if config.flag("qk_normalization", True) else _INTERN_CHAT_NAMES._replace(qk_norms=())
    embeddings = [f"embeddings.{name}_embedding" for name in ("patch", "position", "class")]
    outer = outer.with_values(vision_config=config.with_defaults(norm_type="rms_norm").values)
    spec = _intern(outer, text, "vision_model", "encoder.layers", names, embeddings, ["mlp1.0", "mlp1.1", "mlp1.3"])
    outer.choice("force_image_size", (spec.tile_side,), spec.tile_side)
    encoder, unused = _up_to(replace(spec.encoder, qkv_bias=config.flag("qkv_bias")), outer, "select_layer")
    return replace(spec, encoder=encoder, unused_tensors=unused)


def idefics3(outer: Fields, text: ModelSpec) -> VisionSpec:
    config = _vision(outer, 1152, 3072, 12, 16, image_size=224, patch_size=32, hidden_act="gelu_pytorch_tanh")
    spec, merge = _siglip(config, "vision_model"), outer.count("scale_factor", 2)
    if config.count("image_size") // spec.patches.side % merge:
        outer.refuse("scale_factor", "it must divide a tile's patches")
    width = spec.encoder.hidden_size * merge**2
    projection = _linear("connector.modality_projection.proj", text.hidden_size, width, biased=False)
    return replace(
        spec, prefixes=("vision_model.", "connector."), merge=merge, projector=(MergeStep("by_patch"), projection)
    )


TOWERS: dict[str, Callable[[Fields, ModelSpec], VisionSpec]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen3_5),
    **dict.fromkeys(("idefics3", "smolvlm"), idefics3),
    **{read.__name__: read for read in (gemma3, gemma4, mistral3, internvl, internvl_chat)},
}


def read_vision(config: Fields, text: ModelSpec) -> VisionSpec | None:
    """None for a model with no tower, or with one of another family."""
    read = TOWERS.get(config.get("model_type"))
    return read(config, text) if read and config.get("vision_config") else None


def _qwen(outer: Fields, text: ModelSpec, usual_sections: list[int], taps: Any) -> VisionSpec:
    config = outer.nested("vision_config")
    sizes = config.count("depth", 27, most=MAX_LAYERS), config.count("num_heads", 16)
    config = _vision(outer, 1152, 4304, *sizes, hidden_act="gelu_pytorch_tanh", out_hidden_size=3584)
    config.choice("out_hidden_size", (text.hidden_size,))
    encoder, merge = _encoder(config, "visual.blocks", _QWEN_NAMES, 1e-6), config.count("spatial_merge_size", 2)
    if not isinstance(taps, list) or taps != [index for index in range(encoder.layer_count) if index in taps]:
        config.refuse("deepstack_visual_indexes", "it must list layers of the tower in rising order")
    rope = rope_fields(outer.nested("text_config")).with_defaults(mrope_section=usual_sections)
    rope.choice("mrope_interleaved", (True,), True)
    if text.rope_switch or not all(type(pairs) is int for pairs in rope.items("mrope_section", 3)):
        rope.refuse("mrope_section", "it must hold three whole numbers, and cannot go with longrope")
    width, merged = encoder.hidden_size * merge**2, MergeStep("by_patch")

    def merger(name: str, norm_first: bool) -> tuple[Step, ...]:
        norm = NormStep(f"{name}.norm", encoder.hidden_size if norm_first else width, 1e-6)
        first = _linear(f"{name}.linear_fc1", width, width, activation=GELU_ERF)
        last = _linear(f"{name}.linear_fc2", text.hidden_size, width)
        return (norm, merged, first, last) if norm_first else (merged, norm, first, last)

    frames = config.count("temporal_patch_size", 2)
    return VisionSpec(
        prefixes=("visual.",),
        patches=PatchSpec("visual.patch_embed.proj", config.count("patch_size", 16), frames=frames),
        positions=PositionSpec("visual.pos_embed.weight", isqrt(config.count("num_position_embeddings", 2304))),
        rope=AxialRope(_theta(config, 1e4)),
        encoder=encoder,
        merge=merge,
        projector=merger("visual.merger", True),
        deepstack=tuple((tap, merger(f"visual.deepstack_merger_list.{n}", False)) for n, tap in enumerate(taps)),
        grid_pairs=tuple(rope.get("mrope_section")[1:]),
    )


def _siglip(config: Fields, name: str) -> VisionSpec:
    """With no projector yet."""
    encoder = _encoder(config, f"{name}.encoder.layers", SIGLIP_NAMES, config.number("layer_norm_eps", 1e-6))
    tile = config.count("image_size")
    patch = config.count("patch_size", most=tile)
    return VisionSpec(
        prefixes=(),
        patches=PatchSpec(f"{name}.embeddings.patch_embedding", patch),
        positions=PositionSpec(f"{name}.embeddings.position_embedding.weight", tile // patch),
        encoder=replace(encoder, final_norm=f"{name}.post_layernorm"),
        merge=1,
        projector=(),
        tile_side=tile,
    )


def _intern(
    outer: Fields,
    text: ModelSpec,
    name: str,
    layers: str,
    names: EncoderNames,
    embeddings: list[str],
    projector: list[str],
) -> VisionSpec:
    config = _vision(outer, 1024, 4096, 24, 16, hidden_act="gelu")
    encoder = _encoder(config, f"{name}.{layers}", names, config.number("layer_norm_eps", 1e-6))
    centred = config.choice("norm_type", ("layer_norm", "rms_norm"), "layer_norm") == "layer_norm"
    tile, patch = _side(config, "image_size", 448), _side(config, "patch_size", 14)
    merge = round(1 / outer.choice("downsample_ratio", (1, 0.5, 0.25), 0.5))
    if tile // patch % merge or tile < patch:
        outer.refuse("downsample_ratio", "it must leave a whole number of a tile's patches")
    (patches, positions, class_token), width = (f"{name}.{each}" for each in embeddings), encoder.hidden_size * merge**2
    return VisionSpec(
        prefixes=(f"{name}.", projector[0].split(".")[0] + "."),
        patches=PatchSpec(patches, patch),
        positions=PositionSpec(positions, tile // patch),
        class_token=class_token,
        encoder=replace(encoder, centred=centred),
        merge=merge,
        projector=(
            *(MergeStep("by_patch"), NormStep(projector[0], width, 1e-5)),
            _linear(projector[1], text.hidden_size, width, activation=_activation(outer, "projector_hidden_act")),
            _linear(projector[2], text.hidden_size, text.hidden_size),
        ),
        tile_side=tile,
    )


def _vision(outer: Fields, hidden: int, width: int, layers: int, heads: int, **defaults: Any) -> Fields:
    """Configs leave out whatever has transformers' default."""
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    config = outer.nested("vision_config").with_defaults(**sizes, num_attention_heads=heads, **defaults)
    for name in ("num_channels", "in_channels"):
        config.choice(name, (3,), 3)
    return config


def _encoder(config: Fields, prefix: str, names: EncoderNames, eps: float) -> EncoderSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden % (8 * heads) or hidden // heads > MAX_HEAD_DIM:
        config.refuse("hidden_size", f"its {heads} heads must have a multiple of 8 values, up to {MAX_HEAD_DIM}")
    config.choice("head_dim", (hidden // heads,), hidden // heads)
    layers, width = config.count("num_hidden_layers", most=MAX_LAYERS), config.count("intermediate_size")
    return EncoderSpec(prefix, names, layers, hidden, heads, width, _activation(config, "hidden_act"), eps)


def _up_to(
    encoder: EncoderSpec, outer: Fields, name: str = "vision_feature_layer"
) -> tuple[EncoderSpec, tuple[str, ...]]:
    """The encoder as far as the layer whose output is projected, and the layers that are left over."""
    total = encoder.layer_count
    chosen = outer.count(name, -1, least=-total, most=total)
    if chosen == 0:
        outer.refuse(name, "it must name a layer")
    count = chosen % (total + 1)
    return replace(encoder, layer_count=count), tuple(f"{encoder.prefix}.{index}." for index in range(count, total))


def _linear(name: str, rows: int, columns: int, biased: bool = True, activation: int = IDENTITY) -> LinearStep:
    return LinearStep(LinearSpec(((name, rows),), columns, biased), activation)


def _activation(config: Fields, name: str) -> int:
    return activation_named(str(config.get(name, "gelu")))


def _theta(config: Fields, default: float) -> float:
    rope = config.nested("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    return rope.number("rope_theta", config.number("rope_theta", default))


def _side(config: Fields, name: str, default: int) -> int:
    """A square's side, which may be given twice."""
    value = config.get(name, default)
    is_pair = isinstance(value, list) and len(value) == 2 and value[0] == value[1]
    return config.with_values(**{name: value[0] if is_pair else value}).count(name)
