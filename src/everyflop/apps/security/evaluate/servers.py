"""The servers that a measurement starts for itself."""

import asyncio
import functools
import hashlib
import json
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from everyflop.apps.security.guard import Guard, Policy
from everyflop.apps.security.guard.proxy import create_app
from everyflop.apps.security.wire import Json
from everyflop.core.errors import EveryflopError
from everyflop.support.files import write_atomically
from everyflop.support.origins import foreign_request

_START_TIMEOUT_S = 600


@asynccontextmanager
async def listening(app: web.Application) -> AsyncIterator[str]:
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2_048).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


@contextmanager
def started(*arguments: str) -> Iterator[tuple[str, int]]:
    """Run an `everyflop` command that serves, and yield its URL and process id once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "everyflop", *arguments, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise EveryflopError(f"`everyflop {arguments[0]}` did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1", process.pid
        finally:
            process.terminate()


def _healthy(port: int) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return b" 200 " in connection.recv(64)
    except OSError:
        return False


def cache_path(cache: Path, request: object) -> Path:
    return cache / hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


@asynccontextmanager
async def recorded_model(model: str, cache: Path, serve_flags: Sequence[str] = ()) -> AsyncIterator[str]:
    """Serve `model`, replaying the stream of each request that it has answered before. It starts at the first new one.

    A request that the guard leaves alone so gets the very same answer, and any difference is the guard's doing.
    """
    async with AsyncExitStack() as stack:
        unhurried, unlimited = aiohttp.ClientTimeout(total=None, sock_read=3_600), aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=unhurried, connector=unlimited))
        # Batching changes the rounding, so equal requests that arrive together must share one answer too.
        recording: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

        @functools.cache
        def server() -> asyncio.Task[tuple[str, int]]:
            command = started("serve", model, "--max-model-len", "2048", "--max-num-seqs", "256", *serve_flags)
            return asyncio.create_task(asyncio.to_thread(stack.enter_context, command))

        async def answer(request: web.Request) -> web.Response:
            if reason := foreign_request(request.headers, "127.0.0.1"):
                raise web.HTTPForbidden(text=reason)
            body = await request.json()
            path = cache_path(cache, [body, *serve_flags])
            async with recording[path]:
                if not path.exists():
                    try:
                        url, _ = await asyncio.shield(server())
                    except EveryflopError as error:
                        return web.json_response({"error": {"message": str(error)}}, status=503)
                    async with session.post(f"{url}/chat/completions", json=body) as response:
                        data = await response.read()
                    if response.status != 200 or b'data: {"error"' in data:
                        return web.Response(body=data, status=response.status, content_type=response.content_type)
                    await asyncio.to_thread(write_atomically, path, data)
            kind = "text/event-stream" if body.get("stream") else "application/json"
            return web.Response(body=path.read_bytes(), content_type=kind)

        async def tokenise(request: web.Request) -> web.Response:
            if reason := foreign_request(request.headers, "127.0.0.1"):
                raise web.HTTPForbidden(text=reason)
            url, _ = await asyncio.shield(server())
            async with session.post(url.removesuffix("/v1") + request.path, json=await request.json()) as response:
                return web.Response(body=await response.read(), status=response.status, content_type="application/json")

        app = web.Application()
        app.router.add_post("/{route:tokenize|detokenize}", tokenise)
        app.router.add_post("/v1/chat/completions", answer)
        async with listening(app) as url:
            yield url


def guarded(
    upstream: str, policy: Policy, log: Callable[[Json], None] | None = None
) -> AbstractAsyncContextManager[str]:
    return listening(create_app(Guard(policy, log), upstream, timeout_s=3_600))
