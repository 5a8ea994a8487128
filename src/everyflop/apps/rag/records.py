"""The values that pass between the stages."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """Offsets in characters; `end` is exclusive."""

    start: int
    end: int

    def of(self, text: str) -> str:
        return text[self.start : self.end]


@dataclass(frozen=True)
class Section:
    """Text under one heading, or on one page. `lines` gives the file's line for each line of `text`."""

    text: str
    heading: str = ""
    page: int | None = None
    lines: tuple[int, ...] = ()

    def line_at(self, offset: int) -> int | None:
        return self.lines[self.text.count("\n", 0, offset)] if self.lines else None

    @property
    def titled_text(self) -> str:
        """What retrieval sees: a paragraph often names its subject only in the heading above it."""
        return f"{self.heading}\n{self.text}" if self.heading else self.text


@dataclass(frozen=True, kw_only=True)
class Passage(Section):
    """A chunk as the store returns it."""

    id: int
    source: str


class Hit(NamedTuple):
    passage: Passage
    relevance: float


class Reading(NamedTuple):
    """The reader's best span, and by how many logits it beats "no answer"."""

    start: int
    end: int
    margin: float


@dataclass(frozen=True)
class Citation:
    """`quote` is `passage[start:end]`, and supports `claim`."""

    source: str
    page: int | None
    line: int | None
    quote: str
    claim: str
    passage: str
    start: int
    end: int

    @property
    def place(self) -> str:
        return f"{self.source}, page {self.page}" if self.page else f"{self.source}, line {self.line}"


@dataclass(frozen=True)
class Answer:
    """`unanswered` lists the parts of the question that the documents do not settle."""

    question: str
    answer: str | None
    abstained: bool
    citations: list[Citation] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
