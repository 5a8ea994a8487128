"""Cases for the recurrent layers, at published head sizes, with decode and prefill in one step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.recurrent.convolution import convolve, convolve_reference
from everyflop.kernels.recurrent.delta_problem import DeltaHeads, DeltaInputs, delta_rule_reference
from everyflop.kernels.recurrent.delta_rule import delta_rule
from everyflop.kernels.recurrent.group_norm import gate_and_norm, gate_and_norm_reference
from everyflop.kernels.recurrent.state_rows import make_rows
from everyflop.kernels.recurrent.state_space import ScanHeads, scan, scan_reference
from everyflop.kernels.validation.case import ROUNDING, Case, Draw

KEY_HEADS, HEADS, SIZE, STATES = 2, 6, 128, 5
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
# A chunk rounds the matrix, the errors, the inverse, the writes, the reads and its result, and then the norm's result.
CHUNK_ROUNDINGS = 7
MAMBA_SIZE = 80


def _rows(draw: Draw, tokens: int) -> Tensor:
    decode, drafts = [0, 1, 0, 0, 1, 1, -1, 1, 0], [1, 3, -1, 1, -1, 2, -1, 3, 2]
    prompt = [4, tokens - 4, 3, 0, -1, tokens // 3, 4, tokens - 4, 3]
    return make_rows([decode, drafts, prompt, [0, 0, -1, 0, -1, 0, -1, 0, -1]], draw.device)


def _convolution_inputs(tokens: int, draw: Draw) -> tuple[Tensor, ...]:
    x, taps, tails = draw.among_nans(tokens, CHANNELS), draw.normal(4, CHANNELS), draw.normal(STATES, 3, CHANNELS)
    return x, taps, tails, _rows(draw, tokens)


def _rule_inputs(tokens: int, draw: Draw) -> tuple[Any, ...]:
    gate, controls = draw.among_nans(tokens, HEADS * SIZE), draw.among_nans(tokens, 2 * HEADS)
    heads = DeltaHeads(draw.scales(HEADS) / 16, draw.scales(HEADS), Norm(draw.scales(SIZE), 1e-6))
    matrices = draw.normal(STATES, HEADS, SIZE, SIZE, dtype=torch.float32) / 8
    return DeltaInputs(draw.normal(tokens, CHANNELS), gate, controls), heads, matrices, _rows(draw, tokens)


def _scan_inputs(tokens: int, draw: Draw) -> tuple[Any, ...]:
    heads = ScanHeads(draw.scales(HEADS) / 16, draw.scales(HEADS), draw.scales(HEADS))
    matrices = draw.normal(STATES, HEADS, SIZE, MAMBA_SIZE, dtype=torch.float32)
    xbc = draw.normal(tokens, HEADS * MAMBA_SIZE + 2 * KEY_HEADS * SIZE)
    return xbc, draw.among_nans(tokens, HEADS), heads, matrices, _rows(draw, tokens)


def _norm_inputs(draw: Draw) -> tuple[Any, ...]:
    width = HEADS * MAMBA_SIZE
    return draw.normal(9, width), draw.among_nans(9, width), Norm(draw.scales(width), 1e-5), KEY_HEADS


def _with_matrices(function: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    return function(*arguments), arguments[3]


def mamba_cases() -> list[Case]:
    """A chunk rounds the matrix, the reads, the writes and its result."""
    rounding, runs = ROUNDING[torch.bfloat16], [partial(_with_matrices, each) for each in (scan, scan_reference)]
    return [
        Case("scan 9 tokens", partial(_scan_inputs, 9), runs[0], runs[1], 2 * rounding),
        Case("scan 300 tokens", partial(_scan_inputs, 300), runs[0], runs[1], 4 * rounding),
        Case("gate_and_norm", _norm_inputs, gate_and_norm, gate_and_norm_reference, 2 * rounding),
    ]


def _with_state(function: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    return function(*arguments), arguments[2]


def delta_cases() -> list[Case]:
    rounding = ROUNDING[torch.bfloat16]
    return [
        Case(
            f"{function.__name__} {tokens} tokens",
            partial(inputs, tokens),
            partial(_with_state, function),
            partial(_with_state, reference),
            roundings * rounding,
        )
        for function, reference, inputs, tokens, roundings in (
            (convolve, convolve_reference, _convolution_inputs, 9, 2),
            (convolve, convolve_reference, _convolution_inputs, 300, 2),
            (delta_rule, delta_rule_reference, _rule_inputs, 9, 2),
            (delta_rule, delta_rule_reference, _rule_inputs, 300, CHUNK_ROUNDINGS),
        )
    ]
