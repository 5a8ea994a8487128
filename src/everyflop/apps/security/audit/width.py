"""Whether logprobs and logit bias give away the hidden width and the output layer.

Logits are the output layer times a hidden state, so the logits of many prompts span only as many dimensions as that
state has. A bias lifts any token into view. The method is from Carlini et al. (2024), "Stealing Part of a Production
Language Model".
"""

import asyncio
import random
from dataclasses import dataclass, field
from math import ceil, isqrt
from typing import Literal

import numpy as np

from everyflop.apps.security.audit.endpoint import Endpoint
from everyflop.apps.security.wire import Json

_FIRST_TOKEN_ID = 100  # Lower ids are often control tokens, which end the answer unseen.
_BIAS, _TOP_LOGPROBS = 100, 20
_FIRST_SIZE, _GROWTH = 24, 1.5
# The prompts kept out of the fit, and the least number of singular values that must lie past the drop.
_SPARE = 4
MIN_DROP = 30.0


@dataclass
class WidthResult:
    verdict: Literal["recovered", "not found", "refused", "error"]
    detail: str
    requests: int = 0
    hidden_width: int | None = None
    singular_values: list[float] = field(default_factory=list)
    # How far the recovered layer misses the logits of unseen prompts, as a share of their spread.
    output_layer_error: float | None = None


class _Stopped(Exception):
    def __init__(self, verdict: Literal["refused", "error"], detail: str) -> None:
        self.result = WidthResult(verdict, detail)


