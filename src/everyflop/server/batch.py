"""Answers an OpenAI batch file through the server's protocols, with no HTTP in between."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from everyflop.api.async_engine import AsyncEngine
from everyflop.api.batch.answer_file import AnswerFile
from everyflop.api.batch.prompt_file import BatchRequest, Entry
from everyflop.core.errors import EveryflopError, RequestError, UnavailableError
from everyflop.server.adapters import Adapters
from everyflop.server.body import decode_body
from everyflop.server.errors import ApiError
from everyflop.server.exchange import Exchange, new_id, to_json
from everyflop.server.protocols.chat import Chat
from everyflop.server.protocols.completions import Completions
from everyflop.server.protocols.pooling import POOLINGS, Pooling
from everyflop.server.protocols.responses.exchange import Responses
from everyflop.server.served_model import ServedModel
from everyflop.server.settings import ServerSettings
from everyflop.support.progress import progress_bar

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}


class BatchRun:
    def __init__(self, settings: ServerSettings, answers: AnswerFile, report: Callable[[str], None]) -> None:
        self._answers, self._report = answers, report
        self._model = ServedModel(settings)
        self._engine = AsyncEngine(settings.engine, self._model, settings.process)
        self._engine.client.on_launch.append(Adapters(settings, self._model, self._engine.client).restore)

    async def run(self, in_flight: int | None = None) -> None:
        """A request that fails is recorded, and the rest go on. The engine's death ends the run."""
        tasks: list[asyncio.Future[Any]] = []
        try:
            await self._engine.start()
            upcoming = iter(list(self._answers.pending))
            count = min(in_flight or 2 * self._model.info.max_num_seqs, len(self._answers.pending))
            with progress_bar("Answering", len(self._answers.pending)) as advance:
                workers = [asyncio.create_task(self._work(upcoming, advance)) for _ in range(count)]
                tasks = [asyncio.create_task(self._engine.client.supervise()), *workers]
                await asyncio.gather(*workers)
        except UnavailableError as error:
            raise EveryflopError(f"{error} The answers so far are kept, and the same command resumes.") from error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._engine.stop()

    async def _work(self, upcoming: Iterator[int], advance: Callable[[int], None]) -> None:
        for index in upcoming:
            entry = self._answers.entries[index]
            try:
                status, body, failure = 200, await self._answer(entry), None
            except UnavailableError:
                raise
            except EveryflopError as error:
                self._report(f"line {entry.line}: {error}")
                refusal = ApiError.of(error)
                status, body, failure = refusal.status, None, refusal.openai_body()
            response = {"status_code": status, "request_id": new_id("req_"), "body": body}
            self._answers.put(index, {"response": response, "error": failure})
            advance(1)

    async def _answer(self, entry: Entry) -> Any:
        if entry.request is None:
            raise RequestError(entry.error or "This is not a request.")
        if pooling := POOLINGS.get(entry.request.url):
            return await self._pooled(pooling, entry.request)
        kind = EXCHANGES.get(entry.request.url)
        if kind is None:
            urls = ", ".join(POOLINGS if self._model.pooling else EXCHANGES)
            raise RequestError(f"The url must be one of {urls}, not {entry.request.url!r:.80}.", "url")
        try:
            exchange = await asyncio.to_thread(self._prepare, kind, entry.request)
            await self._engine.check_grammar(exchange.job)
            adapter = self._model.adapters.get(exchange.model_name)
            with self._engine.generation(exchange.job, adapter.key if adapter else None) as generation:
                updates = await generation.complete()
        except RequestError as error:
            raise ApiError.of(error, kind.field_name) from error
        return msgspec.json.decode(to_json(exchange.whole(updates, generation.usage())))

    async def _pooled(self, kind: type[Pooling], request: BatchRequest) -> Any:
        body: Any = decode_body(json.dumps(request.body).encode(), kind.body_type)
        exchange = await asyncio.to_thread(kind, self._model, body)
        return msgspec.json.decode(to_json(exchange.answer(await self._engine.pool(exchange.tokenized))))

    def _prepare(self, kind: type[Exchange], request: BatchRequest) -> Exchange:
        if request.body.get("stream"):
            raise RequestError("A request in a batch cannot be streamed.", "stream")
        return kind(self._model, decode_body(json.dumps(request.body).encode(), kind.body_type))
