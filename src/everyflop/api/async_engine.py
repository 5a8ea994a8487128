"""Runs jobs on an engine in a process of its own. `AsyncLLM` and the server both stand on this."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from everyflop.api.control import AsyncControl
from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError, UnavailableError
from everyflop.core.request import Finish, StepOutput
from everyflop.engine.client import EngineClient, ProcessConfig
from everyflop.engine.commands import Abort, Add, Pool
from everyflop.frontend.beam_search import BeamSearch
from everyflop.frontend.choice import Update
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.generation import Generation, merge_updates
from everyflop.frontend.grammars.checker import GrammarChecker
from everyflop.frontend.job import Job
from everyflop.frontend.output_router import Observer, OutputRouter
from everyflop.frontend.pooling import Tokenized

_POOLING_ENGINE = "everyflop.engine.pooling:PoolingEngine"


class AsyncGeneration(Generation):
    _waiter: "asyncio.Future[None] | None" = None

    async def next_updates(self) -> list[Update]:
        """At least one. The wait ends because the engine is watched: its failure arrives through `fail`."""
        while not self.updates and self.error is None:
            await self._news()
        if self.error is not None:
            # What came before the failure is still handed over.
            self.updates = [
                update for update in self.updates if not update.last or update.choice.finish_reason != "error"
            ]
            if not self.updates:
                raise self.error
        return self.take_updates()

    @property
    def done(self) -> bool:
        return super().done and self.error is None

    async def poll(self, seconds: float) -> None:
        """Keep the event loop from sleeping until there is news, or for `seconds`. It serves others meanwhile."""
        until = time.monotonic() + seconds
        while not self.updates and self.error is None and time.monotonic() < until:
            await asyncio.sleep(0)

    async def finish(self) -> None:
        """Wait for the end or a failure, and leave the updates to be taken."""
        while not self.finished and self.error is None:
            await self._news()

    async def complete(self) -> list[Update]:
        """One update a choice, holding all of it."""
        updates = []
        while not self.done:
            updates += await self.next_updates()
        return merge_updates(updates)

    async def _news(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def announce(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncEngine:
    def __init__(
        self, config: EngineConfig, frontend: Frontend, process: ProcessConfig, observer: Observer | None = None
    ) -> None:
        self.frontend = frontend
        self._pooled: dict[int, asyncio.Future[bytes]] = {}
        if frontend.pooling:
            self.client = EngineClient(config, replace(process, engine_class=_POOLING_ENGINE), self._route_rows)
        else:
            self.client = EngineClient(config, process, self._route)
        self.client.on_launch.append(self._read_info)
        self.client.on_loss.append(self.fail_all)
        self._router = OutputRouter(observer)
        self.control = AsyncControl(self.client, self.abort_all, lambda: not self._router)
        self._request_ids = count()
        self._grammars: GrammarChecker | None = None

    async def start(self) -> None:
        await self.client.start()
        self._grammars = GrammarChecker(self.client.info)

    async def _read_info(self) -> None:
        """A restarted engine can have another side channel, and other weights behind the same path."""
        self.frontend.info = self.client.info

    async def stop(self) -> None:
        await self.stop_checker()
        await self.client.stop()

    async def stop_checker(self) -> None:
        """The next grammar starts it again, in that caller's event loop."""
        if self._grammars:
            await self._grammars.stop()

    def check_available(self) -> None:
        if self.client.unavailable:
            raise UnavailableError(self.client.unavailable)

    async def check_grammar(self, job: Job) -> None:
        for grammar in {reading.grammar for reading in job.readings or [job.reading]}:
            if grammar is not None and self._grammars:
                await self._grammars.check(grammar)

    @contextmanager
    def generation(self, job: Job, adapter: str | None = None) -> Iterator[AsyncGeneration]:
        """Run `job`. It holds its place in the queue, and its pages, only until the block is left."""
        self.check_available()
        requests = job.requests(self._request_ids, adapter)
        if job.beam_length_penalty is None:
            # The engine gets going while the text side is set up.
            self.client.send(Add(requests))
        generation = AsyncGeneration(job, requests, self.frontend.tokenizer, streamed=True)
        self._router.follow(generation)
        search = None if job.beam_length_penalty is None else asyncio.create_task(self._search(generation, adapter))
        try:
            yield generation
        finally:
            if search is not None:
                search.cancel()
            self._drop(self._router.withdraw(generation))

    async def pool(self, tokenized: Tokenized) -> bytes:
        """A row for each sequence. If the caller is cancelled, what is left of them is dropped."""
        self.check_available()
        request_id = next(self._request_ids)
        self._pooled[request_id] = rows = asyncio.get_running_loop().create_future()
        try:
            self.client.send(Pool(tokenized.request(request_id)))
            return await rows
        finally:
            if self._pooled.pop(request_id, None):
                self._drop([request_id])

    def abort(self, generation: Generation) -> None:
        """Its reader gets what was written so far, with the finish reason "abort"."""
        unfinished = [choice.request.id for choice in generation.choices if choice.finish_reason is None]
        self._drop(unfinished)
        self._route(StepOutput(finished=dict.fromkeys(unfinished, Finish("abort"))))

    def abort_all(self) -> None:
        for generation in self._router.generations:
            self.abort(generation)

    def fail_all(self, error: EveryflopError) -> None:
        self._drop(self._router.fail_all(error))
        for rows in self._pooled.values():
            if not rows.done():
                rows.set_exception(error)

    async def _search(self, generation: Generation, adapter: str | None) -> None:
        try:
            search = BeamSearch(generation.job, self.frontend.info)
            lease = generation.job.lease
            while job := await asyncio.to_thread(search.next_job):
                # The first step is the one that computes the prompts.
                job.lease, lease = lease, None
                with self.generation(job, adapter) as step:
                    step.observed = False
                    await step.finish()
                await asyncio.to_thread(search.advance, step)
            self._route(search.output(generation))
        except Exception as error:  # Its reader would otherwise wait for ever.
            generation.fail(error if isinstance(error, EveryflopError) else EveryflopError(f"{error!r:.200}"))

    def _route(self, output: StepOutput) -> None:
        self._drop(self._router.route(output)[1])

    def _route_rows(self, output: StepOutput) -> None:
        for request_id, data in (output.pooled or {}).items():
            if (rows := self._pooled.pop(request_id, None)) and not rows.done():
                rows.set_result(data)

    def _drop(self, request_ids: list[int]) -> None:
        if request_ids:
            self.client.send(Abort(request_ids))
