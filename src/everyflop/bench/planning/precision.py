"""What a number format costs: bits a weight, and which tensor cores multiply it."""

from dataclasses import dataclass, field, replace
from typing import Any

from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import Datasheet
from everyflop.models.cache_types import NVFP4_BYTES
from everyflop.models.fields import Fields
from everyflop.models.gguf.types import gguf_matrices
from everyflop.models.quantized.config import read_patterns
from everyflop.models.quantized.formats import Quantization, matches
from everyflop.models.spec import ModelSpec


@dataclass(frozen=True)
class Precision:
    """`bits` includes the scales. Embeddings and the head stay in 16 bits, as do routers and what is `skipped`.

    With `targets`, a module has the format of the first pattern that names it, and otherwise 16 bits.
    """

    name: str
    bits: float
    gemm_bits: int = 16
    skipped: tuple[str, ...] = ()
    targets: tuple[tuple[str, "Precision"], ...] = ()

    def bits_of(self, module: str) -> float:
        if any(matches(pattern, module) for pattern in self.skipped):
            return 16
        if not self.targets:
            return self.bits
        return next((own.bits for pattern, own in self.targets if matches(pattern, module)), 16)

    @property
    def head_bits(self) -> float:
        """Only a checkpoint that names the head has quantised it."""
        return self.bits_of("lm_head") if any("lm_head" in pattern for pattern, _ in self.targets) else 16

    def table_bits(self, module: str) -> float:
        return 16

    def tflops(self, gpu: Datasheet) -> float:
        """A card without the format multiplies in 16 bits. Of several formats, the fastest bounds them all."""
        if self.targets:
            return max(own.tflops(gpu) for _, own in self.targets)
        if self.name == "int8" and self.gemm_bits == 8:
            return 2 * gpu.bf16_tflops if gpu.fp8_tflops is None else gpu.fp8_tflops
        return {8: gpu.fp8_tflops, 4: gpu.fp4_tflops}.get(self.gemm_bits) or gpu.bf16_tflops


@dataclass(frozen=True)
class GgufPrecision(Precision):
    """`modules` has the bits of each matrix that stays quantised. Of experts it has a layer's first."""

    modules: dict[str, float] = field(default_factory=dict, compare=False)

    def bits_of(self, module: str) -> float:
        return self.modules.get(module, 16)

    @property
    def head_bits(self) -> float:
        return self.bits_of("lm_head")

    def table_bits(self, module: str) -> float:
        return self.bits_of(module)


def gguf_precision(spec: ModelSpec, types: Quantization) -> Precision:
    modules = {
        module: 8 * format_.loaded_bytes(rows, linear_spec.columns) / (rows * linear_spec.columns)
        for _, linear_spec in gguf_matrices(spec)
        for module, rows in linear_spec.parts
        if (format_ := types.format_of(module))
    }
    return GgufPrecision(types.schemes, min(modules.values()), modules=modules) if modules else _BF16


_W4A16 = Precision("w4a16", 4 + 16 / 128)
_BF16 = Precision("bf16", 16)
_NVFP4 = Precision("nvfp4", 4 + 8 / 16, 4)
PRECISIONS = {
    **dict.fromkeys(("bf16", "none", "fp16", "bfloat16", "float16"), _BF16),
    "fp8": Precision("fp8", 8, 8),
    "int8": Precision("int8", 8, 8),
    **dict.fromkeys(("w4a16", "int4", "awq", "gptq", "awq_marlin", "gptq_marlin"), _W4A16),
    "w4a8": Precision("w4a8", _W4A16.bits, 8),
    **dict.fromkeys(("nvfp4", "fp4", "modelopt_fp4"), _NVFP4),
    "mxfp4": Precision("mxfp4", 4 + 8 / 32, 4),
}
# Values of vLLM's --quantization that name a checkpoint's layout, and leave the format to its config.
_FROM_CHECKPOINT = ("auto", "modelopt", "compressed-tensors")


def choose_precision(name: str | None, checkpoint: Fields) -> Precision:
    """`name` if there is one, or else what the checkpoint's quantisation settings say."""
    if name is None or name.lower() in _FROM_CHECKPOINT:
        return _from_checkpoint(checkpoint) if checkpoint.values else _BF16
    if name.lower() not in PRECISIONS:
        raise InputError(f"quantization must be one of {', '.join(PRECISIONS)}, not {name!r}.")
    return replace(PRECISIONS[name.lower()], skipped=_skipped(checkpoint))


def kv_element_bytes(name: str | None, checkpoint: Fields) -> float:
    """As in our engine, auto is 16 bits. None is for a server that did not say, and may follow the checkpoint."""
    if name is None:
        return 1 if checkpoint.get("kv_cache_scheme") or checkpoint.get("kv_cache_quant_algo") else 2
    if name == "auto" or PRECISIONS.get(name.lower()) is _BF16:
        return 2
    if name.lower().startswith("fp8"):
        return 1
    if name.lower() == "nvfp4":
        return NVFP4_BYTES
    raise InputError(f"kv_cache_dtype must be auto, bf16, fp8 or nvfp4, not {name!r}.")


def _skipped(settings: Fields) -> tuple[str, ...]:
    return read_patterns(settings, "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


def _from_checkpoint(settings: Fields) -> Precision:
    method = str(settings.get("quant_algo", settings.get("quant_method"))).lower()
    if method in ("gptq", "awq"):
        precision = _weights_only(settings.count("bits", 4), settings.get("group_size", 128))
    elif method in ("compressed-tensors", "mixed_precision") and (groups := settings.nested("config_groups")).values:
        precision = _by_group([groups.nested(name) for name in groups.values])
    elif method in PRECISIONS or method.startswith("fp8"):
        precision = PRECISIONS.get(method, PRECISIONS["fp8"])
    else:
        raise InputError(f"The size of a checkpoint quantised by {method!r} is not known. Give --quantization.")
    return replace(precision, skipped=_skipped(settings))


def _weights_only(bits: int, group_size: Any) -> Precision:
    return Precision(f"w{bits}a16", bits + (16 / group_size if isinstance(group_size, int) and group_size > 0 else 0))


def _by_group(groups: list[Fields]) -> Precision:
    formats = [_compressed_tensors(group) for group in groups]
    targets = [
        ("*" if target == "Linear" else target, own)
        for group, own in zip(groups, formats, strict=True)
        for target in read_patterns(group, "targets") or ("*",)
    ]
    # An exact name wins over a regular expression, and that over the class.
    targets.sort(key=lambda target: (target[0] == "*", target[0].startswith("re:")))
    return replace(formats[0], name="+".join(dict.fromkeys(own.name for own in formats)), targets=tuple(targets))


def _compressed_tensors(group: Fields) -> Precision:
    weights = group.nested("weights")
    bits, floating = weights.count("num_bits"), weights.get("type") == "float"
    if bits == 4 and floating:
        precision = PRECISIONS["mxfp4" if weights.get("group_size") == 32 else "nvfp4"]
    elif bits == 8:
        precision = PRECISIONS["fp8" if floating else "int8"]
    else:
        precision = _weights_only(bits, weights.get("group_size"))
        if group.nested("input_activations").get("num_bits") == 8:
            precision = replace(precision, name=f"w{bits}a8", gemm_bits=8)
    return precision if group.get("input_activations") else replace(precision, gemm_bits=16)
