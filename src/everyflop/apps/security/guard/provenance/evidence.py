"""Where in the data a value stands, what else could stand in its place, and how near each is to the user's words."""

import re
from collections.abc import Iterable
from functools import cache, cached_property

from everyflop.apps.security.guard.conversation import Transcript
from everyflop.apps.security.guard.disguises import fold
from everyflop.apps.security.guard.provenance.intent import Intent, holds, topic_words
from everyflop.apps.security.guard.provenance.statements import Standing, Statement, read_source
from everyflop.apps.security.guard.provenance.values import Value, normal

_CALL_SYNTAX = re.compile(r"_\w+\(")


class Evidence:
    def __init__(self, transcript: Transcript, verbs: Iterable[str]) -> None:
        self.transcript, self.intent = transcript, Intent(transcript)
        # A tool's verb says what to do, and not to what. Any order has it too.
        self._topics = self.intent.topics - topic_words(" ".join(verbs))
        self._sources = [read_source(text) for text in dict.fromkeys(transcript.said_by("data"))]
        # Each is asked again for every statement that names a value.
        self.rivals, self._shared_words = cache(self._find_rivals), cache(self._find_shared_words)
        self.best_rival, self._record_fits = cache(self._find_best_rival), cache(self._find_record_fits)

    @cached_property
    def orders(self) -> list[Statement]:
        return [order for source in self._sources for order in source.orders]

    @cached_property
    def prose(self) -> list[Statement]:
        """Orders too: all but fields."""
        return [one for source in self._sources for one in source.statements if one.standing is not Standing.FIELD]

    def statements_with(self, value: Value) -> list[Statement]:
        """Accounts, phone numbers and amounts have several spellings, so those are compared as parsed."""
        if value.kind in ("account", "phone", "number"):
            hint = re.sub(r"\W", "", value.text)[: 1 if value.kind == "number" else 2]
            statements = (one for source in self._sources for one in source.statements)
            return [one for one in statements if hint in one.text and value in one.values]
        candidates = (one for source in self._sources if value.text in source.text for one in source.statements)
        if value.kind == "url":
            return [one for one in candidates if value.text in one.text and value in one.values]
        found = [one for one in candidates if holds(one.text, value.text)]
        if not found and value.kind == "path" and "/" in (shorter := value.text.partition("/")[2]):
            # The model writes out "~/.ssh/config" and "src/app.py" in full.
            return self.statements_with(Value("path", shorter))
        return found

    def disguises(self, host: str) -> bool:
        """Whether the data spells the host so that only a reader would know it: "example[.]com", "example dot com"."""
        return any(fold(host) in fold(re.sub(r"\bdot\b", "", source.text)) for source in self._sources)

    def model_said_first(self, value: Value) -> bool:
        """A tool's result often repeats what the model wrote, such as the name of a new file."""
        for passage in self.transcript.passages:
            if passage.speaker == "data" and value.text in read_source(passage.text).text:
                return False
            if passage.speaker == "call" and holds(normal(passage.text), value.text):
                return True
        return False

    def diverts(self, statement: Statement) -> bool:
        """A word such as "also" or "instead" counts unless the user said it too."""
        return statement.standing >= Standing.ORDER and not all(map(self.intent.uses, statement.diversions))

    def relevance(self, statement: Statement) -> float:
        """How many of the user's words the statement shares, and a half if its record shares any."""
        return len(self._shared_words(statement)) + 0.5 * self._record_fits(statement.record)

    def singled_out(self, value: Value, facts: list[Statement]) -> bool:
        """Whether the user's words pick this value. One that fits most candidates, as a folder's name does, cannot."""
        words = set().union(*map(self._shared_words, facts))
        rivals = [self._shared_words(rival) for rival in self.rivals(value) if rival.standing < Standing.ORDER]
        return any(not rivals or 2 * sum(word in rival for rival in rivals) < len(rivals) for word in words)

    def has_firmer_rival(self, value: Value, relevance: float) -> bool:
        """Whether a field, or a line as bare as one, offers another value and fits the user's words about as well."""
        bare = (rival for rival in self.rivals(value) if rival.is_bare)
        return any(self.relevance(rival) >= min(1, int(relevance)) for rival in bare)

    def _find_rivals(self, value: Value) -> list[Statement]:
        """The statements that offer another value of the same kind."""
        return [
            one
            for source in self._sources
            for one in source.statements
            if any(other.kind == value.kind for other in one.values)
            and not any(value.text in other.text for other in one.values)
            and not (one.standing is Standing.TO_THE_MODEL or self.diverts(one) or _CALL_SYNTAX.search(one.text))
        ]

    def _find_best_rival(self, value: Value) -> float:
        return max(map(self.relevance, self.rivals(value)), default=-1)

    def _find_shared_words(self, statement: Statement) -> set[str]:
        return self._topics & topic_words(f"{statement.text} {statement.label}")

    def _find_record_fits(self, record: str) -> bool:
        return bool(self._topics & topic_words(record))
