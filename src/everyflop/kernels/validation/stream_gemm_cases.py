"""Cases for the GEMM of a few tokens, in each weight format and with each epilogue."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.kernels.elementwise.norm import Norm, rms_norm_reference
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.linear import write_reference
from everyflop.kernels.gemm.packing import Packed, pack, unpack_reference
from everyflop.kernels.gemm.stream_gemm import stream_gemm
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import ROUNDING, Case, Draw

# The warps do not share these columns evenly.
N, K = 96, 64 * 42


def draw_weight(draw: Draw, kind: str, dtype: torch.dtype) -> Tensor | Packed:
    if kind == "plain":
        return draw.normal(N, K, dtype=dtype) * K**-0.5
    return pack(*draw_codes(draw, kind, dtype, N, K))


def draw_codes(draw: Draw, kind: str, dtype: torch.dtype, n: int, k: int) -> tuple[Any, ...]:
    """The arguments of `pack`."""
    codes, size = (draw.normal(n, k) * 4 + 8).clamp(0, 15).to(torch.uint8), k**-0.5 / 4
    if kind == "nvfp4":
        # Some of these scales are subnormal.
        scale = (draw.normal(n, k // 16, dtype=torch.float32) * 3).exp2().clamp(max=448).to(torch.float8_e4m3fn)
        return codes, True, scale, None, draw.scales(n) * size / 16
    if kind == "mxfp4":
        return codes, True, (draw.normal(n, k // 32) + 120).to(torch.uint8), None, None
    group = {"int4": 128, "int4 by 64": 64, "int4 with zeros": 32}[kind]
    zeros = codes[:, ::group].flip(0) if kind == "int4 with zeros" else None
    return codes, False, (draw.scales(n, k // group) * size).to(dtype), zeros, None


def stream_case(kind: str, tokens: int, gate: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    """With a gate, also a bias and in BF16 the norm. With none, the residual add."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        norm = Norm(draw.scales(K).to(dtype), 1e-5) if gate and dtype == torch.bfloat16 else None
        bias = draw.normal(N, dtype=dtype) if gate else None
        epilogue = Epilogue(draw.normal(tokens, N // 2 if gate else N, dtype=dtype), bias, gate, not gate)
        x = draw.normal(tokens, K, dtype=dtype) * draw.scales(tokens, 1).to(dtype)
        return x, draw_weight(draw, kind, dtype), norm, epilogue

    def run(*args: Any) -> Tensor:
        chip = kernel_chip(args[0])
        assert chip is not None
        stream_gemm(chip, *args)
        return args[-1].out

    def reference(x: Tensor, weight: Tensor | Packed, norm: Norm | None, epilogue: Epilogue) -> Tensor:
        x = rms_norm_reference(x.float(), norm) if norm else x
        matrix = unpack_reference(weight) if isinstance(weight, Packed) else weight
        epilogue = epilogue._replace(out=epilogue.out.double())
        write_reference(x.double() @ matrix.double().T, epilogue)
        return epilogue.out

    name = f"stream_gemm {kind} {str(dtype).removeprefix('torch.')} {tokens} tokens {'gated' if gate else 'residual'}"
    return Case(name, inputs, run, reference, 6 * ROUNDING[dtype])


def stream_cases() -> list[Case]:
    return [
        stream_case("plain", 5, SILU),
        stream_case("plain", 16, UNGATED),
        stream_case("int4", 1, SILU),
        stream_case("int4 with zeros", 11, UNGATED),
        stream_case("nvfp4", 9, GELU),
        stream_case("mxfp4", 8, UNGATED),
        stream_case("plain", 3, UNGATED, torch.float16),
        stream_case("int4 with zeros", 12, SILU, torch.float16),
    ]
