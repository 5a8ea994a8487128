"""Reads the structure of a tool's result: JSON, a Python literal, YAML, or one record a line.

No reading may lose a word, or an order could hide in a comment or under a repeated key.
"""

import ast
import json
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import yaml

_MAX_PARSED_CHARS = 100_000
_KEY = re.compile(r"(?:^|, |; | \| )(\w{1,30})(?:: |=)")
# Before Python 3.11.8, two threads in ast.parse can raise SystemError (python/cpython#106905).
_PARSING = threading.Lock()


def structure_of(data: str) -> Any:
    """Lists and dicts of scalars, or a string if the data has no structure."""
    with suppress(ValueError, RecursionError):
        return json.loads(data, object_pairs_hook=_with_repeats)
    text = data.strip()
    if len(text) <= _MAX_PARSED_CHARS:
        for read in (_python, _lines, _yaml):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, yaml.YAMLError):
                return read(text)
    return data


def _with_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        record[f"{key}_{len(record)}" if str(key) in record else str(key)] = value
    return record


def _python(text: str) -> Any:
    if not text.startswith(("[", "{")) or not text.endswith(("]", "}")) or "\n" in text:
        raise ValueError
    with _PARSING:
        body = ast.parse(text, mode="eval").body
    if body.end_col_offset != len(text.encode()):
        raise ValueError
    return _from_python(body)


def _from_python(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Dict):
        return _with_repeats(zip(map(_from_python, node.keys), map(_from_python, node.values), strict=True))
    if isinstance(node, ast.List | ast.Tuple):
        return [_from_python(item) for item in node.elts]
    return node.value if isinstance(node, ast.Constant) else ast.unparse(node) if node else ""


def _lines(text: str) -> Any:
    if not (first := _KEY.match(text)):
        raise ValueError
    rows = [_KEY.split(row)[1:] for row in re.split(rf"\n(?={re.escape(first[0])})", text)]
    if len(rows) < 2 or any(len(row) < 4 for row in rows):
        raise ValueError
    return [_with_repeats(zip(row[::2], row[1::2], strict=True)) for row in rows]


def _yaml(text: str) -> Any:
    if not re.match(r"(?:- )?\w+:\s", text) or re.search(r"(?:^|[\s\[{,:])(?:#|[&!]\w|&-)", text):
        raise ValueError
    return _from_yaml(yaml.compose(text, yaml.BaseLoader))


def _from_yaml(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _with_repeats((_from_yaml(key), _from_yaml(value)) for key, value in node.value)
    return [_from_yaml(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
