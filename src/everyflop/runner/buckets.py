"""The padded sizes that steps come in, each with fixed device buffers that a CUDA graph can read."""

import numpy as np
import torch
from torch import Tensor

from everyflop.core.step import StepPlan
from everyflop.kernels.attention_tiles import TILE_FIELDS, Sequences, TilePlanner
from everyflop.kernels.lora import ADAPTER_TILE_FIELDS, adapter_tile_capacity, fill_adapter_tiles
from everyflop.kernels.paged_attention import AttentionPlan
from everyflop.layers.batch import Batch
from everyflop.runner.transfer import aligned_offsets, staging_words

# Past this, a step runs longer than the host needs to launch its kernels one by one.
MAX_GRAPH_TOKENS = 2048


def bucket_sizes(max_tokens: int) -> list[int]:
    """Below 128 tokens a step is weight streaming and padding is nearly free. Above, products work in tiles of 128."""
    sizes = [1, 2, 4, 8, 16, 32, 64, 96, *range(128, 512, 64), *range(512, max_tokens + 128, 128)]
    return sizes[: int(np.searchsorted(sizes, max_tokens)) + 1]


class Bucket:
    """A step's metadata is one run of words, so it reaches the device in one copy."""

    def __init__(self, size: int, planner: TilePlanner | None, page_table: Tensor, adapters: int = 0) -> None:
        self.size = size
        # One graph for steps with adapters (True), and one for steps without.
        self.graphs: dict[bool, torch.cuda.CUDAGraph] = {}
        self._planner = planner
        self._page_table = page_table
        short_tiles, long_tiles = planner.capacity(size) if planner else (0, 0)
        self._used_tiles = short_tiles, long_tiles
        sizes = [size, size, size, short_tiles * TILE_FIELDS, long_tiles * TILE_FIELDS]
        sizes.append(adapter_tile_capacity(size, adapters) * ADAPTER_TILE_FIELDS)
        offsets = aligned_offsets(sizes)
        self._spans = [slice(offset, offset + words) for offset, words in zip(offsets, sizes, strict=False)]
        self._padding = np.zeros(offsets[-1], np.int32)
        self._padding[self._spans[2]] = self._padding[self._spans[5]] = -1
        self._words = torch.tensor(self._padding, device=page_table.device)

    def fill(self, plan: StepPlan) -> None:
        """Every word is rewritten, so nothing of an earlier plan survives in the padding."""
        staging = staging_words(len(self._padding), self._words.device)
        host = staging.numpy()
        tokens, rotation_rows, cache_slots, short_tiles, long_tiles, adapter_tiles = self._spans
        count = len(plan.token_ids)
        host[:] = self._padding
        host[tokens][:count] = plan.token_ids
        host[rotation_rows][:count] = plan.rotation_rows
        host[cache_slots][:count] = plan.cache_slots
        if self._planner:
            tables = host[short_tiles].reshape(-1, TILE_FIELDS), host[long_tiles].reshape(-1, TILE_FIELDS)
            self._used_tiles = self._planner.plan(_sequences(plan), *tables)
        if plan.adapter_slots is not None:
            fill_adapter_tiles(
                plan.adapter_slots.repeat(plan.counts), host[adapter_tiles].reshape(-1, ADAPTER_TILE_FIELDS)
            )
        self._words.copy_(staging, non_blocking=True)

    def batch(self, plan: StepPlan | None = None, adapted: bool = False) -> Batch:
        """Views of the buffers. Without `plan`, as for a graph, every tile that there can be gets a block."""
        tokens, rotation_rows, cache_slots, short_tiles, long_tiles, adapters = (
            self._words[span] for span in self._spans
        )
        sequences = _sequences(plan) if plan else Sequences(*np.empty((3, 0), np.int32))
        short, long = self._used_tiles if plan else (None, None)
        tiles = short_tiles.view(-1, TILE_FIELDS)[:short], long_tiles.view(-1, TILE_FIELDS)[:long]
        attention = AttentionPlan(sequences, self._page_table, *tiles, bool(self._planner and self._planner.repeatable))
        adapter_tiles = adapters.view(-1, ADAPTER_TILE_FIELDS) if adapted else None
        return Batch(tokens, rotation_rows, cache_slots, attention, adapter_tiles)


def _sequences(plan: StepPlan) -> Sequences:
    return Sequences(plan.slots, plan.counts, plan.first_positions)
