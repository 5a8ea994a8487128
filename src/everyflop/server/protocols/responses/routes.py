"""The routes: create a response, and read, cancel or delete one that is stored."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.server.body import decode_body
from everyflop.server.errors import ApiError
from everyflop.server.exchange import STREAM_HEADERS, json_response, to_json, with_headers
from everyflop.server.fleet.siblings import ask_siblings
from everyflop.server.openapi import Route
from everyflop.server.protocols.responses.background import BackgroundRun
from everyflop.server.protocols.responses.codex import CodexOverflows, is_codex
from everyflop.server.protocols.responses.exchange import Responses, new_response_id
from everyflop.server.protocols.responses.request import ResponsesRequest
from everyflop.server.protocols.responses.store import Record, ResponseStore, not_found
from everyflop.server.service import SERVICE

_PATH = "/v1/responses"
_STORED = _PATH + "/{response_id}"
_ID = re.compile(r"[\w-][\w.:-]{0,127}", re.ASCII)


@dataclass(slots=True)
class ResponsesState:
    store: ResponseStore = field(default_factory=ResponseStore)
    running: dict[str, BackgroundRun] = field(default_factory=dict)
    codex: CodexOverflows = field(default_factory=CodexOverflows)


RESPONSES = web.AppKey("responses", ResponsesState)


class _Prepared(NamedTuple):
    """`history` is the input, as the store will keep it."""

    exchange: Responses
    history: bytes


async def _create(request: web.Request) -> web.StreamResponse:
    service, arrived_at = request.app[SERVICE], time.monotonic()
    service.check_available()

    def read(data: bytes) -> ResponsesRequest | _Prepared | web.Response:
        body = decode_body(data, ResponsesRequest)
        recalls = body.previous_response_id or any(item.kind == "item_reference" for item in body.items())
        return body if recalls else _prepare(request, body, b"[]")

    if isinstance(prepared := await service.work_on_body(request, read), ResponsesRequest):
        # However small this body, what it recalls can be long.
        earlier = await _earlier_items(request, prepared.previous_response_id)
        prepared = await asyncio.to_thread(_prepare, request, prepared, earlier)
    if isinstance(prepared, web.Response):
        return prepared
    exchange, history = prepared
    exchange.arrived_at = arrived_at
    if exchange.is_prefill_only:
        return await exchange.respond(request)
    if exchange.response["background"]:
        return await _start_in_background(request, exchange, history)
    if exchange.response["store"]:
        exchange.on_end = partial(_keep, request.app[RESPONSES].store, exchange.response, history)
    return await exchange.respond(request)


def _prepare(request: web.Request, body: ResponsesRequest, earlier: bytes) -> _Prepared | web.Response:
    state, is_stored, to_codex = request.app[RESPONSES], body.store is not False, is_codex(request.headers, body)
    # A gateway's X-Request-Id may be a counter, or the same for a whole trace, so it names no stored response.
    response_id = body.request_id or new_response_id()
    if is_stored and not _ID.fullmatch(response_id):
        raise RequestError("request_id names the response: up to 128 letters, digits or _ . : -", "request_id")
    if body.background and not is_stored:
        raise RequestError("background can only be used when `store` is true.", "background")
    try:
        items = state.store.resolve(earlier, body.items(), request.app[SERVICE].model.max_body_bytes)
        exchange = Responses(request.app[SERVICE].model, with_headers(body, request), items)
    except RequestError as error:
        if to_codex and isinstance(error, ContextLengthError):
            return web.Response(body=state.codex.refusal(request.headers, body, error), headers=STREAM_HEADERS)
        raise ApiError.of(error, Responses.field_name) from error
    exchange.id = response_id
    exchange.response |= {"id": response_id, "store": is_stored}
    if to_codex:
        exchange.on_full_context = partial(state.codex.end, request.headers, body)
    return _Prepared(exchange, to_json(exchange.items) if is_stored else b"")


def _keep(store: ResponseStore, response: dict[str, Any], history: bytes) -> None:
    store.put(response["id"], Record.of(response, history))


async def _earlier_items(request: web.Request, response_id: str | None) -> bytes:
    state = request.app[RESPONSES]
    if not response_id:
        return b"[]"
    if response_id in state.running:
        raise ApiError(400, "The previous response has not finished yet.", "previous_response_id")
    if record := state.store.get(response_id):
        return record.conversation()
    if _ID.fullmatch(response_id) and (found := await ask_siblings(request, f"{_PATH}/{response_id}/items")):
        return found[0]
    raise not_found("Previous response", response_id, "previous_response_id")


async def _start_in_background(request: web.Request, exchange: Responses, history: bytes) -> web.StreamResponse:
    service, state, response_id = request.app[SERVICE], request.app[RESPONSES], exchange.response["id"]

    def keep(run: BackgroundRun) -> None:
        del state.running[response_id]
        state.store.put(response_id, Record.of(exchange.response, history, run.events))

    with exchange.naming_fields():
        await service.engine.check_grammar(exchange.job)
    if response_id in state.running:
        raise ApiError(400, "A response with this request_id is running.", "request_id")
    run = state.running[response_id] = BackgroundRun(service, exchange, keep)
    return await _stream(request, run.follow(0)) if exchange.stream else json_response(exchange.response)


async def _stream(request: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        async for batch in events:
            await response.write(batch)
        await response.write_eof()
    return response


def _find(request: web.Request) -> tuple[BackgroundRun | None, Record | None]:
    state, response_id = request.app[RESPONSES], request.match_info["response_id"]
    return state.running.get(response_id), state.store.get(response_id)


async def _from_another_replica(request: web.Request) -> web.Response:
    response_id = request.match_info["response_id"]
    if _ID.fullmatch(response_id) and (found := await ask_siblings(request)):
        return _json(found[0])
    raise not_found("Response", response_id, "response_id")


def _json(data: bytes) -> web.Response:
    return web.Response(body=data, content_type="application/json")


async def _retrieve(request: web.Request) -> web.StreamResponse:
    run, record = _find(request)
    if request.query.get("stream", "").lower() in ("true", "1"):
        return await _replay(request, run, record)
    if run:
        return json_response(run.exchange.response)
    return _json(record.response) if record else await _from_another_replica(request)


async def _replay(request: web.Request, run: BackgroundRun | None, record: Record | None) -> web.StreamResponse:
    if not re.fullmatch(r"-1|[0-9]{1,9}", after := request.query.get("starting_after", "-1")):
        raise ApiError(400, "starting_after must be an event's sequence number.", "starting_after")
    if (source := run or record) is None:
        raise not_found("Response", request.match_info["response_id"], "response_id")
    if not source.events:
        raise ApiError(400, "Only a response that was created with background and stream has events.", "stream")
    if run:
        return await _stream(request, run.follow(int(after) + 1))
    return web.Response(body=b"".join(source.events[int(after) + 1 :]), headers=STREAM_HEADERS)


async def _items(request: web.Request) -> web.Response:
    _, record = _find(request)
    return _json(record.conversation()) if record else await _from_another_replica(request)


async def _cancel(request: web.Request) -> web.Response:
    run, record = _find(request)
    if run:
        run.cancel()
        return json_response(run.exchange.response)
    if record is None:
        return await _from_another_replica(request)
    if not msgspec.json.decode(record.response)["background"]:
        raise ApiError(400, "Cannot cancel a synchronous response. Close its connection instead.", "response_id")
    return _json(record.response)


async def _delete(request: web.Request) -> web.Response:
    (run, _), response_id = _find(request), request.match_info["response_id"]
    if run:
        run.cancel()
    if not request.app[RESPONSES].store.remove(response_id):
        return await _from_another_replica(request)
    return json_response({"id": response_id, "object": "response", "deleted": True})


RESPONSES_ROUTES = (
    Route("POST", _PATH, "OpenAI's responses API.", _create, ResponsesRequest, streams=True),
    Route("GET", _STORED, "A stored response, or a background response's events.", _retrieve, streams=True),
    Route("DELETE", _STORED, "Forget a stored response.", _delete),
    Route("GET", f"{_STORED}/items", "Its whole conversation, as input items.", _items, answer_type="array"),
    Route("POST", f"{_STORED}/cancel", "Stop a background response.", _cancel),
)
