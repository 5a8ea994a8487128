"""Turns a request's bytes into a typed record, or into a refusal that names the field."""

import codecs
import re
from typing import TypeVar

import msgspec
import numpy as np

from everyflop.core.errors import RequestError
from everyflop.server.settings import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from everyflop.support.files import AmbiguousEncodingError, decode_text

Body = TypeVar("Body")

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_PLACE = re.compile(r"(?P<fault>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_HIGH, _LOW = rb"[89ab][0-9a-f]{2}", rb"[c-f][0-9a-f]{2}"
_HALF_A_PAIR = re.compile(rb"\\u(?i:d(?:%b(?!\\ud%b)|%b(?<!\\ud%b.{6})))" % (_HIGH, _LOW, _LOW, _HIGH))
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def decode_body(data: bytes, body_type: type[Body]) -> Body:
    try:
        if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = decode_text(data).encode()
        _check_shape(data)
        return _decode(data, body_type)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError, AmbiguousEncodingError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from error


def _decode(data: bytes, body_type: type[Body]) -> Body:
    """Not strict: as pydantic does for vLLM, it takes 10.0 or "10" for a whole number, and 0 for false."""
    try:
        return msgspec.json.decode(data, type=body_type, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # JavaScript clients cut a text between the halves of an emoji, and then send it in every later turn.
        # An escaped backslash is respelled first, so that it cannot be taken for the start of an escape.
        mended, count = _HALF_A_PAIR.subn(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
        if not count:
            raise
        return msgspec.json.decode(mended, type=body_type, strict=False)


def _check_shape(data: bytes) -> None:
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.count_nonzero(opens) > MAX_JSON_CONTAINERS:
        raise RequestError(f"The body holds more than {MAX_JSON_CONTAINERS:,} JSON objects and arrays.")
    if np.cumsum(np.where(opens[: 2 * MAX_JSON_CONTAINERS], 1, -1)).max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"The body's JSON is nested more than {MAX_JSON_DEPTH} levels deep.")


def _named(complaint: str) -> RequestError:
    match = _PLACE.fullmatch(complaint)
    assert match is not None
    fault, field = match["fault"][:200], match["path"]
    if missing := _MISSING.fullmatch(fault):
        field = f"{field}.{missing[1]}" if field else missing[1]
        return RequestError(f"{field} is required.", field)
    return RequestError(f"{field or 'The body'} is not valid. {fault}.", field or None)
