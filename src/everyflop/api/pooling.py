"""`LLM`'s calls for a model that pools."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from everyflop.api.arguments import Prompt, is_one_prompt, tokenization
from everyflop.core.errors import RequestError
from everyflop.core.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.pooling import Pooler, Text, TextOptions, Tokenized
from everyflop.support.progress import progress_bar

_PART, _PARTS_AHEAD = 256, 3
_request_ids = count()

Prompts = Prompt | Sequence[Prompt]


@dataclass(frozen=True)
class _Call:
    """vLLM's keyword arguments. `truncate_prompt_tokens` is its older spelling."""

    use_tqdm: bool | Callable[..., Any] = True
    pooling_params: PoolingParams | None = None
    tokenization_kwargs: Mapping[str, Any] | None = None
    truncate_prompt_tokens: int | None = None
    lora_request: None = None

    def __post_init__(self) -> None:
        if self.lora_request is not None or not isinstance(self.pooling_params, PoolingParams | None):
            raise RequestError("A call takes no lora_request, and one PoolingParams for all its prompts.")

    @property
    def params(self) -> PoolingParams:
        return self.pooling_params or PoolingParams()

    @property
    def options(self) -> TextOptions:
        given = {"truncate_prompt_tokens": self.truncate_prompt_tokens, **(self.tokenization_kwargs or {})}
        options, special = tokenization(given, 0, special_tokens=True)
        kept, side = options.truncate_tokens, options.truncation_side
        return TextOptions(truncate_tokens=kept, truncation_side=side, add_special_tokens=special)


class PoolingMethods:
    """Results come in the prompts' order. Keyword arguments: `pooling_params`, `tokenization_kwargs`, `use_tqdm`."""

    frontend: Frontend
    engine: Any

    def embed(self, prompts: Prompts, **keywords: Any) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        return self._each("embed", prompts, _Call(**keywords), EmbeddingOutput)

    def classify(self, prompts: Prompts, **keywords: Any) -> list[PoolingRequestOutput[ClassificationOutput]]:
        return self._each("classify", prompts, _Call(**keywords), lambda row: ClassificationOutput(row.tolist()))

    def score(
        self, queries: Prompts, documents: Prompts, /, **keywords: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query against each document, or pair by pair."""
        call, asked, given = _Call(**keywords), _texts(queries), _texts(documents)
        self._pooler.check_task("score", call.params)
        if len(asked) not in (1, len(given)):
            raise RequestError(f"There are {len(asked):,} queries for {len(given):,} documents. Give one, or one each.")

        def own_queries(first: int) -> list[Text]:
            return asked if len(asked) == 1 else asked[first : first + _PART]

        def tokenize(first: int) -> Tokenized:
            return self._pooler.pairs(own_queries(first), given[first : first + _PART], call.options, first)

        results = {}
        for first, (sequences, _), rows in self._pool(len(given), tokenize, bool(call.use_tqdm)):
            scores = self._pooler.scores(rows, call.params, len(own_queries(first)))
            apart = sequences[: -len(scores)] or [[]]
            for place, (score, ids) in enumerate(zip(scores, sequences[-len(scores) :], strict=True)):
                result = ScoringOutput(score), apart[place % len(apart)] + ids
                results[first + place] = PoolingRequestOutput(str(first + place), *result)
        return [results[index] for index in range(len(given))]

    @cached_property
    def _pooler(self) -> Pooler:
        return Pooler(self.frontend)

    def _each(self, task: str, prompts: Prompts, call: _Call, output: Callable[[Any], Any]) -> list[Any]:
        self._pooler.check_task(task, call.params)
        texts, options = _texts(prompts), call.options

        def tokenize(first: int) -> Tokenized:
            return self._pooler.texts(texts[first : first + _PART], options, "prompts", first)

        results: list[Any] = [None] * len(texts)
        for first, (sequences, _), rows in self._pool(len(texts), tokenize, bool(call.use_tqdm)):
            for index, row, ids in zip(count(first), self._pooler.vectors(rows, call.params), sequences):
                results[index] = PoolingRequestOutput(str(index), output(row), ids)
        return results

    def _pool(
        self, total: int, tokenize: Callable[[int], Tokenized], show_progress: bool
    ) -> Iterator[tuple[int, Tokenized, bytes]]:
        """Each part, as it finishes: its first index, its tokens and its rows."""
        engine, upcoming = self.engine, _ahead(tokenize, range(0, total, _PART))
        parts: dict[int, tuple[int, Tokenized]] = {}
        try:
            with closing(upcoming), progress_bar("Pooling", total, show_progress) as advance:
                while True:
                    while not engine.has_a_full_pass and (part := next(upcoming, None)):
                        parts[request_id := next(_request_ids)] = part
                        engine.pool(part[1].request(request_id))
                    if not parts:
                        return
                    for request_id, rows in (engine.step().pooled or {}).items():
                        first, tokenized = parts.pop(request_id)
                        yield first, tokenized, rows
                        advance(min(_PART, total - first))
        finally:
            for request_id in parts:
                engine.abort(request_id)


def _ahead(tokenize: Callable[[int], Tokenized], firsts: range) -> Generator[tuple[int, Tokenized], None, None]:
    """The tokenizer works without the GIL, so later parts are made while the caller launches kernels."""
    if len(firsts) < 2:
        yield from ((first, tokenize(first)) for first in firsts)
        return
    with ThreadPoolExecutor(_PARTS_AHEAD, "tokenize") as threads:
        pending = deque(threads.submit(tokenize, first) for first in firsts[:_PARTS_AHEAD])
        for index, first in enumerate(firsts):
            tokenized = pending.popleft().result()
            pending.extend(threads.submit(tokenize, later) for later in firsts[index + _PARTS_AHEAD :][:1])
            yield first, tokenized


def _texts(prompts: Any) -> list[Text]:
    texts = [prompts] if is_one_prompt(prompts) else list(prompts)
    for index, prompt in enumerate(texts):
        if not isinstance(prompt, str) and isinstance(prompt, Mapping):
            if prompt.get("multi_modal_data"):
                raise RequestError("A model that pools takes no images.", "multi_modal_data")
            texts[index] = prompt.get("prompt_token_ids", prompt.get("prompt"))
    return texts
