"""For a model that pools: texts and pairs to token ids, and its rows to embeddings, scores and probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from everyflop.core.errors import EveryflopError, RequestError
from everyflop.core.pooling import PoolingParams, PoolRequest
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.long_text import PIECE_CHARACTERS
from everyflop.frontend.prompts import encode_truncated, truncated

Text = str | list[int]
MAX_PAIR_TOKENS = 1 << 22
# The library's record of a token takes hundreds of bytes.
_TEXTS_AT_ONCE = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """`truncate_tokens` of -1 is the context. Special tokens are never cut, and by default a text's end is."""

    truncate_tokens: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool = True
    # For a query and for a document. 0 is no limit.
    pair_limits: tuple[int, int] = (0, 0)


class Tokenized(NamedTuple):
    sequences: list[list[int]]
    second_starts: list[int] | None = None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def request(self, request_id: int) -> PoolRequest:
        token_ids = np.fromiter(chain.from_iterable(self.sequences), np.int32, self.tokens)
        return PoolRequest(request_id, token_ids.tobytes(), list(map(len, self.sequences)), self.second_starts)


class _PairFrame(NamedTuple):
    """The special tokens around two texts. The second token type begins `typed_from` tokens after the first text."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    typed_from: int | None


class Pooler:
    """Safe on any thread."""

    def __init__(self, frontend: Frontend) -> None:
        if frontend.pooling is None:
            reason = "To have it give embeddings, start it with --runner pooling"
            raise RequestError(f"This model generates text, and computes no embeddings or scores. {reason}.", "model")
        self._frontend, self.spec = frontend, frontend.pooling

    def check_task(self, task: str, params: PoolingParams) -> None:
        """`task` is embed, classify or score."""
        spec, dimensions = self.spec, params.dimensions or self.spec.dimensions
        if task == "embed" and spec.classifier:
            raise RequestError("This model scores or classifies, and gives no embeddings.", "model")
        if task == "classify" and not spec.classifier:
            raise RequestError("This model gives embeddings, and has no classifier.", "model")
        if task == "score" and spec.classifier and spec.width > 1:
            raise RequestError(f"A score needs a classifier with one label, and this has {spec.width}.", "model")
        if params.dimensions is not None and not (
            type(params.dimensions) is int and 0 < params.dimensions <= spec.width
        ):
            raise RequestError(f"dimensions must be a whole number from 1 to {spec.width:,}.", "dimensions")
        if params.dimensions and dimensions != spec.width:
            listed = spec.config.get("matryoshka_dimensions")
            if not (listed or spec.config.get("is_matryoshka")):
                raise RequestError(
                    "This model's config does not say that its embeddings can be shortened (Matryoshka). If it was "
                    """trained so, start it with --hf-overrides '{"is_matryoshka": true}'.""",
                    "dimensions",
                )
            if isinstance(listed, list) and dimensions not in listed:
                raise RequestError(f"dimensions must be one of {listed!r:.200}.", "dimensions")

    def texts(self, texts: Sequence[Text], options: TextOptions, field: str, first: int = 0, cap: int = 0) -> Tokenized:
        """Token ids are taken as they are. In errors, the first of `texts` is number `first`."""
        tokenizer, sequences = self._frontend.tokenizer, []
        for index, (text, ids) in enumerate(zip(texts, self._encode(texts, options, field, cap), strict=True)):
            is_framed = tokenizer is not None and options.add_special_tokens and isinstance(text, str)
            opening, closing = (tokenizer.start_ids, tokenizer.closing_ids) if tokenizer and is_framed else ([], [])
            room = self._room(options, len(opening) + len(closing), len(ids), f"{field}[{first + index}]")
            sequences.append(opening + (ids if len(ids) <= room else self._cut(ids, room, options)) + closing)
        return Tokenized(sequences)

    def pairs(
        self, queries: Sequence[Text], documents: Sequence[Text], options: TextOptions, first: int = 0
    ) -> Tokenized:
        """One query goes with every document. A model that embeds gets the queries, and then the documents."""
        if len(queries) not in (1, len(documents)) or not documents:
            counts = f"There are {len(queries):,} queries and {len(documents):,} documents"
            raise RequestError(f"{counts}. Give at least one document, and one query or one for each.", "documents")
        query_cap, document_cap = options.pair_limits
        if not self.spec.classifier:
            asked = self.texts(queries, options, "queries", first * (len(queries) > 1), query_cap).sequences
            return Tokenized(asked + self.texts(documents, options, "documents", first, document_cap).sequences)
        frame = self._pair_frame if options.add_special_tokens else _PairFrame([], [], [], 0)
        specials, sequences, second_starts, total = sum(map(len, frame[:3])), [], [], 0
        asked = self._encode(queries, options, "queries", query_cap) * (len(documents) // len(queries))
        for index, document in enumerate(self._encode(documents, options, "documents", document_cap)):
            query = asked[index]
            room = self._room(
                options, specials, len(query) + len(document), f"With its query, documents[{first + index}]"
            )
            kept = _longest_first(len(query), len(document), room)
            start = frame.opening + self._cut(query, kept[0], options)
            sequences.append(start + frame.middle + self._cut(document, kept[1], options) + frame.closing)
            # The query is repeated for each document, so the body's size does not bound this.
            if (total := total + len(sequences[-1])) > MAX_PAIR_TOKENS:
                raise RequestError(f"The pairs pass the limit of {MAX_PAIR_TOKENS:,} tokens. Send fewer.", "documents")
            second_starts.append(len(sequences[-1]) if frame.typed_from is None else len(start) + frame.typed_from)
        return Tokenized(sequences, second_starts)

    def vectors(self, rows: bytes, params: PoolingParams) -> np.ndarray:
        """Embeddings, or a classifier's probabilities."""
        spec, values = self.spec, np.frombuffer(rows, np.float32).reshape(-1, self.spec.width)
        if not np.isfinite(values).all():
            raise EveryflopError(f"The model overflowed {self._frontend.info.dtype}. Start it with a wider --dtype.")
        is_active = spec.use_activation if params.use_activation is None else params.use_activation
        if not spec.classifier:
            values = values[:, : params.dimensions or spec.dimensions]
            return _normalised(values) if is_active else values.copy()
        if not is_active or spec.classifier.activation == "Identity":
            return values.copy()
        if spec.classifier.activation == "Sigmoid":
            return np.exp(-np.logaddexp(0, -values))
        return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))

    def scores(self, rows: bytes, params: PoolingParams, queries: int) -> list[float]:
        """For what `pairs` made of that many queries: the classifier's result, or else the cosine."""
        values = self.vectors(rows, params)
        if self.spec.classifier:
            return values[:, 0].tolist()
        values = _normalised(values)
        return (values[:queries] * values[queries:]).sum(1).tolist()

    def _encode(self, texts: Sequence[Text], options: TextOptions, field: str, cap: int) -> list[list[int]]:
        """With no special tokens. Of a very long text, only as much is read as shows that it does not fit."""
        info, side = self._frontend.info, options.truncation_side or "right"
        encoded: list[Any] = list(texts)
        short = []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                encoded[index] = text = text.lower() if self.spec.lowercase else text
                if len(text) <= PIECE_CHARACTERS:
                    short.append(index)
                    continue
                tokenizer = self._frontend.need_tokenizer(field)
                encoded[index] = encode_truncated(tokenizer, text, False, info.max_model_len + 1, side)
            elif not isinstance(text, list) or set(map(type, text)) - {int}:
                raise RequestError(f"Each of {field} must be a text or a list of token ids.", field)
            else:
                info.check_ids(text, field)
        for start in range(0, len(short), _TEXTS_AT_ONCE):
            places = short[start : start + _TEXTS_AT_ONCE]
            batch = self._frontend.need_tokenizer(field).encode_batch([encoded[place] for place in places], False)
            for place, ids in zip(places, batch, strict=True):
                encoded[place] = ids
        return [self._cut(ids, cap, options) for ids in encoded] if cap else encoded

    def _room(self, options: TextOptions, specials: int, tokens: int, name: str) -> int:
        """How many tokens beside the special ones may stay."""
        context, kept = self._frontend.info.max_model_len, options.truncate_tokens
        if not specials + tokens:
            raise RequestError(f"{name} is empty.")
        if kept is None and specials + tokens > context:
            raise RequestError(
                f"{name} is too long: this model's maximum context length is {context:,} tokens. "
                "Split it, or set truncate_prompt_tokens to -1 to drop its end."
            )
        if kept not in (None, -1) and not specials < (kept or 0) <= context:
            message = f"truncate_prompt_tokens must be -1, or from {specials + 1} to {context:,}."
            raise RequestError(message, "truncate_prompt_tokens")
        return max(0, (context if kept is None or kept == -1 else kept) - specials)

    def _cut(self, ids: list[int], kept: int, options: TextOptions) -> list[int]:
        return truncated(ids, kept, options.truncation_side or "right") if kept else []

    @cached_property
    def _pair_frame(self) -> _PairFrame:
        probe = self._frontend.need_tokenizer("query").backend.encode("a", "b")
        first, second = ([at for at, owner in enumerate(probe.sequence_ids) if owner == part] for part in (0, 1))
        typed_from = probe.type_ids.index(1) - first[-1] - 1 if 1 in probe.type_ids else None
        ids = probe.ids
        return _PairFrame(ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :], typed_from)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """As in transformers, the longer text is cut until both are alike, and then they share the room."""
    shorter = min(first, second, room // 2) if first + second > room else min(first, second)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _normalised(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(np.einsum("ij,ij->i", values, values))[:, None].clip(1e-12)
