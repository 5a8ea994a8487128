"""A multimodal checkpoint keeps its text model under a prefix. Here tensors go by their names without it. No torch."""

# Pairs of the stored prefix and the plain one.
_WRAPPED = (("model.language_model.", "model."), ("language_model.model.", "model."), ("language_model.", ""))
_TOWERS = ("visual", "vision_tower", "multi_modal_projector", "embed_vision", "audio_tower", "embed_audio")
OTHER_MODALITIES = tuple(f"{parent}{tower}." for parent in ("", "model.") for tower in _TOWERS)


def plain_name(name: str) -> str:
    return next((plain + name.removeprefix(stored) for stored, plain in _WRAPPED if name.startswith(stored)), name)


def spellings(name: str) -> list[str]:
    """What a config's patterns may call the module with this plain name."""
    return [name, *(stored + name.removeprefix(plain) for stored, plain in _WRAPPED[:2] if name.startswith(plain))]
