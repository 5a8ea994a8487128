import datetime
import random

import pytest

from everyflop.apps.rag.documents.reading import read_document
from everyflop.apps.rag.records import Cell
from tests.apps.rag import samples
from tests.apps.rag.stand_ins import models, pipeline_over

PLANS = [
    ["Plan", "Monthly", "Yearly", "Users"],
    ["Starter", "9", "90", "3"],
    ["Team", "29", "290", "15"],
    ["Team Plus", "49", "490", "40"],
]


def joined(rows, separator, before="", after=""):
    return "".join(f"{before}{separator.join(row)}{after}\n" for row in rows)


def markdown(rows):
    return joined([rows[0], ["---"] * len(rows[0]), *rows[1:]], " | ", "| ", " |")


def rows_of(name, data):
    sections = read_document(name, data if isinstance(data, bytes) else data.encode()).sections
    return [{cell.heading: cell.value for cell in section.cells} for section in sections if section.cells]


FORMATS = {
    "a.md": markdown,
    "html.md": lambda rows: f"<table>\n{joined(rows, '</td><td>', '<tr><td>', '</td></tr>')}</table>\n",
    "a.html": lambda rows: f"<table>{joined(rows[:1], '<th>', '<tr><th>')}{joined(rows[1:], '<td>', '<tr><td>')}",
    "a.csv": lambda rows: joined(rows, ","),
    "titled.csv": lambda rows: "sep=;\nOur prices;;;\n;;;\n" + joined(rows, ";", ";", "\n"),
    "a.tsv": lambda rows: joined(rows, "\t"),
    "a.txt": lambda rows: joined([[value.ljust(12) for value in row] for row in rows], ""),
    "a.docx": lambda rows: samples.saved(samples.word_table(rows).save),
    "a.xlsx": lambda rows: samples.saved(samples.workbook([["Prices"], [], *rows]).save),
    "ruled.pdf": samples.pdf_table,
    "unruled.pdf": lambda rows: samples.pdf_table(rows, borders_layout="NONE"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_cell_keeps_its_heading(name):
    assert rows_of(name, FORMATS[name](PLANS)) == [dict(zip(PLANS[0], row, strict=True)) for row in PLANS[1:]]


@pytest.mark.parametrize("borders", ["ALL", "NONE"])
@pytest.mark.slow
def test_pdf_table_keeps_wrapped_cells_and_runs_over_pages(borders):
    rows = [
        ["Part", "Note", "Stock"],
        *([f"Bolt {n}", "Zinc plated, in boxes of ten, from the depot", str(n)] for n in range(9)),
    ]
    data = samples.pdf_table(rows, borders_layout=borders, padding=(12, 4), line_height=5, repeat_headings=0)
    assert rows_of("a.pdf", data) == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    assert read_document("a.pdf", data).sections[-1].place_at(99) == (2, None)


def test_merged_cells_give_their_heading_to_all_that_they_span():
    expected = [{"Plan": "Team", "Price Monthly": "29", "Price Yearly": "290"}]
    expected.append(expected[0] | {"Price Monthly": "25", "Price Yearly": "250"})
    page = """<table><tr><th rowspan=2>Plan<th colspan=2>Price<tr><th>Monthly<th>Yearly
        <tr><td rowspan=2>Team<td>29<td>290<tr><td>25<td>250</table>"""
    rows = [["Plan", "Price", ""], ["", "Monthly", "Yearly"], ["Team", "29", "290"], ["", "25", "250"]]
    book, document = samples.workbook(rows), samples.word_table(rows)
    for top, left, bottom, right in [(0, 0, 1, 0), (0, 1, 0, 2), (2, 0, 3, 0)]:
        book.active.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
        document.tables[0].cell(top, left).merge(document.tables[0].cell(bottom, right))
    assert rows_of("a.html", page) == expected
    assert rows_of("a.xlsx", samples.saved(book.save)) == rows_of("a.docx", samples.saved(document.save)) == expected


def test_row_of_units_joins_the_header():
    assert rows_of("a.csv", "Part,Mass,Stock\n,kg,-\nBolt,2,9\n") == [{"Part": "Bolt", "Mass kg": "2", "Stock": "9"}]


def test_sheet_values_read_as_they_are_shown():
    book = samples.workbook([["Code", "Tax", "Price", "From"], [417, 0.15, 4.5, datetime.datetime(2024, 3, 1)]])
    for cell, number_format in zip(book.active[2], ("00000", "0%", "[$€-407]#,##0.00"), strict=False):
        cell.number_format = number_format
    assert rows_of("a.xlsx", samples.saved(book.save)) == [
        {"Code": "00417", "Tax": "15%", "Price": "€4.50", "From": "2024-03-01"}
    ]


def test_second_table_on_a_sheet_has_its_own_header_and_a_slipped_row_has_none():
    text = "Item,Price\nTea,3\nCake, with cream,5\nBun,2\n\nRoom,Seats\nHall,80\n"
    assert rows_of("a.csv", text) == [
        {"Item": "Tea", "Price": "3"},
        {"": "5"},
        {"Item": "Bun", "Price": "2"},
        {"Room": "Hall", "Seats": "80"},
    ]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    tiers = [["Tier", "Trips", "Cap", "Fax"], ["Tier 1", "2", "$600", "NULL"], ["Tier 2", "4", "$900", "555-0100"]]
    files = {"a.md": markdown(PLANS), "b.md": markdown(tiers)}
    return pipeline_over(tmp_path_factory.mktemp("tables"), files, models(entail=lambda pairs: [0.0] * len(pairs))).ask


def test_citation_shows_the_row(ask):
    answer = ask("What is Team's yearly price?")
    (citation,) = answer.citations
    assert (answer.answer, citation.line, citation.quote) == ("Team – Yearly: 290", 4, "| Team | 29 | 290 | 15 |")
    assert citation.row == tuple(map(Cell, PLANS[0], PLANS[2]))


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How much does Team Plus cost a month?", "Team Plus – Monthly: 49"),
        ("What does the Team plan cost?", "Team – Monthly: 29; Yearly: 290"),
        ("Which plan has 15 users?", "Users: 15 – Plan: Team"),
        ("What is the cap for Tier 2?", "Tier 2 – Cap: $900"),
        ("What is the cap for Tier 4?", None),
        ("What is the fax of Tier 1?", None),
        ("what is the yearly price of the business plan", None),
        ("What is the weekly price of Team?", None),
        ("How much storage does Team have?", None),
        ("Which plan is cheaper than Team?", None),
        ("Which plan is not Team?", None),
    ],
)
def test_question_gets_its_cell_or_nothing(ask, question, expected):
    assert ask(question).answer == expected


