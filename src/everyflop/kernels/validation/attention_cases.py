"""Cases for the engine's attention beyond Llama's: sinks, wide heads, latent attention, and long prompts on Hopper."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.core.step import SharedPrefixes
from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.decode import Append
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.latent import Turns, latent_append, latent_append_reference
from everyflop.kernels.attention.paged import (
    AttentionPlan,
    append_and_attend,
    paged_attention,
    paged_attention_reference,
    plan_attention,
)
from everyflop.kernels.attention.rope import rope_append_reference
from everyflop.kernels.attention.shared_prefix import shared_prefix_attention, with_shared_prefixes
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.head_gemm import add_head_adapters, add_head_adapters_reference, head_gemm
from everyflop.kernels.gemm.lora import TILE_TOKENS
from everyflop.kernels.validation.case import ATTENTION_ROUNDINGS, ROUNDING, Case, Draw

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
PAGE_SIZE, RANK, ROTARY = 32, 512, 64
# Each sequence's keys, and how many of them are its queries.
MIXED = ((1, 1), (33, 1), (900, 1), (70, 5), (150, 90))
PROMPTS = ((40, 1), (1900, 1500), (700, 3), (17, 17), (1329, 1329), (90, 1))
FEW = ((1, 1), (33, 1), (4500, 1), (70, 5), (300, 8))
# Three sequences share 256 keys, and two of them 512 more. Two others share another 256.
SHARING = ((257, 1), (800, 5), (40, 1), (1500, 1), (300, 16), (270, 1))
SHARED = SharedPrefixes(
    *map(np.array, ([0, 1, 3, 4, 5, 1, 3], [3, 2, 2], [0, 0, 256], [256, 256, 768], [256, 768, 0, 768, 256, 256]))
)


def step_case(
    name: str,
    heads: tuple[int, int],
    head_dim: int,
    shapes: tuple[tuple[int, int], ...] = MIXED,
    fp8: bool = False,
    window: int | None = None,
    sinks: bool = False,
    tail: int = 0,
    dtype: torch.dtype = BF16,
    spans: int = 0,
) -> Case:
    """One step over pages that lie apart, with NaN in every unused slot. A `tail` makes the cache a latent one.

    With `spans`, queries see each other in runs of that many, as an image's do.
    """
    contexts, counts = np.array(shapes, np.int32).T
    width, key_dim = -(-int(contexts.max()) // PAGE_SIZE), head_dim + tail

    def inputs(draw: Draw) -> tuple[Any, ...]:
        unused = torch.arange(width * PAGE_SIZE, device=draw.device) >= draw.integers(contexts)[:, None]
        pool = draw.normal(len(shapes) * width, 2, heads[1], PAGE_SIZE, key_dim, dtype=dtype)
        pool = pool.masked_fill(unused.view(-1, 1, 1, PAGE_SIZE, 1), torch.nan).flip(0).to(E4M3 if fp8 else dtype)
        scales = (0.5, 3.0) if fp8 else (1.0, 1.0)
        cache = KVCache(pool[:, 0], pool[:, 0 if tail else 1, ..., :head_dim], *scales)
        table = draw.integers(range(len(pool) - 1, -1, -1)).view(len(shapes), width)
        queries = draw.normal(int(counts.sum()), heads[0], key_dim, dtype=dtype)
        sequences = Sequences(np.arange(len(shapes), dtype=np.int32), counts, contexts - counts)
        plan = plan_attention(sequences, table, queries, cache)
        if spans:
            ahead = np.concatenate([np.arange(count)[::-1] % spans for count in counts])
            plan = replace(plan, ahead=draw.integers(ahead.tolist()))
        return queries, cache, plan, 3 * draw.normal(heads[0], dtype=FP32) if sinks else None

    def run(queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None) -> Tensor:
        return paged_attention(queries, cache, plan, key_dim**-0.5, window, sinks=sinks)

    def reference(queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None) -> Tensor:
        return paged_attention_reference(queries.float(), cache, plan, key_dim**-0.5, window, sinks=sinks)

    def applies(chip: Chip) -> bool:
        return (chip.has_fp8 or not fp8) and (chip.has_wgmma or shapes is not PROMPTS)

    traits = " fp8" * fp8 + f" window {window}" * bool(window) + " sinks" * sinks
    title = f"{name} {heads[0]}/{heads[1]}x{key_dim}{traits}"
    return Case(title, inputs, run, reference, ATTENTION_ROUNDINGS * ROUNDING[dtype], applies)


def decode_case(
    heads: tuple[int, int], head_dim: int, shapes: tuple[tuple[int, int], ...], norms: bool = False, **traits: Any
) -> Case:
    """The rotary embedding and the append inside Hopper's decode kernel. The new tokens' slots hold NaN before it."""
    step, window = step_case("decode_attention appending", heads, head_dim, shapes, **traits), traits.get("window")
    rows = [row for row, (_, count) in enumerate(shapes) for _ in range(count)]
    positions = [position for context, count in shapes for position in range(context - count, context)]

    def inputs(draw: Draw) -> tuple[Any, ...]:
        queries, cache, plan, sinks = step.inputs(draw)
        places = draw.integers(positions)
        pages, offsets = plan.page_table[draw.integers(rows), places // PAGE_SIZE], places % PAGE_SIZE
        for stored in cache[:2]:
            stored.view(torch.int8)[pages, :, offsets] = -1
        angles = 3 * draw.normal(max(positions) + 1, head_dim // 2, dtype=FP32)
        head_norms = Norm(draw.scales(2, head_dim), 1e-6) if norms else None
        append = Append(pages * PAGE_SIZE + offsets, torch.cat([angles.cos(), angles.sin()], 1), places, head_norms)
        return (
            draw.normal(len(queries), (heads[0] + 2 * heads[1]) * head_dim, dtype=queries.dtype),
            cache,
            plan,
            append,
            sinks,
        )

    def run(
        qkv: Tensor, cache: KVCache, plan: AttentionPlan, append: Append, sinks: Tensor | None
    ) -> tuple[Tensor, ...]:
        return append_and_attend(qkv, cache, plan, append, head_dim**-0.5, window, sinks), cache.keys, cache.values

    def reference(
        qkv: Tensor, cache: KVCache, plan: AttentionPlan, append: Append, sinks: Tensor | None
    ) -> tuple[Tensor, ...]:
        queries = rope_append_reference(qkv.float(), cache, *append).to(qkv.dtype)
        return step.reference(queries, cache, plan, sinks), cache.keys, cache.values

    return Case(step.name, inputs, run, reference, step.tolerance, lambda chip: chip.has_wgmma)


def shared_case(heads: tuple[int, int], head_dim: int, **traits: Any) -> Case:
    """The reference reads each sequence's own row of the page table, where the shared pages stand."""
    return with_sharing(step_case("shared_prefix_attention", heads, head_dim, SHARING, **traits), head_dim)


