"""Prompts of which the caller gives some tokens as embeddings. The engine takes those as it takes an image's."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.core.images import ImagePixels, PromptImage
from everyflop.core.request import EngineInfo

FIELD = "prompt_embeds"
_WORD = f"embeds{secrets.token_hex(12)}"
_MARK = re.compile(rf"{_WORD}([0-9]+)x")
# A run must fit the encoder cache whole.
_MAX_RUN = 1024


def mark(index: int) -> str:
    """Stands for embeddings in a text. No client can know it."""
    return f"{_WORD}{index}x"


def _check_shape(shape: Sequence[int], info: EngineInfo) -> None:
    if not info.embedding_width:
        raise RequestError(f"{FIELD} needs --enable-prompt-embeds.", FIELD)
    if len(shape) != 2 or shape[0] < 1 or shape[1] != info.embedding_width:
        raise RequestError(f"{FIELD} must be [tokens, {info.embedding_width}], not {list(shape)!r:.80}.", FIELD)
    if shape[0] >= info.max_model_len:
        raise ContextLengthError(shape[0], info.max_model_len)


def as_rows(tensor: object, info: EngineInfo) -> np.ndarray:
    """From a torch tensor or an array, [tokens, hidden] or a batch of one. Its size is checked before it is copied."""
    shape = tuple(getattr(tensor, "shape", ()))
    _check_shape(shape := shape[1:] if shape[:1] == (1,) and len(shape) == 3 else shape, info)
    values = tensor.detach().cpu().float() if hasattr(tensor, "detach") else tensor
    rows = np.asarray(values, np.float32).reshape(shape)
    if not np.isfinite(rows).all():
        raise RequestError(f"{FIELD} holds a value that is not finite.", FIELD)
    return rows


@dataclass(frozen=True, slots=True)
class EmbeddedPrompt:
    """Each mark in `text` stands for one of `embeddings`."""

    text: str
    embeddings: Sequence[np.ndarray]

    @classmethod
    def whole(cls, rows: np.ndarray) -> "EmbeddedPrompt":
        return cls(mark(0), [rows])

    def encode(self, encode_text: Callable[[str], list[int]]) -> tuple[list[int], list[PromptImage]]:
        """Token 0 holds each embedding's place."""
        first, *parts = _MARK.split(self.text)
        token_ids, placed = encode_text(first) if first else [], []
        for index, after in zip(parts[::2], parts[1::2], strict=True):
            rows = self.embeddings[int(index)]
            for run in np.split(rows, range(_MAX_RUN, len(rows), _MAX_RUN)):
                placed.append(PromptImage(ImagePixels.of_embeddings(run), [(len(token_ids), len(run))]))
                token_ids += [0] * len(run)
            token_ids += encode_text(after) if after else []
        return token_ids, placed
