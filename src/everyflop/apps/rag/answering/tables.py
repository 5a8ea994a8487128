"""Answers from a table: the question must name a row by its cells, and a column by its heading."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from everyflop.apps.rag.models import Models
from everyflop.apps.rag.records import ENGLISH, Cell, Finding, Hit, Passage
from everyflop.apps.rag.store import Store
from everyflop.apps.rag.text.grammars import Kind, find, keywords
from everyflop.apps.rag.text.questions import Question, Term
from everyflop.apps.rag.text.statements import statement
from everyflop.apps.rag.text.words import Vocabulary, has_digit, spaced, words
from everyflop.apps.rag.tracing import stage

MAX_ROWS = 30
_MAX_COMPARED_ROWS = 2000
_ENTAILED = 0.9
_ALIKE = 0.45
_EMPTY = re.compile(r"|null|nan|n/a|#\w+[!?]|[-–—?]+", re.IGNORECASE)
_DATE = re.compile(
    r"\d[-/.]\d+[-/.]\d|\d:\d\d|\b(?:1[5-9]|20)\d\d\b|day\b|\b(?:jan|feb|m[aä]r|apr|ma[yi]|ju[nl]|aug|sep|o[ck]t|nov|de[cz])",
    re.I,
)
_MONEY = re.compile(r"[$€£¥₹]|\b(?:usd|eur|gbp|chf)\b", re.IGNORECASE)
_PERIOD = re.compile(r"(?:per |pro )?(?:hour|da[iy]|week|month|quarter|year|annual|monat|j[aä]hr)\w*$", re.IGNORECASE)
# A row alone cannot show that it is the most, the least or the sum.
_COMPARING = re.compile(
    r"(?!inter|requ|harv|sugg|invest)\w{3,}est|most|least|more|less|fewer|best|worst|average|sum|total|\w{3,}ste[nrs]?|than|next"
)
_COLUMNS_BY_KIND = {
    Kind.PERSON: "name firstname lastname surname vorname nachname contact owner person author manager responsible"
    " lead who supplier",
    Kind.PLACE: "location address city place room site country region office building where ort adresse raum",
}


@dataclass(frozen=True)
class _Match:
    """How a question fits a row. `named` has, for each cell that it names, the share of the cell's words used."""

    row: Passage
    named: dict[int, float]
    naming: tuple[Term, ...]
    rest: tuple[Term, ...]
    unexplained: tuple[Term, ...]
    words_in_whole_cells: int

    @property
    def rank(self) -> tuple[int, int, int]:
        """A cell that is named in full counts for more than the same words strewn over others."""
        return -len(self.unexplained), self.words_in_whole_cells, len(self.naming)


def answer_from_tables(store: Store, models: Models, question: Question, hits: Sequence[Hit]) -> Finding | None:
    matches = [match for hit in hits if hit.passage.cells and (match := _match(question, hit.passage))]
    best: dict[object, _Match] = {}
    for match in sorted(matches, key=lambda match: match.rank, reverse=True):
        best.setdefault(_table_of(match.row), match)
    for match in best.values():
        if finding := _answer(store, models, question, match):
            return finding
    return None


def _table_of(row: Passage) -> tuple[object, ...]:
    return row.source, row.heading, *(cell.heading for cell in row.cells)


def _headings(question: Question, row: Passage) -> list[Vocabulary]:
    return [question.vocabulary(f"{cell.heading} {spaced(cell.heading)}", row.language) for cell in row.cells]


