"""Deals a step's tokens into two even halves, with buffers of their own, and runs them out of phase."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from everyflop.core.overlap import OverlapCosts
from everyflop.core.step import Ints, StepPlan
from everyflop.hardware.transfer import aligned_offsets
from everyflop.kernels.attention.paged import AttentionPlan
from everyflop.kernels.attention.streamed import COUNTERS
from everyflop.kernels.attention.tiles import TILE_FIELDS, Sequences
from everyflop.kernels.runtime.lanes import Lanes
from everyflop.layers.batch import Batch
from everyflop.models.overlapped import forward_in_halves
from everyflop.runner.paged_model import PagedModel

_NO_SEQUENCES = Sequences(*np.empty((3, 0), np.int32))


def deal(plan: StepPlan) -> tuple[Ints, Ints]:
    """The tokens of each half. Every other lone token goes to the second, and the rest are cut in their order."""
    tokens = np.arange(len(plan.token_ids))
    dealt = (plan.counts.cumsum() - 1)[plan.counts == 1][1::2]
    first, rest = np.split(np.delete(tokens, dealt), [(len(tokens) + 1) // 2])
    return first, np.concatenate([dealt, rest])


def sequences_of(plan: StepPlan, tokens: Ints) -> Sequences:
    requests = plan.token_requests[tokens]
    starts = np.diff(requests, prepend=-1).nonzero()[0]
    return Sequences(requests[starts], np.diff(starts, append=len(tokens)), plan.positions[tokens[starts]])


class Halves:
    """All the model's layers share one view."""

    def __init__(self, model: PagedModel, page_table: Tensor, costs: OverlapCosts, lanes: Lanes) -> None:
        self.costs = costs
        self._model, self._page_table, self._lanes, self._planner = model, page_table, lanes, model.views[0].planner
        largest = max(costs.sizes)
        self._words = page_table.new_zeros(max(self._layout(size)[1][-1] for size in costs.sizes))
        self._staging = torch.zeros(2, len(self._words), dtype=torch.int32, pin_memory=page_table.is_cuda)
        # Token ids, rotation rows and KV slots. Until the first step, every token is padding.
        self._tokens = page_table.new_zeros(3, largest)
        self._tokens[2] = -1
        self._residual = model.hidden.new_zeros(largest, model.hidden.shape[1])
        # The shared ones serve the GEMMs' lane.
        self._counters = page_table.new_zeros(COUNTERS)
        self._sequences, self._places = (_NO_SEQUENCES, _NO_SEQUENCES), self._words[:0]

    def choose(self, plan: StepPlan) -> int | None:
        """The size to run the step at, or None to leave it whole."""
        if plan.images is not None or plan.lora_indices is not None or plan.shared is not None:
            return None
        keys = int(plan.first_positions @ (plan.counts == 1).astype(np.int64))
        return self.costs.choose(len(plan.token_ids), keys, int(plan.positions.sum()) - keys)

    def send(self, plan: StepPlan, whole: Batch, size: int, turn: int) -> None:
        """`whole` is the step as the device has placed it."""
        sources, self._places = self._send_tables(plan, size, turn)
        own, padding, sources = self._tokens[:, :size], sources < 0, sources.clamp(min=0)
        for row, values in zip(own, (whole.token_ids, whole.rotation_rows, whole.kv_slots), strict=True):
            torch.index_select(values, 0, sources, out=row)
        own[2].masked_fill_(padding, -1)

    def forward(self, size: int, plan: StepPlan | None) -> None:
        """The part that a graph holds."""
        _, _, *tiles = self._tables(self._words, size)
        halves = []
        for half, tokens in enumerate(self._tokens[:, :size].chunk(2, 1)):
            sequences = self._sequences[half] if plan else _NO_SEQUENCES
            short, long = tiles[2 * half : 2 * half + 2]
            attention = AttentionPlan(sequences, self._page_table, short, long, counters=self._counters)
            halves.append(Batch(tokens[0], tokens[1], tokens[2], attention))
        model, residuals = self._model, self._residual[:size].chunk(2)
        forward_in_halves(model.decoder, halves, model.caches, residuals, self._lanes)

    def collect(self, plan: StepPlan) -> None:
        """Put the hidden states where the model's own forward pass leaves them."""
        count = len(plan.token_ids)
        torch.index_select(self._residual, 0, self._places[:count], out=self._model.hidden[:count])

    def _send_tables(self, plan: StepPlan, size: int, turn: int) -> tuple[Tensor, Tensor]:
        """Returns which of the step's tokens each place holds, or -1, and the place of each token."""
        words = self._layout(size)[1][-1]
        sources, places, *tiles = (table.numpy() for table in self._tables(self._staging[turn], size))
        sources[:] = -1
        first, second = deal(plan)
        self._sequences = sequences_of(plan, first), sequences_of(plan, second)
        for half, tokens in enumerate((first, second)):
            places[tokens] = own = half * size // 2 + np.arange(len(tokens))
            sources[own] = tokens
            if self._planner:
                self._planner.for_tokens(size // 2).plan(self._sequences[half], *tiles[2 * half : 2 * half + 2])
        self._words[:words].copy_(self._staging[turn, :words], non_blocking=True)
        on_device = self._tables(self._words, size)
        return on_device[0], on_device[1]

    def _layout(self, size: int) -> tuple[list[tuple[int, ...]], list[int]]:
        """The shapes and offsets of the sources, the places, and each half's short and long tiles."""
        tiles = self._planner.for_tokens(size // 2).capacity(size // 2) if self._planner else (0, 0)
        shapes: list[tuple[int, ...]] = [(size,), (size,), *((count, TILE_FIELDS) for count in tiles * 2)]
        return shapes, aligned_offsets(list(map(prod, shapes)))

    def _tables(self, words: Tensor, size: int) -> list[Tensor]:
        shapes, offsets = self._layout(size)
        return [words[at : at + prod(shape)].view(shape) for shape, at in zip(shapes, offsets, strict=False)]
