"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from everyflop.api.async_engine import AsyncEngine
from everyflop.core.ranks import LEADER, launched_rank
from everyflop.engine.commands import HEARTBEAT_S, CacheCleared
from everyflop.server.adapters import Adapters
from everyflop.server.app import build_app
from everyflop.server.errors import ApiError
from everyflop.server.fleet.supervisor import serve_fleet
from everyflop.server.metrics import Metrics
from everyflop.server.served_model import ServedModel
from everyflop.server.service import Service
from everyflop.server.settings import ServerSettings
from everyflop.server.startup import StopSignals, allow_many_connections, bind_main_port, start_log
from everyflop.server.tls import Tls
from everyflop.server.tracing import Tracer

if TYPE_CHECKING:
    from everyflop.server.kv_events import KVEventPublisher

log = logging.getLogger("everyflop.server")

_STATS_INTERVAL_S = 10
_KEEP_ALIVE_S = 75


def serve(settings: ServerSettings) -> None:
    """Return after SIGTERM or SIGINT, with no process left."""
    if settings.data_parallel_size > 1:
        return serve_fleet(settings)
    engine = settings.engine
    rank = launched_rank(engine.tensor_parallel_size * engine.pipeline_parallel_size)
    if rank not in (None, LEADER):
        # Imported here: the process that serves never imports torch.
        from everyflop.engine.rank_startup import follow_launched

        follow_launched(engine, rank)
    # A new engine would wait for ranks that only the launcher can start.
    serve_alone(settings if rank is None else replace(settings, process=replace(settings.process, max_restarts=0)))


def serve_alone(settings: ServerSettings, report: Callable[[bool], None] | None = None) -> None:
    """`report` is called with True each heartbeat while requests are taken, and with False when the engine fails."""
    start_log(f"[replica {settings.replica.index}] " if settings.replica else "")
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    allow_many_connections()
    # A thread that prepares a large request gives the event loop its turn back this soon.
    sys.setswitchinterval(0.0005)
    with bind_main_port(settings) as listener:
        model = ServedModel(settings)
        if not model.pooling:
            # One text is tokenised at a time, so the library's pool of a thread a core would only cost the hand-over.
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        uvloop.run(_Server(settings, model, listener, report).run())


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP has had its 400. Its traceback would quote the client's bytes, which can be a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


class _Server:
    def __init__(
        self,
        settings: ServerSettings,
        model: ServedModel,
        listener: socket.socket,
        report: Callable[[bool], None] | None,
    ) -> None:
        self._settings = settings
        self._model = model
        self._listener = listener
        self._report = report
        self._tls = Tls(settings.tls) if settings.tls else None
        self._tracer = Tracer(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
        self._metrics = Metrics(model.names[0], settings.replica.index if settings.replica else 0)
        self._engine = AsyncEngine(settings.engine, model, settings.process, self._metrics)
        self._client = self._engine.client
        self._metrics.follow(self._client)
        self._adapters = Adapters(settings, model, self._client)
        self._client.on_launch.append(self._adapters.restore)
        if report is not None:
            self._client.on_loss.append(lambda error: report(False))

    async def run(self) -> None:
        stop, publisher = StopSignals(self._settings.shutdown_timeout_s), self._open_publisher()
        try:
            log.info("Loading %s.", self._settings.engine.model)
            await stop.or_end_of(asyncio.create_task(self._engine.start()))
            if not stop.received.is_set():
                await self._serve(stop, publisher)
        finally:
            self._client.on_cache_events = None
            if publisher is not None:
                publisher.close()
            await self._engine.stop()
            if self._tracer is not None:
                self._tracer.close()

    def _open_publisher(self) -> "KVEventPublisher | None":
        if (config := self._settings.kv_events) is None:
            return None
        from everyflop.server.kv_events import KVEventPublisher

        publisher = KVEventPublisher(config, self._listener.getsockname()[0], self._model)
        publisher.publish([CacheCleared()])
        self._client.on_cache_events = publisher.publish
        return publisher

    async def _serve(self, stop: StopSignals, publisher: "KVEventPublisher | None") -> None:
        info = self._model.info
        service = Service(self._settings, self._model, self._engine, self._adapters, self._metrics, self._tracer)
        runner = web.AppRunner(
            build_app(service, self._listener.getsockname()[0]),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=1,
        )
        await runner.setup()
        site = web.SockSite(runner, self._listener, ssl_context=self._tls.context if self._tls else None, backlog=4096)
        supervisor = asyncio.create_task(self._client.supervise())
        chores = [supervisor, asyncio.create_task(self._drop_stalled_clients(runner))]
        if self._settings.log_stats:
            chores.append(asyncio.create_task(self._log_stats()))
        if self._tls is not None:
            chores.append(asyncio.create_task(self._tls.keep_fresh()))
        if publisher is not None:
            service.kv_event_sources = publisher.describe()
            chores.append(asyncio.create_task(publisher.run()))
        try:
            gc.freeze()
            await site.start()
            if self._report is not None:
                chores.append(asyncio.create_task(self._beat(self._report)))
            holds = "pooling" if self._model.pooling else f"{info.num_pages * info.page_size:,} tokens of cache"
            log.info(
                "%s (%s, %s, context %s, %s).",
                "Ready" if self._settings.replica else f"Serving {self._model.names[0]} on {site.name}",
                *(info.device_name, info.dtype),
                *(f"{info.max_model_len:,}", holds),
            )
            await stop.or_end_of(supervisor)
            service.draining = True
            await site.stop()
            if service.open_requests:
                log.info("Stopping: %d requests are still open.", service.open_requests)
            while service.open_requests and stop.may_drain:
                await asyncio.sleep(0.05)
        finally:
            service.draining = True
            self._engine.fail_all(ApiError(503, "The server shut down before this request ended."))
            for chore in chores:
                chore.cancel()
            await runner.cleanup()
            service.close()

    async def _beat(self, report: Callable[[bool], None]) -> None:
        while self._client.unavailable is None:
            report(True)
            await asyncio.sleep(HEARTBEAT_S)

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
