"""POST /v1/embeddings, /score, /rerank and /classify, in the shapes of OpenAI and vLLM."""

import asyncio
import base64
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from msgspec import Meta, Raw, Struct

from everyflop.core.errors import RequestError
from everyflop.core.pooling import PoolingParams
from everyflop.frontend.pooling import TextOptions, Tokenized
from everyflop.server.exchange import json_response, new_id, to_json
from everyflop.server.openapi import Route
from everyflop.server.served_model import ServedModel
from everyflop.server.service import SERVICE

MAX_INPUTS = 2048
# Up to here an answer is written faster than a thread can be woken.
_ROW_BYTES_ON_LOOP = 32 << 10

Count = Annotated[int, Meta(ge=0)]


class PoolingRequest(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    padding: Literal["do_not_pad"] | None = None

    def options(self, pair_limits: tuple[int, int] = (0, 0)) -> TextOptions:
        return TextOptions(
            truncate_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            add_special_tokens=self.add_special_tokens is not False,
            pair_limits=pair_limits,
        )


class ClassifyRequest(PoolingRequest, kw_only=True):
    input: str | list[str | int | list[int]]


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    dimensions: int | None = None
    # Older vLLM's name for use_activation.
    normalize: bool | None = None


class PairsRequest(PoolingRequest, kw_only=True):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None


class ScoreRequest(PairsRequest, kw_only=True):
    """vLLM has had several names for each side."""

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None


class Document(Struct):
    text: str


class RerankRequest(PairsRequest, kw_only=True):
    query: str
    documents: str | list[str | Document]
    top_n: Count | None = None
    return_documents: bool | None = None


class Pooling(ABC):
    """The constructor reads the body, and `answer` takes the engine's rows for `tokenized`."""

    body_type: ClassVar[type]
    task: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, model: ServedModel, body: Any) -> None:
        self.model_name, self.pooler, self.body = model.resolve_name(body.model), model.pooler, body
        self.params = self.read_params()
        self.pooler.check_task(self.task, self.params)
        self.tokenized = self.tokenize()

    def read_params(self) -> PoolingParams:
        return PoolingParams(self.body.use_activation)

    @abstractmethod
    def tokenize(self) -> Tokenized: ...

    @abstractmethod
    def answer(self, rows: bytes) -> dict[str, Any]: ...

    def listing(self, data: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = self.tokenized.tokens
        return {
            "id": new_id(self.id_prefix),
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            "data": [{"index": index} | entry for index, entry in enumerate(data)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    @classmethod
    async def handle(cls, request: web.Request) -> web.Response:
        service, arrived_at = request.app[SERVICE], time.monotonic()
        service.check_available()
        exchange = await service.prepare(request, cls.body_type, lambda body: cls(service.model, body))
        rows = await service.pool(exchange.tokenized, arrived_at)
        if len(rows) <= _ROW_BYTES_ON_LOOP:
            return json_response(exchange.answer(rows))
        return await asyncio.to_thread(lambda: json_response(exchange.answer(rows)))


class Classify(Pooling):
    body_type: ClassVar[type] = ClassifyRequest
    task, id_prefix = "classify", "classify-"

    def tokenize(self) -> Tokenized:
        given = self.body.input
        is_token_ids = bool(given) and isinstance(given[0], int)
        return self.pooler.texts(_listed([given] if is_token_ids else given, "input"), self.body.options(), "input")

    def answer(self, rows: bytes) -> dict[str, Any]:
        labels = self.pooler.spec.classifier.labels if self.pooler.spec.classifier else ()
        found = self.pooler.vectors(rows, self.params)
        return self.listing([{"label": labels[p.argmax()], "probs": p.tolist(), "num_classes": len(p)} for p in found])


class Embeddings(Classify):
    body_type = EmbeddingRequest
    task, id_prefix = "embed", "embd-"

    def read_params(self) -> PoolingParams:
        body = self.body
        return PoolingParams(body.normalize if body.use_activation is None else body.use_activation, body.dimensions)

    def answer(self, rows: bytes) -> dict[str, Any]:
        body, vectors = self.body, self.pooler.vectors(rows, self.params)
        written: list[Any]
        if body.encoding_format == "base64":
            kind = f"{'>' if body.endianness == 'big' else '<'}f{2 if body.embed_dtype == 'float16' else 4}"
            written = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype(kind)]
        else:
            # Row by row, so that other threads get their turns.
            written = [Raw(to_json(row.tolist())) for row in vectors]
        return self.listing([{"object": "embedding", "embedding": row} for row in written])


class Score(Pooling):
    body_type: ClassVar[type] = ScoreRequest
    task, id_prefix = "score", "score-"

    def sides(self) -> tuple[list[str], list[str]]:
        body = self.body
        queries: Any = next((one for one in (body.queries, body.text_1, body.data_1) if one is not None), [])
        others = body.documents, body.items, body.text_2, body.data_2
        documents: Any = next((one for one in others if one is not None), [])
        return _listed(queries, "queries"), _listed(documents, "documents")

    def tokenize(self) -> Tokenized:
        self.queries, self.documents = self.sides()
        limits = self.body.max_tokens_per_query or 0, self.body.max_tokens_per_doc or 0
        return self.pooler.pairs(self.queries, self.documents, self.body.options(limits))

    def answer(self, rows: bytes) -> dict[str, Any]:
        scores = self.pooler.scores(rows, self.params, len(self.queries))
        return self.listing([{"object": "score", "score": score} for score in scores])


class Rerank(Score):
    body_type = RerankRequest
    id_prefix = "rerank-"

    def sides(self) -> tuple[list[str], list[str]]:
        documents = _listed(self.body.documents, "documents")
        return [self.body.query], [one if isinstance(one, str) else one.text for one in documents]

    def answer(self, rows: bytes) -> dict[str, Any]:
        scores, tokens = self.pooler.scores(rows, self.params, 1), self.tokenized.tokens
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.body.top_n or None]
        results: list[dict[str, Any]] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if self.body.return_documents is not False else ():
            result["document"] = {"text": self.documents[result["index"]], "multi_modal": None}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": new_id(self.id_prefix), "model": self.model_name, "usage": usage, "results": results}


def _listed(given: Any, field: str) -> list[Any]:
    listed = [given] if isinstance(given, str) else given
    if not 0 < len(listed) <= MAX_INPUTS:
        raise RequestError(f"{field} must have from 1 to {MAX_INPUTS:,} entries, and has {len(listed):,}.", field)
    return listed


POOLINGS: dict[str, type[Pooling]] = {
    "/v1/embeddings": Embeddings,
    "/classify": Classify,
    **dict.fromkeys(("/score", "/v1/score"), Score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Rerank),
}
_SUMMARIES = {
    Embeddings: "OpenAI's embeddings API.",
    Classify: "A classifier's probabilities for each text.",
    Score: "A score for each pair of query and document.",
    Rerank: "Documents by their relevance to a query.",
}
POOLING_ROUTES = tuple(
    Route("POST", path, _SUMMARIES[kind], kind.handle, kind.body_type) for path, kind in POOLINGS.items()
)
