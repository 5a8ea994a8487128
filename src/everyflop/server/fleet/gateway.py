"""Stands before the router for what it cannot do itself: check Host and Origin, keep its list of workers from
clients, speak TLS, and strip a root path.

Only a request's head is read. Its body and the answer pass as bytes, on one connection to the router for each client's.
"""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from multidict import CIMultiDict

from everyflop.server.access import foreign_refusal, origin_is_listed
from everyflop.server.errors import ApiError
from everyflop.server.settings import ServerSettings
from everyflop.server.tls import Tls

_BLOCK_BYTES = 1 << 16
_LINGER_S = 1
_REQUEST_LINE = re.compile(r"([A-Z]+) (/[!-\xff]*) (HTTP/1\.[01])")
_HEADER = re.compile(r"([!-9;-~]+):([^\r\n]*)")


_CHANGES_WORKERS = re.compile(r"/*(?:add_worker|remove_worker|workers)")


def needs_gateway(settings: ServerSettings) -> bool:
    is_open = "*" in settings.allowed_hosts and "*" in settings.allowed_origins
    return not is_open or settings.tls is not None or bool(settings.root_path)


class _Head(NamedTuple):
    """A request's head as it is passed on, the body's length, which is None if it comes in chunks, and where to."""

    data: bytes
    length: int | None
    upstream: tuple[str, int]


class Gateway:
    """`router_key` is added to each request, so that a web page which finds the router's own port is refused there."""

    def __init__(
        self, settings: ServerSettings, listener: socket.socket, router: socket.socket, router_key: str | None
    ) -> None:
        self._settings = settings
        self._listener = listener
        self._address = listener.getsockname()[0]
        self._router = router.getsockname()[:2]
        self._router_key = router_key
        self._tls = Tls(settings.tls) if settings.tls else None
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self.open_relays = 0
        # Given a method and a path, it may name a replica that gets the request in place of the router.
        self.bypass: Callable[[str, str], tuple[str, int] | None] = lambda method, path: None

    async def start(self) -> None:
        context = self._tls.context if self._tls else None
        self._server = await asyncio.start_server(self._accept, sock=self._listener, ssl=context, backlog=4096)
        if self._tls:
            self._connections.add(asyncio.create_task(self._tls.keep_fresh()))

    def stop_listening(self) -> None:
        if self._server is not None:
            self._server.close()

    async def close(self) -> None:
        """Call it once the router has ended. Its last bytes still reach the clients."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while self.open_relays:
                    await asyncio.sleep(0.02)
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(self._connections.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # uvloop raises RuntimeError on a write to a connection that has closed.
        with suppress(OSError, EOFError, RuntimeError):
            try:
                await self._relay(reader, writer)
            except ApiError as error:
                writer.write(_refusal(error))
                # Closing with a body unread would reset the connection before the client has read the answer.
                async with asyncio.timeout(_LINGER_S):
                    while await reader.read(_BLOCK_BYTES):
                        pass
            finally:
                writer.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Until either side closes, which ends the other's request too."""
        async with asyncio.timeout(self._settings.client_timeout_s):
            first: _Head | None = await self._read_head(reader)
        while first is not None:
            first = await self._relay_to_one(first, reader, writer)

    async def _relay_to_one(
        self, first: _Head, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> _Head | None:
        """Returns the first request that is for another upstream. A client sends it once it has the last answer."""
        try:
            answers, router = await asyncio.open_connection(*first.upstream)
        except OSError:
            who = "The router" if first.upstream == self._router else "A replica"
            raise ApiError(503, f"{who} is restarting. Try again shortly.") from None
        ways: list[asyncio.Task[_Head | None]] = [
            asyncio.create_task(way) for way in (self._send_requests(first, reader, router), _copy(answers, writer))
        ]
        self.open_relays += 1
        try:
            return await next(asyncio.as_completed(ways))
        finally:
            self.open_relays -= 1
            for way in ways:
                way.cancel()
            router.close()
            await asyncio.gather(*ways, return_exceptions=True)

    async def _send_requests(self, first: _Head, reader: asyncio.StreamReader, router: asyncio.StreamWriter) -> _Head:
        request = first
        while request.upstream == first.upstream:
            head, length, _ = request
            router.write(head)
            await (_copy_chunks(reader, router) if length is None else _copy_exactly(reader, router, length))
            request = await self._read_head(reader)
        return request

    async def _read_head(self, reader: asyncio.StreamReader) -> _Head:
        first, *lines = (await _read_until(reader, b"\r\n\r\n")).decode("latin-1").strip("\r\n").split("\r\n")
        request, fields = _REQUEST_LINE.fullmatch(first), list(filter(None, map(_HEADER.fullmatch, lines)))
        if request is None or len(fields) < len(lines):
            raise ApiError(400, "This is not a well-formed HTTP/1.1 request.")
        headers = CIMultiDict((field[1], field[2].strip(" \t")) for field in fields)
        if reason := foreign_refusal(headers, self._address, self._settings):
            raise ApiError(403, reason)
        length = _body_length(headers)
        if not origin_is_listed(headers.get("Origin"), self._settings):
            # It is our own, which a replica, on another port, would take for a foreign one.
            headers.popall("Origin", None)
        if self._router_key:
            headers["Authorization"] = f"Bearer {self._router_key}"
        method, target, version = request.groups()
        if target.startswith(f"{self._settings.root_path}/"):
            target = target.removeprefix(self._settings.root_path)
        if replica := self.bypass(method, target.partition("?")[0]):
            headers["Host"] = "{}:{}".format(*replica)
        elif method != "GET" and _CHANGES_WORKERS.match(unquote(target)):
            raise ApiError(403, "The fleet's replicas are its supervisor's to add and remove.")
        lines = [f"{method} {target} {version}", *(f"{name}: {value}" for name, value in headers.items()), "\r\n"]
        return _Head("\r\n".join(lines).encode("latin-1"), length, replica or self._router)


def _body_length(headers: "CIMultiDict[str]") -> int | None:
    lengths, encodings = headers.getall("Content-Length", []), headers.getall("Transfer-Encoding", [])
    if not lengths and [encoding.lower() for encoding in encodings] == ["chunked"]:
        return None
    if encodings or not re.fullmatch(r"[0-9]{1,18}", length := ",".join(lengths) or "0"):
        raise ApiError(400, "A body needs one Content-Length, or Transfer-Encoding: chunked.")
    return int(length)


async def _read_until(reader: asyncio.StreamReader, end: bytes) -> bytes:
    try:
        return await reader.readuntil(end)
    except asyncio.LimitOverrunError:
        raise ApiError(431, "The request's headers are larger than the limit of 64 KiB.") from None


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    while block := await source.read(_BLOCK_BYTES):
        target.write(block)
        await target.drain()


async def _copy_exactly(source: asyncio.StreamReader, target: asyncio.StreamWriter, length: int) -> None:
    for start in range(0, length, _BLOCK_BYTES):
        target.write(await source.readexactly(min(_BLOCK_BYTES, length - start)))
        await target.drain()


async def _copy_chunks(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    while size := re.fullmatch(rb"([0-9a-fA-F]{1,15})(;.*)?\r\n", await _read_until(source, b"\r\n")):
        if not (length := int(size[1], 16)):
            while await _read_until(source, b"\r\n") != b"\r\n":
                pass
            return target.write(b"0\r\n\r\n")
        target.write(b"%x\r\n" % length)
        await _copy_exactly(source, target, length + 2)
    raise ApiError(400, "The body does not match its Transfer-Encoding.")


def _refusal(error: ApiError) -> bytes:
    body = msgspec.json.encode(error.openai_body())
    head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body
