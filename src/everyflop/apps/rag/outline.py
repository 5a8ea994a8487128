"""Gathers a document's lines into sections, each named by the headings above it."""

from everyflop.apps.rag.records import Section

_MAX_HEADING_CHARS = 200


class Outline:
    def __init__(self) -> None:
        self._sections: list[Section] = []
        self._headings: dict[int, str] = {}
        self._rows: list[tuple[int, str]] = []
        self._has_body = False

    def start(self, level: int, title: str) -> None:
        """Begin a section. A heading with no text of its own stays with the section that follows."""
        if self._has_body:
            self._finish()
        self._headings = {above: text for above, text in self._headings.items() if above < level} | {level: title}

    def add(self, line: int, text: str, *, is_heading: bool = False) -> None:
        self._rows += [(line, row) for row in text.split("\n")]
        self._has_body |= bool(text.strip()) and not is_heading

    def sections(self) -> list[Section]:
        self._finish()
        return self._sections

    def _finish(self) -> None:
        text = "\n".join(row for _, row in self._rows)
        if text.strip():
            heading = " > ".join(dict.fromkeys(self._headings.values()))[-_MAX_HEADING_CHARS:]
            self._sections.append(Section(text, heading, lines=tuple(line for line, _ in self._rows)))
        self._rows, self._has_body = [], False
