"""Turning parsed JSON or TOML into typed records, with errors that name their place."""

import difflib
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from everyflop.core.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 8

Record = TypeVar("Record")
Coordinate = Annotated[float, msgspec.Meta(ge=-1000, le=1000)]
Point = tuple[Coordinate, Coordinate]
Triple = tuple[Coordinate, Coordinate, Coordinate]


def parse_json(text: str, place: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise ValueError(f"the key {key!r:.80} stands twice in one object")
        return dict(pairs)

    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{place} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    # Plans are often pasted from a chat. The fence's lines stay, empty, so that line numbers hold.
    text = re.sub(r"\A(\s*)```\w*(.*)```\s*\Z", r"\1\2", text, flags=re.DOTALL)
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except ValueError as error:
        raise InputError(f"{place}: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{place}: nested more than {MAX_DEPTH} levels deep.") from error


def convert(value: Any, kind: type[Record], place: str) -> Record:
    value = _plain(value, place, "", 0)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, field = re.fullmatch(r"(.*?)(?: - at `\$\.?(.*)`)?", str(error), re.DOTALL).groups()  # type: ignore[union-attr]
        raise InputError(f"{_at(place, field)}: {problem:.200}.") from error


def _at(place: str, field: str | None) -> str:
    return f"{place}, {field:.80}" if field else place


def _plain(value: Any, place: str, field: str, depth: int) -> Any:
    """The value with NumPy's numbers and arrays made Python's, once it is known to be finite, shallow and text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if depth > MAX_DEPTH:
        raise InputError(f"{_at(place, field)}: nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{_at(place, field)}: {value} is not a finite number.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{_at(place, ascii(field)[1:-1])}: the text holds half of a Unicode surrogate pair.")
    if isinstance(value, dict):
        prefix = f"{field}." if field else ""
        return {
            _plain(key, place, field, depth): _plain(item, place, f"{prefix}{key}", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, place, f"{field}[{index}]", depth + 1) for index, item in enumerate(value)]
    return value


def require_known(name: str, known: Collection[str], kind: str, place: str) -> None:
    if name in known:
        return
    close = difflib.get_close_matches(name[:80].lower(), list(known), 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"There is: {', '.join(list(known)[:20]) or 'none'}."
    raise InputError(f"{place}: unknown {kind} {name!r:.80}. {hint}")


def digest(value: Any) -> str:
    """SHA-256 of the value's JSON with sorted keys, no spaces and ASCII escapes. The audit log's format rests on it."""
    text = json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
