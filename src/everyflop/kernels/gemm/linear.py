"""A linear layer with its neighbours folded in, and the choice of the kernel that computes it."""

import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.activation import activate, activate_reference
from everyflop.kernels.elementwise.bias import add_bias
from everyflop.kernels.elementwise.norm import (
    Norm,
    quantize_rows,
    quantize_rows_reference,
    rms_norm,
    rms_norm_reference,
)
from everyflop.kernels.gemm import block_scaled
from everyflop.kernels.gemm import persistent_gemm as persistent
from everyflop.kernels.gemm import resident_gemv as resident
from everyflop.kernels.gemm import stream_gemm as streamed
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gemv import gemv
from everyflop.kernels.gemm.hopper_gemm import layer_gemm, wins
from everyflop.kernels.gemm.packed_gemm import packed_gemm, unpack
from everyflop.kernels.gemm.packed_gemv import packed_gemv
from everyflop.kernels.gemm.packing import Packed, unpack_reference
from everyflop.kernels.gemm.tiled_gemm import narrow_tile, tiled_gemm
from everyflop.kernels.gemm.unpacking import WEIGHT_ONLY_FP8
from everyflop.kernels.runtime.launch import kernel_chip

MAX_TILED_TOKENS = 32
MAX_ROUTER_ROWS = 512
MAX_PACKED_TOKENS = 64
MAX_PACKED_TOKENS_ON_HOPPER = 256


def write_reference(result: Tensor, epilogue: Epilogue) -> None:
    if epilogue.bias is not None:
        result = result + epilogue.bias
    if epilogue.gated:
        result = activate_reference(result, epilogue.gated)
    if epilogue.accumulate:
        epilogue.out.add_(result)
    else:
        epilogue.out.copy_(result)


