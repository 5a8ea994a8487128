"""Hands a step's results to their requests: accepts drafts, appends tokens, and sees which requests have ended."""

import numpy as np

from everyflop.core.request import Finish, RequestStart, StepOutput, TokenLogprobs
from everyflop.core.step import NO_TOKEN, Ints, LogprobTable, StepResult
from everyflop.engine.sampling import Draws, SamplingState
from everyflop.scheduler.table import SlotTable

NOT_FINITE = "The model's logits are NaN or infinite. If it runs in float16, try --dtype bfloat16."


class Committer:
    def __init__(self, table: SlotTable, sampling: SamplingState, vocab_size: int, eos_token_ids: tuple[int, ...]):
        self._table, self._sampling = table, sampling
        self._is_eos = np.zeros(vocab_size, bool)
        self._is_eos[list(eos_token_ids)] = True

    def commit(self, draws: Draws, result: StepResult, output: StepOutput) -> None:
        """A draft is accepted if it is the very token that was drawn at its position, so drafts change no output."""
        table = self._table
        self._store_prompt_logprobs(draws, result)
        live = table.serials[draws.slots] == draws.serials
        all_slots, counts = draws.slots[live], draws.logit_counts[live]
        table.pending[all_slots] -= 1
        ends = np.cumsum(draws.logit_counts)[live]
        slots, rows = all_slots, ends - counts
        while len(slots):
            tokens = result.token_ids[rows]
            guessed = table.tokens[slots, table.lengths[slots]] == tokens
            ended = self._append(slots, rows, tokens, draws, result, output)
            goes_on = guessed & ~ended & (rows + 1 < ends)
            slots, rows, ends = slots[goes_on], rows[goes_on] + 1, ends[goes_on]
        drafted = all_slots[counts > 1]
        table.computed[drafted] = np.minimum(table.computed[drafted], table.lengths[drafted] - 1)

    def _append(
        self, slots: Ints, rows: np.ndarray, tokens: Ints, draws: Draws, result: StepResult, output: StepOutput
    ) -> np.ndarray:
        """Give each slot one token. Returns which of them ended."""
        table, sampling = self._table, self._sampling
        ids, positions, drawn = table.request_ids[slots], table.lengths[slots], tokens != NO_TOKEN
        table.tokens[slots, positions] = tokens
        table.lengths[slots] += drawn
        output.request_ids += ids[drawn].tolist()
        output.token_ids += tokens[drawn].tolist()
        for slot in slots[drawn & (positions == table.prompt_lengths[slots])].tolist():
            self._start(slot, output)

        stopped = self._is_eos[tokens] & sampling.stops_at_eos[slots]
        ended = stopped | ~drawn | (positions + 1 >= table.limits[slots])
        for index in np.flatnonzero(ended).tolist():
            finish = (
                Finish("stop" if stopped[index] else "length") if drawn[index] else Finish("error", error=NOT_FINITE)
            )
            output.finished[int(ids[index])] = finish
        for index in np.flatnonzero(sampling.has_extras[slots] & drawn).tolist():
            slot, token = int(slots[index]), int(tokens[index])
            self._record_logprobs(slot, token, int(rows[index]), draws, result, output)
            if (finish := self._observe(slot, token)) and not stopped[index]:
                output.finished[int(ids[index])] = finish
                ended[index] = True
        return ended

    def _start(self, slot: int, output: StepOutput) -> None:
        sequence = self._table.sequences[slot]
        scored = sequence.request.params.prompt_logprobs is not None
        prompt_logprobs = self._sampling.extras[slot].prompt_logprobs if scored else None
        output.started[sequence.request.id] = RequestStart(
            sequence.cached_tokens, sequence.queue_seconds, prompt_logprobs
        )

    def _observe(self, slot: int, token: int) -> Finish | None:
        extras = self._sampling.extras[slot]
        request = extras.request
        if token in (request.params.stop_token_ids or ()):
            return Finish("stop", stop_token=token)
        if extras.edits:
            extras.edits.observe(token)
        if request.grammar is not None and (error := self._sampling.grammars.accept(request.id, token)):
            return Finish("error", error=error)
        return None

    def _record_logprobs(
        self, slot: int, token: int, row: int, draws: Draws, result: StepResult, output: StepOutput
    ) -> None:
        request = self._sampling.extras[slot].request
        if request.params.logprobs is not None:
            assert result.logprobs is not None and draws.plan.logprob_rows is not None
            index = int(np.searchsorted(draws.plan.logprob_rows, row))
            output.logprobs.setdefault(request.id, []).append(
                _entry(result.logprobs, index, token, request.params.logprobs)
            )

    def _store_prompt_logprobs(self, draws: Draws, result: StepResult) -> None:
        for (slot, serial, first), request, scores in zip(draws.scored, draws.plan.scores, result.scores, strict=True):
            if self._table.serials[slot] == serial:
                # By position, because a preempted prompt is scored again from its start.
                self._sampling.extras[slot].prompt_logprobs[first:] = [
                    _entry(scores, index, token, request.top_count)
                    for index, token in enumerate(request.targets.tolist())
                ]


def _entry(table: LogprobTable, index: int, token: int, top_count: int) -> TokenLogprobs:
    top_ids, top_logprobs = table.top_ids[index, :top_count].tolist(), table.top_logprobs[index, :top_count].tolist()
    return TokenLogprobs(token, float(table.logprobs[index]), int(table.ranks[index]), top_ids, top_logprobs)
