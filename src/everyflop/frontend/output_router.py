"""Hands each step's tokens to the generations that asked for them, whether or not their callers are reading."""

import logging
import time
from collections import deque
from typing import Protocol

from everyflop.core.errors import EveryflopError
from everyflop.core.request import Finish, StepOutput
from everyflop.frontend.choice import Choice, Update
from everyflop.frontend.generation import Generation

log = logging.getLogger(__name__)


class Observer(Protocol):
    def updated(self, update: Update, arrived_at: float, now: float) -> None:
        """The choice's `last_token_at` is still that of the update before."""

    def dropped(self, reason: str, sequences: int) -> None: ...


class OutputRouter:
    def __init__(self, observer: Observer | None = None) -> None:
        self._observer = observer
        self._choices: dict[int, Choice] = {}
        self._generations: dict[int, Generation] = {}
        self._watched: set[int] = set()
        self._last_ids: list[int] = []
        self._last_lists: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._choices)

    @property
    def generations(self) -> set[Generation]:
        return set(self._generations.values())

    def follow(self, generation: Generation) -> None:
        for choice in generation.choices:
            self._generations[choice.request.id], self._choices[choice.request.id] = generation, choice
            if generation.watched:
                self._watched.add(choice.request.id)

    def withdraw(self, generation: Generation, reason: str = "abort") -> list[int]:
        """Stop following it. Returns the requests that the engine must drop."""
        unfinished = [choice.request.id for choice in generation.choices if choice.request.id in self._choices]
        for request_id in unfinished:
            self._forget(request_id)
        if unfinished and self._observer and generation.observed:
            self._observer.dropped(reason, len(unfinished))
        return unfinished

    def fail_all(self, error: EveryflopError) -> list[int]:
        unfinished = []
        for generation in self.generations:
            generation.fail(error)
            unfinished += self.withdraw(generation, "error")
        return unfinished

    def route(self, output: StepOutput) -> tuple[list[Generation], list[int]]:
        """Returns the generations that have finished, and the requests that the engine must drop."""
        choices, finished, unwanted = self._choices, [], self._append_tokens(output)
        if not (self._watched or output.logprobs or output.started or output.finished):
            return [], unwanted
        now = time.monotonic()
        due = self._watched.intersection(output.request_ids)
        for request_id in choices.keys() & output.logprobs.keys():
            choices[request_id].unread_logprobs += output.logprobs[request_id]
        for request_id in choices.keys() & output.started.keys():
            choices[request_id].start, choices[request_id].started_at = output.started[request_id], now
        for request_id in choices.keys() & output.finished.keys():
            choices[request_id].finish = output.finished[request_id]
            due.add(request_id)
        for request_id in choices.keys() & (output.started.keys() | output.finished.keys()):
            if (scorer := choices[request_id]).request.params.prompt_logprobs is not None:
                # The prompt's other samples may have been waiting for its scores.
                samples = self._generations[request_id].choices[scorer.index : scorer.index + scorer.request.params.n]
                due.update(sample.request.id for sample in samples)
        for request_id in sorted(due):
            if (choice := choices.get(request_id)) and choice.has_news:
                generation = self._generations[request_id]
                unwanted += self._advance(generation, choice, now)
                finished += [generation] * generation.finished
        return finished, unwanted

    def _append_tokens(self, output: StepOutput) -> list[int]:
        """Returns the requests that no one follows. Most steps have the same as the last, and need no loop."""
        if output.request_ids != self._last_ids:
            choices, self._last_ids = self._choices, output.request_ids
            self._last_lists = [choices[each].unread_tokens if each in choices else [] for each in output.request_ids]
            unwanted = list(set(output.request_ids) - choices.keys())
        else:
            unwanted = []
        deque(map(list.append, self._last_lists, output.token_ids), maxlen=0)
        return unwanted

    def _advance(self, generation: Generation, choice: Choice, now: float) -> list[int]:
        try:
            update = choice.advance()
        except Exception as error:  # A fault in one request's text must not end the others.
            log.exception("A request's output could not be processed.")
            choice.finish = Finish("error", error=f"This request's output could not be read: {error!r:.200}")
            choice.finish_reason = "error"
            generation.publish(Update(choice, "", [], [], [], not choice.token_count, last=True))
            self._forget(choice.request.id)
            return [choice.request.id]
        update.at = now
        if self._observer and generation.observed:
            self._observer.updated(update, generation.arrived_at, now)
        choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
        generation.publish(update)
        if update.last:
            self._forget(choice.request.id)
        return [choice.request.id] if update.last and choice.finish is None else []

    def _forget(self, request_id: int) -> None:
        del self._choices[request_id], self._generations[request_id]
        self._watched.discard(request_id)
        self._last_ids, self._last_lists = [], []
