"""The host's share of sampling: settings at admission, masks, and handing logprobs to their requests.

A step in which no request starts, has a mask or wants logprobs needs nothing from here.
"""

from collections.abc import Callable

import numpy as np

from everyflop.core.request import Finish, Request, StepOutput, TokenLogprobs
from everyflop.core.request_table import RequestTable, Sequence
from everyflop.core.step import Ints, LogprobTable, SamplingBatch, ScoreRequest, StepPlan, StepResult
from everyflop.sampling.drafted_masks import DraftedMasks
from everyflop.sampling.filters import TokenMasks
from everyflop.sampling.settings import SettingsWriter


class SamplingBatches:
    def __init__(self, table: RequestTable, settings: SettingsWriter, masks: TokenMasks) -> None:
        self._table, self._settings, self._masks = table, settings, masks
        self._drafted = DraftedMasks(masks)
        self._is_masked = np.zeros(len(table.lengths), bool)
        # How many of the likeliest tokens a request wants at each position, or -1 for no logprobs at all.
        self._top_counts = np.full(len(table.lengths), -1, np.int32)
        self._scored: set[int] = set()
        self._named_tokens: dict[int, list[int]] = {}
        # By request id, until its first token.
        self._prompt_logprobs: dict[int, list[TokenLogprobs]] = {}

    @property
    def request_ids(self) -> set[int]:
        """Those that have state here."""
        return self._masks.request_ids | self._scored | self._prompt_logprobs.keys()

    def start(self, request: Request) -> None:
        self._masks.start(request)

    def release(self, request_id: int) -> None:
        self._masks.release(request_id)
        self._scored.discard(request_id)
        self._named_tokens.pop(request_id, None)
        self._prompt_logprobs.pop(request_id, None)

    def batch_for(self, plan: StepPlan, seated: list[Sequence]) -> SamplingBatch:
        batch = SamplingBatch(self._settings.state_writes(seated) if seated else None)
        if self._masks.request_ids and len(rows := self._is_masked[plan.row_requests].nonzero()[0]):
            batch.masked_rows = rows
        if self._scored and len(rows := (self._top_counts[plan.row_requests] >= 0).nonzero()[0]):
            batch.logprob_rows, batch.top_count = rows, int(self._top_counts[plan.row_requests].max())
            if self._named_tokens:
                batch.named_tokens = self._named_table(plan.row_requests[rows], batch.top_count)
        if self._prompt_logprobs:
            batch.scores = self._prompt_scores(plan)
        return batch

    def seat(self, sequence: Sequence) -> None:
        request = sequence.request
        self._is_masked[sequence.request_index] = request.id in self._masks.request_ids
        self._top_counts[sequence.request_index] = -1 if request.params.logprobs is None else request.params.logprobs
        if request.params.logprobs is not None:
            self._scored.add(request.id)
            if request.params.logprob_token_ids:
                self._named_tokens[request.id] = request.params.logprob_token_ids[: request.params.logprobs]
        if request.params.prompt_logprobs is not None:
            self._prompt_logprobs[request.id] = []

    def fill_masks(self, plan: StepPlan, rows: Ints, masks: np.ndarray, read_drafts: Callable[[], Ints]) -> None:
        """Call it once the step before has been read."""
        request_ids = self._table.request_ids[plan.row_requests[rows]]
        if plan.depth:
            self._drafted.fill(request_ids, plan.row_offsets[rows], read_drafts()[rows], masks)
        else:
            self._masks.fill(request_ids.tolist(), masks)

    def update(self, plan: StepPlan, batch: SamplingBatch, result: StepResult, rows: Ints, output: StepOutput) -> None:
        """`rows` are those whose tokens are in `output`."""
        if batch.scores:
            self._store_prompt_logprobs(plan, batch, result)
        for request_id in output.started.keys() & self._prompt_logprobs.keys():
            output.started[request_id].prompt_logprobs = self._prompt_logprobs.pop(request_id)
        if batch.logprob_rows is not None and result.logprobs is not None:
            top_counts = self._top_counts[plan.row_requests[rows]]
            (wanted,) = (top_counts >= 0).nonzero()
            places = np.searchsorted(batch.logprob_rows, rows[wanted])
            entries = _entries(
                LogprobTable._make(column[places] for column in result.logprobs),
                result.token_ids[rows[wanted]],
                top_counts[wanted],
            )
            for index, entry in zip(wanted.tolist(), entries, strict=True):
                output.logprobs.setdefault(output.request_ids[index], []).append(entry)
        if batch.masked_rows is not None:
            self._follow_masks(plan, rows[self._is_masked[plan.row_requests[rows]]], result.token_ids, output)

    def _follow_masks(self, plan: StepPlan, rows: Ints, tokens: Ints, output: StepOutput) -> None:
        request_ids = self._table.request_ids[plan.row_requests[rows]]
        if plan.depth:
            failures = self._drafted.accept(request_ids, plan.row_offsets[rows], tokens[rows])
        else:
            refused = self._masks.accept(request_ids.tolist(), tokens[rows].tolist())
            failures = {request_id: (0, error) for request_id, error in refused.items()}
        for request_id, (offset, error) in failures.items():
            output.finished[request_id] = Finish("error", error=error, field="structured_outputs")
            # The token that it failed on is its last.
            first = output.request_ids.index(request_id)
            later = slice(first + offset + 1, first + output.request_ids.count(request_id))
            del output.request_ids[later], output.token_ids[later], output.logprobs.get(request_id, [])[offset + 1 :]

    def _named_table(self, request_indices: Ints, width: int) -> Ints:
        table = np.full((len(request_indices), width), -1, np.int32)
        for row, request_id in enumerate(self._table.request_ids[request_indices].tolist()):
            tokens = self._named_tokens.get(request_id, ())
            table[row, : len(tokens)] = tokens
        return table

    def _prompt_scores(self, plan: StepPlan) -> list[ScoreRequest]:
        table, scores = self._table, []
        first_tokens, prompt_lengths = plan.counts.cumsum() - plan.counts, table.prompt_lengths[plan.request_indices]
        for place in (plan.first_positions + 1 < prompt_lengths).nonzero()[0].tolist():
            request_index, first = plan.request_indices.item(place), plan.first_positions.item(place)
            request = table.sequences[request_index].request
            if request.id in self._prompt_logprobs:
                end = min(first + plan.counts.item(place) + 1, prompt_lengths.item(place))
                targets = table.tokens[request_index, first + 1 : end].copy()
                scores.append(ScoreRequest(first_tokens.item(place), targets, request.params.prompt_logprobs or 0))
        return scores

    def _store_prompt_logprobs(self, plan: StepPlan, batch: SamplingBatch, result: StepResult) -> None:
        table, ends = self._table, plan.counts.cumsum()
        for request, scores in zip(batch.scores, result.scores, strict=True):
            place = int(np.searchsorted(ends, request.first_token, "right"))
            request_index = plan.request_indices.item(place)
            if table.serials[request_index] == plan.serials[place]:
                entries = _entries(scores, request.targets, np.full(len(request.targets), request.top_count))
                # By position, because a preempted prompt is scored again from its start.
                self._prompt_logprobs[table.request_ids.item(request_index)][plan.first_positions.item(place) :] = (
                    entries
                )


def _entries(table: LogprobTable, tokens: Ints, top_counts: Ints) -> list[TokenLogprobs]:
    columns = (column.tolist() for column in (tokens, *table, top_counts))
    return [
        TokenLogprobs(token, logprob, rank, top_ids[:count], top_logprobs[:count])
        for token, logprob, rank, top_ids, top_logprobs, count in zip(*columns, strict=True)
    ]
