"""Cases for the library's Hopper GEMMs with the engine's epilogues, at sizes that are ragged for their tiles."""

from typing import Any

import torch
from torch import Tensor

from everyflop.core.gates import SILU, UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.hopper_gemm import FP8_WIDTHS, SCALE_BLOCK, Band, layer_gemm
from everyflop.kernels.gemm.linear import write_reference
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import FP8_SUMS, ROUNDING, Case, Draw

M, N, K = 259, 592, 256


def layer_gemm_case(kind: str, gated: bool, dtype: torch.dtype = torch.bfloat16) -> Case:
    """Either SwiGLU or the residual add. `kind` is 16-bit, fp8 or fp8 blocks."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        out = draw.among_nans(M, N // (1 + gated), dtype=dtype)
        epilogue = Epilogue(out, gated=SILU if gated else UNGATED, accumulate=not gated)
        x, weight = draw.normal(M, K, dtype=dtype), draw.normal(N, K, dtype=dtype)
        if kind == "16-bit":
            return x, None, weight / 16, None, epilogue
        groups, rows = K // SCALE_BLOCK if "blocks" in kind else 1, torch.arange(N, device=draw.device)
        if groups > 1:
            rows = rows // (2 * SCALE_BLOCK) * 2 + rows % 2 if gated else rows // SCALE_BLOCK
        x, weight = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
        return x, draw.scales(M, groups), weight, draw.scales(groups, N)[:, rows] / 16, epilogue

    def run(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, epilogue: Epilogue) -> Tensor:
        chip = kernel_chip(x)
        assert chip is not None
        wide, middle, narrow = FP8_WIDTHS
        rest = (Band(narrow, N - 256),) if gated else (Band(middle, 208), Band(narrow, N - 256 - 208))
        layer_gemm(chip, x, x_scale, weight, scale, epilogue, (Band(wide, 256), *rest))
        return epilogue.out

    def reference(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, epilogue: Epilogue) -> Tensor:
        x, weight, epilogue = x.double(), weight.double(), epilogue._replace(out=epilogue.out.double())
        if kind != "16-bit":
            x = x * x_scale.repeat_interleave(K // len(scale), 1)
            weight = weight * scale.T.repeat_interleave(K // len(scale), 1)
        write_reference(x @ weight.T, epilogue)
        return epilogue.out

    name = f"layer_gemm {kind} {'gated' if gated else 'residual'} {str(dtype).removeprefix('torch.')}"
    return Case(name, inputs, run, reference, 3 * ROUNDING[dtype] + FP8_SUMS / 4 * ("fp8" in kind))


def layer_gemm_cases(chip: Chip) -> list[Case]:
    cases = [layer_gemm_case(kind, gated) for kind in ("16-bit", "fp8", "fp8 blocks") for gated in (True, False)]
    return [*cases, layer_gemm_case("16-bit", False, torch.float16)] if chip.has_wgmma else []