def test_no_question_gets_another_cell(tmp_path):
    figures = iter(random.Random(0).sample(range(100, 999), 60))
    header = ["Part", "Length", "Inner width", "Outer width", "Weight"]
    names = [f"{kind} {size}" for kind in ("Bolt", "Hex bolt", "Nut") for size in ("4", "6", "8", "10", "M4")]
    rows = [[name, *(str(next(figures)) for _ in header[1:])] for name in names]
    ask = pipeline_over(tmp_path, {"a.csv": joined([header, *rows], ",")}, models()).ask
    for number, row in enumerate(rows):
        column = 1 + number % 4
        question = f"What is the {header[column].lower()} of {row[0].lower()}?"
        assert ask(question).answer == f"{row[0]} – {header[column]}: {row[column]}"


def test_row_named_in_full_beats_one_with_the_same_words_strewn_over_it(tmp_path):
    rows = [["Leave", "Paid?", "Notes"], ["Sick Leave", "Paid", "Needs a medical note"], ["Medical Leave", "No", "-"]]
    answer = pipeline_over(tmp_path, {"a.md": markdown(rows)}, models()).ask("Is medical leave paid?")
    assert answer.answer == "Medical Leave – Paid?: No"


def test_who_is_answered_by_a_name_in_two_cells(tmp_path):
    files = {"a.csv": "Firstname,Lastname,Role\nEva,Roth,Baker\nTom,Weiss,Driver\n"}
    answer = pipeline_over(tmp_path, files, models()).ask("Who is the driver?")
    assert answer.answer == "Driver – Firstname: Tom; Lastname: Weiss"
