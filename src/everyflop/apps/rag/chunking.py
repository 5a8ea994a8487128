"""Cuts a section into chunks of whole sentences. Each chunk is an exact slice, so each quote is too."""

from collections.abc import Iterator

from everyflop.apps.rag.language import sentence_spans, trim
from everyflop.apps.rag.records import Section, Span

# About 220 tokens: the default embedding model was trained to read 256.
MAX_CHUNK_CHARS = 1000
# A chunk at least this long ends where its paragraph does.
_ENOUGH_CHARS = 300
_MAX_OVERLAP_CHARS = 300


def chunk(section: Section) -> Iterator[Section]:
    line = position = 0
    for span in _chunk_spans(section.text):
        line += section.text.count("\n", position, span.start)
        position = span.start
        text = span.of(section.text)
        yield Section(text, section.heading, section.page, section.lines[line : line + text.count("\n") + 1])


def _chunk_spans(text: str) -> Iterator[Span]:
    held: list[Span] = []
    for piece in _pieces(text):
        if held:
            whole, last = Span(held[0].start, held[-1].end), held[-1]
            new_paragraph = text.count("\n", last.end, piece.start) > 1
            if piece.end - whole.start > MAX_CHUNK_CHARS or (
                new_paragraph and whole.end - whole.start >= _ENOUGH_CHARS
            ):
                yield whole
                # Inside a paragraph the last sentence is repeated: the next one may refer to it.
                fits = last.end - last.start <= _MAX_OVERLAP_CHARS and piece.end - last.start <= MAX_CHUNK_CHARS
                held = [last] if fits and not new_paragraph else []
        held.append(piece)
    if held:
        yield Span(held[0].start, held[-1].end)


def _pieces(text: str) -> Iterator[Span]:
    """Sentences, with any that would not fit a chunk cut at white space."""
    for start, end in sentence_spans(text):
        while start < end:
            cut = min(end, start + MAX_CHUNK_CHARS)
            if cut < end:
                space = max(text.rfind(blank, start + MAX_CHUNK_CHARS // 2, cut) for blank in " \n")
                cut = space if space > 0 else cut
            piece = trim(text, Span(start, cut))
            if piece.start < piece.end:
                yield piece
            start = cut
