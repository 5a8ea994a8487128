"""Reading files as people save them, and writing files so that a crash loses nothing."""

import csv
import gzip
import io
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from everyflop.core.errors import InputError

MAX_TEXT_BYTES = 1 << 30
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("gb18030", "big5hkscs", "cp932", "euc_jp", "cp949"),
)
# These are only refused. Were they read, short Western text would be misread: Peña as Peńa.
_NOT_READ = ("cp1250", "cp1257")
# Shares of the detector's confidence. Below the floor it has seen nothing that it knows.
_CLEAR_LEAD, _NEAR_TIE, _CONFIDENCE_FLOOR = 0.7, 0.6, 0.002
_WORD = re.compile(r"[^ \t\r\n,;]{1,30}")


class AmbiguousEncodingError(InputError):
    """The message is worded to follow a file's name."""


@contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` only when the block ends without an error."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        # /dev/stdout or a pipe must be written to, not replaced.
        path.write_bytes(data)
        return
    with atomic_writer(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def decode_text(data: bytes) -> str:
    """Decode any of ENCODINGS, and end every line with a plain newline. Raises `AmbiguousEncodingError`."""
    # chardet weighs only the start of what it is given, and plain ASCII lines are the same in every code page.
    telling = data if b"\0" in data else b"".join(line for line in io.BytesIO(data) if not line.isascii())
    ranking = chardet.detect_all(
        telling, True, max_bytes=len(telling) or 1, include_encodings=(*ENCODINGS, *_NOT_READ), compat_names=False
    )
    confidence = {found["encoding"] or "utf-8": found["confidence"] for found in ranking}
    best = next((name for name in confidence if name not in _NOT_READ), "utf-8")
    text = data.decode(best)
    _refuse_a_tie(data, text, best, confidence)
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _refuse_a_tie(data: bytes, text: str, best: str, confidence: dict[str, float]) -> None:
    """Western text has so few telling bytes that it seldom leads by much, so only a clear loss refuses it."""
    lead = confidence.get(best, 0.0)
    western = best == "cp1252" or (best == "cp1254" and data.decode("cp1252", "replace") == text)
    enough = lead / _CLEAR_LEAD if western else lead * _NEAR_TIE - _CONFIDENCE_FLOOR
    for rival, score in confidence.items():
        if rival != best and score > enough and (other := data.decode(rival, "replace")) != text:
            pairs = zip(_WORD.finditer(other), _WORD.finditer(text), strict=False)
            theirs, ours = next(((a[0], b[0]) for a, b in pairs if a[0] != b[0]), (other[-20:], text[-20:]))
            readings = f"{theirs!r} in {rival} is {ours!r} in {best}"
            raise AmbiguousEncodingError(f"its encoding is ambiguous ({readings}); save it as UTF-8")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a text file, gzipped or not, in any encoding that `decode_text` knows."""
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = bytearray()
            while len(data) <= max_bytes and (block := source.read(1 << 20)):
                data += block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    try:
        text = decode_text(bytes(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text: byte {error.start:,} is not valid. Save it as UTF-8.") from error
    except AmbiguousEncodingError as error:
        raise InputError(f"{path}: {error}.") from error
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds NUL bytes.")
    return text


def without_code_fence(text: str) -> str:
    """A table or a config as it is copied from a README. Every line keeps its number."""
    opening, body = re.match(r"(\s*)```\w*[ \t]*(?=\n)", text), text.rstrip()
    return opening[1] + body[opening.end() : -3] if opening and body.endswith("\n```") else text


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    try:
        return json.loads(read_text(path, max_bytes))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to read.") from error


def csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of the line it starts on."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        if any(cell.strip() for cell in row):
            yield line, row
        line = reader.line_num + 1
