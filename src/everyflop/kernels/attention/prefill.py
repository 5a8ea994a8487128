"""A step's long chunks of prompt on Hopper: their pages are copied end to end for the library's attention kernel.

The copy's size is decided on the host, so this serves only the steps that no CUDA graph holds.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.core.step import MAX_SHORT_QUERY
from everyflop.hardware.chip import Chip
from everyflop.kernels.attention.choice import padded
from everyflop.kernels.attention.hopper import hopper_attention
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_pages import load_rows
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.attention.tiles import MAX_GRAPH_TOKENS, Sequences
from everyflop.kernels.runtime.launch import await_inputs, launch

SCRATCH_BYTES = 128 << 20
# The copy pays if each key is then read by this many queries, and the extra launch if there is this much work.
MIN_READS_PER_KEY = 192
MIN_FLOP = 30e9
RUN_KEYS = 64
# Few sizes of scratch, so that its memory and its tensor maps serve step after step.
SCRATCH_STEP_KEYS = 2048


class Prompts(NamedTuple):
    """The step's `tokens` from its first long chunk to its last. Shorter ones between them make sequences of no keys.

    A row of `runs` copies up to RUN_KEYS keys: the table row, the first position, the count, and where they go.
    """

    tokens: slice
    runs: Tensor
    query_starts: Tensor
    key_starts: Tensor
    key_capacity: int
    kv_heads_at_once: int


def suits_prompts(chip: Chip, queries: Tensor, cache: KVCache) -> bool:
    tokens, _, head_dim = queries.shape
    fits = head_dim in (64, 96, 128, 256) and head_dim == cache.head_dim and queries.element_size() == 2
    return tokens > MAX_GRAPH_TOKENS and chip.has_wgmma and fits


def plan_prompts(sequences: Sequences, queries: Tensor, kv_heads: int, window: int | None) -> Prompts | None:
    """None where the paged kernel should keep the long chunks. With no sequences, a plan that only compiles."""
    if len(sequences.counts) == 0:
        nothing = queries.new_empty(2, dtype=torch.int32)
        return Prompts(slice(0), nothing[:0], nothing, nothing, 0, kv_heads)
    _, heads, head_dim = queries.shape
    is_long = sequences.counts > MAX_SHORT_QUERY
    rows, counts, firsts = (field[is_long].astype(np.int64) for field in sequences)
    begins = np.maximum(firsts - window + 1, 0) if window else np.zeros_like(firsts)
    spans = firsts + counts - begins
    reads = (counts * np.minimum(firsts + counts // 2, window or np.inf)).sum()
    if len(counts) == 0 or reads < MIN_READS_PER_KEY * spans.sum() or 4 * reads * heads * head_dim < MIN_FLOP:
        return None
    capacity = triton.cdiv(int(spans.sum()), SCRATCH_STEP_KEYS) * SCRATCH_STEP_KEYS
    heads_at_once = min(kv_heads, SCRATCH_BYTES // (2 * capacity * head_dim * queries.element_size()))
    if heads_at_once == 0:
        return None

    ends = sequences.counts.cumsum()[is_long]
    bounds = np.union1d(ends - counts, ends)
    key_bounds = np.append(0, spans.cumsum())
    run_counts = -(-spans // RUN_KEYS)
    owner = np.arange(len(spans)).repeat(run_counts)
    within = (np.arange(len(owner)) - (run_counts.cumsum() - run_counts)[owner]) * RUN_KEYS
    runs = rows[owner], begins[owner] + within, np.minimum(spans[owner] - within, RUN_KEYS), key_bounds[owner] + within
    parts = np.stack(runs, 1).ravel(), bounds - bounds[0], key_bounds[np.searchsorted(ends, bounds, "right")]

    words = torch.from_numpy(np.concatenate(parts).astype(np.int32))
    words = (words.pin_memory() if queries.is_cuda else words).to(queries.device, non_blocking=True)
    table, query_starts, key_starts = words.split([len(part) for part in parts])
    tokens = slice(int(bounds[0]), int(bounds[-1]))
    return Prompts(tokens, table.view(-1, len(runs)), query_starts, key_starts, capacity, heads_at_once)


@triton.jit(do_not_specialize=["table_stride", "first_head", "capacity"])
def _copy_pages_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    runs: tl.tensor,
    copied_keys: tl.tensor,
    copied_values: tl.tensor,
    first_head: int,
    capacity: int,
    value_scale: float,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    run, head = runs + tl.program_id(0) * 4, tl.program_id(1)
    steps, dims = tl.arange(0, KEYS)[:, None], tl.arange(0, DIMS)[None, :]
    positions, live = tl.load(run + 1) + steps, steps < tl.load(run + 2)
    pages = tl.load(page_table + tl.load(run).to(tl.int64) * table_stride + positions // PAGE_SIZE, mask=live, other=0)
    page_rows = (first_head + head) * PAGE_SIZE + positions % PAGE_SIZE
    sources = pages.to(tl.int64) * PAGE_STRIDE + page_rows * HEAD_DIM + dims
    targets = (head * capacity + tl.load(run + 3) + steps) * HEAD_DIM + dims
    inside = live & (dims < HEAD_DIM)
    await_inputs(PDL)
    if keys.dtype.element_ty == tl.uint8:
        shares = pages.to(tl.int64) * PAGE_STRIDE + (first_head + head) * (PAGE_SIZE * HEAD_DIM // 16 * 9)
        key = load_rows(keys + shares, positions % PAGE_SIZE, live, PAGE_SIZE, HEAD_DIM, DIMS)
        value = load_rows(values + shares, positions % PAGE_SIZE, live, PAGE_SIZE, HEAD_DIM, DIMS)
    else:
        key, value = tl.load(keys + sources, mask=inside), tl.load(values + sources, mask=inside)
    tl.store(copied_keys + targets, key.to(tl.float32), mask=inside)
    tl.store(copied_values + targets, value.to(tl.float32) * value_scale, mask=inside)


def attend_prompts(
    chip: Chip,
    prompts: Prompts,
    queries: Tensor,
    cache: KVCache,
    page_table: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """The rows of the short chunks within `prompts.tokens` get zeros, so they must be attended to afterwards."""
    (_, kv_heads, page_size, _), head_dim = cache.keys.shape, cache.head_dim
    group = queries.shape[1] // kv_heads
    keys, values = queries.new_empty(2, prompts.kv_heads_at_once, prompts.key_capacity, head_dim)
    for first in range(0, kv_heads, prompts.kv_heads_at_once):
        count = min(prompts.kv_heads_at_once, kv_heads - first)
        launch(
            _copy_pages_kernel,
            (len(prompts.runs), count),
            *(cache.keys, cache.values, page_table, page_table.stride(0), prompts.runs, keys, values),
            *(first, prompts.key_capacity, cache.value_scale),
            *(page_size, cache.keys.stride(0), head_dim, padded(head_dim), RUN_KEYS),
            PDL=chip.has_dependent_launch,
        )
        heads = slice(first * group, (first + count) * group)
        q, k, v = queries[None, prompts.tokens, heads], *(part[None, :count].transpose(1, 2) for part in (keys, values))
        starts = prompts.query_starts, prompts.key_starts
        problem = AttentionProblem(q, k, v, *starts, *reach(True, window), scale * cache.key_scale)
        hopper_attention(chip, problem, out[None, prompts.tokens, heads], None, None if sinks is None else sinks[heads])
