"""Takes a step's tokens into the request table, rolls back what rejected drafts took, and sees who has ended."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from everyflop.core.request import Finish, Request, RequestStart, StepOutput
from everyflop.core.step import NO_TOKEN, REJECTED, Ints, StepPlan
from everyflop.scheduler.scheduler import Scheduler

NOT_FINITE = "The model's logits are NaN or infinite. If it runs in float16, try --dtype bfloat16."


class Committer:
    def __init__(self, scheduler: Scheduler, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._table, self._cache = scheduler.table, scheduler.cache
        self._eos_token_ids = frozenset(eos_token_ids)
        # Only a token that would end some request is looked at by itself. The last two entries are for the marks.
        self._stoppers: Counter[int] = Counter()
        self._may_end = np.zeros(vocab_size + 2, bool)
        self._may_end[NO_TOKEN] = True

    def watch(self, request: Request, change: int) -> None:
        """Call it with 1 as a request arrives, and with -1 as it leaves."""
        params = request.params
        for token in (*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_token_ids)):
            self._stoppers[token] += change
            self._may_end[token] = self._stoppers[token] > 0

    def commit(self, plan: StepPlan, tokens: Ints, output: StepOutput) -> Ints:
        """Returns the rows whose tokens went to `output`."""
        table, requests = self._table, plan.row_requests
        live = table.serials[plan.request_indices] == plan.serials
        table.pending[plan.request_indices] -= plan.logit_counts * live
        kept = live if requests is plan.request_indices else live.repeat(plan.logit_counts) & (tokens != REJECTED)
        positions = table.lengths[requests] + plan.row_offsets if plan.depth else table.lengths[requests]
        lengths = positions + 1
        for row in (self._may_end.take(tokens) | (lengths >= table.limits[requests])).nonzero()[0].tolist():
            if kept[row] and (finish := self._finish(requests.item(row), tokens.item(row), lengths.item(row))):
                output.finished[table.request_ids.item(requests.item(row))] = finish
                kept[row] = finish.reason != "error"
                if plan.depth:
                    later = slice(row + 1, row + 1 + plan.depth)
                    kept[later] &= requests[later] != requests[row]

        rows = kept.nonzero()[0]
        if len(rows) < len(kept):
            requests, positions, lengths, tokens = requests[rows], positions[rows], lengths[rows], tokens[rows]
        output.request_ids, output.token_ids = table.request_ids[requests].tolist(), tokens.tolist()
        before = table.lengths[plan.request_indices] if plan.depth else None
        # Where a request repeats, its last row is the one that stays.
        table.tokens[requests, positions], table.lengths[requests] = tokens, lengths
        if before is not None:
            rejected = plan.logit_counts - (table.lengths[plan.request_indices] - before)
            drafted = live & (plan.logit_counts > 1)
            self._cache.roll_back(plan.request_indices[drafted], rejected[drafted])
        for request_index in requests[positions == table.prompt_lengths[requests]].tolist():
            sequence = table.sequences[request_index]
            output.started[sequence.request.id] = RequestStart(sequence.cached_tokens, sequence.queue_seconds)
        return rows

    def _finish(self, request_index: int, token: int, length: int) -> Finish | None:
        params = self._table.sequences[request_index].request.params
        if token == NO_TOKEN:
            return Finish("error", error=NOT_FINITE)
        if token in self._eos_token_ids and not params.ignore_eos:
            return Finish("stop")
        if token in (params.stop_token_ids or ()):
            return Finish("stop", stop_token=token)
        return Finish("length") if length >= self._table.limits[request_index] else None
