"""The padded sizes that steps come in, each with fixed device buffers that a CUDA graph can read."""

import numpy as np
import torch
from torch import Tensor

from everyflop.core.step import StepPlan
from everyflop.kernels.attention_tiles import TILE_FIELDS, Sequences, TilePlanner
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

    def __init__(self, size: int, planner: TilePlanner | None, page_table: Tensor) -> None:
        self.size = size
        self.graph: torch.cuda.CUDAGraph | None = None
        self._planner = planner
        self._page_table = page_table
        short_tiles, long_tiles = planner.capacity(size) if planner else (0, 0)
        sizes = [size, size, size, short_tiles * TILE_FIELDS, long_tiles * TILE_FIELDS]
        offsets = aligned_offsets(sizes)
        self._spans = [slice(offset, offset + words) for offset, words in zip(offsets, sizes, strict=False)]
        self._words = page_table.new_zeros(offsets[-1])
        self._words[self._spans[2]] = -1

    def fill(self, plan: StepPlan) -> None:
        """Every word is rewritten, so nothing of an earlier plan survives in the padding."""
        staging = staging_words(len(self._words), self._words.device)
        host = staging.numpy()
        tokens, rotation_rows, cache_slots, *tiles = (host[span] for span in self._spans)
        count = len(plan.token_ids)
        tokens[:count], tokens[count:] = plan.token_ids, 0
        rotation_rows[:count], rotation_rows[count:] = plan.rotation_rows, 0
        cache_slots[:count], cache_slots[count:] = plan.cache_slots, -1
        if self._planner:
            self._planner.plan(_sequences(plan), *(table.reshape(-1, TILE_FIELDS) for table in tiles))
        self._words.copy_(staging, non_blocking=True)

    def batch(self, plan: StepPlan | None = None) -> Batch:
        """Views of the buffers. Only the torch reference needs `plan`."""
        tokens, rotation_rows, cache_slots, short_tiles, long_tiles = (self._words[span] for span in self._spans)
        sequences = _sequences(plan) if plan else Sequences(*np.empty((3, 0), np.int32))
        tiles = short_tiles.view(-1, TILE_FIELDS), long_tiles.view(-1, TILE_FIELDS)
        return Batch(tokens, rotation_rows, cache_slots, AttentionPlan(sequences, self._page_table, *tiles))


def _sequences(plan: StepPlan) -> Sequences:
    return Sequences(plan.slots, plan.counts, plan.first_positions)
