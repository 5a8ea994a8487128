"""CSV tables as spreadsheets save them, and their columns as features."""

import math
import re
import unicodedata
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from everyflop.core.errors import InputError
from everyflop.support.files import csv_rows, read_text

MAX_CATEGORIES = 100
MAX_DEVIATIONS = 10
LABEL_NAMES = ("label", "target", "class", "y")

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "—", "–"}
_DECORATION = re.compile(r"[\s'’$€£¥]")
_NUMBER = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}

Row = tuple[int, list[str]]


class Column(msgspec.Struct, frozen=True):
    """Numbers are standardised, and a missing one is the mean. Text is one-hot, and an unknown value is all zeros."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    categories: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


def read_table(
    path: Path, label: str | None, ignore: tuple[str, ...], *, labelled: bool = True
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the cells, each a float, a string or None; the labels; and the names of the cells' columns."""
    delimiter, rows = _split(read_text(path))
    names, body = _find_header(rows, path)
    for wanted in (*ignore, *([label] if label else [])):
        if _fold(wanted) not in names:
            raise InputError(f"{path} has no column {wanted!r}. Its columns are {', '.join(names[:30])}.")
    kept = [name for name in names if name not in map(_fold, ignore)]
    label = _fold(label) if label else next((name for name in LABEL_NAMES if name in kept), "".join(kept[-1:]))
    features = tuple(name for name in kept if name != label or not labelled)
    if not features:
        raise InputError(f"{path} needs a column of labels and at least one more.")
    lines = [line for line, _ in body]
    columns = dict(zip(names, zip(*(row for _, row in body), strict=True), strict=True))
    mark = _decimal_mark([columns[name] for name in features], delimiter)
    if labelled and "" in columns[label]:
        raise InputError(f"{path}, line {lines[columns[label].index('')]}: the column {label!r} is empty.")
    cells = np.empty((len(body), len(features)), dtype=object)
    for number, name in enumerate(features):
        cells[:, number] = _read_column(columns[name], mark, lines, f"{path}", name)
    return cells, np.array([_class_name(cell, mark) for cell in columns[label]]), features


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("\u200b", "").replace("\ufeff", "")
    cell = cell.strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.removeprefix("'")


def _fold(text: str) -> str:
    return " ".join(_clean(text).casefold().split())


