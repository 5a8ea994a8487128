"""The padded sizes that steps come in, each with fixed device buffers that a CUDA graph can read.

A step's plan is one run of words, so it reaches the device in one copy. All buckets share the buffer: the words of the
rows of logits end where those of the tokens begin, so any size of one goes with any size of the other.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from everyflop.core.step import EMPTY_STATE_ROW, NO_STATE, STATE_FIELDS, STATE_STORES, Ints, StepPlan
from everyflop.hardware.transfer import aligned_offsets
from everyflop.kernels.attention.paged import AttentionPlan
from everyflop.kernels.attention.shared_tiles import SharedTiles
from everyflop.kernels.attention.tiles import TILE_FIELDS, Sequences, TilePlanner
from everyflop.kernels.gemm.lora import ADAPTER_TILE_FIELDS, adapter_tile_capacity, fill_adapter_tiles
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.sampling.draft_inputs import next_tokens
from everyflop.kernels.sampling.request_state import RequestState, Rows
from everyflop.kernels.sampling.step_inputs import Placement, PlannedTokens, place_tokens, resolve_tokens
from everyflop.layers.batch import Batch, LayerView

# More changes to the page tables than a bucket has room for go in a copy of their own.
FEWEST_PAGE_UPDATES, MOST_PAGE_UPDATES = 16, 256

Shared = dict[TilePlanner, SharedTiles[Tensor]]


@dataclass(frozen=True)
class StepShape:
    """What is the same in every step. `page_tables` is [groups, requests, pages]."""

    planners: tuple[TilePlanner, ...]
    page_tables: Tensor
    page_size: int
    adapters: int = 0
    recurrent: bool = False
    drafting: bool = False


def _spans(sizes: list[int]) -> tuple[list[slice], int]:
    offsets = aligned_offsets(sizes)
    return [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=False)], offsets[-1]


class RowBucket:
    """The words of `size` rows of logits, and last, where in the results this step's tokens go."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._spans, words = _spans([size] * 5 + [1])
        self.padding = np.zeros(words, np.int32)
        requests, _, _, masks, _, _ = self._spans
        self.padding[requests] = self.padding[masks] = -1

    def bind(self, words: Tensor) -> None:
        *columns, self.row_tokens, self.results_start = (words[span] for span in self._spans)
        self.rows = Rows(*columns)

    def fill(self, host: Ints, plan: StepPlan, masked_rows: Ints | None, results_start: int) -> None:
        requests, offsets, counts, masks, row_tokens, start = (span.start for span in self._spans)
        count = len(plan.row_requests)
        host[:] = self.padding
        host[start] = results_start
        host[requests : requests + count], host[row_tokens : row_tokens + count] = plan.row_requests, plan.row_tokens
        host[counts : counts + count] = plan.logit_counts.repeat(plan.logit_counts) if plan.depth else 1
        if plan.depth:
            host[offsets : offsets + count] = plan.row_offsets
        if masked_rows is not None:
            host[masks + masked_rows] = np.arange(len(masked_rows))

    def fill_sequences(self, host: Ints, request_indices: Ints, logit_counts: Ints) -> None:
        requests, _, counts, *_ = self._spans
        host[:] = self.padding
        host[requests][: len(request_indices)], host[counts][: len(request_indices)] = request_indices, logit_counts


