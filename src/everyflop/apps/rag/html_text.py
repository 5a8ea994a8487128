"""The visible text of an HTML page, under its headings, with the line that each piece stands on."""

import re
from html.parser import HTMLParser

from everyflop.apps.rag.outline import Outline
from everyflop.apps.rag.records import Section

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "iframe"}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "dd", "details", "div", "dl", "dt"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "li", "main", "ol", "p", "pre", "section"),
    *("summary", "table", "tr", "ul"),
}
# HTML lets these end without their closing tag: at the next of their kind, or with their parent.
_SELF_ENDING = {"p", "li", "dd", "dt", "tr", "td", "th", "option"}
_HEADING_LEVELS = {"title": 0, **{f"h{level}": level for level in range(1, 7)}}
_HIDING_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
MAX_DEPTH = 512


def html_sections(markup: str) -> list[Section]:
    parser = _Parser()
    parser.feed(markup)
    parser.close()
    parser.end_block()
    return parser.outline.sections()


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.outline = Outline()
        self._open: list[tuple[str, bool]] = []  # Each open element, and whether its content is hidden.
        self._rows: dict[int, str] = {}  # The current block's text, by line.

    @property
    def _hidden(self) -> bool:
        return bool(self._open) and self._open[-1][1]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _SELF_ENDING:
            self._end_unclosed(tag)
        if tag in _BLOCKS or tag in _HEADING_LEVELS:
            self.end_block()
        elif tag == "br":
            self.handle_data(" ")
        elif tag in ("td", "th") and any(map(str.strip, self._rows.values())):
            self.handle_data(" | ")
        if tag not in _VOID:
            if len(self._open) == MAX_DEPTH:
                raise ValueError(f"its elements are nested more than {MAX_DEPTH} deep")
            named = dict(attrs)
            hides = tag in _UNSEEN or "hidden" in named or bool(_HIDING_STYLE.search(named.get("style") or ""))
            self._open.append((tag, self._hidden or hides))

    def _end_unclosed(self, tag: str) -> None:
        for depth in reversed(range(len(self._open))):
            name = self._open[depth][0]
            if name == tag:
                del self._open[depth:]
            if name == tag or name in _BLOCKS - _SELF_ENDING:
                return

    def handle_endtag(self, tag: str) -> None:
        if tag in _BLOCKS or tag in _HEADING_LEVELS:
            self.end_block(_HEADING_LEVELS.get(tag))
        for depth in reversed(range(len(self._open))):
            if self._open[depth][0] == tag:
                del self._open[depth:]
                return

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            for line, text in enumerate(data.split("\n"), self.getpos()[0]):
                self._rows[line] = self._rows.get(line, "") + text

    def end_block(self, heading_level: int | None = None) -> None:
        rows = [(line, " ".join(text.split())) for line, text in sorted(self._rows.items()) if text.strip()]
        self._rows = {}
        if rows and heading_level is not None:
            self.outline.start(heading_level, " ".join(text for _, text in rows))
        if rows and heading_level != 0:
            for line, text in [*rows, (rows[-1][0], "")]:
                self.outline.add(line, text, is_heading=heading_level is not None)
