"""The tiles of a step whose sequences share prefixes, in a buffer of their own so that no other step copies them."""

from math import prod

import torch
from torch import Tensor

from everyflop.core.step import MIN_SAVED_KEYS, Ints, StepPlan
from everyflop.hardware.transfer import aligned_offsets
from everyflop.kernels.attention.shared_tiles import SharedTiles, Words, plan_shared, shared_shapes
from everyflop.kernels.attention.tiles import Sequences, TilePlanner
from everyflop.layers.batch import LayerView


class SharedPrefixInputs:
    def __init__(self, views: list[LayerView], sizes: list[int], max_length: int, like: Tensor) -> None:
        self._planners = planners = [
            *{view.planner: None for view in views if view.planner and view.planner.shared_tiles}
        ]
        # The buckets in which sharing can pay.
        self.sizes = {size for size in sizes if planners and (size - 1) * max_length >= MIN_SAVED_KEYS}
        self._shapes = {
            size: [shape for planner in planners for shape in shared_shapes(planner.for_tokens(size), size)]
            for size in self.sizes
        }
        self._offsets = {size: aligned_offsets(list(map(prod, shapes))) for size, shapes in self._shapes.items()}
        self._words = like.new_zeros(max((offsets[-1] for offsets in self._offsets.values()), default=0))
        self._staging = torch.zeros(2, len(self._words), dtype=torch.int32, pin_memory=like.is_cuda)
        self._host: Ints = self._staging.numpy()

    def send(self, plan: StepPlan, size: int, turn: int) -> None:
        assert plan.shared is not None
        sequences = Sequences(plan.request_indices, plan.counts, plan.first_positions)
        for planner, tables in self._tables(self._host[turn], size).items():
            plan_shared(planner.for_tokens(size), sequences, plan.shared, tables)
        words = self._offsets[size][-1]
        self._words[:words].copy_(self._staging[turn, :words], non_blocking=True)

    def on_device(self, size: int) -> dict[TilePlanner, SharedTiles[Tensor]]:
        return self._tables(self._words, size)

    def _tables(self, words: Words, size: int) -> dict[TilePlanner, SharedTiles[Words]]:
        spans = zip(self._offsets[size], self._shapes[size], strict=False)
        views = (words[offset : offset + prod(shape)].reshape(shape) for offset, shape in spans)
        return {planner: SharedTiles(*(next(views) for _ in SharedTiles._fields)) for planner in self._planners}
