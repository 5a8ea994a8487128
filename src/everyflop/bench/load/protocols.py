"""Each server dialect's request, and what its stream of events means."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from everyflop.bench.results import Setup

BACKENDS = ("openai", "openai-chat", "triton")
MAX_EVENT_BYTES = 16 << 20

Messages = list[dict[str, str]]
Prompt = str | list[int] | Messages


def route(setup: Setup) -> str:
    if setup.backend == "triton":
        return f"/v2/models/{quote(setup.model or '', safe='')}/generate_stream"
    return "/v1/chat/completions" if setup.backend == "openai-chat" else "/v1/completions"


def request_body(setup: Setup, prompt: Prompt, max_tokens: int) -> bytes:
    """`prompt` is a list of messages only for openai-chat, and a list of ids only for openai."""
    body: dict[str, Any] = {"stream": True, "max_tokens": max_tokens}
    if setup.backend == "triton":
        # Triton's vLLM backend knows ignore_eos and its TensorRT-LLM backend does not; both know min_tokens.
        body |= {"min_tokens": max_tokens} if setup.ignore_eos else {}
        return msgspec.json.encode({"text_input": prompt, "parameters": body | setup.extra_body})
    body |= {"model": setup.model, "temperature": 0.0, "stream_options": {"include_usage": True}}
    body |= {"ignore_eos": True} if setup.ignore_eos else {}
    if setup.backend == "openai":
        body["prompt"] = prompt
    else:
        body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return msgspec.json.encode(body | setup.extra_body)


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    text_output: str | list[str] | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass(slots=True)
class Outcome:
    """One request. Times are seconds on a clock that all the generator's processes share."""

    started: float  # When it was due, or when it was sent if it had no due time.
    ended: float = 0.0
    chunk_times: list[float] = field(default_factory=list)
    output_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    status: int | None = None
    error: str | None = None


class StreamError(Exception):
    """The stream does not count as an answer."""


class EventStream:
    """Reads server-sent events into an `Outcome`, however the network splits them."""

    def __init__(self, outcome: Outcome, has_end_marker: bool) -> None:
        self._outcome = outcome
        self._complete = not has_end_marker
        self._unfinished_line = b""
        self._textless_times: list[float] = []
        self._usage = _Usage()

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if len(self._unfinished_line) > MAX_EVENT_BYTES:
            raise StreamError(f"an event is longer than {MAX_EVENT_BYTES:,} bytes")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:], now)
            elif line.startswith(b"error:"):
                raise StreamError(f"error event: {line[6:206].decode(errors='replace').strip()}")

    def _read_event(self, payload: bytes, now: float) -> None:
        try:
            event = _decode_event(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if payload.strip() == b"[DONE]":
                self._complete = True
            elif payload.strip():
                raise StreamError(f"unreadable event: {error}") from error
            return
        if event.error:
            message = event.error.get("message", event.error) if isinstance(event.error, dict) else event.error
            raise StreamError(f"error event: {str(message)[:200]}")
        if event.usage:
            self._usage = event.usage
        if event.choices:
            self._read_choice(event.choices[0], now)
        elif event.text_output is not None:
            self._outcome.chunk_times.append(now)

    def _read_choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta
        if choice.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)):
            self._outcome.chunk_times.append(now)
        elif not (delta and delta.role):
            self._textless_times.append(now)
        if choice.finish_reason:
            if choice.finish_reason in ("error", "abort"):
                raise StreamError(f"finish_reason is {choice.finish_reason}")
            self._complete = True

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        outcome, usage = self._outcome, self._usage
        # A token can have no text (half a character, or no tokenizer), but so can a keep-alive or a bare finish.
        # Textless chunks count only as far as the server's own count needs them, the latest first: never flattering.
        missing = (usage.completion_tokens or 0) - len(outcome.chunk_times)
        if missing > 0:
            outcome.chunk_times = sorted(outcome.chunk_times + self._textless_times[-missing:])
        if not outcome.chunk_times:
            raise StreamError("the stream held no token")
        if not self._complete:
            raise StreamError("the stream broke off before its end marker")
        outcome.ended = outcome.chunk_times[-1]
        outcome.output_tokens = usage.completion_tokens or len(outcome.chunk_times)
        outcome.prompt_tokens = usage.prompt_tokens
        outcome.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
