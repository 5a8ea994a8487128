"""Turns `allowed_token_ids`, `bad_words` and `thinking_token_budget` into rules about token ids, for the engine."""

from functools import lru_cache

from everyflop.core.errors import RequestError
from everyflop.core.request import ReasoningBudget, TokenRules
from everyflop.core.sampling import SamplingParams
from everyflop.frontend import formats
from everyflop.frontend.formats import ReasoningFormat
from everyflop.frontend.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 8192


def token_rules(params: SamplingParams, tokenizer: Tokenizer | None) -> TokenRules | None:
    """Those that are the same for every prompt."""
    if params.allowed_token_ids is None and not params.bad_words:
        return None
    allowed = None if params.allowed_token_ids is None else list(map(int, params.allowed_token_ids))
    return TokenRules(allowed, _banned_sequences(params.bad_words, tokenizer) if params.bad_words and tokenizer else [])


def reasoning_budget(
    tokens: int, tokenizer: Tokenizer, reasoning: ReasoningFormat, is_open: bool, ending: str | None = None
) -> ReasoningBudget:
    """`ending` is written in place of the bare closing marker."""
    opening, closing = _opening(reasoning), reasoning.closing
    closing_ids = tokenizer.encode(ending or closing, add_special_tokens=False)
    # SentencePiece puts a space before any text.
    closing_ids = (
        closing_ids[1:] if len(closing_ids) > 1 and tokenizer.token_text(closing_ids[0]) == " " else closing_ids
    )
    return ReasoningBudget(int(tokens), is_open, opening, closing, closing_ids, _spellings(tokenizer, reasoning))


def leaves_reasoning_open(prompt: str, reasoning: ReasoningFormat) -> bool:
    return prompt.rfind(_opening(reasoning)) > prompt.rfind(reasoning.closing)


def _opening(reasoning: ReasoningFormat) -> str:
    header = formats.MESSAGE if reasoning is formats.HARMONY_ANALYSIS else ""
    return reasoning.opening + reasoning.label.rstrip() + header


@lru_cache(maxsize=4)
def _spellings(tokenizer: Tokenizer, reasoning: ReasoningFormat) -> dict[int, str]:
    """The text of every token that may be part of a marker. One that is plain text can be split in many ways."""
    markers = _opening(reasoning), reasoning.closing
    ids = {token for marker in markers for token in tokenizer.encode(marker, add_special_tokens=False)}
    if plain := [marker for marker in (reasoning.opening, reasoning.closing) if marker not in tokenizer.added_tokens]:
        edges, spelled = {character for marker in plain for character in (marker[0], marker[-1])}, "\0".join(plain)
        vocabulary = tokenizer.backend.get_vocab()
        ids.update(token for name, token in vocabulary.items() if name in spelled or not edges.isdisjoint(name))
    return {token: tokenizer.token_text(token) for token in ids}


def _banned_sequences(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word as it is tokenised at the start of a text, and after a space."""
    sequences, total = set(), 0
    for word in words:
        for spelling in {word.lstrip() or word, " " + word.lstrip() if word.strip() else word}:
            if not (tokens := tokenizer.encode(spelling, add_special_tokens=False)):
                raise RequestError(f"{word!r:.40} in bad_words has no tokens.", "bad_words")
            sequences.add(tuple(tokens))
            total += len(tokens)
        if total > MAX_BAD_WORD_TOKENS:
            raise RequestError(f"bad_words come to more than {MAX_BAD_WORD_TOKENS:,} tokens, the limit.", "bad_words")
    return sorted(map(list, sequences))