def with_sharing(step: Case, head_dim: int) -> Case:
    """`step` has the shapes of SHARING."""

    def inputs(draw: Draw) -> tuple[Any, ...]:
        queries, cache, plan, sinks = step.inputs(draw)
        runs = np.split(SHARED.members, SHARED.sizes.cumsum()[:-1])
        for members, begin, end in zip(runs, SHARED.begins // PAGE_SIZE, SHARED.ends // PAGE_SIZE, strict=True):
            for member in members[1:]:
                plan.page_table[member, begin:end] = plan.page_table[members[0], begin:end]
        return queries, cache, with_shared_prefixes(plan, SHARED, queries, cache), sinks

    def run(queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None) -> Tensor:
        return shared_prefix_attention(queries, cache, plan, head_dim**-0.5, sinks=sinks)

    return replace(step, inputs=inputs, run=run)


def _append_inputs(draw: Draw) -> tuple[Any, ...]:
    pages = draw.normal(3, 2, PAGE_SIZE, RANK + ROTARY)[:, :1]
    turns = Turns(draw.normal(4, ROTARY, dtype=FP32), draw.integers([3, 0, 0, 1]), True)
    return (
        *(draw.among_nans(4, RANK + ROTARY), draw.among_nans(4, 128, ROTARY), draw.among_nans(4, 128, ROTARY)),
        *(Norm(draw.normal(RANK), 1e-6), turns, KVCache(pages, pages), draw.integers([95, 0, -1, 40])),
    )


def _append_results(append: Callable[..., None], *args: Any) -> tuple[Tensor, Tensor]:
    append(*args)
    return args[2], args[5].keys


def head_gemm_case(transposed: bool) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
        matrices = draw.normal(16, 256, RANK)[:, 128:]
        matrices = matrices.mT if transposed else matrices
        return draw.among_nans(70, *matrices.shape[:2]), matrices

    def run(x: Tensor, matrices: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:2], matrices.shape[2])
        head_gemm(out, x, matrices)
        return out

    def reference(x: Tensor, matrices: Tensor) -> Tensor:
        return torch.einsum("thk,hkn->thn", x.double(), matrices.double())

    return Case(f"head_gemm {'values' if transposed else 'keys'}", inputs, run, reference, ROUNDING[BF16])


def _adapter_inputs(draw: Draw) -> tuple[Tensor, ...]:
    tiles = [[*tile, *[-1] * (1 + TILE_TOKENS - len(tile))] for tile in ([1, 0, 3], [0, 2], [])]
    up, down = draw.normal(2, 3, 128, 256) / 16, (draw.normal(2, 1, 256, RANK) / 16).expand(-1, 3, -1, -1)
    return draw.normal(4, 3, RANK), draw.normal(4, 3, 128), up, down, draw.integers(tiles)


def _adapted(add: Callable[..., None], out: Tensor, *rest: Tensor) -> Tensor:
    add(out, *rest)
    return out


def _cases() -> Iterator[Case]:
    yield step_case("paged_attention", (16, 2), 64, window=128, sinks=True)
    yield step_case("paged_attention", (32, 4), 512)
    yield replace(step_case("decode_attention", (32, 8), 128, FEW), applies=lambda chip: chip.has_wgmma)
    yield decode_case((32, 4), 128, ((9000, 1),), norms=True)
    yield decode_case((16, 2), 64, FEW, fp8=True, window=128, sinks=True)
    yield shared_case((8, 2), 64, sinks=True)
    yield step_case("encoder_attention in pages", (16, 8), 256, window=64, spans=40)
    yield step_case("encoder_attention in pages", (32, 16), 128, (*MIXED, (2100, 12)), spans=70)
    yield step_case("latent_attention", (16, 1), RANK, tail=ROTARY)
    yield step_case("latent_attention", (128, 1), RANK, tail=ROTARY, fp8=True)
    yield step_case("prompt_attention", (32, 8), 128, PROMPTS, fp8=True)
    yield step_case("prompt_attention", (64, 8), 64, PROMPTS, window=600, sinks=True)
    run, reference = (partial(_append_results, append) for append in (latent_append, latent_append_reference))
    yield Case("latent_append", _append_inputs, run, reference, 2 * ROUNDING[BF16])
    yield from map(head_gemm_case, (False, True))
    add, add_reference = (partial(_adapted, each) for each in (add_head_adapters, add_head_adapters_reference))
    yield Case("head_adapters", _adapter_inputs, add, add_reference, 6 * ROUNDING[BF16])


def attention_engine_cases(chip: Chip) -> list[Case]:
    return [case for case in _cases() if case.applies(chip)]
