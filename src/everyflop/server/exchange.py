"""One generation over HTTP, streamed or not. A protocol only says how to read the request and write the answer."""

import asyncio
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from everyflop.api.async_engine import AsyncGeneration
from everyflop.core.errors import EveryflopError, RequestError
from everyflop.frontend.choice import Update
from everyflop.frontend.formats import MISTRAL
from everyflop.frontend.generation import Usage
from everyflop.frontend.job import Job
from everyflop.server.body import decode_body
from everyflop.server.errors import ApiError
from everyflop.server.served_model import ServedModel
from everyflop.server.service import SERVICE
from everyflop.server.settings import MAX_SEQUENCES_PER_REQUEST

to_json = msgspec.json.Encoder().encode

# Waking a core that slept through a short prefill would add to the first token's time.
_FIRST_TOKEN_POLL_S = 0.025
_UPDATES_ON_LOOP = 1024
_REQUEST_ID = "X-Request-Id"
# Every chunk repeats it.
MAX_REQUEST_ID_LENGTH = 512
# A pause aborts what is under way, which must not pass for a whole answer.
CUT_SHORT = "length", "abort"
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class _EventStream(web.StreamResponse):
    # The headers leave in one packet with the first token, which saves the client a wake-up.
    _send_headers_immediately = False


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")


def data_event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def typed_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


class Exchange(ABC):
    """The constructor reads the body and sets `job`."""

    body_type: ClassVar[type]

    def __init__(self, model: ServedModel, body: Any) -> None:
        self.model = model
        self.model_name = model.resolve_name(body.model)
        # The name of the answer, which each protocol gives. It goes into traces.
        self.id = ""
        self.stream = bool(body.stream)
        self.created, self.arrived_at = int(time.time()), time.monotonic()
        if body.request_id and not (len(body.request_id) <= MAX_REQUEST_ID_LENGTH and body.request_id.isprintable()):
            raise RequestError(f"A request id has up to {MAX_REQUEST_ID_LENGTH} printable characters.", "request_id")
        self._lease = model.tickets.lease_for(body.kv_transfer_params, model.info.kv_transfer, self.stream)

    @property
    def job(self) -> Job:
        return self._job

    @job.setter
    def job(self, job: Job) -> None:
        self._job, job.lease = job, self._lease

    @property
    def is_prefill_only(self) -> bool:
        """Whether a decode server will go on from here, and give the answer that counts."""
        return self._lease is not None and self._lease.producer is None

    @abstractmethod
    def events(self, update: Update) -> bytes: ...

    @abstractmethod
    def closing_events(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure_events(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        """The unstreamed answer, from one update a choice."""

    @classmethod
    def field_name(cls, field: str) -> str:
        """The protocol's name for a field of the engine's."""
        return field

    @property
    def constraint_field(self) -> str:
        """The field that the grammar came from."""
        return "structured_outputs" if self.job.params.structured_outputs else "tools"

    def new_call_id(self, prefix: str) -> str:
        return new_id("")[:9] if self.model.chat_format.tool_format is MISTRAL else new_id(prefix)

    @classmethod
    async def handle(cls, request: web.Request) -> web.StreamResponse:
        return await answer(request, lambda data: cls)

    async def respond(self, request: web.Request) -> web.StreamResponse:
        service = request.app[SERVICE]
        with self.naming_fields():
            await service.engine.check_grammar(self.job)
            with service.generation(self.job, self.model_name, self.arrived_at, self.id, request.headers) as generation:
                return await (self._stream if self.stream else self._answer)(request, generation)

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """A refusal of the job names the field as the client wrote it."""
        try:
            yield
        except RequestError as error:
            if error.field == "structured_outputs":
                error.field = self.constraint_field
            raise ApiError.of(error, self.field_name) from error

    async def _answer(self, request: web.Request, generation: AsyncGeneration) -> web.StreamResponse:
        updates, usage = await generation.complete(), generation.usage()
        if self.job.params.logprobs is None and self.job.params.prompt_logprobs is None:
            response = json_response(self._with_ticket(updates, usage))
        else:
            response = await asyncio.to_thread(lambda: json_response(self._with_ticket(updates, usage)))
        response.headers.update(_echoed_headers(request))
        # Written here, so that a client which does not read keeps its place in the queue.
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
        return response

    def _with_ticket(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        whole, info = self.whole(updates, usage), self.model.info.kv_transfer
        if self._lease is None or info is None or not self.is_prefill_only:
            return whole
        return whole | {"kv_transfer_params": self.model.tickets.issue(self._lease, info, usage.prompt_tokens)}

    async def _stream(self, request: web.Request, generation: AsyncGeneration) -> web.StreamResponse:
        if request.app[SERVICE].can_poll:
            await generation.poll(_FIRST_TOKEN_POLL_S)
        # The status line waits for the first token, so that a refusal is never hidden inside a 200.
        updates = await generation.next_updates()
        response = _EventStream(headers=STREAM_HEADERS | _echoed_headers(request))
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                while not generation.done:
                    await response.write(await self._events_of(updates))
                    updates = await generation.next_updates()
                ending = await self._events_of(updates) + self.closing_events(generation.usage())
            except EveryflopError as error:
                ending = self.failure_events(ApiError.of(error, self.field_name))
            await response.write_eof(ending)
        return response

    async def _events_of(self, updates: list[Update]) -> bytes:
        # A prompt's scores, or all that a slow reader has missed, would hold up the event loop.
        is_scored = self.job.params.prompt_logprobs is not None and any(update.first for update in updates)
        if is_scored or len(updates) > _UPDATES_ON_LOOP:
            return await asyncio.to_thread(lambda: b"".join(map(self.events, updates)))
        return b"".join(map(self.events, updates))


async def answer(request: web.Request, choose: Callable[[bytes], type[Exchange]]) -> web.StreamResponse:
    """`choose` tells the protocol from the body."""
    service, arrived_at = request.app[SERVICE], time.monotonic()
    service.check_available()

    def read(data: bytes) -> Exchange:
        kind = choose(data)
        try:
            return kind(service.model, with_headers(decode_body(data, kind.body_type), request))
        except RequestError as error:
            raise ApiError.of(error, kind.field_name) from error

    exchange = await service.work_on_body(request, read)
    exchange.arrived_at = arrived_at
    return await exchange.respond(request)


def with_headers(body: Any, request: web.Request) -> Any:
    """As in vLLM, a gateway's headers win over the client's fields."""
    body.request_id = request.headers.get(_REQUEST_ID) or body.request_id
    if re.fullmatch(r"-?[0-9]{1,18}", priority := request.headers.get("X-Vllm-Priority", "")):
        body.priority = int(priority)
    return body


def _echoed_headers(request: web.Request) -> dict[str, str]:
    return {_REQUEST_ID: request.headers[_REQUEST_ID]} if request.headers.get(_REQUEST_ID) else {}


def check_prompt_count(model: ServedModel, count: int, field: str) -> None:
    if count > model.max_prompts:
        raise RequestError(f"{field} may have at most {model.max_prompts:,} items, not {count:,}.", field)


def check_sequence_count(count: int) -> None:
    if count > MAX_SEQUENCES_PER_REQUEST:
        raise RequestError(
            f"The prompts times n make {count:,} sequences; the limit is {MAX_SEQUENCES_PER_REQUEST:,}.", "prompt"
        )
