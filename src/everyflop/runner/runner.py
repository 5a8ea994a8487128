"""Owns what lives on the device between steps, and launches each step without waiting for it.

A step has these parts: any passes of a drafter; the forward pass; the tail, which is the head, the logit edits, the
draw and the update of each request's state; and the drafter's upkeep. When decoding, the last three are one CUDA graph.
A step whose sequences share prefixes has a forward pass of its own, so that no other launches the kernels for them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from everyflop.core.device_state import NO_HISTORY
from everyflop.core.image_steps import EncoderWork
from everyflop.core.overlap import MOST_WHOLE_TOKENS
from everyflop.core.step import Ints, SamplingBatch, ScoreRequest, StepPlan, StepResult, bucket_sizes
from everyflop.hardware.transfer import upload
from everyflop.kernels.sampling.commit import commit
from everyflop.kernels.sampling.request_state import RequestState
from everyflop.lora.adapter import Adapter, place_adapter
from everyflop.runner.buckets import Bucket, RowBucket, StepShape
from everyflop.runner.drafting import Drafting, ShownStep
from everyflop.runner.halves import Halves
from everyflop.runner.images import EmbeddingRunner, ImageRunner
from everyflop.runner.inputs import StepInputs
from everyflop.runner.last_feed import feeding_only
from everyflop.runner.paged_model import PagedModel
from everyflop.runner.results import PendingResult, ResultBuffer
from everyflop.runner.shared_prefixes import SharedPrefixInputs
from everyflop.sampling.logprobs import SCORE_ROWS, PendingTable, score
from everyflop.sampling.sampler import Sampler
from everyflop.speculation.drafter import DraftCache
from everyflop.support.ranges import named_range

# The part's name, its size, and for a forward pass whether it has adapters.
GraphKey = tuple[str, int] | tuple[str, int, bool]
# Each part of a step takes the plan, or None while its graph is captured.
Part = Callable[[StepPlan | None], object]
_FORWARD_PARTS = "forward", "decode", "shared"


class ModelRunner:
    """Without a `sampler`, as on a rank that follows, it lends its share of the model and draws nothing."""

    # Whether the forward pass looks up the last step's tokens itself.
    _resolves_tokens = True
    images: ImageRunner | EmbeddingRunner | None = None
    halves: Halves | None = None

    def __init__(self, model: PagedModel, sampler: Sampler | None, drafting: Drafting | None = None) -> None:
        self.model, self.sampler, self.drafting = model, sampler, drafting
        self.drafter = drafting.drafter if drafting else None
        self.decoder, self.capacity, self.device = model.decoder, model.capacity, model.device
        capacity = self.capacity
        self.models = [model, drafting.model] if drafting and drafting.model else [model]
        # Whether a step takes the path with adapters. The two round differently, so a repeatable run keeps to one.
        self.paths = (False,) if not capacity.adapters else (True,) if model.repeatable else (False, True)
        self.state = sampler.state if sampler else RequestState.zeros(capacity.sequences, NO_HISTORY, self.device)
        table_shape = capacity.groups.count, capacity.sequences, -(-capacity.max_length // capacity.page_size)
        shape = StepShape(
            planners=tuple({view.planner: None for each in self.models for view in each.views if view.planner}),
            page_tables=torch.zeros(table_shape, dtype=torch.int32, device=self.device),
            page_size=capacity.page_size,
            adapters=capacity.adapters,
            recurrent=capacity.states > 0,
            drafting=capacity.drafting_tokens > 0,
        )
        self.page_tables = shape.page_tables
        self.inputs = StepInputs(shape, capacity.step_tokens, capacity.logit_rows)
        self._shared = SharedPrefixInputs(
            model.views, [each.size for each in self.inputs.buckets], capacity.max_length, shape.page_tables
        )
        if drafting and sampler:
            drafting.drafter.attach(
                sampler, DraftCache(drafting.caches, drafting.views, shape.page_tables, shape.page_size)
            )
        self.graphs: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._no_masks = torch.full((bucket_sizes(capacity.logit_rows)[-1],), -1, dtype=torch.int32, device=self.device)
        self._results = ResultBuffer(capacity.logit_rows, self.device)
        self._awaiting_masks: tuple[StepPlan, SamplingBatch, Bucket, RowBucket, PendingResult] | None = None

    @torch.inference_mode()
    def launch(self, plan: StepPlan, batch: SamplingBatch) -> PendingResult:
        """A batch with masked rows stops before its tail: fill `mask_buffer`, then call `sample`."""
        pending = self._results.next_result(len(plan.row_tokens))
        if batch.state_writes is not None and self.sampler:
            self.sampler.admit(batch.state_writes)
        passes = self.drafting.settings.passes(plan.depth) if self.drafting else 0
        bucket, rows = self.inputs.send(plan, batch.masked_rows, pending.turn, pages_first=passes > 0)
        if passes and self.drafter:
            own = self.inputs.send_sequences(plan, pending.turn) if self.drafter.by_sequence else rows
            for _ in range(passes):
                self._run(("draft", own.size), partial(self._draft, bucket, own), plan)
        if plan.depth and batch.masked_rows is not None and self.sampler:
            self.sampler.send_drafts(rows.rows.part(0, len(plan.row_requests)))
        self._before_forward(bucket, plan)
        adapted = self.paths[0 if plan.lora_indices is None else -1]
        if shares := plan.shared is not None and plan.images is None and bucket.size in self._shared.sizes:
            self._shared.send(plan, bucket.size, pending.turn.number)
        halved = self.halves.choose(plan) if self.halves and bucket.size > MOST_WHOLE_TOKENS else None
        if not (shares or halved) and plan.is_decode and batch.masked_rows is None and batch.logprob_rows is None:
            self._run(("decode", bucket.size, adapted), partial(self._decode, bucket, rows, adapted), plan)
            self._finish(batch, pending)
        else:
            if halved:
                self._forward_in_halves(bucket, halved, plan, pending.turn.number)
            else:
                forward = partial(self._forward, bucket, adapted, shares=shares, only=None if batch.scores else rows)
                self._run(("shared" if shares else "forward", bucket.size, adapted), forward, plan)
            self._awaiting_masks = plan, batch, bucket, rows, pending
            if batch.masked_rows is None:
                self._sample()
        return pending

    @torch.inference_mode()
    def encode(self, work: list[EncoderWork]) -> None:
        assert self.images is not None
        for each in work:
            self.images.encode(each)

    def mask_buffer(self, count: int) -> np.ndarray:
        assert self.sampler is not None
        return self.sampler.mask_buffer(count)

    def read_drafts(self) -> Ints:
        """Of a step that awaits its masks. It waits for the drafter's passes, and not for the forward pass."""
        assert self.sampler is not None
        return self.sampler.read_drafts()

    @torch.inference_mode()
    def sample(self) -> None:
        self._sample()

    def wait(self, pending: PendingResult) -> StepResult:
        return self._results.wait(pending)

    def place_adapter(self, adapter: Adapter, lora_index: int) -> None:
        place_adapter(self.decoder, adapter, lora_index)
        if self.images:
            self.images.place_adapter(adapter, lora_index)

    def parts(self, bucket: Bucket, rows: RowBucket) -> dict[GraphKey, Part]:
        """What can run at this size, by the key of its graph. `rows` is the largest that is no larger."""
        parts: dict[GraphKey, Part] = {}
        for adapted in self.paths:
            parts["forward", bucket.size, adapted] = partial(self._forward, bucket, adapted)
            if bucket.size in self._shared.sizes:
                parts["shared", bucket.size, adapted] = partial(self._forward, bucket, adapted, shares=True)
            if rows.size == bucket.size:
                parts["decode", bucket.size, adapted] = partial(self._decode, bucket, rows, adapted)
        if self.halves and bucket.size in self.halves.costs.sizes:
            parts["halves", bucket.size] = partial(self.halves.forward, bucket.size)
        if rows.size == bucket.size and self.decoder.has_head:
            parts["tail", rows.size] = partial(self._tail, rows)
        if rows.size == bucket.size and self.drafting and self.drafting.settings.passes(1):
            own = self.inputs.sequence_rows(rows.size) if self.drafting.drafter.by_sequence else rows
            parts["draft", own.size] = partial(self._draft, bucket, own)
        if self.drafter and self.drafter.follows:
            parts["follow", bucket.size] = partial(self._follow, bucket)
        return parts

    def score_known_tokens(self, request: ScoreRequest) -> PendingTable:
        (targets,) = upload(self.device, request.targets)
        # Cloned, so that the rows start on an aligned address whatever the hidden size.
        states = self.model.hidden[request.first_token : request.first_token + len(targets)].clone()
        chunks = zip(states.split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True)
        normalize = self.sampler is None or self.sampler.normalizes
        return [score(self.decoder.logits(chunk), own, request.top_count, None, normalize) for chunk, own in chunks]

    def _run(self, key: GraphKey, part: Part, plan: StepPlan) -> None:
        with named_range(key[0]):
            # No graph knows of images. The tail and the drafter have no need to.
            if (graph := self.graphs.get(key)) is not None and (plan.images is None or key[0] not in _FORWARD_PARTS):
                graph.replay()
            else:
                part(plan)

    def _before_forward(self, bucket: Bucket, plan: StepPlan) -> None:
        """For ranks, which must be told the tokens that the leader drew."""

    def _draft(self, bucket: Bucket, rows: RowBucket, plan: StepPlan | None) -> None:
        if self.drafting:
            shown = ShownStep(self.model, self.drafting.views, self.state, self.inputs, bucket, rows, plan)
            # The step's masks follow from its drafts, so they are not there yet.
            self.drafting.drafter.propose(shown, rows.rows._replace(masks=self._no_masks[: rows.size]))

    def _follow(self, bucket: Bucket, plan: StepPlan | None) -> None:
        if self.drafting:
            shown = ShownStep(self.model, self.drafting.views, self.state, self.inputs, bucket, None, plan)
            self.drafting.drafter.follow(shown)

    def _forward(
        self,
        bucket: Bucket,
        adapted: bool,
        plan: StepPlan | None,
        shares: bool = False,
        decoding: bool = False,
        only: RowBucket | None = None,
    ) -> Tensor:
        """With `only`, nothing but a drafter reads the hidden states of tokens that have no row there."""
        if self._resolves_tokens:
            bucket.resolve(self.state)
        shared = self._shared.on_device(bucket.size) if shares else None
        bucket.place(shared)
        batches = bucket.batches(self.model.views, plan, adapted, shared=shared, decoding=decoding)
        if self.images and plan and plan.images:
            batches = self.images.show(self.decoder, batches, plan.images)
        if only and plan and self.sampler and not (adapted or self.drafting or self.model.taps):
            return self.model.forward(batches, feeding_only(self.decoder, bucket.size, only, len(plan.row_tokens)))
        return self.model.forward(batches)

    def _forward_in_halves(self, bucket: Bucket, size: int, plan: StepPlan, turn: int) -> None:
        assert self.halves is not None
        bucket.resolve(self.state)
        bucket.place()
        self.halves.send(plan, bucket.batches(self.model.views[:1], None)[0], size, turn)
        self._run(("halves", size), partial(self.halves.forward, size), plan)
        self.halves.collect(plan)

    def _decode(self, bucket: Bucket, rows: RowBucket, adapted: bool, plan: StepPlan | None) -> None:
        hidden = self._forward(bucket, adapted, plan, decoding=True)
        if self.decoder.has_head:
            self._draw(hidden, rows)
        self._follow(bucket, plan)

    def _tail(self, rows: RowBucket, plan: StepPlan | None) -> None:
        self._draw(self.inputs.at_rows(self.model.hidden, rows), rows)

    def _draw(self, hidden: Tensor, rows: RowBucket) -> None:
        with named_range("head"):
            logits = self.decoder.logits(hidden)
        if self.sampler:
            with named_range("sample"):
                self._commit(self.sampler.draw(logits, rows.rows), rows)

    def _commit(self, drawn: Tensor, rows: RowBucket) -> None:
        results = self._results.for_kernels(rows)
        commit(drawn, self.state, rows.rows, results)
        if self.drafter:
            self.drafter.observe(rows.rows, results)

    def _sample(self) -> None:
        assert self._awaiting_masks is not None
        (plan, batch, bucket, rows, pending), self._awaiting_masks = self._awaiting_masks, None
        if batch.masked_rows is not None and self.sampler:
            self.sampler.send_masks(len(batch.masked_rows))
        if pending.rows and self.decoder.has_head:
            if batch.logprob_rows is None:
                self._run(("tail", rows.size), partial(self._tail, rows), plan)
            else:
                pending.logprobs = self._tail_with_logprobs(plan, rows, batch.logprob_rows, batch)
        if self.drafter and self.drafter.follows:
            self._run(("follow", bucket.size), partial(self._follow, bucket), plan)
        self._finish(batch, pending)

    def _tail_with_logprobs(
        self, plan: StepPlan, rows: RowBucket, scored_rows: np.ndarray, batch: SamplingBatch
    ) -> PendingTable:
        """Raw logprobs are from before the edits, so the logits are copied. A chunk at a time bounds the memory."""
        hidden, drawn, table = self.inputs.at_rows(self.model.hidden, rows), [], []
        for first in range(0, rows.size, SCORE_ROWS):
            logits = self.decoder.logits(hidden[first : first + SCORE_ROWS])
            if self.sampler:
                in_chunk = (first <= scored_rows) & (scored_rows < first + SCORE_ROWS)
                own = scored_rows[in_chunk] - first
                (places,) = upload(self.device, own)
                processed = self.sampler.processed
                scored = logits if processed else logits.index_select(0, places)
                drawn.append(self.sampler.draw(logits, rows.rows.part(first, first + SCORE_ROWS)))
                if len(own):
                    tokens = drawn[-1].index_select(0, places).clamp_(min=0)
                    named = None if batch.named_tokens is None else batch.named_tokens[in_chunk]
                    if processed:
                        scored = processed(logits.index_select(0, places), tokens, plan.row_requests[own + first])
                    table.append(score(scored, tokens, batch.top_count, named, self.sampler.normalizes))
        if drawn:
            self._commit(torch.cat(drawn) if len(drawn) > 1 else drawn[0], rows)
        return table

    def _finish(self, batch: SamplingBatch, pending: PendingResult) -> None:
        if batch.scores and self.decoder.has_head:
            pending.scores = [self.score_known_tokens(request) for request in batch.scores]
        pending.queued()
