"""The guard as an HTTP proxy. It serves only routes that it can filter."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from math import ceil

import aiohttp
import msgspec
from aiohttp import web

from everyflop.apps.security.guard.exchange import PROTOCOLS, Exchange, Guard
from everyflop.apps.security.guard.own_tokens import foreign_tokens, tokens_in
from everyflop.apps.security.guard.protocols.base import CONTEXT_OVERFLOW, Protocol, openai_error
from everyflop.apps.security.guard.refusal import Refusal, malformed
from everyflop.apps.security.wire import BrokenAnswer, Json, api_root, read_events, read_object
from everyflop.support.origins import foreign_request

MAX_REQUEST_BYTES = 32 << 20
_CONNECT_TIMEOUT_S, _SHUTDOWN_TIMEOUT_S = 10, 5
_BACKLOG = 2048
_KEEP_ALIVE_S = 10
_MAX_MODEL_CHARS = 512
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def create_app(
    guard: Guard,
    upstream: str,
    upstream_key: str | None = None,
    timeout_s: float = 600,
    *,
    host: str = "127.0.0.1",
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
) -> web.Application:
    """`timeout_s` is the longest that the upstream may stay silent. `host` is the address that the app listens on."""

    @web.middleware
    async def refuse_foreign(request: web.Request, handler: Handler) -> web.StreamResponse:
        if reason := foreign_request(request.headers, host, allowed_origins, allowed_hosts):
            raise Refusal(reason, "foreign_request", 403)
        return await handler(request)

    proxy = _Proxy(guard, api_root(upstream), upstream_key, timeout_s)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_json, refuse_foreign])
    app.cleanup_ctx.append(proxy.keep_session)
    app.router.add_post(f"/v1/{{route:{'|'.join(PROTOCOLS)}}}", proxy.complete)
    app.router.add_get("/v1/models", proxy.models)
    app.router.add_get("/health", proxy.health)
    return app


def serve(app: web.Application, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Run until interrupted. A client that hangs up cancels its handler, and with it the upstream's work."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=_BACKLOG) as listener:
        shown_host = f"[{host}]" if ":" in host else host
        web.run_app(
            app,
            sock=listener,
            backlog=_BACKLOG,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_S,
            print=lambda _: announce(f"http://{shown_host}:{listener.getsockname()[1]}/v1"),
        )


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"The request is larger than {MAX_REQUEST_BYTES:,} bytes.", "too_large", 413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        routes = ", ".join(f"POST /v1/{route}" for route in PROTOCOLS)
        refusal = Refusal(f"The guard serves {routes}, GET /v1/models and GET /health.", "unknown_route", error.status)
    except Refusal as error:
        refusal = error
    headers = {"Retry-After": str(ceil(refusal.retry_after_s))} if refusal.retry_after_s else None
    protocol = PROTOCOLS.get(request.match_info.get("route", ""))
    return _json(protocol.error_body(refusal) if protocol else openai_error(refusal), refusal.status, headers)


@contextmanager
def _upstream_failures() -> Iterator[None]:
    """The messages name no address: the client has no need to know where the model is."""
    try:
        yield
    except TimeoutError as error:
        raise Refusal("The model's server did not answer in time.", "upstream_timeout", 504) from error
    except aiohttp.ClientConnectorError as error:
        raise Refusal("The model's server cannot be reached.", "upstream_down", 502) from error
    except (aiohttp.ClientError, BrokenAnswer) as error:
        raise Refusal("The model's answer was cut off or malformed.", "upstream_broken", 502) from error


def _client_key(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        key = request.headers.get("X-Api-Key", "")
    if not (key.isascii() and key.isprintable()):
        raise Refusal("The API key is not valid.", "invalid_api_key", 401)
    return key.strip()


class _Proxy:
    def __init__(self, guard: Guard, root: str, upstream_key: str | None, timeout_s: float) -> None:
        self._guard, self._root, self._upstream_key = guard, root, upstream_key
        self._timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=timeout_s)

    async def keep_session(self, _app: web.Application) -> AsyncIterator[None]:
        connector, cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, cookie_jar=cookies, timeout=self._timeout) as session:
            self._session = session
            yield

    async def health(self, _request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        self._guard.client_name(_client_key(request))
        async with self._call(request, "models", None) as answer:
            listed = (await read_object(answer)).get("data")
            if not isinstance(listed, list) or not all(isinstance(model, dict) for model in listed):
                raise BrokenAnswer("The list of models is malformed.")
        fields = ("id", "object", "created", "owned_by", "max_model_len")
        return _json({"object": "list", "data": [{name: m[name] for name in fields if name in m} for m in listed]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        route = request.match_info["route"]
        protocol = PROTOCOLS[route]
        try:
            body = msgspec.json.decode(await request.read())
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise malformed("The body is not valid JSON.") from error
        foreign = await self._foreign_tokens(request, body) if route != "completions" else frozenset()
        # In a thread, so that screening a long document does not stall other clients' streams.
        exchange = await asyncio.to_thread(
            self._guard.admit, body, _client_key(request), route=route, foreign_tokens=foreign
        )
        headers = {"X-Request-Id": exchange.id}
        stream = web.StreamResponse(
            headers={**headers, "Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        relaying = False
        try:
            with exchange:
                async with self._call(request, route, exchange) as answer:
                    if not exchange.request.get("stream"):
                        safe = await asyncio.to_thread(exchange.filter_response, await read_object(answer))
                        return _json(safe, headers=headers)
                    relaying = True
                    await _relay(exchange, protocol, answer, request, stream)
        except Refusal as refusal:
            # Codex notices an overflow only as an event.
            if not stream.prepared and not (relaying and refusal.code == CONTEXT_OVERFLOW):
                raise
            await _send(request, stream, protocol.frame(protocol.error_event(refusal)))
        else:
            await _send(request, stream, protocol.last_frame)
        return stream

    async def _foreign_tokens(self, request: web.Request, body: object) -> frozenset[str]:
        model = body.get("model") if isinstance(body, dict) and "chat_template" not in body else None
        if not isinstance(model, str) or len(model) > _MAX_MODEL_CHARS:
            return frozenset()
        try:
            self._guard.client_name(_client_key(request))
            tokens = await asyncio.to_thread(tokens_in, msgspec.json.encode(body).decode())
        except (Refusal, RecursionError):
            return frozenset()  # Admission refuses it, and logs that.
        key = self._key_for_upstream(request)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return await foreign_tokens(self._session, self._root, headers, model, tokens)

    def _key_for_upstream(self, request: web.Request) -> str:
        """Keys that the guard checks itself are none of the upstream's business."""
        return self._upstream_key or ("" if self._guard.policy.keys else _client_key(request))

    @asynccontextmanager
    async def _call(
        self, request: web.Request, route: str, exchange: Exchange | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = self._key_for_upstream(request)
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        if route.startswith("messages"):
            headers |= {name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers}
            headers |= {"X-Api-Key": key} if key else {}
        body = msgspec.json.encode(exchange.request) if exchange else None
        url = f"{self._root}/{route}"
        with _upstream_failures():
            async with self._session.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            ) as answer:
                if answer.status != 200:
                    raise await _upstream_refusal(answer, exchange)
                yield answer


