"""What a model asks of the kernels, in the words that choose their checks. No torch."""

from everyflop.core.config import EngineConfig
from everyflop.models.layer_specs import LatentSpec
from everyflop.models.quantized.formats import Format, Quantization
from everyflop.models.spec import ModelSpec

# A microscaled format also runs on the kernels of the plainer one.
_KERNELS_OF_SCHEME = {"w4a16": ("int4",), "w4a8": ("int4",), "mxfp4": ("mxfp4", "nvfp4"), "mxfp8": ("mxfp8", "fp8")}


def kernel_uses(config: EngineConfig, spec: ModelSpec, quantization: Quantization | None, has_fp8: bool) -> set[str]:
    formats = {format_ for _, format_ in quantization.rules} if quantization else set()
    formats |= {Format("fp8")} if config.lm_head_dtype == "fp8" else set()
    uses = {word for format_ in formats for word in _KERNELS_OF_SCHEME.get(format_.scheme, (format_.scheme,))}
    others = {
        "weight-only": any(format_.kind == "fp8" and (format_.weight_only or not has_fp8) for format_ in formats),
        "fp8": config.kv_cache_dtype.startswith("fp8"),
        "nvfp4 cache": config.kv_cache_dtype == "nvfp4",
        "experts": any(layer.experts for layer in spec.layers),
        "recurrent": any(layer.mixer.recurrent for layer in spec.layers),
        "latent": any(isinstance(layer.mixer, LatentSpec) for layer in spec.layers),
        "gguf": any(format_.block_type for format_ in formats),
        "adapters": config.enable_lora,
    }
    return uses | {word for word, is_used in others.items() if is_used}
