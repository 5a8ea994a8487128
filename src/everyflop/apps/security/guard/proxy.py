"""The guard as an HTTP proxy. It serves only routes that it can filter."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from math import ceil

import aiohttp
import msgspec
from aiohttp import web

from everyflop.apps.security.guard.exchange import Exchange, Guard
from everyflop.apps.security.guard.refusal import Refusal, malformed
from everyflop.apps.security.wire import BrokenAnswer, Json, api_root, error_fields, read_events, read_object

MAX_REQUEST_BYTES = 8 << 20
MAX_ERROR_CHARS = 2_000
_CONNECT_TIMEOUT_S, _SHUTDOWN_TIMEOUT_S = 10, 5
_BACKLOG = 2048

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def create_app(guard: Guard, upstream: str, upstream_key: str | None = None, timeout_s: float = 600) -> web.Application:
    """`timeout_s` is the longest that the upstream may stay silent."""
    proxy = _Proxy(guard, api_root(upstream), upstream_key, timeout_s)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_json])
    app.cleanup_ctx.append(proxy.keep_session)
    app.router.add_post("/v1/{route:chat/completions|completions}", proxy.complete)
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


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def _error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"The request is larger than {MAX_REQUEST_BYTES:,} bytes.", "too_large", 413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        refusal = Refusal(f"The guard serves {routes}.", "unknown_route", error.status)
    except Refusal as error:
        refusal = error
    headers = {"Retry-After": str(ceil(refusal.retry_after_s))} if refusal.retry_after_s else None
    return _json(_error_body(refusal), refusal.status, headers)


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


def _bearer(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if not (key.isascii() and key.isprintable()):
        raise Refusal("The API key is not valid.", "invalid_api_key", 401)
    return key.strip() if scheme.lower() == "bearer" else ""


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
        self._guard.client_name(_bearer(request))
        async with self._call(request, "models", None) as answer:
            listed = (await read_object(answer)).get("data")
            if not isinstance(listed, list) or not all(isinstance(model, dict) for model in listed):
                raise BrokenAnswer("The list of models is malformed.")
        fields = ("id", "object", "created", "owned_by", "max_model_len")
        return _json({"object": "list", "data": [{name: m[name] for name in fields if name in m} for m in listed]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        route = request.match_info["route"]
        try:
            body = msgspec.json.decode(await request.read())
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise malformed("The body is not valid JSON.") from error
        # In a thread, so that screening a long document does not stall other clients' streams.
        exchange = await asyncio.to_thread(self._guard.admit, body, _bearer(request), chat=route != "completions")
        headers = {"X-Request-Id": exchange.id}
        stream = web.StreamResponse(
            headers={**headers, "Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        try:
            with exchange:
                async with self._call(request, route, exchange) as answer:
                    if not exchange.request.get("stream"):
                        safe = await asyncio.to_thread(exchange.filter_response, await read_object(answer))
                        return _json(safe, headers=headers)
                    await _relay(exchange, answer, request, stream)
        except Refusal as refusal:
            if not stream.prepared:
                raise
            await _send(request, stream, _event(_error_body(refusal)))
        else:
            await _send(request, stream, b"data: [DONE]\n\n")
        return stream

    @asynccontextmanager
    async def _call(
        self, request: web.Request, route: str, exchange: Exchange | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # Keys that the guard checks itself are none of the upstream's business.
        key = self._upstream_key or ("" if self._guard.policy.keys else _bearer(request))
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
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
    message = f"The model's server answered with status {answer.status}."
    try:
        if exchange is not None and answer.status not in (401, 403):  # These quote the key.
            message = exchange.filter_error(error_fields(await read_object(answer))[0][:MAX_ERROR_CHARS])
    except BrokenAnswer:
        pass
    wait = answer.headers.get("Retry-After", "")
    status = answer.status if answer.status >= 400 else 502
    return Refusal(message, "upstream_error", status, int(wait) if wait.isdecimal() else None)


async def _relay(
    exchange: Exchange, answer: aiohttp.ClientResponse, request: web.Request, stream: web.StreamResponse
) -> None:
    async with aclosing(read_events(answer)) as chunks:
        async for chunk in chunks:
            if chunk.get("error") or chunk.get("object") == "error":
                raise Refusal(exchange.filter_error(error_fields(chunk)[0][:MAX_ERROR_CHARS]), "upstream_error", 502)
            if (safe := exchange.filter_chunk(chunk)) and not await _send(request, stream, _event(safe)):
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
