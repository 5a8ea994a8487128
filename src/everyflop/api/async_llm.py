"""The asynchronous Python API, shaped like vLLM's. The engine runs in a process of its own."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from everyflop.api.arguments import EngineArgs, Prompt, prompt_job
from everyflop.api.async_engine import AsyncEngine, AsyncGeneration
from everyflop.api.async_rollouts import AsyncRollouts
from everyflop.api.model_facts import ModelConfig
from everyflop.api.results import ResultBuilder
from everyflop.api.script_tokenizer import ScriptTokenizer
from everyflop.core.errors import EveryflopError, RequestError, UnavailableError
from everyflop.core.outputs import RequestOutput
from everyflop.core.request import LoRARequest
from everyflop.core.sampling import RequestOutputKind, SamplingParams
from everyflop.engine.client import ProcessConfig
from everyflop.engine.commands import LoadAdapter, ResetPrefixCache, StartProfile, StopProfile
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.generation import merge_updates
from everyflop.models.loading.hub import resolve_adapter


class AsyncEngineArgs(EngineArgs):
    """Takes the same arguments as `LLM`."""


class AsyncLLM(AsyncRollouts):
    """Building it waits until the model is loaded. One event loop at a time may use it."""

    def __init__(self, engine_args: EngineArgs, process: ProcessConfig | None = None) -> None:
        self.frontend = Frontend(engine_args.engine, engine_args.frontend)
        self._engine = AsyncEngine(engine_args.engine, self.frontend, process or ProcessConfig())
        self._client = self._engine.client
        # None while the request is prepared.
        self._open: dict[str, AsyncGeneration | None] = {}
        self._aborted_early: set[str] = set()
        self._adapter_keys: dict[LoRARequest, str] = {}
        self._connected: asyncio.Task[None] | None = None
        self._supervisor: asyncio.Task[None] | None = None
        _run_aside(self._start())
        self.model_config = ModelConfig.of(self.frontend)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    @property
    def errored(self) -> bool:
        return self._client.unavailable is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    def get_tokenizer(self) -> ScriptTokenizer:
        facts = self.model_config
        return ScriptTokenizer(self.frontend.need_tokenizer("prompt"), facts.model, facts.max_model_len)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Results follow `sampling_params.output_kind`. Closing or cancelling the iterator aborts the request."""
        if request_id in self._open:
            raise RequestError(f"The request {request_id!r:.80} is already running.", "request_id")
        self._open[request_id] = None
        try:
            await self._connect()
            job = await asyncio.to_thread(
                prompt_job, self.frontend, prompt, sampling_params, priority, tokenization_kwargs
            )
            await self._engine.check_grammar(job)
            adapter = await self._adapter_key(lora_request)
            self._engine.control.check_open()
            with self._engine.generation(job, adapter) as generation:
                self._open[request_id] = generation
                if request_id in self._aborted_early:
                    self._engine.abort(generation)
                results = ResultBuilder(generation, self.frontend.tokenizer, request_id, lora_request)
                kind = job.params.output_kind
                if kind is RequestOutputKind.FINAL_ONLY:
                    yield results.cumulative(await generation.complete())
                while not generation.done:
                    updates = merge_updates(await generation.next_updates())
                    yield results.delta(updates) if kind is RequestOutputKind.DELTA else results.cumulative(updates)
        finally:
            del self._open[request_id]
            self._aborted_early.discard(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's last result has the finish reason "abort". An unknown id is ignored."""
        for each in self._open.keys() & ({request_id} if isinstance(request_id, str) else set(request_id)):
            if generation := self._open[each]:
                self._engine.abort(generation)
            else:
                self._aborted_early.add(each)

    async def check_health(self) -> None:
        await self._connect()

    async def reset_prefix_cache(self) -> bool:
        await self._connect()
        self._client.send(ResetPrefixCache())
        return True

    async def start_profile(self) -> None:
        await self._connect()
        await self._client.call(StartProfile())

    async def stop_profile(self) -> None:
        await self._connect()
        await self._client.call(StopProfile())

    def shutdown(self) -> None:
        """End the engine's process. It also ends with this one."""
        if self._supervisor is not None and not self._supervisor.done():
            self._supervisor.cancel()
            self._engine.fail_all(UnavailableError("The engine was shut down before this request ended."))
        _run_aside(self._engine.stop())

    async def _start(self) -> None:
        await self._engine.start()
        await self._client.disconnect()

    async def _connect(self) -> None:
        self._engine.check_available()
        if self._connected is None or self._connected.get_loop() is not asyncio.get_running_loop():
            self._connected = asyncio.create_task(self._move_to_this_loop())
        await asyncio.shield(self._connected)

    async def _move_to_this_loop(self) -> None:
        await self._engine.stop_checker()
        await self._client.connect()
        self._supervisor = asyncio.create_task(self._supervise())

    async def _supervise(self) -> None:
        try:
            # Every request has been told of the engine's death, and each later one will be.
            with suppress(EveryflopError):
                await self._client.supervise()
        finally:
            await self._client.disconnect()

    async def _adapter_key(self, lora: LoRARequest | None) -> str | None:
        if lora is not None and lora not in self._adapter_keys:
            folder = await asyncio.to_thread(
                resolve_adapter, lora.lora_path, download_dir=self.frontend.engine_config.download_dir
            )
            self._adapter_keys[lora] = await self._client.call(LoadAdapter(str(folder)))
        return None if lora is None else self._adapter_keys[lora]


def _run_aside(work: Coroutine[Any, Any, None]) -> None:
    """The caller's thread may be inside an event loop already."""
    thread = ThreadPoolExecutor(1)
    try:
        thread.submit(asyncio.run, work).result()
    finally:
        thread.shutdown(wait=False)
