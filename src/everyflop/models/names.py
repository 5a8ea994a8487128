"""Checkpoints keep their parts under many prefixes. Here a tensor goes by the one that Llama has. No torch."""

import re

_TOWERS = (
    *("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector", "mlp1"),
    *("embed_vision", "vision_embedder", "audio_tower", "embed_audio"),
)
OTHER_MODALITIES = tuple(f"{tower}." for tower in _TOWERS)
# Pairs of the stored prefix and the plain one.
_WRAPPED = (
    *((stored, "model.") for stored in ("model.language_model.", "language_model.model.", "model.text_model.")),
    *((f"{parent}vision_tower.vision_model.", "vision_tower.") for parent in ("", "model.")),
    *((f"model.{tower}", tower) for tower in OTHER_MODALITIES),
    ("language_model.", ""),
)
_GPT2_PARTS = {"h": "layers", "wte": "embed_tokens", "wpe": "embed_positions", "ln_f": "norm"}
_PREFIXES = (
    *_WRAPPED,
    *((f"{root}{own}.", f"model.{plain}.") for root in ("transformer.", "") for own, plain in _GPT2_PARTS.items()),
    *((f"{root}decoder.final_layer_norm.", "model.norm.") for root in ("model.", "")),
    *((f"{root}embeddings.", "model.embed_tokens.") for root in ("backbone.", "model.")),
    *((f"{root}norm_f.", "model.norm.") for root in ("backbone.", "model.")),
    *((stored, "model.") for stored in ("model.decoder.", "decoder.", "backbone.")),
)
# Where GPT-2, OPT and Nemotron-H keep their layers.
_LAYERS = ("transformer.h.", "model.decoder.layers.", "backbone.layers.")
_CONV1D = re.compile(r"model\.layers\.\d+\.(attn|mlp)\.c_(attn|proj|fc)\.weight")


def plain_name(name: str) -> str:
    return next((plain + name.removeprefix(stored) for stored, plain in _PREFIXES if name.startswith(stored)), name)


def is_transposed(name: str) -> bool:
    """GPT-2 stores its matrices with a row for each input."""
    return _CONV1D.fullmatch(name) is not None


def spellings(name: str) -> list[str]:
    """What a config's patterns may call the module with this plain name."""
    prefixes = *_WRAPPED[:-1], *((stored, "model.layers.") for stored in _LAYERS)
    return [name, *(stored + name.removeprefix(plain) for stored, plain in prefixes if name.startswith(plain))]
