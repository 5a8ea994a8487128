"""Cuts a section into chunks of whole sentences. Each chunk is an exact slice, so each quote is too."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from semantic_text_splitter import TextSplitter

from everyflop.apps.rag.records import Section
from everyflop.apps.rag.text.blocks import blocks, parents, sentences

# About 220 tokens: the default embedding model was trained to read 256.
MAX_CHUNK_CHARS = 1000
# A chunk at least this long ends where its paragraph does.
_ENOUGH_CHARS = 500
# Half a paragraph often lacks its subject. This much still fits the models' 512 tokens.
MAX_PARAGRAPH_CHARS = 1700


def chunk(section: Section) -> Iterator[Section]:
    if section.cells:
        yield section
        return
    text, line, position = section.text, 0, 0
    for start, end in _chunk_spans(section):
        line += text.count("\n", position, start)
        position = start
        piece = text[start:end]
        lines = section.lines[line : line + piece.count("\n") + 1]
        yield replace(section, text=piece, lines=lines, page=section.page and (lines[0] if lines else section.page))


def _size(text: str) -> int:
    is_one_paragraph = len(text) <= MAX_PARAGRAPH_CHARS and "\n\n" not in text.strip()
    return min(len(text), MAX_CHUNK_CHARS) if is_one_paragraph else len(text)


def _chunk_spans(section: Section) -> Iterator[tuple[int, int]]:
    """The splitter cuts at the longest run of newlines that it can. So it gets a copy with one after a sentence, two
    after an item and three after a paragraph or a whole list, and none where a line is only wrapped."""
    text = section.text
    found = blocks(text)
    pieces: list[str] = []
    shifts: list[
        tuple[int, int]
    ] = []  # Where each piece starts in the copy, and how much further on it is in the text.
    length = 0
    for index, (block, parent) in enumerate(zip(found, parents(text, found), strict=True)):
        is_introduced = index and (found[index - 1].kind == "heading" or text[found[index - 1].span.end - 1] == ":")
        for number, span in enumerate(sentences(text, block, section.language)):
            gap = "\n" * (1 if number or is_introduced else 3 if parent is None else 2)
            pieces.append(gap + span.of(text).replace("\n", " "))
            shifts.append((length, span.start - length - len(gap)))
            length += len(pieces[-1])

    def in_text(offset: int) -> int:
        return offset + shifts[bisect_right(shifts, offset, key=lambda shift: shift[0]) - 1][1]

    splitter = TextSplitter.from_callback(_size, (_ENOUGH_CHARS, MAX_CHUNK_CHARS))
    for at, piece in splitter.chunk_indices("".join(pieces)):
        start, end = in_text(at), in_text(at + len(piece) - 1) + 1
        indent = text[max(start - 40, 0) : start].rpartition("\n")
        # An item's indent is its depth.
        start -= len(indent[2]) if indent[1] and indent[2].isspace() else 0
        yield from pairwise([*range(start, end, 2 * MAX_CHUNK_CHARS), end])  # Only runs of white space get this long.
