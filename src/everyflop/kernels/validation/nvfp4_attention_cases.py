"""Cases for NVFP4 attention, against the reference that rounds as it does."""

import torch
from torch import Tensor

from everyflop.kernels.attention.block_scaled import has_nvfp4_mma, nvfp4_attention, nvfp4_attention_reference
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.validation.case import Case, Draw

# The last bit of a score can tip one weight to the next code, which moves it by up to a third.
TIPPED_WEIGHT = 0.03


def with_block_means(draw: Draw, shape: tuple[int, int, int, int], run: int, dtype: torch.dtype) -> Tensor:
    """Each head and each `run` of tokens has a mean of its own, so one that is read in place of another shows."""
    batch, tokens, heads, head_dim = shape
    means = draw.normal(batch, -(-tokens // run), heads, head_dim, dtype=dtype).repeat_interleave(run, 1)
    return draw.among_nans(*shape, dtype=dtype).add_(means[:, :tokens], alpha=0.5)


def nvfp4_attention_case(
    lengths: tuple[int, int, int],
    heads: tuple[int, int],
    head_dim: int,
    dtype: torch.dtype = torch.bfloat16,
    causal: bool = True,
    window: int | None = None,
) -> Case:
    """`lengths` counts the sequences, and the queries and keys of each."""
    batch, queries, keys = lengths

    def inputs(draw: Draw) -> tuple[AttentionProblem]:
        q = with_block_means(draw, (batch, queries, heads[0], head_dim), 16, dtype)
        k, v = (with_block_means(draw, (batch, keys, heads[1], head_dim), 64, dtype) for _ in range(2))
        return (AttentionProblem(q, k, v, None, None, *reach(causal, window), head_dim**-0.5),)

    name = f"nvfp4_attention {heads[0]}/{heads[1]}x{head_dim} {str(dtype).removeprefix('torch.')} {keys} keys"
    return Case(name, inputs, nvfp4_attention, nvfp4_attention_reference, TIPPED_WEIGHT, has_nvfp4_mma)


def nvfp4_attention_cases() -> list[Case]:
    return [
        nvfp4_attention_case((2, 150, 150), (4, 2), 128),
        nvfp4_attention_case((1, 37, 1100), (1, 1), 80, window=700),
        nvfp4_attention_case((1, 170, 90), (2, 1), 64, torch.float16),
        nvfp4_attention_case((1, 140, 330), (1, 1), 64, torch.float16, causal=False, window=50),
    ]
