"""JSONL files of texts or chats."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from everyflop.core.errors import InputError
from everyflop.support.files import read_text

Chat = list[dict[str, str]]


def read_texts(path: Path, fields: tuple[str, ...], label: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return one string or chat for each record, and the records' labels, which only a split uses."""
    texts, labels = [], []
    for place, record in _records(path):
        if not isinstance(record, dict):
            raise InputError(f"{place}: a record must be a JSON object.")
        if label and label not in record:
            raise InputError(f"{place}: the record has no field {label!r}.")
        texts.append(_content(record, fields, place))
        labels.append(str(record[label]) if label else "")
    if not texts:
        raise InputError(f"{path} holds no records.")
    return np.fromiter(texts, dtype=object, count=len(texts)), np.array(labels)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Takes records over several lines, and one JSON array of them, as well as one a line."""
    text, decoder = read_text(path), json.JSONDecoder()
    position, line = 0, 1
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            line += text[position] == "\n"
            position += 1
        if position == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: nested too deeply, or a number too long, to read.") from error
        if isinstance(value, list):
            yield from ((f"{path}, record {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", position, end)
        position = end


def _content(record: dict[str, Any], fields: tuple[str, ...], place: str) -> str | Chat:
    def text(value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise InputError(f"{place}: {name} must be a string.")
        # Half a surrogate pair is valid JSON, but no tokenizer takes it.
        return value.encode(errors="replace").decode()

    if all(field in record for field in fields):
        joined = "\n".join(text(record[field], field) for field in fields)
    elif "prompt" in record and "completion" in record:
        joined = text(record["prompt"], "prompt") + text(record["completion"], "completion")
    elif isinstance(turns := record.get("messages"), list) and turns and all(isinstance(t, dict) for t in turns):
        return [{key: text(turn.get(key), f"each message's {key}") for key in ("role", "content")} for turn in turns]
    else:
        raise InputError(
            f"{place}: the record needs {' and '.join(fields)}, or prompt and completion, or messages. "
            f"It has {', '.join(list(record)[:10]) or 'no fields'}. Name others in `lora.text_fields`."
        )
    if not joined.strip():
        raise InputError(f"{place}: the text is empty.")
    return joined
