import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given, settings
from hypothesis import strategies as st

from everyflop.apps.rag.documents import reading, word
from everyflop.apps.rag.documents.chunking import MAX_CHUNK_CHARS, MAX_PARAGRAPH_CHARS, chunk
from everyflop.apps.rag.documents.unreadable import UnreadableError
from everyflop.apps.rag.records import Section
from everyflop.apps.rag.text.blocks import sentence_spans
from everyflop.apps.rag.text.markup import plain
from tests.apps.rag import samples


def read_document(suffix, data):
    return reading.read_document(f"a{suffix}", data).sections


def locate(sections, needle):
    piece = next(piece for section in sections for piece in chunk(section) if needle in piece.text)
    return piece.heading, *piece.place_at(piece.text.index(needle))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-16", "\r\n"), ("cp1252", "\n")])
@pytest.mark.parametrize("suffix", [".txt", ".MD", ".html"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline, suffix):
    data = "A menu.\n\nThe café’s “soup” costs €4.\n".replace("\n", newline).encode(encoding)
    assert locate(read_document(suffix, data), "The café’s “soup” costs €4.") == ("", None, 3)


def test_long_paragraph_stays_whole_but_takes_no_other_with_it():
    paragraph = ("The pump moves water. " * 70).strip()
    assert [piece.text for piece in chunk(Section(f"{paragraph}\n\nIt is blue."))] == [paragraph, "It is blue."]


def test_footnote_marks_are_not_text():
    assert plain("The keyholder[^1] locks up.") == "The keyholder locks up."


def test_colour_codes_are_not_text():
    assert read_document(".txt", b"It \x1b[1;32mpassed\x1b[0m.")[0].text.strip() == "It passed."


def test_markdown_keeps_headings_and_lines():
    text = "---\ntitle: x\n---\n# Guide\n## Setup\nRun it.\n```\n# not a heading\n```\nLater.\n\nUse\n---\nAsk it.\n"
    sections = read_document(".md", text.encode())
    assert locate(sections, "Later.") == ("x > Guide > Setup", None, 10)
    assert locate(sections, "Ask it.") == ("x > Guide > Use", None, 14)


def test_html_gives_visible_text_with_its_line():
    markup = """<html><head><title>Shop</title><style>p { secret: 1 }</style>
    <script>let secret = "<p>";</script></head><body><h1>Hours</h1>
    <p hidden>secret<p>We <b>open</b> at nine &amp;
    close at <!-- secret --> five.
    <div style="display: none"><span>secret</span></div>
    <table><tr><td>Tea<td>&lt;3</table>"""
    sections = read_document(".html", markup.encode())
    assert "secret" not in "".join(section.text for section in sections)
    assert locate(sections, "We open at nine &") == ("Shop > Hours", None, 3)
    assert locate(sections, "close at five.")[2] == 4
    assert locate(sections, "Tea | <3")[2] == 6


def test_html_follows_its_declared_charset():
    data = '<meta charset="shift_jis"><p>東京タワー</p>'.encode("shift_jis")
    assert read_document(".html", data)[0].text.strip() == "東京タワー"


def test_unclosed_paragraphs_do_not_count_as_nesting():
    assert locate(read_document(".html", b"<p>row\n" * 2100 + b"<p>last"), "last")[2] == 2101


def test_pdf_gives_pages_and_opens_when_only_printing_is_restricted():
    data = samples.pdf("First page.", None, "Third page.")
    assert locate(read_document(".pdf", data), "Third page.") == ("", 3, None)
    assert locate(read_document(".pdf", samples.pdf("Open.", password="")), "Open.") == ("", 1, None)
    assert reading.read_document("a.pdf", data).scanned_pages == [2]


def test_word_gives_tables_and_accepts_tracked_changes():
    document = samples.word("Leave", "It lasts ")
    for tag, text_tag, text in (("del", "delText", "ten"), ("ins", "t", "twenty")):
        change = f"<w:{tag} {nsdecls('w')}><w:r><w:{text_tag}>{text}</w:{text_tag}></w:r></w:{tag}>"
        document.paragraphs[-1]._p.append(parse_xml(change))
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Interns", "five days"), strict=True):
        cell.text = text
    sections = read_document(".docx", samples.saved(document.save))
    assert locate(sections, "It lasts twenty") == ("Leave", None, 2)
    assert locate(sections, "Interns | five days")[2] == 3


@pytest.mark.parametrize(
    ("suffix", "make", "reason"),
    [
        (".pdf", lambda: samples.pdf(None), "scanned"),
        (".pdf", lambda: samples.pdf("Text.", password="password"), "encrypted"),
        (".pdf", lambda: samples.pdf("Text.")[:200], "corrupt"),
        (".docx", lambda: b"PK\x03\x04 cut short", "corrupt"),
        (".docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        (".txt", lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR and more", "not text"),
        (".xlsx", lambda: b"PK\x03\x04 cut short", "corrupt"),
        (".csv", lambda: b"a," * 300 + b"\n" + b"1," * 300, "limit of 256 columns"),
        (".md", lambda: b"", "empty"),
        (".html", lambda: b"<script>run()</script>", "no text"),
        (".html", lambda: b"<div>" * 2100, "nested more than 2,048"),
    ],
)
def test_unreadable_file_gives_its_reason(suffix, make, reason):
    with pytest.raises(UnreadableError, match=reason):
        read_document(suffix, make())


def test_size_limits(monkeypatch):
    data = samples.saved(samples.word("Title", "Text.").save)
    monkeypatch.setattr(word, "MAX_UNPACKED_BYTES", len(data))
    with pytest.raises(UnreadableError, match="unpacks"):
        read_document(".docx", data)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", len(data) - 1)
    with pytest.raises(UnreadableError, match="larger"):
        read_document(".docx", data)


def test_sentences_survive_abbreviations_wrapping_and_lists():
    expected = ["Dr. J. Smith paid $3.50 in the U.S. Senate\nlast year.", "Why?", "1. First item", "- Second item"]
    text = "\n".join(expected)
    assert [span.of(text) for span in sentence_spans(text)] == expected


def test_models_see_what_a_reader_of_the_page_does():
    text = "## Fees\n\nPay **$5** at [the desk](http://x/y) ![map](m.png)\nwith `pay_now`, or 2*3*4 \\$ later"
    assert plain(text) == "Fees. Pay $5 at the desk with pay_now, or 2*3*4 $ later"


def test_file_name_heads_a_document_that_does_not_say_it():
    assert reading.read_document("kestrel_pump.md", b"# Care\n\nOil it.").sections[0].heading == "kestrel pump > Care"


@pytest.mark.slow
def test_each_section_has_its_language():
    german = "Alle Mitarbeiter haben Anspruch auf Urlaub, der vorher beantragt werden muss. " * 5
    english = "All of the staff have a right to leave, and they ask for it beforehand. " * 5
    sections = read_document(".md", f"# A\n\n{german}\n\n# B\n\n{english}".encode())
    assert [section.language for section in sections] == ["de", "en"]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["Some words here", ". ", "\n", "\n\n", " ", "é😀", "long " * 90, "x" * 1100])))
def test_chunks_are_bounded_slices_that_lose_nothing_and_know_their_lines(pieces):
    text = "".join(f"{piece}[{index}]" if piece.strip(" .\nx") else piece for index, piece in enumerate(pieces))
    rows = text.split("\n")
    chunks = list(chunk(Section(text, lines=tuple(range(1, len(rows) + 1)))))
    for piece in chunks:
        assert 0 < len(piece.text) <= 2 * MAX_CHUNK_CHARS
        assert len("".join(piece.text.split())) <= (MAX_CHUNK_CHARS if "\n\n" in piece.text else MAX_PARAGRAPH_CHARS)
        assert piece.text in text
        assert all(row in rows[line - 1] for line, row in zip(piece.lines, piece.text.split("\n"), strict=True))
    kept = iter("".join(piece.text for piece in chunks))
    assert all(character in kept for character in "".join(text.split()))
