"""Cases for the product of a few tokens, in each weight format and with each epilogue."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import GELU, SILU, UNGATED
from everyflop.kernels.check_case import ROUNDING, Case, Draw
from everyflop.kernels.cuda.stream_product import stream_product
from everyflop.kernels.epilogue import Epilogue
from everyflop.kernels.launch import kernel_chip
from everyflop.kernels.linear import write_reference
from everyflop.kernels.norm import Norm, rms_norm_reference
from everyflop.kernels.packing import Packed, pack, unpack_reference

BF16 = torch.bfloat16
# The warps do not share these columns evenly.
N, K = 96, 64 * 42


def draw_weight(draw: Draw, kind: str, n: int, k: int) -> Tensor | Packed:
    if kind == "bfloat16":
        return draw.normal(n, k) * k**-0.5
    codes, size = (draw.normal(n, k) * 4 + 8).clamp(0, 15).to(torch.uint8), k**-0.5 / 4
    if kind == "nvfp4":
        # Some of these scales are subnormal.
        scale = (draw.normal(n, k // 16, dtype=torch.float32) * 3).exp2().clamp(max=448).to(torch.float8_e4m3fn)
        return pack(codes, True, scale, None, draw.scales(n) * size / 16)
    if kind == "mxfp4":
        return pack(codes, True, (draw.normal(n, k // 32) + 120).to(torch.uint8), None, None)
    group = 32 if kind == "int4 with zeros" else 128
    zeros = codes[:, ::group].flip(0) if kind == "int4 with zeros" else None
    return pack(codes, False, (draw.scales(n, k // group) * size).to(BF16), zeros, None)


def stream_case(kind: str, tokens: int, gate: int) -> Case:
    """With a gate, also the norm and a bias. With none, the residual add."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        norm, bias = (Norm(draw.scales(K).to(BF16), 1e-5), draw.normal(N)) if gate else (None, None)
        epilogue = Epilogue(draw.normal(tokens, N // 2 if gate else N), bias, gate, not gate)
        x = draw.normal(tokens, K) * draw.scales(tokens, 1).to(BF16)
        return x, draw_weight(draw, kind, N, K), norm, epilogue

    def run(*args: Any) -> Tensor:
        chip = kernel_chip(args[0])
        assert chip is not None
        stream_product(chip, *args)
        return args[-1].out

    def reference(x: Tensor, weight: Tensor | Packed, norm: Norm | None, epilogue: Epilogue) -> Tensor:
        x = rms_norm_reference(x.float(), norm) if norm else x
        matrix = unpack_reference(weight) if isinstance(weight, Packed) else weight
        epilogue = epilogue._replace(out=epilogue.out.double())
        write_reference(x.double() @ matrix.double().T, epilogue)
        return epilogue.out

    name = f"stream_product {kind} {tokens} tokens {'gated' if gate else 'residual'}"
    return Case(name, inputs, run, reference, 6 * ROUNDING[BF16])


def stream_cases() -> list[Case]:
    return [
        stream_case("bfloat16", 5, SILU),
        stream_case("bfloat16", 16, UNGATED),
        stream_case("int4", 1, SILU),
        stream_case("int4 with zeros", 11, UNGATED),
        stream_case("nvfp4", 9, GELU),
        stream_case("mxfp4", 8, UNGATED),
    ]
