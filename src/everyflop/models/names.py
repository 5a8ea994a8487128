"""A multimodal checkpoint keeps its parts under a prefix. Here tensors go by their names without it. No torch."""

_TOWERS = (
    *("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector", "mlp1"),
    *("embed_vision", "audio_tower", "embed_audio"),
)
OTHER_MODALITIES = tuple(f"{tower}." for tower in _TOWERS)
# Pairs of the stored prefix and the plain one.
_WRAPPED = (
    *((stored, "model.") for stored in ("model.language_model.", "language_model.model.", "model.text_model.")),
    *((f"{parent}vision_tower.vision_model.", "vision_tower.") for parent in ("", "model.")),
    *((f"model.{tower}", tower) for tower in OTHER_MODALITIES),
    ("language_model.", ""),
)


def plain_name(name: str) -> str:
    return next((plain + name.removeprefix(stored) for stored, plain in _WRAPPED if name.startswith(stored)), name)


def spellings(name: str) -> list[str]:
    """What a config's patterns may call the module with this plain name."""
    return [name, *(stored + name.removeprefix(plain) for stored, plain in _WRAPPED[:-1] if name.startswith(plain))]
