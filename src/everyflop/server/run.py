"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from everyflop.core.errors import EveryflopError
from everyflop.server.adapters import Adapters
from everyflop.server.app import build_app
from everyflop.server.engine_client import EngineClient
from everyflop.server.errors import ApiError
from everyflop.server.metrics import Metrics
from everyflop.server.served_model import ServedModel
from everyflop.server.service import Service
from everyflop.server.settings import ServerSettings

log = logging.getLogger("everyflop.server")

_STATS_INTERVAL_S = 10
_KEEP_ALIVE_S = 75


def serve(settings: ServerSettings) -> None:
    """Return after SIGTERM or SIGINT, with no process left."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    _allow_many_connections()
    # A thread that prepares a large request gives the event loop its turn back this soon.
    sys.setswitchinterval(0.0005)
    # One text is tokenised at a time, so the library's pool of a thread a core would only cost the hand-over.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with _bind(settings) as listener:
        uvloop.run(_Server(settings, ServedModel(settings), listener).run())


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP has had its 400. Its traceback would quote the client's bytes, which can be a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _bind(settings: ServerSettings) -> socket.socket:
    """Bound before the model loads, to fail early. It listens only after, because scripts wait for the port to open."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", error)
        raise EveryflopError(f"Cannot listen on {settings.host}:{settings.port}: {reason}.") from error
    if warning := exposure_warning(listener.getsockname()[0], bool(settings.api_keys)):
        log.warning("%s", warning)
    return listener


def exposure_warning(address: str, has_key: bool) -> str | None:
    if has_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Warning: anyone who can reach {address} can use this server. Set --api-key or EVERYFLOP_API_KEY."


class _Server:
    def __init__(self, settings: ServerSettings, model: ServedModel, listener: socket.socket) -> None:
        self._settings = settings
        self._model = model
        self._listener = listener
        self._metrics = Metrics(model.names[0])
        self._engine = EngineClient(settings, self._metrics)
        self._adapters = Adapters(settings, model, self._engine)
        self._engine.on_launch = self._adapters.restore
        self._stopping = asyncio.Event()
        self._drain_until = 0.0

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        try:
            log.info("Loading %s.", self._settings.engine.model)
            await self._until_stopped(asyncio.create_task(self._engine.start()))
            if not self._stopping.is_set():
                await self._serve()
        finally:
            await self._engine.stop()

    def _on_signal(self, number: int) -> None:
        patient = number == signal.SIGTERM and not self._stopping.is_set()
        self._drain_until = time.monotonic() + (self._settings.shutdown_timeout_s if patient else 0)
        self._stopping.set()

    async def _until_stopped(self, task: "asyncio.Task[None]") -> None:
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if task.done():
            task.result()

    async def _serve(self) -> None:
        info = self._model.info = self._engine.info
        service = Service(self._settings, self._model, self._engine, self._adapters, self._metrics)
        runner = web.AppRunner(
            build_app(service),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=1,
        )
        await runner.setup()
        site = web.SockSite(runner, self._listener, backlog=4096)
        supervisor = asyncio.create_task(self._engine.supervise())
        chores = [supervisor, asyncio.create_task(self._drop_stalled_clients(runner))]
        if self._settings.log_stats:
            chores.append(asyncio.create_task(self._log_stats()))
        try:
            gc.freeze()
            await site.start()
            log.info(
                "Serving %s on %s (%s, %s, context %s, %s tokens of cache).",
                *(self._model.names[0], site.name, info.device_name, info.dtype),
                *(f"{info.max_model_len:,}", f"{info.num_pages * info.page_size:,}"),
            )
            await self._until_stopped(supervisor)
            service.draining = True
            await site.stop()
            if service.open_requests:
                log.info("Stopping: %d requests are still open.", service.open_requests)
            while service.open_requests and time.monotonic() < self._drain_until:
                await asyncio.sleep(0.05)
        finally:
            service.draining = True
            self._engine.fail_all(ApiError(503, "The server shut down before this request ended."))
            for chore in chores:
                chore.cancel()
            await runner.cleanup()
            await service.close()

    async def _drop_stalled_clients(self, runner: web.AppRunner) -> None:
        """Close a connection whose unsent bytes have not moved for the time-out, which frees all that it holds."""
        before: dict[Any, tuple[int, int]] = {}
        checks = 8
        while runner.server is not None:
            await asyncio.sleep(self._settings.client_timeout_s / checks)
            now = {}
            for transport in [connection.transport for connection in runner.server.connections]:
                if transport is not None and (unsent := transport.get_write_buffer_size()):
                    last_unsent, unmoved = before.get(transport, (0, 0))
                    now[transport] = (unsent, unmoved + 1 if unsent == last_unsent else 0)
                    if now[transport][1] >= checks:
                        transport.abort()
            before = now

    async def _log_stats(self) -> None:
        before = self._metrics.snapshot()
        while True:
            await asyncio.sleep(_STATS_INTERVAL_S)
            now = self._metrics.snapshot()
            if now["steps"] > before["steps"]:
                seconds = now["seconds"] - before["seconds"]
                log.info(
                    "%.0f tokens/s, %.0f%% of the roofline, %d running, %d waiting, cache %.0f%% used",
                    (now["generation_tokens"] - before["generation_tokens"]) / seconds,
                    100 * (now["roofline_seconds"] - before["roofline_seconds"]) / seconds,
                    *(now["running"], now["waiting"], 100 * now["cache_usage"]),
                )
            before = now