def _split(text: str) -> tuple[str, list[Row]]:
    """The delimiter gives the most rows the same width. A comma comes last: it may be a decimal mark."""

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for _, row in csv_rows(text[: 1 << 18], delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    delimiter = max("\t;|,", key=agreement)
    rows = [(line, [_clean(cell) for cell in row]) for line, row in csv_rows(text, delimiter)]
    return delimiter, [(line, row) for line, row in rows if any(row) and not _is_remark(row)]


def _is_remark(row: list[str]) -> bool:
    return row[0].startswith(("#", "sep=")) and not any(row[1:])


def _find_header(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """Pass over titles above the table, notes and totals below it, empty columns and repeats of the header."""
    filled = [sum(map(bool, row)) for _, row in rows]
    if not rows or max(filled) < 2:
        raise InputError(f"{path} is not a table: it needs a header, a column of labels and at least one more.")
    usual = max(2, Counter(filled).most_common(1)[0][0])
    first = next(number for number, count in enumerate(filled) if count >= usual - (usual > 3))
    last = max(number for number, count in enumerate(filled) if count > 1)
    (header_line, header), *body = rows[first : last + 1]
    if body and _fold(body[-1][1][0]).rstrip(":") in ("total", "totals", "sum", "grand total"):
        body.pop()
    if all(_number(cell, ".") is not None or _number(cell, ",") is not None for cell in header[:-1] if cell):
        raise InputError(f"{path}, line {header_line}: the first row must name the columns, and it holds numbers.")
    body = [(line, row) for line, row in body if row != header]
    if not body:
        raise InputError(f"{path} has a header and no rows.")
    # A column without a name is a margin or a data frame's index.
    used = [number for number, name in enumerate(header) if name]
    names = [_fold(header[number]) for number in used]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}.")
    for line, row in body:
        if len(row) <= used[-1] or any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cells, and the header has {len(header)}.")
    return names, [(line, [row[number] for number in used]) for line, row in body]


def _number(cell: str, mark: str) -> float | None:
    text = _DECORATION.sub("", cell)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    digits = text.removesuffix("%")
    if not _NUMBER[mark].fullmatch(digits):
        return None
    try:
        value = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
    except ValueError:
        return None
    return (value / 100 if digits != text else value) if abs(value) < 1e100 else None


def _decimal_mark(columns: list[tuple[str, ...]], delimiter: str) -> str:
    """The mark that reads more cells as numbers. If all read both ways, as 1,234 does, semicolons mean a comma."""
    marked = {cell for column in columns for cell in column[:1000] if "," in cell or "." in cell}
    readable = {mark: sum(_number(cell, mark) is not None for cell in marked) for mark in ".,"}
    if readable["."] == readable[","]:
        return "," if delimiter == ";" and any("," in cell for cell in marked) else "."
    return max(readable, key=readable.__getitem__)


def _read_column(cells: tuple[str, ...], mark: str, lines: list[int], source: str, name: str) -> list[object]:
    present = {cell: _number(cell, mark) for cell in set(cells) if cell.casefold() not in _MISSING}
    words = [number for number, cell in enumerate(cells) if cell in present and present[cell] is None]
    if not words:
        return [present.get(cell) for cell in cells]
    if len(words) < sum(cell in present for cell in cells) / 10:
        raise InputError(
            f"{source}, line {lines[words[0]]}: {cells[words[0]]!r} in the column {name!r} is not a number."
        )
    return [_fold(cell) if cell in present else None for cell in cells]


def _class_name(cell: object, mark: str = ".") -> str:
    value = _number(cell, mark) if isinstance(cell, str) else cell
    return f"{value:.15g}" if isinstance(value, float) else _fold(str(cell))


def describe(cells: np.ndarray, names: tuple[str, ...]) -> tuple[Column, ...]:
    columns = []
    for name, column in sorted(zip(names, cells.T, strict=True), key=lambda pair: pair[0]):
        values = [value for value in column if value is not None]
        if any(isinstance(value, str) for value in values):
            categories = tuple(sorted({_class_name(value) for value in values}))
            if len(categories) > MAX_CATEGORIES:
                raise InputError(
                    f"The column {name!r} has {len(categories):,} different texts, and the limit is {MAX_CATEGORIES}. "
                    "Leave it out with `ignore_columns`."
                )
            columns.append(Column(name, categories=categories))
        else:
            numbers = np.array(values or [0.0])
            deviation = float(numbers.std())
            varies = deviation > 0 and not math.isclose(numbers.min(), numbers.max())
            columns.append(Column(name, float(numbers.mean()), deviation if varies else 1.0))
    return tuple(columns)


def encode(cells: np.ndarray, names: tuple[str, ...], columns: tuple[Column, ...], source: str) -> np.ndarray:
    blocks = []
    for column in columns:
        if column.name not in names:
            raise InputError(f"{source} lacks the column {column.name!r}.")
        values = cells[:, names.index(column.name)]
        if column.categories is not None:
            texts = np.array(["" if value is None else _class_name(value) for value in values])
            blocks.append(texts[:, None] == np.array(column.categories))
        elif any(isinstance(value, str) for value in values):
            raise InputError(f"{source} has text in the column {column.name!r}, where the held-out data has numbers.")
        else:
            numbers = np.array([column.mean if value is None else value for value in values])
            blocks.append(((numbers - column.mean) / column.deviation).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)[:, None])
    return np.hstack(blocks).astype(np.float32)