def _match(question: Question, row: Passage) -> _Match | None:
    """Each of the question's words names at most one cell, and the longest phrases go first."""
    values = [question.vocabulary(cell.value, row.language) for cell in row.cells]
    headings = _headings(question, row)
    terms = question.terms
    named: dict[int, list[int]] = {}
    free = set(range(len(terms)))

    def share(column: int, positions: Sequence[int]) -> float:
        said = question.vocabulary(" ".join(terms[at].word for at in positions), row.language)
        own = words(re.sub(r"(?<=\w) ?\(.*?\)", "", row.cells[column].value))
        own = [word for word in own if word not in question.grammar.function_words] or own
        return sum(map(said.spells, own)) / len(own) if own else 0.0

    def fits(column: int, run: range) -> bool:
        first = terms[run[0]]
        if first.is_label and run[0] and question.text[terms[run[0] - 1].end : first.start] == " ":
            # The 2 of "tier 2" is not the 2 of "2 trips".
            owners = [
                at
                for at in range(len(values))
                if terms[run[0] - 1].word in headings[at] or values[at].spells(terms[run[0] - 1].word)
            ]
            if owners:
                return column in owners
        if all(terms[at].is_label for at in run) or all(any(terms[at].word in each for each in headings) for at in run):
            return share(column, run) == 1
        return True

    while True:
        runs = [
            (len(run), share(column, run), -column, run)
            for column, value in enumerate(values)
            for run in _runs([at in free and value.spells(term.word) for at, term in enumerate(terms)])
            if fits(column, run)
        ]
        if not runs:
            break
        _, _, column, run = max(runs, key=lambda each: each[:3])
        named.setdefault(-column, []).extend(run)
        free.difference_update(run)
    if not named:
        return None
    naming = tuple(term for at, term in enumerate(terms) if at not in free)
    shares = {column: share(column, positions) for column, positions in sorted(named.items())}
    rest = tuple(terms[at] for at in sorted(free))
    known = [question.vocabulary(row.heading, row.language), *headings]
    unexplained = tuple(term for term in rest if not any(term.word in each for each in known))
    return _Match(row, shares, naming, rest, unexplained, sum(len(named[at]) for at in named if shares[at] == 1))


def _runs(flags: list[bool]) -> list[range]:
    return [range(*match.span()) for match in re.finditer("1+", "".join("01"[flag] for flag in flags))]


def _answer(store: Store, models: Models, question: Question, found: _Match) -> Finding | None:
    spelled = words(" ".join(found.row.cells[at].value for at in found.named))
    said = question.vocabulary(" ".join(term.word for term in found.naming), found.row.language)
    rivals = store.rows_with(found.row, list(filter(said.spells, spelled)) or spelled[:1], _MAX_COMPARED_ROWS)
    rows = {row.id: row for row in (*rivals, found.row) if _table_of(row) == _table_of(found.row)}
    matches = [match for _, row in sorted(rows.items()) if (match := _match(question, row))]
    top = max(match.rank for match in matches)
    best = [match for match in matches if match.rank == top]
    if len(best) > MAX_ROWS or len(rivals) == _MAX_COMPARED_ROWS:
        return None
    citations = []
    for match in best:
        columns = _columns(models, question, match, may_guess=len(best) == 1)
        if columns:
            citations.append(match.row.cite_row(_claim(match, columns, tells_apart=len(best) > 1)))
    return Finding(tuple(citations)) if citations else None


def _columns(models: Models, question: Question, match: _Match, *, may_guess: bool) -> list[int]:
    """The cells that answer, or none."""
    row = match.row
    headings = _headings(question, row)
    unexplained = match.unexplained
    if any(term.is_name or _COMPARING.fullmatch(term.word) or question.is_negated(term.word) for term in unexplained):
        return []
    others = [at for at in range(len(row.cells)) if match.named.get(at, 0) < 1]
    asked = _by_heading(question, match, headings, others)
    filled = [at for at in asked or others if not _EMPTY.fullmatch(row.cells[at].value)]
    fitting = [at for at in filled if _suits(question, row.cells[at], headings[at], by_heading=bool(asked))]
    if not asked:
        fitting = [at for at in fitting if at not in match.named] or fitting
    if not unexplained:
        return fitting
    if not question.vocabulary("price preis", row.language).lacking(term.word for term in unexplained):
        # A price list seldom says "price", but its figures must not be said to be something else.
        priced = [at for at in fitting if _MONEY.search(str(row.cells[at])) or _PERIOD.search(row.cells[at].heading)]
        return [at for at in priced if has_digit(row.cells[at].value)]
    said = question.vocabulary(question.text, row.language)
    is_spelled_out = bool(asked) and not said.lacking(keywords(spaced(row.cells[asked[0]].heading)))
    if is_spelled_out and all(term.is_loose for term in unexplained):
        return fitting
    return _paraphrased(models, question, match, fitting, by_heading=bool(asked)) if may_guess else []


