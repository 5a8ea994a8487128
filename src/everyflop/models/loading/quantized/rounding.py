"""Rounds a matrix to the nearest values of a format, with symmetric scales set by each group's largest value."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from everyflop.kernels.gemm.gguf_blocks import random_blocks
from everyflop.models.loading.quantized.blocks import BlockMatrix
from everyflop.models.loading.quantized.matrix import (
    EXPONENT_BIAS,
    FP4_MAGNITUDES,
    SYMMETRIC_ZERO,
    Matrix,
    group_scales,
)
from everyflop.models.quantized.formats import Format, Kind

# INT4 runs from -8 to 7, so half a step past 7 uses all sixteen codes.
LARGEST = {"fp8": 448.0, "int8": 127.0, "int4": 7.5, "fp4": FP4_MAGNITUDES[-1]}
FP8_SCALES_TRIED = 16


def round_to_nearest(values: Tensor, format_: Format, scale_dtype: torch.dtype) -> Matrix:
    """`scale_dtype` is for formats that leave it open. Values are rounded against the scales as they are stored."""
    if kind := format_.block_type:
        # Only dummy weights come here, and any others serve as well.
        generator = torch.Generator(values.device).manual_seed(int(values[0, :8].float().sum().view(torch.int32)))
        return BlockMatrix(
            "blocks", random_blocks(kind, len(values), values.shape[1], values.device, generator), block_type=kind
        )
    groups = values.float().unflatten(1, (-1, format_.group or values.shape[1]))
    scale, row_scale = _choose_scales(groups.abs().amax(2), format_, scale_dtype)
    if format_.kind == "fp8" and not format_.microscaled:
        scale = _best_fp8_scales(groups, scale)
    codes = nearest_codes((groups / group_scales(scale, row_scale)[..., None]).flatten(1), format_.kind)
    return Matrix(
        format_.kind,
        codes,
        scale,
        row_scale=row_scale,
        nvfp4_inputs=format_.nvfp4_inputs,
        fp8_inputs=format_.fp8_inputs,
    )


def nearest_codes(scaled: Tensor, kind: Kind) -> Tensor:
    if kind == "int4":
        return (scaled.round() + SYMMETRIC_ZERO).clamp_(0, 15).to(torch.uint8)
    if kind == "fp4":
        magnitudes = torch.bucketize(scaled.abs(), _fp4_midpoints(scaled.device), out_int32=True).to(torch.uint8)
        return magnitudes | ((scaled < 0).to(torch.uint8) << 3)
    inside = scaled.clamp(-LARGEST[kind], LARGEST[kind])
    return inside.to(torch.float8_e4m3fn) if kind == "fp8" else inside.round_().to(torch.int8)


def _choose_scales(peaks: Tensor, format_: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scale of each group, never zero, and NVFP4's second scale, which is one number for the whole matrix."""
    wanted = peaks / LARGEST[format_.kind]
    if format_.microscaled:
        # FP4 has no value between 6 and 8, so a peak of up to 7 is clipped and a larger one takes the next power.
        slack = 6 / 7 if format_.kind == "fp4" else 1.0
        return (wanted * slack).log2().ceil().add(EXPONENT_BIAS).clamp(1, 254).to(torch.uint8), None
    if format_.is_nvfp4:
        # With a power of two here, every value is exact in bfloat16, so all engines decode the same matrix.
        overall = (wanted.max().clamp(min=1e-30) / LARGEST["fp8"]).log2().ceil().exp2()
        return _nonzero((wanted / overall).clamp(max=LARGEST["fp8"]), torch.float8_e4m3fn), overall.repeat(len(peaks))
    return _nonzero(wanted, dtype), None


def _best_fp8_scales(groups: Tensor, least: Tensor) -> Tensor:
    """Of some scales from `least` to twice that, the one that gives each group the smallest squared error.

    A float's precision does not depend on its scale, but where the few large weights fall between its values does.
    """
    shares = torch.arange(FP8_SCALES_TRIED, device=least.device) / FP8_SCALES_TRIED
    candidates = (least.float()[..., None] * shares.exp2()).to(least.dtype)
    errors = []
    for scale in candidates.float().split(1, -1):
        scaled = (groups / scale).clamp_(-LARGEST["fp8"], LARGEST["fp8"])
        errors.append(scaled.sub_(scaled.to(torch.float8_e4m3fn).float()).norm(dim=-1, keepdim=True) * scale)
    return candidates.gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True)).squeeze(-1)


def _nonzero(scale: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    # A GPU may flush float32's own subnormals, but not those of the narrower ranges.
    return scale.clamp(min=max(limits.smallest_normal * limits.eps, 1e-30)).to(dtype)


@cache
def _fp4_midpoints(device: torch.device) -> Tensor:
    return torch.tensor([(low + high) / 2 for low, high in pairwise(FP4_MAGNITUDES)], device=device)
