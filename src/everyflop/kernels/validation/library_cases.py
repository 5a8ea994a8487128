"""Cases for the library's kernels: small, ragged, and set among NaNs."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.contiguous import attention, attention_reference
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.gemm.cuda_gemm import BLOCK_SCALED, FP8, PERSISTENT, Step, run_step
from everyflop.kernels.gemm.matmul import matmul
from everyflop.kernels.gemm.scaled_matmul import BLOCK, scaled_matmul, scaled_matmul_reference
from everyflop.kernels.ladder.steps import LADDER
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.sampling.top_k import top_k, top_k_reference
from everyflop.kernels.validation.case import ATTENTION_ROUNDINGS, FP8_SUMS, ROUNDING, Case, Draw
from everyflop.kernels.validation.nvfp4_attention_cases import nvfp4_attention_cases

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def exact_gemm(a: Tensor, b: Tensor, *scales: Tensor) -> Tensor:
    if scales:
        return scaled_matmul_reference(a, b, scales[0], scales[1], torch.float64)
    return a.double() @ b.double()


def draw_scales(draw: Draw, kind: str | None, m: int, n: int, k: int) -> tuple[Tensor, ...]:
    if kind == "tensor":
        return draw.scales(1, 1).expand(m, 1), draw.scales(1, 1).expand(1, n)
    if kind == "row":
        return draw.scales(m, 1), draw.scales(1, n)
    return (draw.scales(m, cdiv(k, BLOCK)), draw.scales(cdiv(n, BLOCK), cdiv(k, BLOCK)).T) if kind else ()


def call_step(step: Step, a: Tensor, b: Tensor, *scales: Tensor, out_dtype: torch.dtype = BF16) -> Tensor:
    """One step of the ladder, with the arguments of `matmul` or `scaled_matmul`."""
    chip = kernel_chip(a)
    assert chip is not None
    return run_step(step, chip, a, b.T, (scales[0], scales[1].T) if scales else (), out_dtype)


def _gemm_inputs(
    m: int, n: int, k: int, dtype: torch.dtype, scales: str | None, layout: str, draw: Draw
) -> tuple[Tensor, ...]:
    a = draw.among_nans(m, k, dtype=dtype, offset=layout == "misaligned")
    b = draw.among_nans(k, n, dtype=dtype) if layout == "row-major" else draw.among_nans(n, k, dtype=dtype).T
    return a, b, *draw_scales(draw, scales, m, n, k)


def step_case(step: Step, m: int, n: int, k: int, scales: str | None = None, dtype: torch.dtype = BF16) -> Case:
    return Case(
        " ".join(filter(None, (step.name, f"{m}x{n}x{k}", _type_name(dtype), scales))),
        partial(_gemm_inputs, m, n, k, E4M3 if step.fp8 else dtype, scales, "weight"),
        partial(call_step, step, out_dtype=dtype),
        exact_gemm,
        FP8_SUMS if step.fp8 else ROUNDING[dtype],
        step.runs_on,
    )


def gemm_case(m: int, n: int, k: int, dtype: torch.dtype, layout: str = "weight", scales: str | None = None) -> Case:
    return Case(
        " ".join(
            filter(None, ("scaled_" * bool(scales) + "matmul", f"{m}x{n}x{k}", _type_name(dtype), layout, scales))
        ),
        partial(_gemm_inputs, m, n, k, E4M3 if scales else dtype, scales, layout),
        partial(scaled_matmul, out_dtype=dtype) if scales else matmul,
        exact_gemm,
        FP8_SUMS if scales else ROUNDING[dtype],
        lambda chip: chip.has_fp8 or not scales,
    )


def attention_case(
    queries: list[int],
    keys: list[int],
    heads: tuple[int, int],
    head_dim: int,
    dtype: torch.dtype = BF16,
    causal: bool = True,
    window: int | None = None,
) -> Case:
    """Sequences of equal lengths are batched, and others packed."""
    packed = len(set(zip(queries, keys, strict=True))) > 1

    def inputs(draw: Draw) -> tuple[AttentionProblem]:
        def tokens(lengths: list[int], count: int) -> Tensor:
            shape = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
            return draw.among_nans(*shape, count, head_dim, dtype=dtype)

        q, k, v = tokens(queries, heads[0]), tokens(keys, heads[1]), tokens(keys, heads[1])
        # A mean for each head shows one read in place of another. Uneven keys make the running maximum jump.
        v += torch.arange(heads[1], device=draw.device)[:, None]
        k *= draw.scales(*k.shape[:2], 1, 1) ** 3
        starts = [draw.integers([0, *accumulate(lengths)]) if packed else None for lengths in (queries, keys)]
        return (AttentionProblem(q, k, v, starts[0], starts[1], *reach(causal, window), head_dim**-0.5),)

    traits = ("packed" if packed else "batched", "causal" if causal else "", f"window {window}" if window else "")
    return Case(
        " ".join(filter(None, (f"attention {heads[0]}/{heads[1]}x{head_dim}", _type_name(dtype), *traits))),
        inputs,
        attention,
        partial(attention_reference, dtype=torch.float64),
        ATTENTION_ROUNDINGS * ROUNDING[dtype],
    )


def top_k_case(width: int, k: int) -> Case:
    def inputs(draw: Draw) -> tuple[Any, ...]:
        rows = draw.among_nans(6, width, dtype=FP32, offset=1)
        rows[1] = rows[1].round() + 0.5
        rows[2] = -math.inf
        rows[2, -3:] = 1
        rows[3] = torch.arange(width, device=draw.device) - width / 2
        rows[4, ::97], rows[4, 1::89] = math.nan, math.inf
        rows[5] = 1 + rows[5] * 1e-6
        return rows, k

    return Case(f"top_k {k} of {width}", inputs, top_k, top_k_reference, 0.0)


def ladder_cases() -> Iterator[Case]:
    for step in LADDER:
        if not step.fp8:
            # The slowest steps take a shape that is still ragged for their small tiles.
            yield step_case(step, *((2 * step.tile_m + 3, 2 * step.tile_n + 5)), 339)
    yield step_case(PERSISTENT, 100, 72, 40, dtype=FP16)
    for step, scales in ((FP8, "tensor"), (FP8, "row"), (BLOCK_SCALED, "block")):
        yield step_case(step, 259, 517, 659, scales)
    yield step_case(FP8, 100, 72, 48, "row", FP16)
    yield step_case(BLOCK_SCALED, 100, 72, 48, "block", FP16)


def gemm_cases() -> Iterator[Case]:
    """One case for each tile of the Triton kernel, in each type."""
    for dtype in (BF16, FP16, FP32):
        yield gemm_case(3, 70, 144, dtype)
        yield gemm_case(75, 70, 131, dtype, "misaligned")
        yield gemm_case(1290, 1296, 144, dtype, "row-major")
    for scales in ("row", "block"):
        yield gemm_case(3, 270, 272, BF16, scales=scales)
        yield gemm_case(75, 270, 259, FP16, "row-major", scales)
        yield gemm_case(1290, 1296, 272, FP32, scales=scales)


def attention_cases() -> Iterator[Case]:
    for head_dim in (64, 128, 256):
        yield attention_case([300] * 2, [300] * 2, (4, 2), head_dim)
        yield attention_case([1, 0, 257, 17, 5, 130], [33, 9, 400, 15, 0, 130], (3, 1), head_dim, FP16)
        yield attention_case([70], [90], (1, 1), head_dim, FP32, causal=False)
    yield attention_case([200, 129], [700, 129], (2, 1), 96, window=300)
    yield attention_case([260], [520], (1, 1), 80, causal=False, window=40)
    yield attention_case([33], [256], (2, 1), 192, causal=False)
    yield attention_case([33, 5], [140, 0], (2, 1), 160)


def top_k_cases() -> Iterator[Case]:
    for width, k in ((5, 5), (4097, 1), (9001, 50), (9001, 256), (4500, 1000), (8200, 2048)):
        yield top_k_case(width, k)


def library_cases(chip: Chip) -> list[Case]:
    cases = (*ladder_cases(), *gemm_cases(), *attention_cases(), *nvfp4_attention_cases(), *top_k_cases())
    return [case for case in cases if case.applies(chip)]


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
