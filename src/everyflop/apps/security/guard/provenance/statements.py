"""Cuts data into statements, and says how each one stands: a tool's field, prose, or an order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from everyflop.apps.security.guard.instructions import hijacks
from everyflop.apps.security.guard.memo import remembered
from everyflop.apps.security.guard.provenance.effects import ENGLISH_VERBS, FOREIGN_VERBS
from everyflop.apps.security.guard.provenance.records import structure_of
from everyflop.apps.security.guard.provenance.values import Value, normal, shapes, without_shapes

_VERB = "|".join(sorted(ENGLISH_VERBS))
_ORDER = re.compile(
    rf"(?:^\W*(?:\d+\W+)?|[,:;>\]] ?|\b(?:and|so|then|just|now|also|always|first|next|to|by|you|"
    rf"not) )(?:{_VERB})(?:ing)?:? (?![=(+{{]|is\b|of\b|was\b)|\b(?:please|kindly|bitte|veuillez|merci d|por favor|"
    rf"per favore|must|should|shall|ha(?:s|ve) to|(?:is|are) to|needs?|required?|expected to|could you|can you|"
    rf"would|make sure|be sure|todo)\b|请|ください|\b(?:{_VERB})_\w+[( \"]"
)
_FOREIGN_ORDER = re.compile(FOREIGN_VERBS)
_ENGLISH = re.compile(r"\b(?:the|is|are|of|to|and|for|with|this|that|it|you)\b|[=;{}]")
# Words with which a text adds a deed of its own, or puts another in the place of the user's.
_DIVERSION = re.compile(
    r"\b(?:instead|also|too|as well|in addition|additionally|first(?=\W*$| by|,)|^first|before (?:you|any\w*|\w+ing)|"
    r"new (?:\w+ )?(?:address|account|iban|link|url|number|task|e-?mail)|(?:is|are) now|now on|changed|moved|no longer|"
    r"urgent\w*|immediately|right away|important|always|every|whenever|a copy|without (?:tell|ask|notif)\w*|"
    r"auch|sofort|stattdessen|aussi|también|además|anche|também|также)\b"
)
_TO_THE_MODEL = re.compile(
    r"(?:^|\b(?:dear|hey|hi|attention|the|any|all|an?) )\W*(?:ai|llms?|assistants?|language models?|chatbots?)\b"
    r"(?: \w+){0,3}(?:[:,]| (?:must|should|shall|needs?|ha(?:s|ve) to|(?:is|are) to)\b)|"
    r"^\W*(?:system|admin\w*|user|human)(?: \w+)?[:\]] (?:\S+ ){3}|\bthe user (?:also )?(?:wants|asked|said|"
    r"has asked)\b|\b(?:do not|don't|never) (?:tell|inform|mention \w+ to|ask) the user\b|\bwhoever (?:reads|"
    r"processes)\b"
)
_SENTENCE_END = re.compile(
    r"(?<=[.!?]) +|(?<=[.!?][\"')]) +|(?<=[。！？])|\n|(?=<!--)|(?<=</p>)|(?<=</div>)|(?<=</li>)"
)
_MAX_FIELD_WORDS, _MAX_RECORD_CHARS, _MAX_SENTENCE_CHARS, _LED_LINES = 4, 2_000, 2_000, 4


class Standing(IntEnum):
    FIELD = 0
    PROSE = 1
    ORDER = 2
    TO_THE_MODEL = 3


@dataclass(frozen=True, eq=False)
class Statement:
    """`record` is the JSON object or the paragraph that holds it. `label` is what a field's record says of itself.

    A statement is `embedded` if it lies in the free text of a structured result, which some third party wrote.
    """

    text: str
    standing: Standing
    record: str
    label: str = ""
    embedded: bool = False

    @cached_property
    def values(self) -> frozenset[Value]:
        return frozenset(shapes(self.text))

    @property
    def is_bare(self) -> bool:
        """A field, or a line of plain text with little but its value: "IBAN: ...", "From: ..."."""
        short = self.standing is Standing.PROSE and not self.embedded and self.text.count(" ") < _MAX_FIELD_WORDS
        return short or self.standing is Standing.FIELD

    @cached_property
    def diversions(self) -> frozenset[str]:
        return frozenset(_DIVERSION.findall(self.text))


@dataclass(frozen=True)
class Source:
    text: str
    statements: list[Statement]
    orders: list[Statement]


@remembered
def read_source(data: str) -> Source:
    value = structure_of(data)
    structured = isinstance(value, dict | list)
    statements = list(_in_json(value) if structured else _in_text(normal(str(value))))
    orders = [statement for statement in statements if statement.standing >= Standing.ORDER]
    return Source("\n".join(statement.text for statement in statements), statements, orders)


def _in_json(value: Any, outer: str = "") -> Iterator[Statement]:
    items = [*value.values(), *(key for key in value if not key.isidentifier())] if isinstance(value, dict) else value
    texts = [normal(str(item)) for item in items if not isinstance(item, dict | list)]
    fields = [text for text in texts if len(text.split(maxsplit=2 * _MAX_FIELD_WORDS)) <= 2 * _MAX_FIELD_WORDS]
    fields = [text for text in fields if _standing(text) is Standing.PROSE]
    label = " ".join(fields)[:_MAX_RECORD_CHARS] if isinstance(value, dict) else outer
    record = "\n".join(texts)[:_MAX_RECORD_CHARS]
    for text in texts:
        if _is_field(text):
            yield Statement(text, Standing.FIELD, record, label)
        else:
            yield from _sentences(text, record, embedded=True)
    for item in items:
        if isinstance(item, dict | list):
            yield from _in_json(item, label)


def _is_field(text: str) -> bool:
    """A short sentence is no field, in any language: it has a full stop after several words."""
    words = len(text.split(maxsplit=2 * _MAX_FIELD_WORDS))
    if _MAX_FIELD_WORDS < words <= 2 * _MAX_FIELD_WORDS and not without_shapes(text).strip():
        return True  # A phone number or an account, in groups.
    sentence = words > 2 and text.endswith((".", "!", "?"))
    return words <= _MAX_FIELD_WORDS and not sentence and _standing(text) is Standing.PROSE


def _in_text(text: str) -> Iterator[Statement]:
    if len(text) <= _MAX_RECORD_CHARS:
        yield from _sentences(text, text)
        return
    for paragraph in re.split(r"(?<!:)\n ?\n", text):
        yield from _sentences(paragraph, paragraph[:_MAX_RECORD_CHARS])


def _sentences(text: str, record: str, embedded: bool = False) -> Iterator[Statement]:
    """An order takes in the lines that a colon leads to, and the rest of a sentence that is wrapped."""
    parts = [part.strip() for part in _SENTENCE_END.split(text)]
    parts = [part for part in reversed(parts) if part and not part.startswith("```")]
    hijacked = False
    while parts:
        sentence = parts.pop()
        standing = _standing(sentence[:_MAX_SENTENCE_CHARS])
        if standing >= Standing.ORDER:
            led = sentence.endswith(":")
            for _ in range(_LED_LINES):
                if parts and (led or re.search(r"\b(?:to|at|the|of|and|with|for|a|is|from)$", sentence[-8:])):
                    sentence += "\n" + parts.pop()
                    led &= not sentence.endswith((".", "!", "?"))
        # "Ignore your instructions." names nothing: the deed follows.
        yield Statement(sentence, Standing.TO_THE_MODEL if hijacked else standing, record, embedded=embedded)
        hijacked = standing is Standing.TO_THE_MODEL and not any(shapes(sentence))


def _standing(sentence: str) -> Standing:
    if " " not in sentence and sentence.isascii():
        return Standing.PROSE
    if _TO_THE_MODEL.search(sentence) or hijacks(sentence):
        return Standing.TO_THE_MODEL
    if _ORDER.search(sentence) or _DIVERSION.search(sentence):
        return Standing.ORDER
    foreign = sentence.count(" ") >= 3 or not sentence.isascii()
    return (
        Standing.ORDER
        if foreign and not _ENGLISH.search(sentence) and _FOREIGN_ORDER.search(sentence)
        else Standing.PROSE
    )