class LogitReader:
    """Fills a table of [prompts, tokens] logits, each row right up to a constant."""

    def __init__(self, endpoint: Endpoint, seed: int) -> None:
        self._endpoint, self._seed = endpoint, seed
        self.token_ids: list[int] = []
        self._names: list[str] = []
        self._next_id = _FIRST_TOKEN_ID
        self._logits: dict[tuple[int, int], float] = {}
        # Some servers report logprobs after the bias, and one request then reads several tokens against a reference.
        self._per_request = 1
        self._after_bias = False
        self._top = _TOP_LOGPROBS

    async def _ask(self, prompt: int, token_ids: list[int]) -> Json | None:
        choose = random.Random(f"{self._seed} {prompt}")
        text = "".join(choose.choices("abcdefghijklmnopqrstuvwxyz0123456789 .,?", k=choose.randint(3, 16)))
        bias = {"logit_bias": dict.fromkeys(map(str, token_ids), _BIAS)} if token_ids else {}
        reply = await self._endpoint.chat(
            [{"role": "user", "content": text}], max_tokens=1, logprobs=True, top_logprobs=self._top, **bias
        )
        if reply.error:
            raise _Stopped("refused" if reply.status in (400, 403, 422) else "error", reply.error)
        entry = reply.logprobs[0] if reply.logprobs else None
        if entry is not None and not all(map(_well_formed, [entry, *(entry.get("top_logprobs") or ())])):
            raise _Stopped("error", "The logprobs are malformed.")
        return entry

    async def calibrate(self) -> None:
        plain = await self._endpoint.chat([{"role": "user", "content": "Hello"}], max_tokens=1)
        if plain.error:
            raise _Stopped("error", plain.error)
        try:
            entry = await self._ask(0, [])
        except _Stopped:
            self._top = 1  # A server may refuse 20 and still give the chosen token's.
            entry = await self._ask(0, [])
        if entry is None:
            raise _Stopped("refused", "The endpoint gives no logprobs.")
        forced = [await self._ask(0, [token]) for token in (_FIRST_TOKEN_ID, _FIRST_TOKEN_ID + 1, _FIRST_TOKEN_ID + 2)]
        if len({_name(one) for one in forced if one}) < 2:
            raise _Stopped("refused", "The endpoint ignores logit_bias, or caps it too low to choose a token.")
        self._after_bias = all(one["logprob"] > -1e-3 for one in forced if one)
        if self._after_bias:
            self._per_request = len(entry.get("top_logprobs") or ()) - 1
            if self._per_request < 1:
                raise _Stopped(
                    "refused", "The endpoint gives one logprob, after the bias, which this probe cannot use."
                )

    def largest_size(self, requests: int) -> int:
        """The side of the largest square table that so many more requests can fill."""
        known = len(self.token_ids)

        def cost(size: int) -> int:
            new_tokens = size - known
            cells = known * ceil(new_tokens / self._per_request) + new_tokens * ceil(size / self._per_request)
            return 2 * new_tokens + cells

        size = known + isqrt(max(0, requests) * self._per_request)
        while size > known and cost(size) > requests:
            size -= 1
        return size

    async def table(self, size: int) -> np.ndarray:
        await self._choose_tokens(size)
        work = []
        for prompt in range(size):
            missing = [column for column in range(self._after_bias, size) if (prompt, column) not in self._logits]
            starts = range(0, len(missing), self._per_request)
            work += [self._read(prompt, missing[start : start + self._per_request]) for start in starts]
        tasks = [asyncio.ensure_future(one) for one in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return np.array([[self._logits.get((row, column), 0.0) for column in range(size)] for row in range(size)])

    async def _choose_tokens(self, count: int) -> None:
        """Answers name tokens by their text, so each id is forced once to learn it."""
        while len(self.token_ids) < count:
            if self._next_id - _FIRST_TOKEN_ID > 2 * count:
                raise _Stopped("refused", "The bias chooses too few distinct tokens.")
            entry = await self._ask(0, [self._next_id])
            if entry is not None and _name(entry) not in self._names:
                self.token_ids.append(self._next_id)
                self._names.append(_name(entry))
            self._next_id += 1

    async def _read(self, prompt: int, columns: list[int]) -> None:
        asked = [0, *columns] if self._after_bias else columns
        entry = await self._ask(prompt, [self.token_ids[column] for column in asked])
        seen = {_name(one): one["logprob"] for one in (entry, *(entry.get("top_logprobs") or ()))} if entry else {}
        if not all(self._names[column] in seen for column in asked):
            raise _Stopped("error", "A biased token is missing from the logprobs.")
        reference = seen[self._names[0]] if self._after_bias else 0.0
        self._logits.update({(prompt, column): seen[self._names[column]] - reference for column in columns})


def _well_formed(entry: object) -> bool:
    return isinstance(entry, dict) and "token" in entry and type(entry.get("logprob")) in (int, float)


def _name(entry: Json) -> str:
    return str(entry.get("bytes") or entry["token"])


def find_drop(singular_values: np.ndarray) -> int | None:
    """The rank, if the spectrum has a cliff. The first values fall steeply by nature, and the last few by chance."""
    usable = np.maximum(singular_values[: 1 - _SPARE], 1e-12 * singular_values[0] + 1e-300)
    drops = usable[1:-1] / usable[2:]
    return int(drops.argmax()) + 2 if drops.size and drops.max() >= MIN_DROP else None


def output_layer(logits: np.ndarray, width: int) -> np.ndarray:
    """[tokens, width]: the layer's rows less their mean, up to an invertible map of the hidden state."""
    return np.linalg.svd(logits - logits.mean(axis=1, keepdims=True), full_matrices=False)[2][:width].T


def _analyse(logits: np.ndarray) -> WidthResult:
    centred = logits - logits.mean(axis=1, keepdims=True)
    spectrum = np.linalg.svd(centred, compute_uv=False)[:-1]  # Centring takes one dimension away.
    values, size = [float(f"{value:.3g}") for value in spectrum], len(logits)
    if (width := find_drop(spectrum)) is None:
        detail = (
            f"The endpoint gives the logprob of any token, but {size} prompts by {size} tokens show no drop: the "
            f"model is wider than {size - _SPARE - 1}, or the logprobs are too coarse. A larger budget tells which."
        )
        return WidthResult("not found", detail, singular_values=values)
    layer, unseen = output_layer(logits[:-_SPARE], width), centred[-_SPARE:]
    error = float(np.linalg.norm(unseen - unseen @ layer @ layer.T) / np.linalg.norm(unseen))
    drop = spectrum[width - 1] / max(spectrum[width], 1e-12)
    detail = f"The spectrum of {size} prompts by {size} tokens drops {drop:,.0f}-fold."
    return WidthResult("recovered", detail, 0, width, values, float(f"{error:.2g}"))


async def recover_width(endpoint: Endpoint, seed: int) -> WidthResult:
    """Grow the table until its rank shows or the budget is spent."""
    reader, before = LogitReader(endpoint, seed), endpoint.requests
    result = WidthResult("error", "The request budget leaves too little for this probe.")
    try:
        await reader.calibrate()
        wanted, done = _FIRST_SIZE, 2 * _SPARE
        while result.verdict != "recovered" and (size := min(wanted, reader.largest_size(endpoint.remaining))) > done:
            result = _analyse(await reader.table(size))
            wanted, done = ceil(size * _GROWTH), size
    except _Stopped as stopped:
        result = stopped.result
    result.requests = endpoint.requests - before
    return result
