"""Cases for Hopper's 4-bit GEMV and GEMM. The reference unpacks the same codes from another layout."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, in_lane_order, quantize_rows_reference, rms_norm_reference
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import write_reference
from everyflop.kernels.gemm.packing import pack, unpack_reference
from everyflop.kernels.gemm.striped_gemm import striped_gemm, striped_linear
from everyflop.kernels.gemm.striping import Striped, stripe, striped_form
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import ROUNDING, Case, Draw
from everyflop.kernels.validation.stream_gemm_cases import draw_codes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# No tile divides these, and the last unit is half empty.
ODD_SHAPE = 176, 128 * 10 + 64
EVEN_SHAPE = 176, 128 * 11


def striped_case(
    kind: str,
    tokens: int,
    gate: int,
    dtype: torch.dtype = BF16,
    shape: tuple[int, int] | None = None,
    wide: bool = False,
    fp8_inputs: bool = False,
) -> Case:
    """With a gate, also a bias, and the norm if it is fused. With none, the residual add. `wide` ends are float32."""
    rows, columns = shape or (EVEN_SHAPE if kind == "int4" else ODD_SHAPE)

    def inputs(draw: Draw) -> tuple[Any, ...]:
        norm = Norm(draw.scales(columns).to(FP32 if wide else dtype), 1e-5) if gate and tokens <= 4 else None
        out = draw.normal(tokens, rows // 2 if gate else rows, dtype=FP32 if wide else dtype)
        epilogue = Epilogue(out, draw.normal(rows, dtype=dtype) if gate else None, gate, not gate)
        x = draw.normal(tokens, columns, dtype=dtype) * draw.scales(tokens, 1).to(dtype)
        return x, draw_codes(draw, kind, dtype, rows, columns), norm, epilogue

    def run(x: Tensor, parts: tuple[Any, ...], norm: Norm | None, epilogue: Epilogue) -> Tensor:
        chip, weight = kernel_chip(x), striped_parts(parts, dtype)
        assert chip is not None
        if fp8_inputs:
            values, scales = quantize_rows_reference(x, torch.float8_e4m3fn)
            striped_gemm(chip, in_lane_order(values), scales, weight, epilogue)
        else:
            striped_linear(x, weight, norm, epilogue)
        return epilogue.out

    def reference(x: Tensor, parts: tuple[Any, ...], norm: Norm | None, epilogue: Epilogue) -> Tensor:
        x = rms_norm_reference(x.float(), norm) if norm else x
        if fp8_inputs:
            values, scales = quantize_rows_reference(x, torch.float8_e4m3fn)
            x = values.float() * scales
        epilogue = epilogue._replace(out=epilogue.out.double())
        write_reference(x.double() @ unpack_reference(pack(*parts)).double().T, epilogue)
        return epilogue.out

    name = f"striped_gemm {kind} {str(dtype).removeprefix('torch.')} {tokens} tokens {'gated' if gate else 'residual'}"
    return Case(name + " w4a8" * fp8_inputs, inputs, run, reference, 6 * ROUNDING[dtype])


def striped_parts(parts: tuple[Any, ...], dtype: torch.dtype) -> Striped:
    """`parts` are the arguments of `pack`."""
    codes, fp4, scale, zeros, row_scale = parts
    form = striped_form(codes, fp4, scale, zeros, dtype)
    assert form is not None
    return stripe(codes, form, scale, zeros, row_scale)


def striped_cases(chip: Chip) -> list[Case]:
    if not chip.has_wgmma:
        return []
    return [
        striped_case("int4", 1, SILU, shape=(16 * 9 * chip.sm_count, 4096 + 128)),
        striped_case("int4 with zeros", 2, SILU, FP16),
        striped_case("nvfp4", 3, GELU, wide=True),
        striped_case("mxfp4", 1, UNGATED),
        striped_case("int4", 7, UNGATED, FP16),
        striped_case("int4 with zeros", 27, SILU),
        striped_case("mxfp4", 50, UNGATED, wide=True),
        striped_case("nvfp4", 300, SILU, shape=(528, 320)),
        striped_case("int4", 150, UNGATED, fp8_inputs=True),
        striped_case("int4 by 64", 70, UNGATED, FP16, fp8_inputs=True),
    ]
