"""A checkpoint's quantisation settings to a Quantization. What cannot be run is refused by name. No torch."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from everyflop.models.fields import Fields
from everyflop.models.quantized.formats import MX_GROUP, NVFP4_GROUP, Format, Layout, Quantization

# Older writers keep the settings beside config.json, and the file's name tells the method.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_MODELOPT_FORMATS = {
    "FP8": Format("fp8", "modelopt", block_rows=None),
    "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8", "modelopt"),
    "FP8_PB_WO": Format("fp8", "modelopt", 128, 128, weight_only=True),
    "MXFP8": Format("fp8", "modelopt", MX_GROUP, microscaled=True),
    "NVFP4": Format("fp4", "modelopt", NVFP4_GROUP, nvfp4_inputs=True),
    "W4A16_NVFP4": Format("fp4", "modelopt", NVFP4_GROUP),
}


def read_quantization(settings: Fields, default_method: str | None = None) -> Quantization:
    if settings.get("quant_algo") or settings.get("quantization"):
        default_method = "modelopt"
    return _READERS[_word(settings, "quant_method", tuple(_READERS), default_method)](settings)


def _compressed_tensors(settings: Fields) -> Quantization:
    if settings.get("transform_config"):
        settings.refuse("transform_config", "rotated weights are not supported")
    settings.nested("sparsity_config").choice("format", ("dense",), "dense")
    _check_cache_scheme(settings)
    groups = settings.nested("config_groups")
    rules: list[tuple[str, Format]] = []
    for group in (groups.nested(name) for name in groups.values):
        if group.get("output_activations"):
            group.refuse("output_activations", "quantised outputs are not supported")
        if group.get("weights") is None:
            continue
        format_ = _compressed_tensors_format(group.nested("weights"))
        if format_.bits == 8 and group.get("input_activations") is None:
            if format_.kind == "int8":
                group.refuse("input_activations", "INT8 weights are supported only with INT8 activations (W8A8)")
            format_ = replace(format_, weight_only=True)
        if format_.is_nvfp4:
            format_ = replace(format_, nvfp4_inputs=group.nested("input_activations").get("num_bits") == 4)
        inputs = group.nested("input_activations")
        if format_.kind == "int4" and format_.symmetric and inputs.get("num_bits") == 8:
            format_ = replace(format_, fp8_inputs=str(inputs.get("type")).lower() == "float")
        stored_as = group if group.get("format") else settings
        stored_as.choice("format", _storage_names(format_))
        rules += [("*" if target == "Linear" else target, format_) for target in read_patterns(group, "targets")]
    # An exact name wins over a regular expression, and that over the class.
    rules.sort(key=lambda rule: (rule[0] == "*", rule[0].startswith("re:"), rule[0]))
    return Quantization("compressed-tensors", tuple(rules), read_patterns(settings, "ignore"))


def _compressed_tensors_format(weights: Fields) -> Format:
    bits, floating = weights.choice("num_bits", (4, 8), 8), _word(weights, "type", ("int", "float"), "int") == "float"
    if bits == 4 and not floating:
        format_ = Format("int4", symmetric=weights.flag("symmetric", True))
    else:
        weights.choice("symmetric", (True,), True)
        format_ = Format("fp4" if bits == 4 else "fp8" if floating else "int8")
    if format_.kind == "fp4":
        group = weights.choice("group_size", (NVFP4_GROUP, MX_GROUP))
        return replace(format_, group=int(group), microscaled=group == MX_GROUP)
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = _word(weights, "strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "block":
        rows, group = _block(weights, "block_structure")
        return replace(format_, block_rows=rows, group=group)
    if strategy == "group":
        microscaled = format_.kind == "fp8" and str(weights.get("scale_dtype")).endswith("uint8")
        return replace(format_, group=weights.count("group_size"), microscaled=microscaled)
    return replace(format_, block_rows=None if strategy == "tensor" else 1)


def _storage_names(format_: Format) -> tuple[str, ...]:
    if format_.kind == "fp4":
        return ("mxfp4-pack-quantized" if format_.microscaled else "nvfp4-pack-quantized", "mixed-precision")
    if format_.kind == "int4":
        return "pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"
    return "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision"


def _modelopt(settings: Fields) -> Quantization:
    if settings.get("quantization"):
        settings = settings.nested("quantization")
    _word(settings, "kv_cache_quant_algo", ("FP8", "none"), "none")
    _check_cache_scheme(settings)
    algorithm = _word(settings, "quant_algo", (*_MODELOPT_FORMATS, "MIXED_PRECISION"))
    sources = {"*": settings}
    if algorithm == "MIXED_PRECISION":
        layers = settings.nested("quantized_layers")
        sources = {name: layers.nested(name) for name in layers.values}
    rules = []
    for pattern, source in sources.items():
        format_ = _MODELOPT_FORMATS[_word(source, "quant_algo", tuple(_MODELOPT_FORMATS))]
        if format_.is_nvfp4:
            source.choice("group_size", (NVFP4_GROUP,), NVFP4_GROUP)
        rules.append((pattern, format_))
    skipped = read_patterns(settings, "exclude_modules", "ignore")
    return Quantization("modelopt", tuple(rules), skipped)


def _fp8(settings: Fields) -> Quantization:
    _word(settings, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    _word(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
    format_ = Format("fp8", "fp8", block_rows=None)
    if settings.get("weight_block_size") is not None:
        rows, group = _block(settings, "weight_block_size")
        format_ = Format("fp8", "fp8", group, rows)
    return Quantization("fp8", (("*", format_),), read_patterns(settings, "modules_to_not_convert", "ignored_layers"))


def _mxfp8(settings: Fields) -> Quantization:
    format_ = Format("fp8", "fp8", MX_GROUP, microscaled=True)
    return Quantization("mxfp8", (("*", format_),), read_patterns(settings, "modules_to_not_convert", "ignored_layers"))


def _mxfp4(settings: Fields) -> Quantization:
    format_ = Format("fp4", "mxfp4", MX_GROUP, microscaled=True)
    return Quantization("mxfp4", (("*", format_),), read_patterns(settings, "modules_to_not_convert"))


def _gptq(settings: Fields) -> Quantization:
    settings.choice("is_marlin_format", (False,), False)
    settings.choice("pack_dtype", ("int32",), "int32")
    name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    layout: Layout = _word(settings, name, ("gptq", "gptq_v2"), "gptq")

    def format_of(source: Fields) -> Format:
        source.choice("bits", (4,))
        return Format("int4", layout, _group(source, "group_size"), symmetric=source.flag("sym", True))

    # `dynamic` maps a regular expression to overrides; one that starts with "-:" leaves its modules unquantised.
    dynamic, rules, skipped = settings.nested("dynamic"), [], []
    for key in dynamic.values:
        pattern = _checked_pattern(settings, "dynamic", "re:" + key.removeprefix("-:").removeprefix("+:"))
        if key.startswith("-:"):
            skipped.append(pattern)
        else:
            overrides = dynamic.nested(key)
            rules.append((pattern, format_of(Fields(settings.values | overrides.values, overrides.prefix))))
    return Quantization("gptq", (*rules, ("*", format_of(settings))), tuple(skipped))


def _awq(settings: Fields) -> Quantization:
    settings.choice("w_bit" if settings.get("w_bit") else "bits", (4,))
    settings.choice("zero_point", (True,), True)
    _word(settings, "version" if settings.get("version") else "format", ("gemm",), "gemm")
    group = _group(settings, "q_group_size" if settings.get("q_group_size") else "group_size")
    format_ = Format("int4", "awq", group, symmetric=False)
    return Quantization("awq", (("*", format_),), read_patterns(settings, "modules_to_not_convert"))


def _check_cache_scheme(settings: Fields) -> None:
    if settings.get("kv_cache_scheme") not in (None, "FP8"):
        scheme = settings.nested("kv_cache_scheme")
        scheme.choice("num_bits", (8,), 8)
        _word(scheme, "type", ("float",))


def _word(settings: Fields, name: str, choices: tuple[str, ...], default: str | None = None) -> Any:
    """One of `choices`, in whatever case it was written."""
    given = str(settings.get(name, default)).lower()
    found = next((choice for choice in choices if choice.lower() == given), None)
    return found or settings.refuse(name, f"supported: {', '.join(choices)}")


def _group(settings: Fields, name: str) -> int | None:
    return None if settings.get(name) == -1 else settings.count(name)


def _block(settings: Fields, name: str) -> tuple[int, int]:
    sides = settings.items(name, 2)
    if not all(type(side) is int and 0 < side < 2**31 for side in sides):
        settings.refuse(name, "it must hold two positive whole numbers")
    return sides[0], sides[1]


def read_patterns(settings: Fields, *names: str) -> tuple[str, ...]:
    found: list[str] = []
    for name in names:
        patterns = settings.get(name, [])
        if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
            settings.refuse(name, "it must be a list of module names")
        found += [_checked_pattern(settings, name, pattern) for pattern in patterns]
    return tuple(found)


def _checked_pattern(settings: Fields, name: str, pattern: str) -> str:
    if pattern.startswith("re:"):
        try:
            re.compile(pattern.removeprefix("re:"))
        except (re.error, RecursionError, OverflowError):
            settings.refuse(name, f"{pattern!r:.80} is not a valid regular expression")
    return pattern


_READERS: dict[str, Callable[[Fields], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
}
