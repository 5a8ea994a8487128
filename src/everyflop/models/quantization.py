"""What the `quantization` setting asks of a model, and what its weights will then take. No torch."""

from dataclasses import replace
from functools import partial

from everyflop.core.errors import InputError
from everyflop.models.linears import LinearSpec, model_linears, model_routed_linears, vocabulary_matrices
from everyflop.models.parameters import count_parameters
from everyflop.models.quantized.formats import SCHEMES, Quantization, scheme_format
from everyflop.models.spec import ModelSpec

# vLLM's names for each method. With a quantised checkpoint they only confirm what its config says.
METHOD_NAMES = {
    "compressed-tensors": ("compressed-tensors", "compressed_tensors"),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
    "fp8": ("fp8",),
    "gptq": ("gptq", "gptq_marlin"),
    "awq": ("awq", "awq_marlin"),
    "mxfp4": ("mxfp4",),
    "mxfp8": ("mxfp8",),
    "gguf": ("gguf",),
}


def choose_quantization(name: str | None, spec: ModelSpec, dummy: bool) -> Quantization | None:
    """The checkpoint's own settings, or the scheme to round its 16-bit weights to while they load."""
    methods = [alias for aliases in METHOD_NAMES.values() for alias in aliases]
    if name is not None and name not in (*SCHEMES, *methods):
        raise InputError(f"quantization must be one of {', '.join(dict.fromkeys([*SCHEMES, *methods]))}, not {name!r}.")
    own = spec.quantization
    if own is not None:
        if name not in (None, *METHOD_NAMES[own.method], *(format_.scheme for _, format_ in own.rules)):
            raise InputError(
                f"quantization is {name}, and the model is already quantised by {own.method}. Leave it out."
            )
        return own
    if name is None:
        return None
    if name not in SCHEMES:
        raise InputError(f"quantization is {name}, and the model's config names no quantisation. Leave it out.")
    if name != "fp8" and not dummy:
        raise InputError(
            f"Only fp8 is applied while loading. Run `everyflop quantize --scheme {name}`, and load its output."
        )
    return scheme_quantization(name, spec)


def scheme_quantization(scheme: str, spec: ModelSpec) -> Quantization:
    linear_specs = [*model_linears(spec), *(linear_spec for _, linear_spec in model_routed_linears(spec))]
    format_ = scheme_format(scheme, {linear_spec.columns for linear_spec in linear_specs})
    # Dummy weights stand in for published checkpoints, and those in NVFP4 round their activations too.
    return Quantization("compressed-tensors", (("*", replace(format_, nvfp4_inputs=format_.is_nvfp4)),))


def weight_bytes(spec: ModelSpec, quantization: Quantization | None, element_bytes: int) -> int:
    # Only GGUF says how these are stored before they are read.
    ends = vocabulary_matrices(spec) if quantization and quantization.method == "gguf" else []
    saved = sum(_saved(linear_spec, quantization, element_bytes) for linear_spec in ends)
    return count_parameters(spec).total * element_bytes - saved - sum(_savings(spec, quantization, element_bytes))


def movable_bytes(spec: ModelSpec, quantization: Quantization | None, element_bytes: int) -> int:
    """What may stay in host memory: the routed experts, or without any, the layers' matrices."""
    counts, (dense_saved, routed_saved) = count_parameters(spec), _savings(spec, quantization, element_bytes)
    return counts.routed * element_bytes - routed_saved or counts.dense * element_bytes - dense_saved


def _savings(spec: ModelSpec, quantization: Quantization | None, element_bytes: int) -> tuple[int, int]:
    """Outside the routed experts, and in them."""
    saved = partial(_saved, quantization=quantization, element_bytes=element_bytes)
    routed = sum(experts.count * saved(linear_spec) for experts, linear_spec in model_routed_linears(spec))
    return sum(map(saved, model_linears(spec))), routed


def _saved(linear_spec: LinearSpec, quantization: Quantization | None, element_bytes: int) -> int:
    return sum(
        rows * linear_spec.columns * element_bytes - format_.loaded_bytes(rows, linear_spec.columns)
        for module, rows in linear_spec.parts
        if quantization and quantization.is_kept_in(element_bytes) and (format_ := quantization.format_of(module))
    )
