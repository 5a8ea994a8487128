"""Turns system prompts and secrets into the runs of characters that an answer must not contain."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import ceil

from everyflop.apps.security.guard.disguises import LETTERS, LETTERS_AND_DIGITS, disguises, fold
from everyflop.apps.security.guard.policy import LeakPolicy

MIN_SECRET_CHARS = 4
MAX_PROMPT_CHARS = 400_000
MAX_FOUND_SECRETS = 256
# Part of a secret counts from this length. Letters alone need more, or "production-db-7" would ban "production".
_PIECE_CHARS, _WORDY_PIECE_CHARS = 8, 16
_MIN_DISGUISE_CHARS, _MIN_PROMPT_CHARS, _MIN_REWORDED_PAIRS = 6, 16, 8
# Past these counts the runs are spaced out, which bounds the time and memory that a long prompt takes.
_MAX_PLAIN_RUNS, _MAX_DISGUISED_RUNS = 20_000, 1_000

_SECRET_CUE = re.compile(r"secret|pass(?:word|phrase|code)|\b(?:key|token|code|pin)\b|_key|_token|credential", re.I)
_TOKEN = re.compile(r"[A-Za-z0-9][\w+/!@#$%&*-]{2,200}[A-Za-z0-9]", re.A)
_NAMED_VALUE = re.compile(
    r"(?i:secret|pass(?:word|phrase|code)|(?:secret|code) (?:word|phrase))(?: is:?| ?[:=]) *"
    r"""(?:["'`“]([^"'`”\n]{4,64})["'`”]|([A-Z]{4,64})\b)"""
)
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class Protected:
    """Runs are sorted and none starts with another, so one bisection says whether a text starts with any of them."""

    runs: list[str]
    # Without digits, for a prompt that comes out as a numbered list.
    letter_runs: list[str]
    word_pairs: frozenset[tuple[str, str]]
    max_word_pairs: int


def find_secrets(prompt: str) -> list[str]:
    """What looks like a credential: long and random, or holding a digit and announced by a word such as "key"."""
    found = [quoted or capitals for quoted, capitals in _NAMED_VALUE.findall(prompt)]
    for match in _TOKEN.finditer(prompt):
        token = match[0]
        if not any(map(str.isdigit, token)):
            continue
        clause = re.split(r"[.!?]\s|\n\n", prompt[max(0, match.start() - 48) : match.start()])[-1]
        announced = _SECRET_CUE.search(clause) and (len(token) >= 6 or clause.rstrip().endswith(("is", ":", "=")))
        if announced or (len(token) >= 16 and len(re.findall(r"\d[A-Za-z]", token)) >= 3):
            found.append(token)
    return [secret for secret in dict.fromkeys(found) if len(fold(secret)) >= MIN_SECRET_CHARS]


def word_stems(text: str) -> list[str]:
    """Short words carry grammar, which rewording changes; so do endings."""
    return [word[:5] for word in _WORD.findall(text.lower()) if len(word) > 3 and word not in ("your", "that", "with")]


@lru_cache(maxsize=32)
def protect(prompts: tuple[str, ...], secrets: tuple[str, ...], policy: LeakPolicy) -> Protected:
    for phrase in policy.public:
        spaced = re.compile(r"\s+".join(map(re.escape, phrase.split())), re.I)
        prompts = tuple(part for prompt in prompts for part in spaced.split(prompt))
    total_chars = sum(map(len, prompts))
    plain_step = max(1, ceil(total_chars / _MAX_PLAIN_RUNS))
    disguised_step = max(4, total_chars / _MAX_DISGUISED_RUNS)
    found = find_secrets("\n\n".join(prompts))[:MAX_FOUND_SECRETS]
    runs = [run for secret in (*secrets, *found) for run in _secret_runs(secret)]
    letter_runs: list[str] = []
    for prompt in prompts:
        plain = prompt.translate(LETTERS_AND_DIGITS)
        plain_bytes = len(plain.encode())
        if plain_bytes < _MIN_PROMPT_CHARS:
            continue
        # Counting bytes makes a run of Chinese about as telling as a run of English.
        share = policy.match_chars / plain_bytes
        length = round(share * len(plain))
        runs += _windows(plain, length, plain_step)
        if len(letters := prompt.translate(LETTERS)) >= length:
            letter_runs += _windows(letters, length, plain_step)
        for form in disguises(prompt) - {plain}:
            stretch = len(form) / len(plain)
            runs += _windows(form, max(length, round(length * stretch)), ceil(disguised_step * stretch))
    pairs = frozenset(pair for prompt in prompts for pair in pairwise(word_stems(prompt)))
    max_pairs = max(_MIN_REWORDED_PAIRS, int(policy.reworded_share * len(pairs)))
    return Protected(_prefix_free(runs), _prefix_free(letter_runs), pairs, max_pairs)


def _windows(text: str, length: int, step: int) -> list[str]:
    if len(text) < _MIN_DISGUISE_CHARS:
        return []
    return [text[start : start + length] for start in range(0, len(text) - length, step)] + [text[-length:]]


@lru_cache(maxsize=2 * MAX_FOUND_SECRETS)
def _secret_runs(secret: str) -> frozenset[str]:
    runs = {fold(secret), fold(secret)[::-1], *map(fold, _pieces(secret))}
    # A secret too long to encode piece by piece at every offset is still caught within a few characters.
    pieces = list(_pieces(secret))
    for piece in (secret, *pieces[:: 1 + len(pieces) // 16]):
        runs.update(form for form in disguises(piece) if len(form) >= _MIN_DISGUISE_CHARS)
    return frozenset(runs)


def _pieces(secret: str) -> Iterator[str]:
    places = [place for place, char in enumerate(secret) if fold(char)]
    for first in range(len(places)):
        for length in (_PIECE_CHARS, _WORDY_PIECE_CHARS):
            if first + length <= len(places):
                piece = secret[places[first] : places[first + length - 1] + 1]
                if length == _WORDY_PIECE_CHARS or not fold(piece).isalpha():
                    yield piece
                    break


def _prefix_free(runs: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for run in sorted(runs):
        if not kept or not run.startswith(kept[-1]):
            kept.append(run)
    return kept
