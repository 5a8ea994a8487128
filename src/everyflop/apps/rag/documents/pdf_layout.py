"""A PDF page's words, gathered into lines and ruled tables in the order in which they were set."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from everyflop.apps.rag.documents.columns import Piece
from everyflop.apps.rag.documents.grids import Row, check_size
from everyflop.apps.rag.text.blocks import ITEM

# In font sizes. Justified text is seldom stretched this far, and columns are seldom closer.
_COLUMN_GAP = 1.1
_MAX_CELL_LINES = 4
_RULE_WIDTH = 3
# TeX sets an accent as a character of its own, before the letter.
_ACCENTS = {"¨": "\u0308", "´": "\u0301", "ˆ": "\u0302", "˜": "\u0303"}
_ACCENTED = re.compile(f"([{''.join(_ACCENTS)}])([^\\W\\d])")
_BOLD = re.compile(r"bold|black|heavy|demi|-medi$|cmbx", re.IGNORECASE)


@dataclass
class Line:
    pieces: list[Piece]
    page: int
    top: float
    bottom: float
    size: float
    is_bold: bool

    @property
    def text(self) -> str:
        return _mended(" | ".join(piece.text for piece in self.pieces))


def _mended(text: str) -> str:
    text = _ACCENTED.sub(lambda match: match[2] + _ACCENTS[match[1]], text)
    text = re.sub("[\ufb00-\ufb06]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    # Word's bullets are private characters of a symbol font.
    text = re.sub(r"^(?:[\uf000-\uf8ff]|\(cid:\d+\)|•) ?", "• ", text)
    # The number of a glyph that its font does not name must not pass for a figure.
    return unicodedata.normalize("NFC", re.sub("[\ud800-\udfff\0]|\\(cid:\\d+\\)", "\ufffd", text))


def page_elements(page: Any) -> list[Line | list[Row]]:
    words = page.extract_words(use_text_flow=True, x_tolerance_ratio=0.15, return_chars=True, expand_ligatures=False)
    # A shaded background is no rule.
    ruled = page.filter(
        lambda each: each["object_type"] != "rect" or each["stroke"] or min(each["width"], each["height"]) < _RULE_WIDTH
    )
    tables = [table for table in ruled.find_tables() if len(table.rows) > 1 and len(table.columns) > 1]
    elements: list[Line | list[Row]] = []
    lines: list[Line] = []
    placed = set()
    for word in words:
        number = next((number for number, table in enumerate(tables) if _holds(table.bbox, word)), None)
        if number is None:
            _add_word(lines, word, page.page_number)
        elif number not in placed:
            placed.add(number)
            elements += [*_with_wrapped_cells(lines), _table_rows(tables[number], words, page.page_number)]
            lines = []
    return [*elements, *_with_wrapped_cells(lines)]


def _holds(box: tuple[float, ...], word: dict[str, Any]) -> bool:
    return box[0] <= (word["x0"] + word["x1"]) / 2 < box[2] and box[1] <= (word["top"] + word["bottom"]) / 2 < box[3]


def _is_bold(word: dict[str, Any]) -> bool:
    return bool(_BOLD.search(str(word["chars"][-1]["fontname"])))


def _add_word(lines: list[Line], word: dict[str, Any], page: int) -> None:
    size, piece = round(word["chars"][-1]["size"], 1), Piece(word["x0"], word["x1"], word["text"])
    line = lines[-1] if lines else None
    beside = line and word["top"] < line.bottom - size / 4 and word["bottom"] > line.top + size / 4
    gap = piece.left - line.pieces[0].right if line else 0.0
    if line and beside and gap > -size and (gap <= _COLUMN_GAP * size or _is_marker(line.pieces[0])):
        (last,) = line.pieces
        line.pieces = [Piece(last.left, piece.right, last.text + " " * (gap > 0.1 * size) + piece.text)]
        line.size = max(line.size, size)
        line.is_bold &= _is_bold(word)
    else:
        lines.append(Line([piece], page, word["top"], word["bottom"], size, _is_bold(word)))


def _is_marker(piece: Piece) -> bool:
    text = _mended(piece.text).strip()
    marker = ITEM.match(f"{text} x")
    return bool(marker and marker["marker"] == text) or text == "o"


def _with_wrapped_cells(lines: list[Line]) -> list[Line]:
    """Joins pieces that stand side by side. A cell may have several lines, and the next cell then starts back up."""
    joined: list[Line] = []
    for line in lines:
        for count in range(1, min(len(joined), _MAX_CELL_LINES) + 1):
            above = joined[-count:]
            is_level = above[0].top - 2 * line.size < line.top < above[-1].bottom - line.size / 4
            is_right = all(each.pieces[-1].right < line.pieces[0].left for each in above)
            starts_here = count == len(joined) or joined[-count - 1].bottom <= line.top + line.size / 4
            if is_level and is_right and starts_here and all(len(each.pieces) == 1 for each in above[1:]):
                for each in above[1:]:
                    _continue_cell(above[0], each)
                above[0].pieces += line.pieces
                above[0].is_bold &= line.is_bold
                above[0].bottom = max(above[0].bottom, line.bottom)
                del joined[len(joined) - count + 1 :]
                break
        else:
            if joined and _wraps(joined[-1], line):
                _continue_cell(joined[-1], line)
            else:
                joined.append(line)
    return joined


def _wraps(row: Line, line: Line) -> bool:
    cell, piece = row.pieces[-1], line.pieces[0]
    is_below = row.top - line.size < line.top < row.bottom + 0.75 * line.size
    in_column = len(row.pieces) > 1 and row.pieces[-2].right < piece.left < cell.right
    return is_below and in_column and len(line.pieces) == 1


def _continue_cell(row: Line, line: Line) -> None:
    cell, piece = row.pieces[-1], line.pieces[0]
    row.pieces[-1] = Piece(min(cell.left, piece.left), max(cell.right, piece.right), f"{cell.text} {piece.text}")
    row.bottom = max(row.bottom, line.bottom)


def _table_rows(table: Any, words: list[dict[str, Any]], page: int) -> list[Row]:
    xs = sorted({edge for cell in table.cells for edge in (cell[0], cell[2])})
    ys = sorted({edge for cell in table.cells for edge in (cell[1], cell[3])})
    check_size(len(ys), len(xs))
    grid = [[""] * (len(xs) - 1) for _ in ys[1:]]
    bands = [[word for word in words if _holds((xs[0], top, xs[-1], bottom), word)] for top, bottom in pairwise(ys)]
    for cell in table.cells:
        covered = range(ys.index(cell[1]), ys.index(cell[3]))
        text = _mended(" ".join(word["text"] for row in covered for word in bands[row] if _holds(cell, word)))
        for row in covered:
            for column in range(xs.index(cell[0]), xs.index(cell[2])):
                grid[row][column] = text
    is_bold = bool(bands[0]) and all(map(_is_bold, bands[0]))
    return [Row(page, values, is_bold and not number) for number, values in enumerate(grid)]
