"""What the routes share: the model, the engine, and the limits on how much may be under way at once."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from aiohttp import web

from everyflop.api.async_engine import AsyncEngine, AsyncGeneration
from everyflop.engine.polling import should_poll
from everyflop.frontend.job import Job
from everyflop.frontend.pooling import Tokenized
from everyflop.server.adapter_metrics import AdapterRequests
from everyflop.server.adapters import Adapters
from everyflop.server.body import Body, decode_body
from everyflop.server.errors import ApiError
from everyflop.server.metrics import Metrics
from everyflop.server.served_model import ServedModel
from everyflop.server.settings import MAX_OPEN_IMAGE_BYTES, ServerSettings
from everyflop.server.tracing import Tracer

Result = TypeVar("Result")
log = logging.getLogger("everyflop.server")

# A smaller body is dealt with faster than a thread can be woken.
_THREAD_FROM_BYTES = 4096
# The large ones have threads of their own, so that they only ever wait for each other.
_LARGE_FROM_BYTES = 256 << 10
_MAX_UNPREPARED_BYTES = 256 << 20


class Service:
    def __init__(
        self,
        settings: ServerSettings,
        model: ServedModel,
        engine: AsyncEngine,
        adapters: Adapters,
        metrics: Metrics,
        tracer: Tracer | None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.engine = engine
        self.adapters = adapters
        self.metrics = metrics
        self._tracer = tracer
        self.started_at = int(time.time())
        self.kv_event_sources: dict[str, Any] = {}
        self.draining = False
        self.open_requests = 0
        self._adapter_requests = AdapterRequests(settings.engine.max_loras)
        if settings.engine.enable_lora:
            metrics.add(self._adapter_requests)
        self._polling = should_poll(settings.process.polling, model.info)
        self._open_sequences = self._open_image_bytes = 0
        self._unprepared_bytes = 0
        self._threads = ThreadPoolExecutor(4, "prepare")
        self._threads_for_large = ThreadPoolExecutor(4, "prepare-large")
        # These may wait for a slow host, and keep no text waiting meanwhile.
        self._threads_for_images = ThreadPoolExecutor(32, "prepare-images")

    @property
    def can_poll(self) -> bool:
        """With more requests open, the event loop is kept awake anyway."""
        return self._polling and self.open_requests == 1

    def check_available(self) -> None:
        if self.draining:
            raise ApiError(503, "The server is shutting down.")
        self.engine.check_available()

    async def prepare(self, request: web.Request, body_type: type[Body], work: Callable[[Body], Result]) -> Result:
        """Read the body and do `work` on it, off the event loop unless it is small."""
        return await self.work_on_body(request, lambda data: work(decode_body(data, body_type)))

    async def work_on_body(self, request: web.Request, work: Callable[[bytes], Result]) -> Result:
        blocks: list[bytes] = []
        try:
            await self._read(request, blocks)
            data = b"".join(blocks)
            if self.settings.log_requests:
                log.info("%s %r", request.path, data[:4096].decode(errors="replace"))
            # A short body can name a large image, or a distant one.
            if len(data) < _THREAD_FROM_BYTES and not self.model.info.takes_images:
                return work(data)
            return await asyncio.wrap_future(self._threads_for(data).submit(work, data))
        finally:
            self._unprepared_bytes -= sum(map(len, blocks))

    def _threads_for(self, body: bytes) -> ThreadPoolExecutor:
        if self.model.info.takes_images and b'"image' in body:
            return self._threads_for_images
        return self._threads if len(body) < _LARGE_FROM_BYTES else self._threads_for_large

    async def _read(self, request: web.Request, blocks: list[bytes]) -> None:
        size, timeout_s, limit = 0, self.settings.client_timeout_s, self.model.max_body_bytes
        try:
            # Most bodies arrive with their headers, and need no timer.
            async with nullcontext() if request.content.is_eof() else asyncio.timeout(timeout_s):
                while max(size, request.content_length or 0) <= limit:
                    if not (block := await request.content.readany()):
                        return
                    blocks.append(block)
                    size += len(block)
                    self._unprepared_bytes += len(block)
                    if self._unprepared_bytes > _MAX_UNPREPARED_BYTES:
                        raise ApiError(429, "Too many large requests are being read. Try again shortly.")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {timeout_s:g} s.") from None
        except web.RequestPayloadError as error:
            raise ApiError(400, "The body does not match its Content-Encoding or Transfer-Encoding.") from error
        raise ApiError(413, f"The body is larger than the limit of {limit:,} bytes.")

    @contextmanager
    def generation(
        self,
        job: Job,
        model_name: str,
        arrived_at: float,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> Iterator[AsyncGeneration]:
        """Run `job` if the queue has room. Its place is held until the block is left. The last two are for traces."""
        self._check_room(job.sequences, "n")
        image_bytes = job.image_bytes if job.images else 0
        if self._open_image_bytes + image_bytes > MAX_OPEN_IMAGE_BYTES:
            raise ApiError(429, "The queue is full of images. Try again shortly.")
        # Looked up only now: the name may have been unloaded or replaced while the request was prepared.
        adapter = self.model.adapters.get(self.model.resolve_name(model_name))
        self._open_sequences += job.sequences
        self._open_image_bytes += image_bytes
        try:
            with self.engine.generation(job, adapter.key if adapter else None) as generation:
                generation.arrived_at = arrived_at
                if adapter:
                    self._adapter_requests.adapter_names[generation] = model_name
                try:
                    yield generation
                finally:
                    self._adapter_requests.adapter_names.pop(generation, None)
                    if self._tracer is not None:
                        self._tracer.write(generation, request_id, model_name, headers or {})
        finally:
            self._open_sequences -= job.sequences
            self._open_image_bytes -= image_bytes

    async def pool(self, tokenized: Tokenized, arrived_at: float) -> bytes:
        """The engine's rows, if the queue has room."""
        self._check_room(count := len(tokenized.sequences), None)
        self._open_sequences += count
        try:
            rows = await self.engine.pool(tokenized)
        except BaseException as error:
            self.metrics.dropped("abort" if isinstance(error, asyncio.CancelledError) else "error", count)
            raise
        finally:
            self._open_sequences -= count
        self.metrics.pooled(tokenized.sequences, time.monotonic() - arrived_at)
        return rows

    def _check_room(self, sequences: int, field: str | None) -> None:
        self.check_available()
        self.engine.control.check_open()
        capacity = self.model.info.max_num_seqs + self.settings.max_queue
        if sequences > capacity:
            raise ApiError(400, f"This asks for {sequences:,} sequences and the server holds {capacity:,}.", field)
        if self._open_sequences + sequences > capacity:
            raise ApiError(429, f"The queue is full, with {self._open_sequences:,} sequences. Try again shortly.")

    def close(self) -> None:
        for threads in (self._threads, self._threads_for_large, self._threads_for_images):
            threads.shutdown(wait=False, cancel_futures=True)


SERVICE = web.AppKey("service", Service)
