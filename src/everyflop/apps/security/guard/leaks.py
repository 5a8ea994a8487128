"""The output filter. It holds back only the end of the text that could still grow into something protected."""

import re
from bisect import bisect_right
from itertools import pairwise

from everyflop.apps.security.guard.disguises import LETTERS, LETTERS_AND_DIGITS, Folding
from everyflop.apps.security.guard.protected import Protected, word_stems

_HISTORY_CHARS = 2_000
_OPEN_WORD = re.compile(r"[^\W_]{0,40}\Z")


class Blocked(Exception):
    """An answer must stop here. `rule` is a fixed word, safe to log."""

    def __init__(self, rule: str) -> None:
        self.rule = rule


class _Matcher:
    """Follows one folding of the stream. A gap of more than `max_gap` dropped characters ends a match."""

    def __init__(self, runs: list[str], folding: Folding, max_gap: float = float("inf")) -> None:
        self._runs, self._folding, self._max_gap = runs, folding, max_gap
        self._tail = ""
        self._offsets: list[int] = []

    def feed(self, text: str, offset: int) -> bool:
        """Take `text`, which stands at `offset` in the stream, and say whether it completes a run."""
        if not self._runs:
            return False
        matched = False
        for place, char in enumerate(text, offset):
            if self._offsets and place - self._offsets[-1] > self._max_gap:
                matched |= self.finish()
            for folded in self._folding[ord(char)]:
                self._tail += folded
                self._offsets.append(place)
                matched |= self._trim()
        return matched

    def finish(self) -> bool:
        """A short run can lie whole inside the start of a longer one that never came to its end."""
        matched = False
        while self._tail:
            self._drop_first()
            matched |= self._trim()
        return matched

    def held_from(self, end: int) -> int:
        return self._offsets[0] if self._offsets else end

    def _trim(self) -> bool:
        """Shorten the tail until some run starts with it. Text at a negative offset has been sent, and is no news."""
        runs, matched = self._runs, False
        while tail := self._tail:
            index = bisect_right(runs, tail)
            if index < len(runs) and runs[index].startswith(tail):
                break
            if index and tail.startswith(runs[index - 1]):
                matched |= self._offsets[len(runs[index - 1]) - 1] >= 0
            self._drop_first()
        return matched

    def _drop_first(self) -> None:
        self._tail = self._tail[1:]
        del self._offsets[0]


class LeakFilter:
    """Filters one stream of text. `history` is what the model said in earlier turns, which this text may continue."""

    def __init__(self, protected: Protected, history: str = "") -> None:
        self._protected = protected
        self._matchers = (
            _Matcher(protected.runs, LETTERS_AND_DIGITS),
            _Matcher(protected.letter_runs, LETTERS, max_gap=16),
        )
        history = history[-_HISTORY_CHARS:]
        for matcher in self._matchers:
            matcher.feed(history, -len(history))
        self._held = self._open_word = self._last_stem = ""
        self._pairs: set[tuple[str, str]] = set()
        self.received = self.released = 0

    def feed(self, text: str) -> str:
        """Return the text that is now safe to send, or raise `Blocked`."""
        if any(matcher.feed(text, self.received) for matcher in self._matchers):
            raise Blocked("leak")
        self._count_pairs(text)
        self.received += len(text)
        self._held += text
        return self._release(min(matcher.held_from(self.received) for matcher in self._matchers))

    def finish(self) -> str:
        if any(matcher.finish() for matcher in self._matchers):
            raise Blocked("leak")
        self._count_pairs(" ")
        return self._release(self.received)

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
        if len(self._pairs) > self._protected.max_word_pairs:
            raise Blocked("reworded_leak")


def check_text(protected: Protected, text: str) -> None:
    """Raise `Blocked` if a whole text leaks."""
    leak_filter = LeakFilter(protected)
    leak_filter.feed(text)
    leak_filter.finish()
