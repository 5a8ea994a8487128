"""A Matrix as compressed-tensors stores it, and the settings that say so in config.json."""

from typing import Any

import torch
from torch import Tensor

from everyflop.models.loading.quantized.matrix import Matrix
from everyflop.models.quantized.formats import Format

# The release of compressed-tensors whose layout is written.
FORMAT_VERSION = "0.21.0"

_STORAGE_NAMES = {
    "fp8": "float-quantized",
    "int8": "int-quantized",
    "w4a16": "pack-quantized",
    "w4a8": "pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}


def module_tensors(module: str, matrix: Matrix) -> dict[str, Tensor]:
    assert matrix.scale is not None
    tensors = {"weight_scale": matrix.scale}
    if matrix.kind in ("fp8", "int8"):
        tensors["weight"] = matrix.codes
    else:
        octets = (matrix.codes[:, 0::2] | matrix.codes[:, 1::2] << 4).contiguous()
        tensors["weight_packed"] = octets.view(torch.int32) if matrix.kind == "int4" else octets
    if matrix.kind == "int4":
        tensors["weight_shape"] = torch.tensor(matrix.codes.shape)
    if matrix.row_scale is not None:
        tensors["weight_global_scale"] = 1 / matrix.row_scale[:1]
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def quantization_config(format_: Format, skipped: list[str]) -> dict[str, Any]:
    number = {"num_bits": format_.bits, "type": "float" if format_.kind.startswith("fp") else "int", "symmetric": True}
    strategy = "channel" if format_.group is None else "tensor_group" if format_.is_nvfp4 else "group"
    weights = number | {"strategy": strategy, "group_size": format_.group, "dynamic": False}
    if format_.microscaled:
        weights["scale_dtype"] = "torch.uint8"
    inputs = number | {"strategy": "token", "dynamic": True} if format_.bits == 8 else None
    # Left to infer the storage, the library would take W4A8's codes for a byte each.
    own = {"format": _STORAGE_NAMES[format_.scheme]} if format_.fp8_inputs else {}
    if format_.fp8_inputs:
        inputs = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "version": FORMAT_VERSION,
        "format": _STORAGE_NAMES[format_.scheme],
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs} | own},
        "ignore": skipped,
    }
