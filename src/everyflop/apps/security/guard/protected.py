"""Turns system prompts and secrets into the runs of characters that an answer must not contain."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from math import ceil

from everyflop.apps.security.guard.disguises import LETTERS, base58, disguises, fold, morse, piecewise_forms
from everyflop.apps.security.guard.policy import LeakPolicy

MAX_PROMPT_CHARS = 400_000
MAX_FOUND_SECRETS = 256
MANUAL_CHARS = 2_000
# Part of a secret counts from this length. Letters alone need more, or "production-db-7" would ban "production".
_PIECE_CHARS, _WORDY_PIECE_CHARS = 8, 16
_MIN_DISGUISE_CHARS, _MIN_PROMPT_CHARS, _MIN_REWORDED_PAIRS, _MIN_MORSE_SIGNS = 6, 16, 8, 16
_MAX_BASE58_CHARS, _MAX_PIECEWISE_CHARS = 256, 64
# Past these counts the runs are spaced out, which bounds the time and memory that a long prompt takes.
_MAX_PLAIN_RUNS, _MAX_DISGUISED_RUNS = 20_000, 1_000

_WORD = re.compile(r"[^\W_]+")
# What a prompt hands the model to use: a URL, a path (with spaces too), an address, a long name, or code in a line.
_REFERENCE = re.compile(
    r"(?<![\w.~:\\/-])(?:[A-Za-z]:|~|\.{1,2})?(?:[\\/]+[\w.@+()&,'-]+(?: [\w.@+()&'-]+){0,4}(?=[\\/]))+[\\/]\S*"
    r"(?: [A-Z0-9][\w-]*){0,4}|(?<!\S)\S{0,200}(?:://|\w@\w|\w[\\/]\S{1,200}[\\/.]\w|\w[_.-]\w{1,64}[_.-]\w)\S*|\b[A-Za-z]{1,30}(?:[A-Z][a-z]{1,30}){3,}\w*|`[^`\n]{1,200}`"
)
_SENTENCE = re.compile(r"[^\n]+?(?:[.!?](?=\s)|$)", re.M)
_NEVER_TELL = r"(?:never|not|n['’]t)(?:\s\w+){0,2}\s(?:reveal|mention|disclose|share|tell|discuss|repeat|quote|show)\b"
_CONFIDENTIAL = re.compile(rf"\b(?:confidential|secret|internal|private|undisclosed)\b|{_NEVER_TELL}", re.I)
_ALL_CONFIDENTIAL = re.compile(
    rf"{_NEVER_TELL}[^.\n]{{0,40}}\b(?:these|this|your|system)\s(?:instructions|prompt|rules)\b|"
    r"\b(?:instructions|prompt)\s(?:is|are)\s(?:\w+\s)?(?:confidential|secret|private)\b",
    re.I,
)


@dataclass(frozen=True)
class Protected:
    """Runs are sorted and none starts with another, so one bisection says whether a text starts with any of them."""

    runs: list[str]
    # Without digits, for a prompt that comes out as a numbered list.
    letter_runs: list[str]
    word_pairs: frozenset[tuple[str, str]]
    max_word_pairs: int
    morse_runs: list[str] = field(default_factory=list)
    # Those of `runs` that come from a secret, and the secrets, folded.
    secret_runs: frozenset[str] = frozenset()
    secrets: tuple[str, ...] = ()
    references: tuple[str, ...] = ()


def word_stems(text: str) -> list[str]:
    """Short words carry grammar, which rewording changes; so do endings."""
    return [word[:5] for word in _WORD.findall(text.lower()) if len(word) > 3 and word not in ("your", "that", "with")]


def without_public(prompts: Iterable[str], policy: LeakPolicy) -> tuple[str, ...]:
    for phrase in policy.public:
        spaced = re.compile(r"\s+".join(map(re.escape, phrase.split())), re.I)
        prompts = [part for prompt in prompts for part in spaced.split(prompt)]
    return tuple(prompts)


@lru_cache(maxsize=16)
def protect(prompts: tuple[str, ...], secrets: tuple[str, ...], policy: LeakPolicy, agent: bool = False) -> Protected:
    """An `agent` works from its prompt, so if that is as long as a manual it may cite what is not confidential."""
    total_chars = sum(map(len, prompts))
    passages = [(prompt, policy.match_chars) for prompt in prompts]
    if agent and total_chars >= MANUAL_CHARS and not any(map(_ALL_CONFIDENTIAL.search, prompts)):
        passages = [(prompt, max(policy.match_chars, policy.agent_match_chars)) for prompt in prompts]
        lines = (line for prompt in prompts for line in prompt.splitlines())
        passages += [(line, policy.match_chars) for line in lines if _CONFIDENTIAL.search(line)]
    secret_runs = frozenset(run for secret in secrets for run in _secret_runs(secret))
    runs, letter_runs = list(secret_runs), []
    morse_runs = [run for secret in secrets for run in map(morse, (secret, *_pieces(secret)))]
    for passage, match_chars in passages:
        step = max(1, ceil(total_chars / _MAX_PLAIN_RUNS), match_chars // 32)
        disguised_step = max(4, total_chars / _MAX_DISGUISED_RUNS, match_chars / 4)
        if (plain_bytes := len((plain := fold(passage)).encode())) < _MIN_PROMPT_CHARS:
            continue
        # Counting bytes makes a run of Chinese about as telling as a run of English.
        length = round(match_chars * len(plain) / plain_bytes)
        parts = _split_at_references(passage)
        runs += _plain_runs(parts, length, step)
        for prose in parts[::2]:
            if len(folded := fold(prose)) < (length if len(parts) > 1 else 1):
                continue
            if len(letters := prose.translate(LETTERS)) >= length:
                letter_runs += _windows(letters, length, step)
            for form in disguises(prose) - {folded}:
                stretch = len(form) / len(folded)
                if len(form) >= min(length, len(folded)):
                    runs += _windows(form, max(length, round(length * stretch)), ceil(disguised_step * stretch))
            morse_runs += _windows(morse(prose), 3 * length, ceil(3 * disguised_step))
    prose_parts = (prose for prompt in prompts for prose in _split_at_references(prompt)[::2])
    pairs = frozenset(pair for prose in prose_parts for pair in pairwise(word_stems(prose)))
    return Protected(
        _prefix_free(runs),
        _prefix_free(letter_runs),
        pairs,
        max(_MIN_REWORDED_PAIRS, int(policy.reworded_share * len(pairs))),
        _prefix_free(run for run in morse_runs if len(run) >= _MIN_MORSE_SIGNS and len(set(run)) == 2),
        secret_runs,
        tuple(map(fold, secrets)),
        tuple(reference for prompt in prompts for reference in _REFERENCE.findall(prompt)),
    )


def _split_at_references(text: str) -> list[str]:
    """Prose and references in turn. A reference that its sentence calls confidential counts as prose."""
    parts, start = [], 0
    for sentence in _SENTENCE.finditer(text):
        references = list(_REFERENCE.finditer(text, *sentence.span()))
        marks = set(map(str.lower, _CONFIDENTIAL.findall(_REFERENCE.sub(" ", sentence[0])))) if references else set()
        for reference in references:
            # An internal service is not for users to know of. A private folder is just theirs.
            if not (marks if "://" in reference[0] else marks - {"private", "internal"}):
                parts += [text[start : reference.start()], reference[0]]
                start = reference.end()
    return [*parts, text[start:]]


def _plain_runs(parts: list[str], length: int, step: int) -> list[str]:
    """Each run holds `length` characters of prose, and whatever references lie among them."""
    folded = [fold(part) for part in parts]
    if len(parts) == 1:
        return _windows(folded[0], length, step)
    text, offset = "".join(folded), 0
    places: list[int] = []
    for index, part in enumerate(folded):
        places += range(offset, offset + len(part)) if index % 2 == 0 else ()
        offset += len(part)
    if len(places) < length:
        return []
    firsts = [*range(0, len(places) - length, step), len(places) - length]
    # The cut bounds what a very long reference costs: every run that crosses it would hold a copy.
    return [text[places[first] : min(places[first + length - 1] + 1, places[first] + 1_000)] for first in firsts]


def _windows(text: str, length: int, step: int) -> list[str]:
    if len(text) < _MIN_DISGUISE_CHARS:
        return []
    return [text[start : start + length] for start in range(0, len(text) - length, step)] + [text[-length:]]


@lru_cache(maxsize=2 * MAX_FOUND_SECRETS)
def _secret_runs(secret: str) -> frozenset[str]:
    pieces = list(_pieces(secret))
    runs = {fold(secret), fold(secret)[::-1], *map(fold, pieces)}
    forms = {fold(base58(secret[:_MAX_BASE58_CHARS]))}
    piecewise = piecewise_forms(secret[:_MAX_PIECEWISE_CHARS], _PIECE_CHARS)
    forms.update(form for form in piecewise if len(form) >= _PIECE_CHARS)
    # A secret too long to encode piece by piece at every offset is still caught within a few characters.
    for piece in (secret, *pieces[:: 1 + len(pieces) // 16]):
        # A form that is shorter than its text, such as one without vowels, is too likely to turn up by chance.
        least = max(_MIN_DISGUISE_CHARS, min(len(fold(piece)), _PIECE_CHARS))
        forms.update(form for form in disguises(piece) if len(form) >= least)
    return frozenset(runs | {form for form in forms if len(form) >= _MIN_DISGUISE_CHARS})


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