class Bucket:
    """The words of `size` tokens, and what the device works out from them."""

    def __init__(self, size: int, shape: StepShape) -> None:
        self.size, self._shape = size, shape
        self.page_updates = min(max(size, FEWEST_PAGE_UPDATES), MOST_PAGE_UPDATES)
        self._used_tiles = {planner: planner.for_tokens(size).capacity(size) for planner in shape.planners}
        sizes = [size] * len(PlannedTokens._fields) + [2 * self.page_updates]
        sizes.append(adapter_tile_capacity(size, shape.adapters) * ADAPTER_TILE_FIELDS)
        sizes.append(min(size, shape.page_tables.shape[1]) * STATE_FIELDS * shape.recurrent)
        tile_sizes = [tiles * TILE_FIELDS for capacity in self._used_tiles.values() for tiles in capacity]
        spans, words = _spans(sizes + tile_sizes)
        *self._planned, self._updates, self._adapter_tiles, self._state_rows = spans[: len(sizes)]
        tiles = spans[len(sizes) :]
        sized = [planner.for_tokens(size) for planner in self._used_tiles]
        self._tiles = list(zip(self._used_tiles, sized, tiles[::2], tiles[1::2], strict=True))
        self._all_tiles = slice(words - sum(tile_sizes), words)
        self.padding = np.zeros(words, np.int32)
        self.padding[self._planned[1]] = self.padding[self._planned[-1]] = -1
        self.padding[self._updates] = self.padding[self._adapter_tiles] = -1
        self.padding[self._state_rows].reshape(-1, STATE_FIELDS)[:] = EMPTY_STATE_ROW

    def bind(self, words: Tensor, derived: Tensor) -> None:
        """`derived` has three rows and one for each group, of at least `size` aligned words."""
        self._words = words
        self.planned = PlannedTokens(*(words[span] for span in self._planned))
        own = derived[:, : self.size]
        self.resolved, self.token_ids, self.shortfalls = own[:2], own[0], own[1]
        state_rows = words[self._state_rows].view(-1, STATE_FIELDS) if self._shape.recurrent else None
        self._placement = Placement(own[2], own[3:], words[self._all_tiles].view(-1, TILE_FIELDS), state_rows)

    def fill(self, host: Ints, plan: StepPlan) -> None:
        """Every word is rewritten, so nothing of an earlier plan survives in the padding."""
        count, updates = len(plan.token_ids), plan.page_updates.shape[1]
        host[:] = self.padding
        columns = (
            plan.token_ids,
            plan.token_requests,
            plan.positions,
            plan.assumed_lengths,
            plan.rotation_offsets,
            plan.next_ids,
        )
        for span, column in zip(self._planned, columns, strict=True):
            if column is not None:
                host[span.start : span.start + count] = column
        if 0 < updates <= self.page_updates:
            host[self._updates].reshape(2, -1)[:, :updates] = plan.page_updates
        for planner, sized, short, long in self._tiles:
            tables = host[short].reshape(-1, TILE_FIELDS), host[long].reshape(-1, TILE_FIELDS)
            self._used_tiles[planner] = sized.plan(_sequences(plan), *tables)
        if plan.lora_indices is not None:
            adapter_tiles = host[self._adapter_tiles].reshape(-1, ADAPTER_TILE_FIELDS)
            fill_adapter_tiles(plan.lora_indices.repeat(plan.counts), adapter_tiles)
        if plan.state_rows is not None:
            host[self._state_rows][: plan.state_rows.size] = plan.state_rows.ravel()

    def next_tokens(self, state: RequestState) -> Tensor:
        return next_tokens(self.planned, None if self._shape.recurrent else self.shortfalls, state)

    def resolve(self, state: RequestState) -> None:
        resolve_tokens(self.planned, state, self._shape.recurrent, self.resolved)

    def place(self, shared: Shared | None = None) -> None:
        shape, updates = self._shape, self._words[self._updates].view(2, -1)
        placements = [self._placement]
        if shared and shape.drafting:
            placements += [self._placement._replace(tiles=tables.suffix_tiles) for tables in shared.values()]
        for out in placements:
            place_tokens(
                self.planned, self.shortfalls, shape.page_tables, shape.page_size, updates, out, shape.drafting
            )

    def batches(
        self,
        views: list[LayerView],
        plan: StepPlan | None,
        adapted: bool = False,
        keep_states: bool = True,
        shared: Shared | None = None,
        decoding: bool = False,
    ) -> list[Batch]:
        """Each layer's views of the buffers. Without `plan`, as for a graph, all tiles and rows are there.

        A step that is known to be `decoding` has no long tiles, and spares their launch.
        """
        shape, words, placed = self._shape, self._words, self._placement
        adapter_tiles = words[self._adapter_tiles].view(-1, ADAPTER_TILE_FIELDS) if adapted else None
        state_rows = None if placed.state_rows is None else placed.state_rows[: len(plan.counts) if plan else None]
        if state_rows is not None and not keep_states:
            state_rows = state_rows.clone()
            state_rows[:, STATE_STORES + 1 :: 2].fill_(NO_STATE)
        sequences = self._true_sequences(plan) if plan else Sequences(*np.empty((3, 0), np.int32))
        tiles: dict[TilePlanner | None, tuple[Tensor, Tensor]] = {None: (words[:0].view(0, TILE_FIELDS),) * 2}
        for planner, _, short, long in self._tiles:
            shorts, longs = self._used_tiles[planner] if plan else (None, 0 if decoding else None)
            tiles[planner] = words[short].view(-1, TILE_FIELDS)[:shorts], words[long].view(-1, TILE_FIELDS)[:longs]

        def batch(view: LayerView) -> Batch:
            attention = AttentionPlan(sequences, shape.page_tables[view.group], *tiles[view.planner])
            if planner := view.planner:
                decode, own = planner.for_tokens(self.size).decode, shared.get(planner) if shared else None
                attention = replace(attention, repeatable=planner.repeatable, decode=decode, shared=own)
            kv_slots = placed.kv_slots[view.group]
            return Batch(self.token_ids, placed.rotation_rows, kv_slots, attention, adapter_tiles, state_rows)

        distinct = {view: batch(view) for view in set(views)}
        return [distinct[view] for view in views]

    def _true_sequences(self, plan: StepPlan) -> Sequences:
        """Attention's reference reads them. The kernels take only long chunks from them, which never move."""
        if plan.assumed_lengths is None or self._shape.recurrent or kernel_chip(self.shortfalls, "attention"):
            return _sequences(plan)
        shortfalls = self.shortfalls.cpu().numpy()[plan.counts.cumsum() - plan.counts]
        return _sequences(plan)._replace(first_positions=plan.first_positions - shortfalls)


def _sequences(plan: StepPlan) -> Sequences:
    return Sequences(plan.request_indices, plan.counts, plan.first_positions)
