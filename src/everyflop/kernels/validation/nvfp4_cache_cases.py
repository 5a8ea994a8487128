"""Cases for the NVFP4 cache: storing a step, and attending to pages whose unused bytes hold anything."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_append import nvfp4_append, nvfp4_append_reference, rotate_reference
from everyflop.kernels.attention.nvfp4_pages import (
    UNIT_SCALE,
    codes_and_scales,
    row_bytes,
    unpack_reference,
)
from everyflop.kernels.attention.paged import AttentionPlan, paged_attention, paged_attention_reference, plan_attention
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.validation.attention_cases import MIXED, PROMPTS, SHARING, with_sharing
from everyflop.kernels.validation.case import ATTENTION_ROUNDINGS, ROUNDING, Case, Draw

BF16, FP32 = torch.bfloat16, torch.float32
DECODES = ((1, 1), (33, 1), (900, 1), (70, 5), (290, 3))


def random_cache(draw: Draw, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVCache:
    """Any codes, under scales that leave values of about unit size. A layer's pages lie apart, as in the engine."""
    shape = pages, 2 * kv_heads, page_size, row_bytes(head_dim)
    pool = torch.randint(256, shape, dtype=torch.uint8, device=draw.device, generator=draw.generator)
    codes_and_scales(pool)[1].bitwise_and_(15).add_(0x30)
    return KVCache(pool[:, :kv_heads], pool[:, kv_heads:], UNIT_SCALE, 3 * UNIT_SCALE)


def attention_case(
    heads: tuple[int, int],
    head_dim: int,
    shapes: tuple[tuple[int, int], ...] = DECODES,
    page_size: int = 32,
    dtype: torch.dtype = BF16,
    sinks: bool = False,
    **options: Any,
) -> Case:
    """`options` are those of `paged_attention`."""
    contexts, counts = np.array(shapes, np.int32).T
    width = -(-int(contexts.max()) // page_size)

    def inputs(draw: Draw) -> tuple[Any, ...]:
        cache = random_cache(draw, len(shapes) * width, heads[1], page_size, head_dim)
        unused = torch.arange(width * page_size, device=draw.device) >= draw.integers(contexts)[:, None]
        for part in (*codes_and_scales(cache.keys), *codes_and_scales(cache.values)):
            part.masked_fill_(unused.view(-1, 1, page_size, 1).flip(0), 0xFF)
        table = draw.integers(range(len(cache.keys) - 1, -1, -1)).view(len(shapes), width)
        queries = draw.normal(int(counts.sum()), heads[0], head_dim, dtype=dtype)
        sequences = Sequences(np.arange(len(shapes), dtype=np.int32), counts, contexts - counts)
        plan = plan_attention(sequences, table, queries, cache)
        return queries, cache, plan, 3 * draw.normal(heads[0], dtype=FP32) if sinks else None

    def run(queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None) -> Tensor:
        return paged_attention(queries, cache, plan, head_dim**-0.5, sinks=sinks, **options)

    def reference(queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None) -> Tensor:
        return paged_attention_reference(queries.float(), cache, plan, head_dim**-0.5, sinks=sinks, **options)

    traits = "".join(f" {name} {value}" for name, value in options.items()) + " sinks" * sinks
    name = f"nvfp4_cache_attention {counts.sum()} tokens {heads[0]}/{heads[1]}x{head_dim} pages of {page_size}{traits}"
    return Case(name, inputs, run, reference, ATTENTION_ROUNDINGS * ROUNDING[dtype])


def append_case(tokens: int, heads: tuple[int, int], head_dim: int, dtype: torch.dtype = BF16) -> Case:
    """A value halfway between two codes may get either, so what is compared is how far each block ends up from its own.

    Inputs are small whole numbers times powers of two, which makes the rotation exact in any order.
    """
    page_size, pages = 32, tokens // 32 + 2

    def inputs(draw: Draw) -> tuple[Any, ...]:
        def rows(count: int) -> Tensor:
            sizes = 2 ** (3 * draw.normal(tokens, count, 1, dtype=FP32)).clamp(-10, 5).round()
            return ((24 * draw.normal(tokens, count, head_dim, dtype=FP32)).round() / 32 * sizes).to(dtype)

        smoothing = 2 ** draw.normal(heads[1], head_dim, dtype=FP32).round()
        cache = random_cache(draw, pages, heads[1], page_size, head_dim)._replace(smoothing=smoothing)
        kv_slots = draw.integers([-1 if token == 1 else pages * page_size - 1 - token for token in range(tokens)])
        return rows(heads[0]), rows(heads[1]), rows(heads[1]), cache, kv_slots

    def results(
        append: Callable[..., Tensor], queries: Tensor, keys: Tensor, values: Tensor, cache: KVCache, kv_slots: Tensor
    ) -> tuple[Tensor, ...]:
        assert cache.smoothing is not None
        found = [append(queries, keys, values, cache, kv_slots)]
        for stored, scale, true in (
            (cache.keys, cache.key_scale, rotate_reference(keys / cache.smoothing)),
            (cache.values, cache.value_scale, values.float()),
        ):
            held = unpack_reference(*codes_and_scales(stored)).transpose(1, 2).flatten(0, 1).flip(0) * scale
            misses = (held[:tokens] - true).unflatten(-1, (-1, 16)).norm(dim=-1)
            found += [(misses / true.norm(dim=-1, keepdim=True))[2:], held[1], held[tokens:]]
        return tuple(found)

    run, reference = (partial(results, append) for append in (nvfp4_append, nvfp4_append_reference))
    name = f"nvfp4_cache_append {tokens} tokens {heads[0]}/{heads[1]}x{head_dim}"
    return Case(name, inputs, run, reference, 2 * ROUNDING[dtype])


def nvfp4_cache_cases(chip: Chip) -> list[Case]:
    cases = [append_case(5, (32, 8), 128), append_case(300, (16, 2), 64)]
    cases += [attention_case((32, 8), 128, MIXED), attention_case((16, 2), 64, DECODES[:3], window=128, sinks=True)]
    cases += [replace(with_sharing(attention_case((32, 8), 128, SHARING), 128), name="nvfp4_cache_attention shared")]
    return cases + [attention_case((32, 8), 128, PROMPTS)] * chip.has_wgmma
