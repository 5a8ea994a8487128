"""Rules about the next token that only the host can apply. A step with any waits for their masks before it samples."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Protocol

import numpy as np

from everyflop.core.request import EngineInfo, Request
from everyflop.sampling.grammar import GrammarMasks
from everyflop.sampling.token_rules import allowed_tokens, banned_sequences, early_ends, mask_of, reasoning_limit

NO_TOKEN_LEFT = "No token is left that allowed_token_ids, bad_words, min_tokens and the output constraint all allow."


class TokenFilter(Protocol):
    """One request's rule. It runs after the request's grammar, if there is one.

    Drafts are tried on a shallow copy, so `observe` must replace its state and not change it in place.
    """

    def narrow(self, mask: np.ndarray) -> None:
        """Change, in place, the int32 words in which bit `token % 32` of word `token // 32` allows a token."""

    def observe(self, token: int) -> None: ...


# Each gives the request's filter, or None if the request does not ask for it.
FILTERS: list[Callable[[Request, EngineInfo], TokenFilter | None]] = [
    allowed_tokens,
    banned_sequences,
    early_ends,
    # Last, since its marker is written whatever the others say.
    reasoning_limit,
]


class TokenMasks:
    """Grammars are followed for the whole batch in parallel calls, and filters one by one."""

    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._grammars = GrammarMasks(info.model_folder, info.vocab_size, info.eos_token_ids, info.tokenizer_mode)
        self._filters: dict[int, list[TokenFilter]] = {}
        self._vocabulary = mask_of(range(info.vocab_size), info.vocab_size)
        # For a request with filters, a token that does not end it; and those that have no token left.
        self._fillers: dict[int, int] = {}
        self._stuck: set[int] = set()
        self.request_ids: set[int] = set()

    def start(self, request: Request) -> None:
        filters = [made for make in FILTERS if (made := make(request, self._info)) is not None]
        if request.grammar is not None:
            self._grammars.start(request.id, request.grammar)
        if filters:
            ends = {*self._info.eos_token_ids, *(request.params.stop_token_ids or ())}
            self._filters[request.id] = filters
            self._fillers[request.id] = next((token for token in range(self._info.vocab_size) if token not in ends), 0)
        if filters or request.grammar is not None:
            self.request_ids.add(request.id)

    def branch(self, request_id: int) -> int:
        """The id of a copy of the request's rules, which goes its own way until it is released."""
        branch = ~request_id
        if request_id in self._grammars:
            self._grammars.branch(request_id, branch)
        if request_id in self._filters:
            self._filters[branch] = list(map(copy, self._filters[request_id]))
            self._fillers[branch] = self._fillers[request_id]
        return branch

    def failure(self, request_id: int) -> str | None:
        if request_id in self._stuck:
            return NO_TOKEN_LEFT
        return self._grammars.failure(request_id) if request_id in self._grammars else None

    def release(self, request_id: int) -> None:
        self.request_ids.discard(request_id)
        self._grammars.release(request_id)
        self._filters.pop(request_id, None)
        self._fillers.pop(request_id, None)
        self._stuck.discard(request_id)

    def fill(self, request_ids: Sequence[int], masks: np.ndarray) -> None:
        """A row of `masks` for each request. One that has ended meanwhile may take any token."""
        rows = [row for row, request_id in enumerate(request_ids) if request_id in self._grammars]
        if len(rows) == len(request_ids):
            self._grammars.fill(request_ids, masks)
        else:
            masks[:] = -1
            if rows:
                masks[rows] = self._grammars.fill([request_ids[row] for row in rows])
        for row, request_id in enumerate(request_ids if self._filters else ()):
            if request_id in self._filters:
                self._narrow(request_id, masks[row])

    def accept(self, request_ids: Sequence[int], token_ids: Sequence[int]) -> dict[int, str]:
        """One token each. Returns why, for the requests that have failed."""
        pairs = list(zip(request_ids, token_ids, strict=True))
        for request_id, token in pairs if self._filters else ():
            for own in self._filters.get(request_id, ()):
                own.observe(token)
        followed = [pair for pair in pairs if pair[0] in self._grammars]
        failures = self._grammars.accept_all(*zip(*followed, strict=True)) if followed else {}
        return failures | dict.fromkeys(self._stuck.intersection(request_ids), NO_TOKEN_LEFT)

    def _narrow(self, request_id: int, mask: np.ndarray) -> None:
        mask &= self._vocabulary
        for own in self._filters[request_id]:
            own.narrow(mask)
        if not mask.any():
            # An empty row would pass for a model whose logits are NaN. The request fails on the token that it gets.
            self._stuck.add(request_id)
            mask[:] = mask_of([self._fillers[request_id]], self._info.vocab_size)
