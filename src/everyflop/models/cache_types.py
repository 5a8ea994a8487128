"""The narrow types of the KV cache: what a value takes in each, and which models can have them. No torch."""

from everyflop.core.errors import ModelError
from everyflop.models.layer_specs import AttentionSpec
from everyflop.models.spec import ModelSpec

NVFP4_BLOCK = 16
# A code of 4 bits, and a byte of scale for each block.
NVFP4_BYTES = 0.5 + 1 / NVFP4_BLOCK


def cache_element_bytes(kv_cache_dtype: str, wide_bytes: int) -> float:
    """`wide_bytes` is of the model's own type."""
    return {"auto": wide_bytes, "nvfp4": NVFP4_BYTES}.get(kv_cache_dtype, 1)


def check_nvfp4_cache(spec: ModelSpec) -> None:
    for mixer in (layer.mixer for layer in spec.layers if layer.mixer.paged):
        if not isinstance(mixer, AttentionSpec):
            cause = "its latent attention keeps one compressed vector as both key and value"
        elif mixer.head_dim % NVFP4_BLOCK:
            cause = f"its heads have {mixer.head_dim} channels, which is not a multiple of {NVFP4_BLOCK}"
        else:
            continue
        raise ModelError(f"This {spec.family} cannot have an NVFP4 KV cache: {cause}. Use --kv-cache-dtype fp8.")