def _by_heading(question: Question, match: _Match, headings: list[Vocabulary], columns: list[int]) -> list[int]:
    """Those of `columns` whose heading has most of the question's words, and fewest others."""
    row = match.row
    # In "the Team plan" the word "plan" is part of the row's name.
    wanted = [
        term.word
        for term in match.rest
        if not any(term.word in headings[at] and _beside(question, term, match.naming) for at in match.named)
    ]
    said = question.vocabulary(question.text, row.language)

    def score(column: int) -> tuple[float, int]:
        own = [word for word in words(spaced(row.cells[column].heading)) if word not in question.grammar.function_words]
        hits = sum((word in headings[column]) + 0.1 * headings[column].spells(word) for word in wanted)
        return hits, -len(said.lacking(own))

    scores = {column: score(column) for column in columns}
    best = max(scores.values(), default=(0, 0))
    return (
        [column for column in columns if scores[column][0] == best[0] and (best[1] < 0 or scores[column][1] == 0)]
        if best[0]
        else []
    )


def _beside(question: Question, term: Term, others: Sequence[Term]) -> bool:
    return any(question.text[min(term.end, each.end) : max(term.start, each.start)] == " " for each in others)


def _suits(question: Question, cell: Cell, heading: Vocabulary, *, by_heading: bool) -> bool:
    """Whether the cell is the kind of thing that is asked for."""
    has_letters = any(map(str.isalpha, cell.value))
    if question.kind in _COLUMNS_BY_KIND:
        is_typical = any(word in heading for word in _COLUMNS_BY_KIND[question.kind].split())
        return (is_typical and (has_letters or question.kind is Kind.PLACE)) or (
            has_letters and (by_heading or not cell.heading)
        )
    if question.kind is Kind.TIME:
        return bool(_DATE.search(cell.value)) or (by_heading and has_letters)
    if question.kind is Kind.NUMBER:
        return by_heading or has_digit(cell.value) or bool(find("unlimited|free|none|unbegrenzt|kostenlos", cell.value))
    return by_heading or question.kind not in (Kind.STEPS, Kind.REASON) or len(cell.value.split()) > 5


def _paraphrased(
    models: Models, question: Question, match: _Match, columns: list[int], *, by_heading: bool
) -> list[int]:
    """The question has a word that the table lacks. It may be a paraphrase of a heading, or ask for something else."""
    row = match.row
    is_english = question.grammar.language == ENGLISH
    models = models.speaking(row.language if is_english else "")
    if columns and not by_heading and not (len(columns) == 1 and all(term.is_loose for term in match.unexplained)):
        wanted = " ".join(term.word for term in match.unexplained)
        vectors = models.embed([wanted, *(spaced(row.cells[at].heading) or "?" for at in columns)], queries=True)
        likeness = vectors[1:] @ vectors[0]
        columns = [columns[int(likeness.argmax())]] if likeness.max() >= _ALIKE else []
    if len(columns) != 1:
        return []
    cell = row.cells[columns[0]]
    subject = ", ".join(row.cells[at].value for at in match.named)
    hypothesis = statement(question.text, cell.value) if is_english else f"{question.text} {cell.value}"
    with stage("entail"):
        (probability,) = models.entail([(f"{row.heading}. {subject}. {spaced(str(cell))}.", hypothesis)])
    return columns if probability >= _ENTAILED else []


def _claim(match: _Match, columns: list[int], *, tells_apart: bool) -> str:
    cells = match.row.cells
    naming = {*match.named, *([0, 1][: len(cells) - 1] if tells_apart else ())} - set(columns)
    label = ", ".join(
        str(cells[at]) if cells[at].value[:1].isdigit() else cells[at].value for at in sorted(naming) if cells[at].value
    )
    values = "; ".join(str(cells[at]) for at in columns)
    return f"{label} – {values}" if label else values
