"""Text as a reader of the rendered page sees it, which is how the models should."""

import re
import unicodedata
from typing import NamedTuple

from everyflop.apps.rag.records import Section, Span
from everyflop.apps.rag.text.blocks import blocks
from everyflop.apps.rag.text.words import spaced

# Only the group that matched is kept.
_MARKUP = re.compile(
    r"!\[[^\]\n]{0,200}\]\([^)\n]{0,500}\)|^\{[.:][^}\n]{0,80}\}$|^ {0,3}(?:#{1,6}|>) |^[ \t]{0,40}(?:```|~~~)[^`\n]*$"
    r"|\[\^\w{1,40}\](?!:)|^[=-]{3,}$|\[([^\]]{1,200})\](?:\([^)\n]{0,500}\)|\[\w{0,40}\])|`([^`\n]{1,200})`|\\([^\w\s])"
    r"|(?<![\w*])(?:\*\*|\*(?=\w))|(?<=[^\s*])\*{1,2}(?![\w*])|(?<!\w)_([^\W_][^_\n]{0,80})_(?!\w)",
    re.MULTILINE,
)


class Plain(NamedTuple):
    """`offsets` has the place in the source of each character of `text`."""

    text: str
    offsets: list[int]

    def source(self, span: Span) -> Span:
        return Span(self.offsets[span.start], self.offsets[span.end - 1] + 1)


def _kept(text: str, span: Span, is_code: bool) -> list[int]:
    piece = span.of(text)
    kept: list[int] = []
    position = 0
    for match in _MARKUP.finditer(piece):
        if not is_code or match[0].lstrip().startswith(("```", "~~~")):
            kept += range(position, match.start())
            kept += range(*match.span(match.lastindex)) if match.lastindex else ()
            position = match.end()
    return [span.start + offset for offset in (*kept, *range(position, len(piece)))]


def plain_view(text: str) -> Plain:
    """One line, in which each block ends as a sentence does."""
    characters: list[str] = []
    offsets: list[int] = []
    for block in blocks(text):
        for offset in _kept(text, block.span, block.kind == "code"):
            if not text[offset].isspace() or characters[-1:] not in ([], [" "]):
                characters.append(" " if text[offset].isspace() else text[offset])
                offsets.append(offset)
        if characters and characters[-1] != " " and block.span.end < len(text.rstrip()):
            ending = ". " if unicodedata.category(characters[-1])[0] in "LMN" else " "
            characters += ending
            offsets += [offsets[-1]] * len(ending)
    return Plain("".join(characters).rstrip(), offsets)


def plain(text: str) -> str:
    return plain_view(text).text


def without_pictures(text: str) -> str:
    return re.sub(r"!\[[^\]\n]{0,200}\]\([^)\n]{0,500}\)", "", text).rstrip()


def titled_text(section: Section) -> str:
    """What retrieval sees: a paragraph often names its subject only in the heading above it."""
    cells = [f"{spaced(cell.heading)}: {cell.value}".removeprefix(": ") for cell in section.cells if cell.value]
    body = "; ".join(cells) or plain(section.text)
    return f"{section.heading}\n{body}" if section.heading else body
