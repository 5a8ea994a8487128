"""Decides what each step computes.

There are no prefill and decode phases. Each sequence's count of computed tokens chases its length under one token
budget, oldest first. Chunked prefill, prefix hits, recomputing after preemption and draft tokens all follow from that.
"""

import time
from typing import Protocol

import numpy as np

from everyflop.core.errors import RequestError
from everyflop.core.image_steps import EncoderWork
from everyflop.core.limits import Limits
from everyflop.core.request import Request
from everyflop.core.request_table import NO_INDEX, RequestTable, Sequence
from everyflop.core.step import Ints, StepPlan
from everyflop.kv_cache.connectors.connector import KVConnector
from everyflop.kv_cache.manager import KVCacheManager
from everyflop.lora.indices import LoraIndices
from everyflop.scheduler.forecast import Forecast
from everyflop.scheduler.images import ImageScheduler
from everyflop.scheduler.pacing import paced_budget
from everyflop.scheduler.planning import lay_out_step
from everyflop.scheduler.queue import WaitingQueue
from everyflop.scheduler.shared_prefixes import PrefixTree


class DraftCounts(Protocol):
    def __call__(self, request_indices: Ints, room: int) -> Ints | None:
        """How many drafts each decoding sequence should verify, if any. The step has `room` for that many more."""


