"""Turns a file's bytes into sections of text, or says why it cannot."""

import codecs
import io
import logging
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from everyflop.apps.rag.html_text import html_sections
from everyflop.apps.rag.outline import Outline
from everyflop.apps.rag.records import Section
from everyflop.core.errors import InputError
from everyflop.support.files import decode_text

MAX_FILE_BYTES = 100 << 20
MAX_UNPACKED_BYTES = 500 << 20
_OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"
_DECLARED_CHARSET = re.compile(rb"""<meta[^>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)
# Byte order marks inside joined files, and the colour codes in a saved log.
_INVISIBLE = re.compile("\ufeff|\x1b\\[[0-9;]*m")
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnreadableError(InputError):
    """The message is the reason, worded to follow the file's name."""


def read_document(suffix: str, data: bytes) -> list[Section]:
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if not data:
        raise UnreadableError("empty")
    try:
        sections = READERS[suffix.lower()](data)
    except UnreadableError:
        raise
    except Exception as error:  # On a damaged file the parsers raise nearly anything.
        raise UnreadableError(f"corrupt ({str(error)[:200] or type(error).__name__})") from error
    if not any(section.text.strip() for section in sections):
        raise UnreadableError("it holds no text")
    return sections


def _decode(data: bytes) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        raise UnreadableError(f"not text: byte {error.start:,} is not valid; save it as UTF-8") from error
    if "\0" in text:
        raise UnreadableError("not text: it holds NUL bytes")
    return _INVISIBLE.sub("", text)


def _plain(data: bytes) -> list[Section]:
    text = _decode(data)
    return [Section(text, lines=tuple(range(1, text.count("\n") + 2)))]


def _markdown(data: bytes) -> list[Section]:
    from markdown_it import MarkdownIt

    text = _decode(data)
    # Front matter would otherwise parse as a rule and a heading.
    front_matter = re.match(r"---\n\w[^\n]*:.*?\n---\n", text[:10_000], re.DOTALL)
    body = "\n" * front_matter[0].count("\n") + text[front_matter.end() :] if front_matter else text
    tokens = MarkdownIt().disable("inline").parse(body)
    headings = {
        token.map[0]: (int(token.tag[1]), tokens[index + 1].content, token.map[1])
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and token.map
    }
    outline, heading_end = Outline(), 0
    rows = text.split("\n")
    for index, row in enumerate(rows):
        if index in headings:
            level, title, heading_end = headings[index]
            outline.start(level, title)
        outline.add(index + 1, row, is_heading=index < heading_end)
        if index + 1 == heading_end and "".join(rows[heading_end : heading_end + 1]).strip():
            outline.add(index + 1, "")  # Or the heading would run into the first sentence.
    return outline.sections()


def _html(data: bytes) -> list[Section]:
    declared = _DECLARED_CHARSET.search(data[:2048])
    if declared and not _is_utf8(data):
        try:
            encoding = codecs.lookup(declared[1].decode()).name
            # Browsers read Latin-1 as Windows-1252, and pages rely on it.
            if not encoding.startswith(("utf", "ascii")) and encoding != "iso8859-1":
                data = data.decode(encoding).encode()
        except (LookupError, UnicodeDecodeError):
            pass  # The declaration is wrong, so the bytes decide.
    return html_sections(_decode(data))


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _pdf(data: bytes) -> list[Section]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    reader = pypdf.PdfReader(io.BytesIO(data))
    # A PDF that only restricts printing or editing opens with the empty password.
    if reader.is_encrypted and not reader.decrypt(""):
        raise UnreadableError("encrypted; save a copy without the password")
    texts = [_SURROGATE.sub("\ufffd", page.extract_text()).replace("\0", "") for page in reader.pages]
    if not any(map(str.strip, texts)):
        raise UnreadableError("scanned: no page has a text layer; run OCR on it first")
    return [Section(text, page=number) for number, text in enumerate(texts, 1)]


def _docx(data: bytes) -> list[Section]:
    """Word stores neither pages nor lines, so the line is the number of the paragraph or table row."""
    import docx

    if data.startswith(_OFFICE_CONTAINER):
        raise UnreadableError("encrypted, or in Word's old format; save a .docx copy without a password")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UnreadableError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
    document = docx.Document(io.BytesIO(data))
    levels = {"Title": 0, **{f"Heading {level}": level for level in range(1, 10)}}
    style_levels = {style.style_id: levels[style.name] for style in document.styles if style.name in levels}
    outline = Outline()
    for line, block in enumerate(_word_blocks(document.element.body), 1):
        is_row = block.tag.endswith("}tr")
        text = " | ".join(_word_text(cell) for cell in block.tc_lst) if is_row else _word_text(block)
        level = None if is_row else style_levels.get(block.style)
        if text and level is not None:
            outline.start(level, text)
        if text:
            outline.add(line, text + "\n", is_heading=level is not None)
    return outline.sections()


def _word_blocks(parent: Any) -> Iterator[Any]:
    """Paragraphs and table rows in reading order, those inside content controls too."""
    for child in parent:
        if str(child.tag).endswith(("}p", "}tr")):
            yield child
        else:
            yield from _word_blocks(child)


def _word_text(element: Any) -> str:
    """With tracked changes accepted; python-docx's own `text` drops the insertions."""
    live = "[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'] or w:rPr/w:vanish)]"
    nodes = element.xpath(f".//w:p | .//w:r{live}")
    return "".join(" " if node.tag.endswith("}p") else node.text for node in nodes).strip()


READERS: dict[str, Callable[[bytes], list[Section]]] = {
    ".md": _markdown,
    ".markdown": _markdown,
    ".txt": _plain,
    ".text": _plain,
    ".rst": _plain,
    ".html": _html,
    ".htm": _html,
    ".pdf": _pdf,
    ".docx": _docx,
}
