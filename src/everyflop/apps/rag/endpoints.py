"""Generation, embedding and reranking on OpenAI-compatible and NVIDIA NIM servers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import httpx
import numpy as np
import tenacity

from everyflop.apps.rag.text.drafts import WITHOUT_REASONING, draft_in
from everyflop.core.errors import EveryflopError, InputError

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_MAX_WAIT_S = 30
_CONCURRENT_REQUESTS = 8
_TOO_LONG = re.compile("truncate_prompt_tokens|maximum context length|maximum model length")
# Sent only after a refusal, because OpenAI and Cohere refuse fields that they do not know.
_TRUNCATION = {"truncate_prompt_tokens": -1}
_PROBE = "What is the capital of France?", ["Paris is the capital of France.", "Knead the dough well."]


class EndpointError(EveryflopError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, httpx.TransportError)


def _wait_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.response.headers.get("retry-after", "") if isinstance(error, httpx.HTTPStatusError) else ""
    if asked.isdecimal():
        return min(int(asked), _MAX_WAIT_S)
    return tenacity.wait_random_exponential(multiplier=0.5, max=_MAX_WAIT_S)(state)


class Endpoint:
    def __init__(self, base_url: str, model: str | None, api_key: str | None, timeout_s: float, retries: int) -> None:
        try:
            url = httpx.URL(base_url.rstrip("/"))
        except httpx.InvalidURL as error:
            raise InputError(f"{base_url!r} is not a URL: {error}.") from error
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError(f"{base_url!r} is not a URL such as http://127.0.0.1:8000/v1.")
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("The API key holds a character that cannot go in a header.")
        self._url = url.copy_with(path="/v1") if url.path == "/" else url
        self._named_model = model
        self._retries = retries
        self._truncation: dict[str, int] = {}
        self._client = httpx.Client(
            timeout=timeout_s, headers={"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    @property
    def address(self) -> str:
        """The URL without a password or a query, fit to print."""
        return str(self._url.copy_with(userinfo=b"", query=None))

    @cached_property
    def name(self) -> str:
        if self._named_model:
            return self._named_model
        with self._reply("/models") as reply:
            names = [str(model["id"]) for model in reply["data"]]
        if len(names) != 1:
            raise InputError(f"{self.address} serves {len(names)} models. Name one: {', '.join(names[:10])}.")
        return names[0]

    def _send(self, route: str, body: dict[str, Any] | None) -> httpx.Response:
        url = self._url.copy_with(path=self._url.path + route)
        return self._client.request("GET" if body is None else "POST", url, json=body).raise_for_status()

    @contextmanager
    def _reply(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Yield the reply's JSON. A reply of the wrong shape, found out inside the block, gets a clear error."""
        place = self.address + route
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_wait_s,
            reraise=True,
        )
        try:
            response = retrying(self._send, route, body)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            raise EndpointError(f"{place} answered {status}: {error.response.text[:300]!r}", status) from error
        except httpx.HTTPError as error:
            cause = "it timed out (see --timeout)" if isinstance(error, httpx.TimeoutException) else error
            raise EndpointError(f"No answer from {place} in {self._retries + 1} tries: {cause}.") from error
        try:
            yield response.json()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EndpointError(f"{place} gave a reply that cannot be used: {response.text[:200]!r}") from error

    @contextmanager
    def _truncating_reply(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """everyflop and vLLM refuse a text past the model's context unless told to cut it, as a local model does."""
        with ExitStack() as stack:
            try:
                reply = stack.enter_context(self._reply(route, body | self._truncation))
            except EndpointError as error:
                if self._truncation or error.status != 400 or not _TOO_LONG.search(str(error)):
                    raise
                reply = stack.enter_context(self._reply(route, body | _TRUNCATION))
                self._truncation = _TRUNCATION
            yield reply


def _in_order(rows: list[dict[str, Any]], count: int, value: Callable[[dict[str, Any]], Any]) -> np.ndarray:
    by_index = {row["index"]: value(row) for row in rows}
    values = np.array([by_index[index] for index in range(count)], dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError("not finite")
    return values


class RemoteGenerator(Endpoint):
    # OpenAI refuses fields that it does not know.
    _takes_template_kwargs = True

    def __call__(self, chats: Sequence[list[dict[str, str]]], max_tokens: int) -> list[str]:
        settings = {"model": self.name, "max_tokens": max_tokens, "temperature": 0}
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(self._complete, [{**settings, "messages": chat} for chat in chats]))

    def _complete(self, body: dict[str, Any]) -> str:
        extra = {"chat_template_kwargs": WITHOUT_REASONING} if self._takes_template_kwargs else {}
        try:
            with self._reply("/chat/completions", body | extra) as reply:
                choice = reply["choices"][0]
                return draft_in(choice["message"]["content"] or "", choice.get("finish_reason"))
        except EndpointError as error:
            if not extra or error.status not in (400, 422):
                raise
        self._takes_template_kwargs = False
        return self._complete(body)


class RemoteEmbedder(Endpoint):
    # NIM's retrieval models demand `input_type`, and OpenAI refuses fields that it does not know.
    _wants_input_type = False

    def __call__(self, texts: Sequence[str], *, queries: bool) -> np.ndarray:
        body = {"model": self.name, "input": list(texts), "encoding_format": "float"}
        if self._wants_input_type:
            body |= {"input_type": "query" if queries else "passage", "truncate": "END"}
        try:
            with self._truncating_reply("/embeddings", body) as reply:
                vectors = _in_order(reply["data"], len(texts), lambda row: row["embedding"])
                return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        except EndpointError as error:
            if self._wants_input_type or "input_type" not in str(error):
                raise
        self._wants_input_type = True
        return self(texts, queries=queries)


class RemoteReranker(Endpoint):
    """Speaks /rerank (vLLM, Cohere, Jina), or NIM's /ranking where the first is not found."""

    _is_nim = False

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        scores: list[float] = []
        for query, group in groupby(pairs, key=lambda pair: pair[0]):
            scores += self._score(query, [text for _, text in group])
        return scores

    @cached_property
    def _gives_probabilities(self) -> bool:
        """Logits can all lie between 0 and 1 by chance, but not those of a clear hit and a clear miss."""
        return _are_shares(self._rerank(*_PROBE))

    def _rerank(self, query: str, texts: list[str]) -> list[float]:
        with self._truncating_reply("/rerank", {"model": self.name, "query": query, "documents": texts}) as reply:
            return _in_order(reply["results"], len(texts), lambda row: row["relevance_score"]).tolist()

    def _score(self, query: str, texts: list[str]) -> list[float]:
        model = {"model": self.name}
        if not self._is_nim:
            try:
                scores = self._rerank(query, texts)
                return list(map(_logit, scores)) if _are_shares(scores) and self._gives_probabilities else scores
            except EndpointError as error:
                if error.status != 404:
                    raise
                not_found = error
        body = {**model, "query": {"text": query}, "passages": [{"text": text} for text in texts], "truncate": "END"}
        try:
            with self._reply("/ranking", body) as reply:
                scores = _in_order(reply["rankings"], len(texts), lambda row: row["logit"]).tolist()
        except EndpointError as error:
            # With both routes missing, the first reply is the one that may name a wrong model.
            raise not_found if error.status == 404 and not self._is_nim else error from None
        self._is_nim = True
        return scores


def _are_shares(scores: list[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def _logit(probability: float) -> float:
    """Passages are chosen by their distance from the best, which is measured in logits."""
    clipped = min(max(probability, 1e-7), 1 - 1e-7)
    return math.log(clipped / (1 - clipped))
