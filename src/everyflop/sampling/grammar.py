"""Follows grammars through llguidance, and turns them into masks over the vocabulary. No torch."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from everyflop.core.errors import ModelError, RequestError
from everyflop.models.loading.tokenizer_files import read_tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

_FIELD = "structured_outputs"
_MOST_LEXERS, _LEXERS_BUDGET_S = min(64, 3 * (os.cpu_count() or 1)), 0.1
# A slice of the vocabulary that a state allows whole is not walked. Short ones serve strings near their `maxLength`.
_SLICES = [r"[\x20\x0A\x0D\x09]+"]
_SLICES += [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (*range(2, 11), 12, 16, 30, "")]


def parser_limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def uncompilable(reason: str) -> RequestError:
    return RequestError(f"The output constraint cannot be compiled: {brief(reason)}", _FIELD)


def brief(message: str) -> str:
    return " ".join(message.split())[:400]


class _Originals:
    """A matcher's copies share its lexer, and take turns at its lock. So a quick grammar is compiled several times."""

    def __init__(self, compile_: Callable[[], "LLMatcher"]) -> None:
        self._compile, self._matchers, self._uses, self._spent_s = compile_, [compile_()], 0, 0.0

    def next(self) -> "LLMatcher":
        if self._uses == len(self._matchers) < _MOST_LEXERS and self._spent_s < _LEXERS_BUDGET_S:
            began = time.thread_time()
            self._matchers.append(self._compile())
            self._spent_s += time.thread_time() - began
        self._uses += 1
        return self._matchers[(self._uses - 1) % len(self._matchers)]


class GrammarMasks:
    """One matcher a constrained request. The vocabulary is indexed when first needed, which takes about a second."""

    def __init__(
        self, folder: str | Path, vocab_size: int, eos_token_ids: Sequence[int], tokenizer_mode: str = "auto"
    ) -> None:
        self._folder, self._tokenizer_mode = Path(folder), tokenizer_mode
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._matchers: dict[int, LLMatcher] = {}
        self._lexers: dict[int, int] = {}
        # Compiling holds up a step, and the samples of one request or the calls of one client share a grammar.
        self._originals = lru_cache(maxsize=32)(lambda grammar: _Originals(partial(self._compile, grammar)))

    def __len__(self) -> int:
        return len(self._matchers)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._matchers

    def index_vocabulary(self) -> None:
        """Do now what the first `start` would otherwise do."""
        _ = self._vocabulary

    def start(self, request_id: int, grammar: str) -> None:
        original = self._originals(grammar).next()
        self._matchers[request_id], self._lexers[request_id] = original.deep_copy(), id(original)

    def branch(self, request_id: int, branch: int) -> None:
        """A copy, since llguidance cannot roll every grammar back."""
        self._matchers[branch], self._lexers[branch] = self._matchers[request_id].deep_copy(), self._lexers[request_id]

    def accept(self, request_id: int, token_id: int) -> str | None:
        """Advance by a sampled token. Returns the reason if the matcher has failed, here or in `fill`."""
        return self.accept_all([request_id], [token_id]).get(request_id)

    def accept_all(self, request_ids: Sequence[int], token_ids: Sequence[int]) -> dict[int, str]:
        """Advance each request by one token, in parallel. Returns why, for those that have failed."""
        # A matcher that failed in `fill` allows only end tokens, and takes them without complaint.
        taken = self._executor.consume_token_par(self._by_lexer(request_ids, token_ids))
        if all(taken) and self._end_tokens.isdisjoint(token_ids):
            return {}
        return {request_id: reason for request_id in request_ids if (reason := self.failure(request_id))}

    def failure(self, request_id: int) -> str | None:
        matcher = self._matchers[request_id]
        return f"The output constraint failed: {brief(matcher.get_error())}" if matcher.is_error() else None

    def fill(self, request_ids: Sequence[int], out: np.ndarray | None = None) -> np.ndarray:
        """int32 [requests, ceil(vocabulary / 32)], where a set bit allows the token. No row is empty."""
        from llguidance.numpy import fill_next_token_bitmask_par

        words, own_words = (-(-size // 32) for size in (self._vocab_size, self._vocabulary.vocab_size))
        out = np.empty((len(request_ids), words), np.int32) if out is None else out
        masks = out if own_words == words else np.empty((len(request_ids), own_words), np.int32)
        fill_next_token_bitmask_par(self._executor, self._by_lexer(request_ids, range(len(masks))), masks)
        if masks is not out:
            out[:] = masks[:, :words]
        return out

    def release(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)
        self._lexers.pop(request_id, None)

    def _by_lexer(self, request_ids: Sequence[int], values: Sequence[int]) -> list[tuple["LLMatcher", int]]:
        """Each thread takes a run of neighbours, so those that share a lexer's lock go side by side."""
        order = sorted(zip(map(self._lexers.__getitem__, request_ids), request_ids, values, strict=True))
        return [(self._matchers[request_id], value) for _, request_id, value in order]

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            files = read_tokenizer(self._folder, self._tokenizer_mode)
            size = max(self._vocab_size, files.backend.get_vocab_size())
            return LLTokenizer(
                files.backend.to_str(), size, self._eos_token_ids or files.named_id("eos_token"), _SLICES
            )
        except ModelError as error:
            raise RequestError(f"Structured output needs the model's own tokenizer. {error}", _FIELD) from error
        except ValueError as error:
            raise RequestError(f"This tokenizer cannot be used for structured output: {error}", _FIELD) from error

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        return frozenset(self._vocabulary.eos_tokens)

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor()

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=parser_limits())
        if matcher.is_error():
            raise uncompilable(matcher.get_error())
        return matcher
