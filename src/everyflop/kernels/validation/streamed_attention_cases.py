"""Cases for the decode attention that runs on a share of the SMs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import AttentionPlan, paged_attention_reference
from everyflop.kernels.attention.streamed import COUNTERS, TILE_ROWS, streamed_attention
from everyflop.kernels.attention.tiles import TILE_FIELDS, Sequences, TilePlanner
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.case import ATTENTION_ROUNDINGS, ROUNDING, Case, Draw

KV_HEADS, PAGE_SIZE = 2, 32
# Tokens and first position. Unless it is split, a warp takes the last one's page numbers in two bites.
SEQUENCES = (1, 0), (1, 31), (1, 32), (3, 62), (16, 0), (1, 150), (5, 420), (1, 1100)


def streamed_case(group: int, head_dim: int, dtype: torch.dtype, fp8: bool, splits: bool) -> Case:
    counts, firsts = np.array(SEQUENCES, np.int32).T
    sequences = Sequences(np.arange(len(counts), dtype=np.int32), counts, firsts)
    planner = TilePlanner(group, TILE_ROWS, 64, 24, repeatable=not splits, least_share=32)

    def inputs(draw: Draw) -> tuple[Any, ...]:
        held = -(-(counts + firsts) // PAGE_SIZE)
        table = (held.cumsum() - 1)[:, None] - np.minimum(np.arange(held.max()), held[:, None] - 1)
        unused = np.ones((held.sum(), PAGE_SIZE), bool)
        for pages, positions in zip(table, map(np.arange, firsts + counts), strict=True):
            unused[pages[positions // PAGE_SIZE], positions % PAGE_SIZE] = False
        hidden = draw.integers(unused).bool()[:, None, :, None]
        keys, values = draw.normal(2, len(unused), KV_HEADS, PAGE_SIZE, head_dim).masked_fill(hidden, torch.nan)
        stored = torch.float8_e4m3fn if fp8 else dtype
        cache = KVCache(keys.to(stored), values.to(stored), 0.5, 3.0)
        tiles = np.empty((planner.capacity(int(counts.sum()))[0], TILE_FIELDS), np.int32)
        planner.plan(sequences, tiles, tiles[:0])
        short = draw.integers(tiles)
        plan = AttentionPlan(sequences, draw.integers(table), short, short[:0], counters=short.new_zeros(COUNTERS))
        # Scores this far apart make the peak rise after the first block.
        return draw.normal(int(counts.sum()), KV_HEADS * group, head_dim, dtype=dtype) * 8, cache, plan, head_dim**-0.5

    def run(queries: Tensor, cache: KVCache, plan: AttentionPlan, scale: float) -> tuple[Tensor | None, ...]:
        chip, out = kernel_chip(queries), torch.empty_like(queries)
        assert chip is not None
        # On so few SMs each warp claims more work.
        streamed_attention(chip, 1 + splits, queries, cache, plan, scale, out)
        return out, plan.counters

    def reference(queries: Tensor, cache: KVCache, plan: AttentionPlan, scale: float) -> tuple[Tensor | None, ...]:
        return paged_attention_reference(queries.float(), cache, plan, scale), plan.counters

    name = f"streamed_attention {group} x{head_dim}" + " fp8" * fp8
    return Case(name, inputs, run, reference, ATTENTION_ROUNDINGS * ROUNDING[dtype])


def streamed_attention_cases(chip: Chip) -> list[Case]:
    shapes = (
        (4, 128, torch.bfloat16, True, True),
        (8, 64, torch.bfloat16, False, True),
        (3, 128, torch.float16, False, False),
    )
    return [streamed_case(*shape) for shape in shapes if chip.has_wgmma]