def dense_linear_reference(x: Tensor, weight: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
    x = rms_norm_reference(x, norm) if norm else x
    if len(x) > 16:
        return write_reference(x @ weight.T, epilogue)
    # A CPU's BLAS streams the weights fastest as the left operand, and may give a lone column only one thread.
    columns = (x.repeat(2, 1) if len(x) == 1 else x).T
    write_reference((weight @ columns).T[: len(x)], epilogue)


def dense_linear(x: Tensor, weight: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
    """`epilogue(norm(x) @ weight.T)` for `x` [tokens, k] and `weight` [n, k] of the same type."""
    chip = kernel_chip(x, "gemm")
    if chip is None:
        return dense_linear_reference(x, weight, norm, epilogue)
    if len(x) == 1 and resident.suits(chip, x, weight, norm, epilogue):
        return resident.resident_gemv(chip, x, weight, norm, epilogue)
    if len(x) == 1:
        return gemv(chip, x, weight, None, norm, epilogue)
    if streamed.suits(chip, x, weight, epilogue):
        return streamed.stream_gemm(chip, x, weight, norm, epilogue)
    if norm:
        x = rms_norm(x, norm)
    # Our kernels keep a gated GEMM at every size: fusing the activation gains more than cuBLAS's tiles do.
    if len(x) <= MAX_TILED_TOKENS * (2 if epilogue.gated else 1):
        tiled_gemm(chip, x, None, weight, None, epilogue)
    elif wins(chip, len(x), weight, epilogue):
        layer_gemm(chip, x, None, weight, None, epilogue)
    elif (epilogue.gated or _is_large_with_two_addends(chip, epilogue)) and persistent.fits(chip, weight, epilogue):
        persistent.persistent_gemm(chip, x, None, weight, None, epilogue)
    elif epilogue.bias is not None and epilogue.out.dtype != x.dtype and len(weight) <= MAX_ROUTER_ROWS:
        # With a bias, cuBLAS would round a router's logits to 16 bits.
        tiled_gemm(chip, x, None, weight, None, epilogue, narrow_tile(chip, len(x), *weight.shape))
    else:
        cublas_gemm(x, weight, epilogue)


def _is_large_with_two_addends(chip: Chip, epilogue: Epilogue) -> bool:
    """cuBLAS adds a bias or the residual, and the other takes a pass of its own."""
    return epilogue.accumulate and epilogue.bias is not None and epilogue.out.numel() >= chip.sm_count * 256 * 256


def cublas_gemm(x: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    out, bias, gated, accumulate = epilogue
    if gated:
        activate(torch.nn.functional.linear(x, weight, bias), out, gated)
    elif accumulate:
        out.addmm_(x, weight.T)
        if bias is not None:
            add_bias(out, bias)
    elif out.dtype != x.dtype:
        if x.is_cuda and bias is None:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
        else:
            out.copy_(torch.nn.functional.linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def scaled_linear_reference(x: Tensor, weight: Tensor, scale: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
    x, group = rms_norm_reference(x, norm) if norm else x, weight.shape[1] // len(scale)
    if weight.dtype == WEIGHT_ONLY_FP8:
        inputs, weight = x.float(), weight.view(torch.float8_e4m3fn)
    else:
        values, x_scale = quantize_rows_reference(x, weight.dtype, group)
        inputs = values.float() * x_scale.repeat_interleave(group, 1)
    write_reference(inputs @ (weight.float() * scale.T.repeat_interleave(group, 1)).T, epilogue)


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    norm: Norm | None,
    epilogue: Epilogue,
    mxfp8: bool = False,
    in_blocks: bool = False,
) -> None:
    """The same for an FP8 or INT8 `weight` with float32 `scale` [groups, n]. `x` is quantised in the same groups.

    With a `WEIGHT_ONLY_FP8` weight, `x` is not quantised. `in_blocks` says that the scales are those of 128 x 128
    blocks, as `block_forms` finds.
    """
    chip = kernel_chip(x, "gemm")
    if chip is None:
        return scaled_linear_reference(x, weight, scale, norm, epilogue)
    weight_only = weight.dtype == WEIGHT_ONLY_FP8
    if mxfp8 and not weight_only and block_scaled.suits(chip, len(x)):
        return block_scaled.mxfp8_gemm(chip, x, weight, scale, norm, epilogue)
    group = weight.shape[1] // len(scale) if len(scale) > 1 else None
    if len(x) == 1 and group is None:
        return gemv(chip, x, weight, scale, norm, epilogue)
    if weight_only:
        return tiled_gemm(chip, rms_norm(x, norm) if norm else x, None, weight, scale, epilogue)
    values, x_scale = quantize_rows(x, weight.dtype, norm, group)
    if (group is None or in_blocks) and wins(chip, len(x), weight, epilogue, in_blocks):
        layer_gemm(chip, values, x_scale, weight, scale, epilogue)
    elif group is None and _is_large(chip, x, weight, epilogue):
        persistent.persistent_gemm(chip, values, x_scale, weight, scale, epilogue)
    else:
        tiled_gemm(chip, values, x_scale, weight, scale, epilogue)


def _is_large(chip: Chip, x: Tensor, weight: Tensor, epilogue: Epilogue) -> bool:
    fills_chip = len(x) * len(weight) >= chip.sm_count * 128 * 96
    return len(x) > 64 and fills_chip and persistent.fits(chip, weight, epilogue)


def packed_linear(x: Tensor, packed: Packed, norm: Norm | None, epilogue: Epilogue, nvfp4_inputs: bool = False) -> None:
    """The same for a 4-bit matrix. `x` is quantised only with `nvfp4_inputs`, and only on sm_120."""
    chip = kernel_chip(x, "gemm")
    if chip is None:
        dense_linear_reference(x, unpack_reference(packed).to(x.dtype), norm, epilogue)
    elif len(x) == 1:
        packed_gemv(chip, x, packed, norm, epilogue)
    elif streamed.suits(chip, x, packed, epilogue):
        streamed.stream_gemm(chip, x, packed, norm, epilogue)
    elif nvfp4_inputs and block_scaled.suits(chip, len(x)):
        block_scaled.nvfp4_gemm(chip, x, packed, norm, epilogue)
    elif len(x) <= (MAX_PACKED_TOKENS_ON_HOPPER if chip.has_wgmma else MAX_PACKED_TOKENS):
        packed_gemm(chip, rms_norm(x, norm) if norm else x, packed, epilogue)
    else:
        matrix = x.new_empty(packed.shape)
        unpack(packed, matrix)
        dense_linear(x, matrix, norm, epilogue)