async def _upstream_refusal(answer: aiohttp.ClientResponse, exchange: Exchange | None) -> Refusal:
    status = answer.status if answer.status >= 400 else 502
    refusal = Refusal(f"The model's server answered with status {answer.status}.", "upstream_error", status)
    if exchange is not None and answer.status not in (401, 403):  # These quote the key.
        with suppress(BrokenAnswer):
            refusal = exchange.refusal_for(await read_object(answer), status)
    wait = answer.headers.get("Retry-After", "")
    refusal.retry_after_s = int(wait) if wait.isdecimal() else None
    return refusal


async def _relay(
    exchange: Exchange,
    protocol: Protocol,
    answer: aiohttp.ClientResponse,
    request: web.Request,
    stream: web.StreamResponse,
) -> None:
    # Tracing a call through a long history would stall other clients' streams.
    may_call, last_sent = bool(exchange.request.get("tools")), time.monotonic()
    async with aclosing(read_events(answer)) as events:
        async for event in events:
            safe = await asyncio.to_thread(exchange.filter_event, event) if may_call else exchange.filter_event(event)
            # A long call is held until it is whole, and the client must not take that for a dead connection.
            if safe or time.monotonic() - last_sent > _KEEP_ALIVE_S:
                last_sent = time.monotonic()
                if not await _send(request, stream, b"".join(map(protocol.frame, safe)) or b": waiting\n\n"):
                    return
            if exchange.blocked and exchange.finished:
                return  # Closing the connection makes the server stop generating.
    if not exchange.finished:
        raise BrokenAnswer("The stream ended before the answer did.")


async def _send(request: web.Request, stream: web.StreamResponse, data: bytes) -> bool:
    """False if the client has gone. The status line waits for the first event, so an early failure gets its own."""
    try:
        if not stream.prepared:
            await stream.prepare(request)
        await stream.write(data)
    except ConnectionError:
        return False
    return True
