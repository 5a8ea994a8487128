"""Fits images into steps. A chunk of prompt stops before an image until the vision tower has encoded it.

The tower's work counts against the step's token budget, at what the language model would do in the same time. It is
cut between layers, so even one huge image takes many steps, and running streams get a token in each.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from math import ceil

import numpy as np

from everyflop.core.image_steps import MAX_PASS_PATCHES, EncoderWork, ImageLimits, ImageTokens
from everyflop.core.request import Request
from everyflop.core.request_table import NO_INDEX, RequestTable, Sequence
from everyflop.core.step import Ints, StepPlan
from everyflop.kv_cache.encoder_cache import EncoderCache
from everyflop.lora.indices import LoraIndices
from everyflop.scheduler.image_layout import ImageLayout, PlacedImage, lay_out_images


@dataclass(slots=True)
class _Encoding:
    """The one image that the tower is in the middle of. `costs` has an entry for each layer still to run."""

    key: Hashable
    work: EncoderWork
    costs: list[float]
    wanted: bool = True


class ImageScheduler:
    def __init__(self, limits: ImageLimits, step_tokens: int, table: RequestTable, adapters: LoraIndices) -> None:
        self._limits, self._step_tokens, self._table, self._adapters = limits, step_tokens, table, adapters
        self.cache = EncoderCache(limits.cache_tokens)
        # By request id, for those that have images.
        self.layouts: dict[int, ImageLayout] = {}
        self.encoded = 0
        # What the step has left for others. Nothing once a chunk is cut short, so that no later request overtakes it.
        self.spare = 0
        # By request index: where its last image ends, and the shift of all positions from there on.
        self._ends, self._shifts = np.zeros((2, len(table.lengths)), np.int32)
        self._encoding: _Encoding | None = None
        self._work: list[EncoderWork] = []
        # The tower holds an adapter's index itself, since the request may not be running yet.
        self._adapter: str | None = None
        self._spent_adapters: list[str | None] = []

    def add(self, request: Request) -> None:
        self.layouts[request.id] = lay_out_images(request, self._limits, self._step_tokens)

    def seat(self, sequence: Sequence) -> None:
        layout = self.layouts[sequence.request.id]
        self._ends[sequence.request_index], self._shifts[sequence.request_index] = layout.end, layout.shifts[-1]

    def remove(self, sequence: Sequence) -> None:
        del self.layouts[sequence.request.id]
        if sequence.request_index != NO_INDEX:
            self._ends[sequence.request_index] = self._shifts[sequence.request_index] = 0
        if not self.layouts:
            self._abandon()
            self.end_step(None)

    def fit_running(self, running: Ints, counts: Ints) -> None:
        """Cut `counts` back, in place, to what can be computed."""
        table, stalled = self._table, False
        self.spare = self._step_tokens - int(counts.sum())
        for place in ((table.computed[running] < self._ends[running]) & (counts > 0)).nonzero()[0].tolist():
            request_index, wanted = running.item(place), counts.item(place)
            request, first = table.sequences[request_index].request, table.computed.item(request_index)
            counts[place] = self.fit(request, first, wanted, self.spare + wanted)
            stalled |= counts.item(place) < wanted
        if stalled:
            self.spare = 0

    def fit(self, request: Request, first: int, count: int, room: int) -> int:
        """How many of `count` tokens from `first` on can be computed. They and the tower's work share `room`."""
        end, spent = first + count, 0
        for image, own in self.layouts[request.id].overlapping(first, end):
            if (start := image.positions.item(own.start)) >= end:
                break
            spent += self._encode(image, request.adapter, room - spent - (start - first))
            is_ready = self.cache.hold(image.key) is not None and not self._is_encoding(image)
            end = min(end, max(start, first + room - spent)) if is_ready else start
            seen = image.within(start, end)
            if seen.stop > seen.start and image.ahead[seen.stop - 1]:
                whole = (image.ahead[seen] == 0).nonzero()[0]
                end = image.positions.item(seen.start + (whole[-1] + 1 if len(whole) else 0))
        self.spare = max(0, room - spent - count) if end == first + count else 0
        return end - first

    def end_step(self, plan: StepPlan | None) -> list[EncoderWork]:
        """Complete the plan. Returns what the tower must do before it."""
        if plan:
            self._lay_out(plan)
        if self._encoding and not self._encoding.wanted:
            self._abandon()
        if self._encoding:
            self._encoding.wanted = False
        for adapter in self._spent_adapters:
            self._adapters.release(adapter)
        self.cache.release_all()
        work, self._work, self._spent_adapters = self._work, [], []
        return work

    def forget(self) -> None:
        """Between steps."""
        self._abandon()
        self.cache.clear()
        self.end_step(None)

    def _lay_out(self, plan: StepPlan) -> None:
        """Add the images' tokens to the plan, and the shifts that they cause."""
        shifts = self._shifts[plan.token_requests]
        parts = []
        for place in (plan.first_positions < self._ends[plan.request_indices]).nonzero()[0].tolist():
            layout = self.layouts[self._table.request_ids.item(plan.request_indices.item(place))]
            first, first_token = plan.first_positions.item(place), int(plan.counts[:place].sum())
            end = min(first + plan.counts.item(place), layout.end)
            shifts[first_token : first_token + end - first] = layout.shifts[first:end]
            for image, own in layout.overlapping(first, end):
                rows = self.cache.hold(image.key)
                assert rows is not None
                parts.append((image.positions[own] + first_token - first, rows[own], image.grid[own], image.ahead[own]))
        if self._limits.grid_positions:
            plan.rotation_offsets = shifts
        if parts:
            plan.images = ImageTokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _is_encoding(self, image: PlacedImage) -> bool:
        return self._encoding is not None and self._encoding.key == image.key

    def _encode(self, image: PlacedImage, adapter: str | None, room: int) -> int:
        """Plan as much of the image's encoding as fits, and at least one layer a step. Returns the cost."""
        if not self._is_encoding(image) and (self.cache.hold(image.key) is not None or not self._begin(image, adapter)):
            return 0
        encoding = self._encoding
        assert encoding is not None
        encoding.wanted = True
        totals = np.cumsum(encoding.costs)
        layers = max(int(totals.searchsorted(room, "right")), int(not self._work))
        if layers == 0:
            return 0
        self._work.append(encoding.work._replace(layers=layers))
        encoding.work, encoding.costs = encoding.work._replace(pixels=None), encoding.costs[layers:]
        if not encoding.costs:
            self.encoded += 1
            self._end_encoding()
        return ceil(totals[layers - 1])

    def _begin(self, image: PlacedImage, adapter: str | None) -> bool:
        """Requests come here oldest first, so an image that none has asked for in this step must give way."""
        if self._encoding and self._encoding.wanted:
            return False
        self._abandon()
        if (rows := self.cache.allocate(image.key, len(image.positions))) is None:
            return False
        at_once, costs = (1, [0.0]) if image.pixels.is_embedded else self._passes(image.pixels.tiles, len(rows))
        work = EncoderWork(0, image.pixels, rows, at_once, self._adapters.acquire(adapter))
        self._encoding, self._adapter = _Encoding(image.key, work, costs), adapter
        return True

    def _passes(self, tiles: int, tokens: int) -> tuple[int, list[float]]:
        """How many tiles the tower takes at once, and the cost of each layer of each pass."""
        limits = self._limits
        patches = tokens // tiles * limits.patches_per_token
        cost = patches * (limits.patch_cost + patches * limits.pair_cost)
        at_once = max(1, min(int(self._step_tokens / (cost * limits.layers)), MAX_PASS_PATCHES // patches))
        sizes = (min(at_once, tiles - done) for done in range(0, tiles, at_once))
        return at_once, [cost * size for size in sizes for _ in range(limits.layers)]

    def _abandon(self) -> None:
        if self._encoding:
            self.cache.discard(self._encoding.key)
            self._end_encoding()

    def _end_encoding(self) -> None:
        self._spent_adapters.append(self._adapter)
        self._encoding = None
