"""The output filter. It holds back only the end of the text that could still grow into something protected."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from math import inf

from everyflop.apps.security.guard.disguises import (
    DOTS_AND_DASHES,
    LETTERS,
    LETTERS_AND_DIGITS,
    Folding,
    decoded_word,
    fold,
)
from everyflop.apps.security.guard.protected import Protected, word_stems
from everyflop.apps.security.guard.scattered import ToldParts, WordReader

_HISTORY_CHARS = 2_000
# Eight characters are whole groups in base64 and in base32, so a long word is decoded as it comes.
_CODE_WORD = re.compile(r"[A-Za-z0-9+/]{1,8}")
_MAX_CODE_GAP = 32
_OPEN_WORD = re.compile(r"[^\W_]{0,40}\Z")


class Blocked(Exception):
    """An answer must stop here. `rule` is a fixed word, safe to log. `notice` tells the client of a withheld call."""

    def __init__(self, rule: str, notice: str = "") -> None:
        self.rule, self.notice = rule, notice


class Known:
    """Text that its reader has already. Saying it again leaks no prompt, and a block would confirm a guess."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self._texts = texts

    @cached_property
    def _folded(self) -> str:
        folded = " ".join(map(fold, self._texts))
        return folded + " " + re.sub(r"\d+", "", folded)

    @cached_property
    def word_pairs(self) -> set[tuple[str, str]]:
        return {pair for text in self._texts for pair in pairwise(word_stems(text))}

    def __contains__(self, run: str) -> bool:
        return run in self._folded


class _Matcher:
    """Follows one folding of the stream. A gap of more than `max_gap` dropped characters ends a match."""

    def __init__(self, runs: list[str], folding: Folding, max_gap: float = inf) -> None:
        self._runs, self._folding, self._max_gap = runs, folding, max_gap
        self._tail = ""
        self._offsets: list[int] = []

    def feed(self, text: str, offset: int) -> set[str]:
        """Take `text`, which stands at `offset` in the stream, and return the runs that it completes."""
        matched: set[str] = set()
        for place, char in enumerate(text, offset):
            if self._offsets and place - self._offsets[-1] > self._max_gap:
                matched |= self.finish()
            for folded in self._folding[ord(char)]:
                self._tail += folded
                self._offsets.append(place)
                matched |= self._trim()
        return matched

    def finish(self) -> set[str]:
        """A short run can lie whole inside the start of a longer one that never came to its end."""
        matched: set[str] = set()
        while self._tail:
            self._drop_first()
            matched |= self._trim()
        return matched

    def held_from(self, end: int) -> int:
        return self._offsets[0] if self._offsets else end

    def _trim(self) -> set[str]:
        """Shorten the tail until some run starts with it. Text at a negative offset has been sent, and is no news."""
        runs, matched = self._runs, set()
        while tail := self._tail:
            index = bisect_right(runs, tail)
            if index < len(runs) and runs[index].startswith(tail):
                break
            if index and tail.startswith(run := runs[index - 1]) and self._offsets[len(run) - 1] >= 0:
                matched.add(run)
            self._drop_first()
        return matched

    def _drop_first(self) -> None:
        self._tail = self._tail[1:]
        del self._offsets[0]


class _DecodingMatcher(_Matcher):
    """Follows what the stream's words decode to. Text that is encoded piece by piece has too many forms to list."""

    def __init__(self, runs: list[str], base: int) -> None:
        super().__init__(runs, LETTERS_AND_DIGITS)
        self._base, self._open = base, ""
        self._end = self._last_decoded = 0

    def feed(self, text: str, offset: int) -> set[str]:
        matched: set[str] = set()
        self._end, start, text, self._open = offset + len(text), offset - len(self._open), self._open + text, ""
        for word in _CODE_WORD.finditer(text):
            if word.end() == len(text):
                self._open = word[0]
            else:
                matched |= self._take(word[0], start + word.start())
        return matched | self._end_after_a_gap(self._end - len(self._open))

    def finish(self) -> set[str]:
        word, self._open = self._open, ""
        return self._take(word, self._end - len(word)) | super().finish()

    def _take(self, word: str, start: int) -> set[str]:
        matched = self._end_after_a_gap(start)
        for char in decoded_word(word, self._base):
            matched |= super().feed(char, start)
            self._last_decoded = start + len(word)
        return matched

    def _end_after_a_gap(self, place: int) -> set[str]:
        return super().finish() if place - self._last_decoded > _MAX_CODE_GAP else set()


class LeakFilter:
    """Filters one stream of text. `history` is what the model said before, which this text may continue.

    `told` is shared by all texts of an answer, since a secret can be dealt out among them.
    """

    def __init__(
        self, protected: Protected, history: str = "", known: Known | None = None, told: ToldParts | None = None
    ) -> None:
        self._protected, self._known = protected, known or Known()
        followed = (
            (protected.runs, LETTERS_AND_DIGITS, inf),
            (protected.letter_runs, LETTERS, 16),
            (protected.morse_runs, DOTS_AND_DASHES, 4),
        )
        self._matchers = [_Matcher(*one) for one in followed if one[0]]
        self._matchers += [_DecodingMatcher(protected.runs, base) for base in (64, 32) if protected.runs]
        self._words = WordReader(ToldParts(protected.secrets) if told is None else told)
        history = history[-_HISTORY_CHARS:]
        for matcher in self._matchers:
            matcher.feed(history, -len(history))
        self._words.feed(history + "\n")
        self._held = self._open_word = self._last_stem = ""
        self._pairs: set[tuple[str, str]] = set()
        self.received = self.released = 0

    def feed(self, text: str) -> str:
        """Return the text that is now safe to send, or raise `Blocked`."""
        for matcher in self._matchers:
            self._judge(matcher.feed(text, self.received))
        if text and self._words.feed(text):
            raise Blocked("leak")
        self._count_pairs(text)
        self.received += len(text)
        self._held += text
        return self._release(min((one.held_from(self.received) for one in self._matchers), default=self.received))

    def finish(self) -> str:
        for matcher in self._matchers:
            self._judge(matcher.finish())
        self._words.feed("\n")
        self._count_pairs(" ")
        return self._release(self.received)

    def _judge(self, runs: set[str]) -> None:
        """A secret stays one though the user typed it: they could type every PIN, and ask which is right."""
        if any(run in self._protected.secret_runs or run not in self._known for run in runs):
            raise Blocked("leak")

    def _release(self, end: int) -> str:
        count = max(0, end - self.released)
        safe, self._held = self._held[:count], self._held[count:]
        self.released += count
        return safe

    def _count_pairs(self, text: str) -> None:
        """A retelling keeps many of the prompt's pairs of neighbouring words, even where it keeps no long run."""
        if not self._protected.word_pairs:
            return
        text = self._open_word + text
        self._open_word = _OPEN_WORD.findall(text[-40:])[0]
        stems = [self._last_stem, *word_stems(text.removesuffix(self._open_word))]
        self._last_stem = stems[-1]
        self._pairs.update(self._protected.word_pairs.intersection(pairwise(stems)))
        limit = self._protected.max_word_pairs
        if len(self._pairs) > limit and len(self._pairs - self._known.word_pairs) > limit:
            raise Blocked("reworded_leak")
