"""A prompt's own options, and its way into token ids at a cost that the context bounds, whatever its length."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.frontend.long_text import PIECE_CHARACTERS
from everyflop.frontend.tokenizer import Tokenizer

_LONGEST_PLAIN_SALT = 1024
# An overlong prompt is counted this far at least, since clients shorten theirs by the count.
_COUNTED_TOKENS = 65_536


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptOptions:
    """`truncate_tokens` of -1 keeps as much as leaves room for the answer.

    The `truncation_side` is cut. With none, the start of the text is, and the tokenizer's own start token stays.
    """

    cache_salt: str | None = None
    priority: int = 0
    truncate_tokens: int | None = None
    truncation_side: str | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cache_salt, str | None):
            raise RequestError("cache_salt must be a string.", "cache_salt")
        if type(self.priority) is not int or abs(self.priority) >= 2**63:
            raise RequestError("priority must be a whole number of 64 bits.", "priority")
        if (kept := self.truncate_tokens) is not None and (type(kept) is not int or (kept < 1 and kept != -1)):
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")

    def short_salt(self) -> str | None:
        """Every sequence carries its salt to the engine, which hashes it again."""
        salt = self.cache_salt
        if salt is None or (len(salt) <= _LONGEST_PLAIN_SALT and salt.encode(errors="replace").decode() == salt):
            return salt
        return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def encode_within(tokenizer: Tokenizer, text: str, add_special_tokens: bool, limit: int) -> list[int]:
    """The whole text's tokens. It raises as soon as they are far more than `limit`."""
    if len(text) <= PIECE_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens)
    tokens: list[int] = []
    for piece, end in tokenizer.encode_pieces(text):
        tokens += piece
        if len(tokens) > limit + _COUNTED_TOKENS and end < len(text):
            raise ContextLengthError(len(tokens) * len(text) // end, limit, exact=False)
    return tokenizer.framed(tokens) if add_special_tokens else tokens


def encode_truncated(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, kept: int, side: str | None
) -> list[int]:
    """`kept` tokens at most. Only that end of the text is read."""
    tokens = _first_tokens(tokenizer, text, kept) if side == "right" else _last_tokens(tokenizer, text, kept)
    if not add_special_tokens:
        return truncated(tokens, kept, side)
    if side is None and (room := kept - len(tokenizer.framed([]))) >= 0:
        tokens = tokens[-room:] if room else []
    return truncated(tokenizer.framed(tokens), kept, side)


def truncated(tokens: list[int], kept: int, side: str | None) -> list[int]:
    return tokens[:kept] if side == "right" else tokens[-kept:]


def _first_tokens(tokenizer: Tokenizer, text: str, least: int) -> list[int]:
    tokens: list[int] = []
    for piece, _ in tokenizer.encode_pieces(text):
        tokens += piece
        if len(tokens) >= least:
            break
    return tokens


def _last_tokens(tokenizer: Tokenizer, text: str, least: int) -> list[int]:
    characters = PIECE_CHARACTERS
    while True:
        tokens: list[int] = []
        for piece, _ in tokenizer.encode_pieces(text, start := max(0, len(text) - characters)):
            tokens += piece
            del tokens[:-least]
        if len(tokens) == least or start == 0:
            return tokens
        characters *= 3
