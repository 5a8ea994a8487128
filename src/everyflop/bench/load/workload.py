"""Turns a `Load` into requests. Lengths and arrivals are the same in every run; the words are not."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from everyflop.bench.load.protocols import Prompt
from everyflop.bench.load.shapes import Shape
from everyflop.bench.load.traces import read_trace
from everyflop.bench.results import MAX_PROMPTS, Load
from everyflop.core.errors import InputError

MAX_PROMPT_TOKENS = 1_000_000_000  # In all: prompts are built before the clock starts, at about 6 bytes a token.
SALT_WORDS = 4

# Common words, each one token after a space in the usual vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work night point home water room mother area money story fact
    month right study book eye job word business issue side kind head house service friend father power hour game line
    end member law car city name team minute idea body back parent face level office door health person art war history
    party result change morning reason girl moment air teacher force food music market sense plan road field light
    paper table river tree stone fire wind rain snow star sun moon bird fish horse green blue red black white small
""".split()  # noqa: SIM905


def plan_requests(load: Load) -> list[Shape]:
    """Raises before anything is sent if the load cannot be built."""
    count = load.num_prompts
    if count is None and load.duration and load.request_rate:
        count = max(round(load.duration * load.request_rate), 2)
    if count and count > MAX_PROMPTS:
        raise InputError(f"{count:,} requests is past the limit of {MAX_PROMPTS:,} for one run.")
    rng = np.random.default_rng(load.seed or 0)
    if load.trace:
        shapes = _replayed(load, Path(load.trace), count)
    else:
        shapes = _synthetic(load, count or max(16, 4 * (load.max_concurrency or 25)), rng)
    if (tokens := sum(shape.input_len for shape in shapes)) > MAX_PROMPT_TOKENS or len(shapes) > MAX_PROMPTS:
        raise InputError(
            f"{len(shapes):,} requests with {tokens:,} prompt tokens is past the limits of {MAX_PROMPTS:,} and "
            f"{MAX_PROMPT_TOKENS:,}. Lower --num-prompts."
        )
    if load.request_rate:
        # A Poisson process, given its count, is that many uniform times. So the mean rate is exact in every run.
        times = np.sort(rng.uniform(0, len(shapes) / load.request_rate, len(shapes)))
        shapes = [replace(shape, due=float(due)) for shape, due in zip(shapes, times - times[0], strict=True)]
    return shapes


def _synthetic(load: Load, count: int, rng: np.random.Generator) -> list[Shape]:
    def lengths(mean: int) -> list[int]:
        spread = int(mean * load.range_ratio)
        return rng.integers(mean - spread, mean + spread, count, endpoint=True).tolist()

    blocks = (("prefix", load.prefix_len),) if load.prefix_len else ()
    pairs = zip(lengths(load.input_len - load.prefix_len), lengths(load.output_len), strict=True)
    return [Shape(load.prefix_len + own, output_len, blocks=blocks) for own, output_len in pairs]


def _replayed(load: Load, path: Path, count: int | None) -> list[Shape]:
    shapes = read_trace(path, count)
    if load.max_model_len:
        shapes = [shape for shape in shapes if shape.input_len + shape.output_len <= load.max_model_len]
        if not shapes:
            raise InputError(f"No request of {path} fits in {load.max_model_len:,} tokens.")
    if shapes[0].due is None:
        return shapes
    first = shapes[0].due
    timed = [replace(shape, due=((shape.due or 0) - first) / load.trace_speed) for shape in shapes]
    return [shape for shape in timed if (shape.due or 0) <= (load.duration or np.inf) or load.request_rate]


@dataclass(frozen=True)
class PromptWriter:
    """Writes token ids if `vocab_size` is set, and otherwise words, as many as make the length asked for."""

    chat: bool = False
    vocab_size: int | None = None
    tokens_per_word: float = 1.0
    template_tokens: int = 0

    def write(self, shapes: list[Shape], salt: int) -> list[Prompt]:
        """Prompts under different salts share nothing."""
        return [self._write(shape, index, salt) for index, shape in enumerate(shapes)]

    def _write(self, shape: Shape, index: int, salt: int) -> Prompt:
        if shape.turns and not self.vocab_size:
            return self._conversation(shape, salt)
        own = shape.input_len - sum(tokens for _, tokens in shape.blocks)
        blocks = (*shape.blocks, (("own", index), own))
        drawn = np.concatenate([self._draw(salt, block, tokens / self.tokens_per_word) for block, tokens in blocks])
        if self.vocab_size:
            return drawn.tolist()
        words = max(round((shape.input_len - self.template_tokens) / self.tokens_per_word), 1)
        return " ".join([_WORDS[word] for word in drawn[:words].tolist()])

    def _draw(self, salt: int, block: Hashable, count: float) -> np.ndarray:
        rng = np.random.default_rng([salt, xxhash.xxh64_intdigest(repr(block).encode())])
        return rng.integers(self.vocab_size or len(_WORDS), size=int(np.ceil(count)))

    def _conversation(self, shape: Shape, salt: int) -> Prompt:
        tag = " ".join(_WORDS[word] for word in self._draw(salt, shape.blocks[0][0], SALT_WORDS))
        (role, text), *rest = shape.turns
        turns = [(role, f"{tag}\n{text}"), *rest]
        if self.chat:
            return [{"role": role, "content": text} for role, text in turns]
        return "".join(f"{role}: {text}\n" for role, text in turns) + "assistant:"