class Scheduler:
    def __init__(self, limits: Limits, connector: KVConnector | None = None) -> None:
        self.limits = limits
        self.table = RequestTable(limits.sequences, limits.max_length, limits.page_size, limits.groups.count)
        self.cache = KVCacheManager(self.table, limits, connector)
        self.adapters = LoraIndices(limits.adapters)
        tower = limits.images
        self.images = ImageScheduler(tower, limits.step_tokens, self.table, self.adapters) if tower else None
        # What the vision tower must do before the last plan. There may be some even where there was no plan.
        self.encoder_work: list[EncoderWork] = []
        self.sequences: dict[int, Sequence] = {}
        self.waiting = WaitingQueue(limits.by_priority)
        # Those that the last plan gave a request index.
        self.seated: list[Sequence] = []
        self.preemptions = self.prefix_query_tokens = self.prefix_hit_tokens = 0
        # Of NumPy's own index type, which halves the cost of each look-up.
        self._running = np.empty(0, np.intp)
        self._some_stopped = self._planned_last = False
        self._forecast = Forecast(limits.pages, limits.page_size, limits.groups)
        self._prefixes = PrefixTree(self.table, limits.page_size)

    @property
    def running(self) -> Ints:
        """The request indices that hold pages, in the order in which they get the budget."""
        if self._some_stopped:
            self._running, self._some_stopped = self._running[self.table.page_counts[self._running] > 0], False
        return self._running

    def add(self, request: Request) -> None:
        if request.id in self.sequences:
            raise RequestError(f"Request {request.id} is already in the engine.")
        if request.images:
            if self.images is None:
                raise RequestError("This model takes no images, or runs without its vision tower.", "prompt")
            self.images.add(request)
        sequence = self.sequences[request.id] = Sequence(self.cache.receive(request))
        self.waiting.add(sequence)

    def remove(self, request_id: int) -> None:
        """End a request. What a step in flight returns for it is stale, and its serial says so."""
        sequence = self.sequences.pop(request_id)
        if self.waiting.discard(sequence):
            self.cache.stop_waiting(request_id)
        elif sequence.request_index != NO_INDEX:
            self._stop_running(sequence)
        if sequence.request.images and self.images:
            self.images.remove(sequence)
        if (request_index := sequence.request_index) != NO_INDEX:
            table = self.table
            length = table.lengths.item(request_index)
            written = length - table.prompt_lengths.item(request_index)
            self._forecast.observe(written, length == table.limits.item(request_index))
            table.vacate(request_index)

    def schedule(self, draft_counts: DraftCounts | None = None) -> StepPlan | None:
        """Plan a step, and count its tokens as computed. One step at most may be unread."""
        preemptions, self.seated, self.encoder_work = self.preemptions, [], []
        images = self.images if self.images and self.images.layouts else None
        may_pace = self.limits.overlap and not images and self.waiting
        budget = self._paced_budget() if may_pace else self.limits.step_tokens
        request_indices, counts = self._continue_running(budget, images)
        self.cache.plan_running(request_indices, counts)
        # A sequence preempted just now may have a token in flight, and must not return before it is read.
        if self.waiting and self.preemptions == preemptions:
            request_indices, counts = self._admit(request_indices, counts, budget, images)
        plan = None
        if len(request_indices):
            if draft_counts is not None:
                counts = self._with_drafts(request_indices, counts, draft_counts)
            plan = lay_out_step(self.table, self.cache, request_indices, counts, self.limits)
            plan.lora_indices = self.table.lora_indices[request_indices] if self.adapters.in_use else None
            if self._prefixes.may_share:
                plan.shared = self._prefixes.in_step(self.running, plan)
        if images:
            self.encoder_work = images.end_step(plan)
        self.cache.end_step(idle=plan is None and not self._planned_last)
        self._planned_last = plan is not None
        return plan

    def preempt_all(self) -> None:
        """They keep their order, and are computed again from their first token. No step may be unread."""
        for request_index in self.running[::-1].tolist():
            self._preempt(request_index)

    def audit(self) -> None:
        self.cache.audit(self.running)
        if self.images:
            self.images.cache.audit()
        seated = {sequence.request_index for sequence in self.sequences.values()} - {NO_INDEX}
        if seated != self.table.sequences.keys() or len(self.running) + len(self.waiting) != len(self.sequences):
            raise RuntimeError("Request indices and requests do not match.")

    def _paced_budget(self) -> int:
        """For the prompt that is under way, or else the next."""
        table, running = self.table, self.running
        under_way = running[table.computed[running] < table.prompt_lengths[running]]
        request = (table.sequences[under_way.item(0)] if len(under_way) else self.waiting.first()).request
        prompt = len(request.prompt_token_ids)
        output = self._forecast.likely_output(table.limit_of(request) - prompt)
        return paced_budget(self.limits, len(self.sequences), len(running), prompt, output)

    def _continue_running(self, budget: int, images: ImageScheduler | None) -> tuple[Ints, Ints]:
        table, limits, pages = self.table, self.limits, self.cache.pages
        if limits.rope_switch is not None:
            self._restart_past_rope_switch(limits.rope_switch)
        running = self.running
        self.cache.begin_step(running)
        pending = table.pending[running]
        lengths = table.lengths[running] + pending
        counts = np.maximum(lengths - table.computed[running], 0) * (lengths < table.limits[running])
        if limits.take_turns and len(running) > 1:
            counts[pending > 0] = 0
            # Those held back now are the next step's, which would otherwise be empty.
            counts[(counts == 1).nonzero()[0][(len(running) + 1) // 2 :]] = 0
        if np.count_nonzero(counts > 1) and counts.sum() > budget:
            allowed = np.clip(budget - (counts.cumsum(dtype=np.int32) - counts), 0, counts)
            # Only the device knows where a run of accepted drafts ends, so it cannot be cut.
            counts = allowed * ((allowed == counts) | (pending <= 1))
        if images:
            images.fit_running(running, counts)
        extra = pages.shortfall(running, counts)
        if np.count_nonzero(extra):
            while extra.sum() > pages.pool.available:
                self._preempt(int(running[-1]))
                running, counts, extra = running[:-1], counts[:-1], extra[:-1]
            short = extra.nonzero()[0]
            pages.grow(running[short], counts[short])
        if np.count_nonzero(counts) == len(counts):
            return running, counts
        return running[counts > 0], counts[counts > 0]

    def _with_drafts(self, request_indices: Ints, counts: Ints, draft_counts: DraftCounts) -> Ints:
        """Drafts get only the budget and the pages that nothing else needs."""
        table, pages, switch = self.table, self.cache.pages, self.limits.rope_switch
        room = self.limits.drafting_tokens - int(counts.sum())
        if room <= 0 or (wanted := draft_counts(request_indices, room)) is None:
            return counts
        lengths = table.lengths[request_indices] + table.pending[request_indices]
        ends = table.limits[request_indices] - 1
        if switch is not None:
            ends = np.where(table.rotation_offsets[request_indices] == 0, np.minimum(ends, switch), ends)
        decoding = (table.computed[request_indices] + counts == lengths) & (
            lengths > table.prompt_lengths[request_indices]
        )
        drafts = np.maximum(np.minimum(wanted, ends - lengths), 0) * decoding
        drafts *= drafts.cumsum() <= room
        extra = pages.shortfall(request_indices, counts + drafts)
        if np.count_nonzero(extra):
            if extra.sum() > pages.pool.available:
                return counts + drafts * (extra == 0)
            pages.grow(request_indices[extra > 0], (counts + drafts)[extra > 0])
        return counts + drafts

    def _restart_past_rope_switch(self, switch: int) -> None:
        table, running = self.table, self.running
        crossed = (table.rotation_offsets[running] == 0) & (table.lengths[running] + table.pending[running] > switch)
        for request_index in running[crossed][::-1].tolist():
            self._preempt(request_index)

    def _stop_running(self, sequence: Sequence) -> None:
        self._some_stopped = True
        self.cache.detach(sequence)
        self.adapters.release(sequence.request.adapter)

    def _preempt(self, request_index: int) -> None:
        sequence = self.table.sequences[request_index]
        self._stop_running(sequence)
        self.waiting.add(sequence, at_front=True)
        self.preemptions += 1

    def _admit(
        self, request_indices: Ints, counts: Ints, budget: int, images: ImageScheduler | None
    ) -> tuple[Ints, Ints]:
        """Add waiting sequences to the step in order, while budget, request indices and pages last."""
        table, cache, running = self.table, self.cache, self.running
        budget, reserved = images.spare if images else budget - int(counts.sum()), None
        admitted: list[tuple[int, int]] = []
        # Those that wait for a connector. Each keeps its place in the queue, an index, and the pages that it will need.
        passed: list[Sequence] = []
        while self.waiting and budget > 0:
            sequence = self.waiting.first()
            request, is_new = sequence.request, sequence.request_index == NO_INDEX
            if (is_new and table.free_indices <= len(passed)) or not self.adapters.has_room_for(request.adapter):
                break
            if reserved is None:
                reserved = self._forecast.peak_growth(table, running)
            if (owed := cache.pages_owed(request.id)) is not None:
                self.waiting.discard(sequence)
                passed.append(sequence)
                reserved += owed
                continue
            length = len(request.prompt_token_ids) if is_new else table.lengths.item(sequence.request_index)
            keys = self._prefix_keys(sequence, length)
            if (prefix := cache.find_prefix(keys)) is None:
                break
            needed = cache.pages.pages_needed(prefix, length, self.limits.step_tokens)
            reserved += self._forecast.pages_to_come(length, table.limit_of(request))
            others_hold_pages = len(running) or admitted or cache.transfers_hold_pages
            if others_hold_pages and needed + reserved > cache.pool.available:
                break
            if cache.restore(sequence, keys, prefix, needed):
                continue

            cached = prefix.end * self.limits.page_size
            count = min(length - cached, budget)
            left = budget - count
            if images and request.images:
                if (count := images.fit(request, cached, count, budget)) == 0:
                    break
                left = images.spare
            self._start(sequence, length, cached)
            cache.attach(sequence, prefix, length, count)
            self._prefixes.admit(sequence.request_index, cached * self.limits.groups.full)
            admitted.append((sequence.request_index, count))
            budget = left
        for sequence in reversed(passed):
            self.waiting.add(sequence, at_front=True)
        if not admitted:
            return request_indices, counts
        new_indices, new_counts = np.array(admitted, np.int32).T
        self._running = np.concatenate([running, new_indices])
        if self.limits.by_priority:
            levels = [self.waiting.level(table.sequences[each]) for each in self._running.tolist()]
            self._running = self._running[np.argsort(levels, kind="stable")]
        return np.concatenate([request_indices, new_indices], dtype=np.intp), np.concatenate([counts, new_counts])

    def _rotation_offset(self, length: int) -> int:
        switch = self.limits.rope_switch
        return switch if switch is not None and length > switch else 0

    def _prefix_keys(self, sequence: Sequence, length: int) -> list[bytes]:
        request = sequence.request
        # The last token is always computed, since it gives the logits. A cached position has none.
        scored = request.params.prompt_logprobs is not None and length == len(request.prompt_token_ids)
        return self.cache.pages.prefix_keys(sequence, 0 if scored else length - 1, self._rotation_offset(length))

    def _start(self, sequence: Sequence, length: int, cached_tokens: int) -> None:
        self.waiting.discard(sequence)
        self.cache.stop_waiting(sequence.request.id)
        if sequence.request_index == NO_INDEX:
            self.table.occupy(sequence)
            self.seated.append(sequence)
            if sequence.request.images and self.images:
                self.images.seat(sequence)
            sequence.cached_tokens = cached_tokens
            sequence.queue_seconds = time.monotonic() - sequence.arrived_at
            self.prefix_query_tokens += len(sequence.request.prompt_token_ids)
            self.prefix_hit_tokens += cached_tokens
        self.table.rotation_offsets[sequence.request_index] = self._rotation_offset(length)
        self.table.lora_indices[sequence.request_index] = self.adapters.acquire(sequence.request.adapter)
