"""Paged attention in torch: the kernel's definition, and the CPU path."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_pages import gather_rows
from everyflop.kernels.attention.tiles import Sequences


class Gather(NamedTuple):
    """Sequences that attend in one call.

    `tokens` is [sequences, queries], `cache_rows` [sequences, kv_heads, keys], and `mask` is added to the scores.
    """

    tokens: Tensor
    cache_rows: Tensor
    mask: Tensor


def plan_gathers(
    sequences: Sequences,
    page_table: Tensor,
    cache: KVCache,
    window: int | None,
    ahead: Tensor | None = None,
    chunked: bool = False,
) -> list[Gather]:
    """Sequences go together if they have as many queries and about as many keys, so that padding stays small."""
    (_, kv_heads, page_size, _), device = cache.keys.shape, page_table.device
    row_step = _row_step(cache.keys)
    page_rows, head_rows, token_rows = (stride // row_step for stride in cache.keys.stride()[:3])
    rows, counts, firsts = (field.astype(np.int64) for field in sequences)
    begins = np.maximum(firsts - window + 1, 0) if window else np.zeros_like(firsts)
    spans = firsts + counts - begins
    columns = torch.from_numpy(np.stack([rows, counts.cumsum() - counts, firsts, begins, spans])).to(device)

    def likeness(index: int) -> tuple[int, int]:
        return int(counts[index]), int(spans[index]).bit_length()

    gathers = []
    for (count, _), members in groupby(sorted(counts.nonzero()[0].tolist(), key=likeness), likeness):
        chosen = list(members)
        row, first_token, first, begin, span = columns[:, chosen, None]
        queries, keys = torch.arange(count, device=device), torch.arange(int(spans[chosen].max()), device=device)
        # Padding repeats the last key, because a KV slot that no sequence owns may hold NaN.
        stored = begin + keys.minimum(span - 1)
        first_rows = page_table[row, stored // page_size].long() * page_rows + stored % page_size * token_rows
        cache_rows = first_rows[:, None] + torch.arange(kv_heads, device=device)[:, None] * head_rows
        distance = (first + queries)[:, :, None] - (begin + keys)[:, None]
        hidden = distance < (0 if ahead is None else -ahead[first_token + queries][:, :, None])
        hidden = hidden | (distance >= window) if window else hidden
        if window and chunked:
            hidden = hidden | (distance > ((first + queries) % window)[:, :, None])
        mask = torch.where(hidden[:, None], -torch.inf, 0.0)
        gathers.append(Gather(first_token + queries, cache_rows, mask))
    return gathers


def _row_step(stored: Tensor) -> int:
    return math.gcd(*stored.stride()[:3])


def _as_rows(stored: Tensor, keys: Tensor) -> Tensor:
    """A view with a row at every place where a key could begin, so that pages at any stride need no copy."""
    step, last = _row_step(keys), sum((keys.shape[axis] - 1) * keys.stride(axis) for axis in range(3))
    return stored.as_strided((last // step + 1, stored.shape[3]), (step, 1))


def _read(stored: Tensor, cache: KVCache, cache_rows: Tensor) -> Tensor:
    if cache.is_nvfp4:
        return gather_rows(stored, cache_rows * _row_step(stored))
    return _as_rows(stored, cache.keys).index_select(0, cache_rows.flatten()).view(*cache_rows.shape, -1)


def attend_gathered(
    queries: Tensor,
    cache: KVCache,
    gathers: list[Gather],
    scale: float,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    (_, heads, head_dim), width = queries.shape, cache.head_dim
    out = queries.new_zeros(len(queries), heads, width)
    for tokens, cache_rows, mask in gathers:
        keys, values = (_read(stored, cache, cache_rows).to(queries.dtype) for stored in (cache.keys, cache.values))
        own = queries[tokens]
        # With one query each, the heads that share keys can be the rows of one GEMM.
        own = own.reshape(*keys.shape[:2], -1, head_dim) if tokens.shape[1] == 1 else own.transpose(1, 2)
        if cap:
            # The mask takes away what the cap does.
            scores = own @ keys.repeat_interleave(own.shape[1] // keys.shape[1], 1).mT * (scale * cache.key_scale)
            mask = mask + cap * (scores / cap).tanh() - scores
        if sinks is not None:
            # A sink is one more key, with a fixed score and a value of zero.
            keys, values = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
            parts = mask, sinks.view(1, own.shape[1], -1, 1)
            mask = torch.cat([part.expand(*own.shape[:3], -1) for part in parts], 3)
        result = torch.nn.functional.scaled_dot_product_attention(
            own, keys, values, mask.to(queries.dtype), scale=scale * cache.key_scale, enable_gqa=True
        )
        out[tokens] = result.reshape(len(tokens), 1, heads, width) if tokens.shape[1] == 1 else result.transpose(1, 2)
    return out if cache.value_scale == 1.0 else out * cache.value_scale
