"""A schema's `pattern`, written for JavaScript or Python, as regular expressions that llguidance can follow."""

import math
import re
from itertools import product
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

_ESCAPE = r"\\(?:[pPu]\{[^}]{0,64}\}|u[0-9A-Fa-f]{4}|k<\w{1,64}>|.)"
_CLASS = r"\[(?:\\.|[^\]\\])*+\]?"
_GROUP = r"\((?:\?(?:<?[=!]|[:>]|P?<\w{1,64}>|P=\w{1,64}))?"
_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|\{{[0-9]*+,?[0-9]*+\}}|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BEYOND_REGULAR = re.compile(r"\\[1-9k]|\(\?P=")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SPELLINGS = {r"\A": "^", r"\Z": "$", r"\z": "$", r"\0": r"\x00", "[^]": r"[\s\S]", "(?>": "(?:", "{": r"\{"}
_SPELLINGS |= {"{}": r"\{\}", r"\<": "<", r"\>": ">"}


_MAX_NAMES, _MAX_NAME_LENGTH = 256, 256


class _TooManyError(Exception):
    pass


class Translation(NamedTuple):
    """A string must match all `patterns`. Unless they are `exact`, that lets through more than the original did."""

    patterns: list[str]
    exact: bool


def translate(pattern: str) -> Translation:
    tokens = _TOKEN.findall(pattern)
    if any(_BEYOND_REGULAR.match(token) or _SURROGATE.search(token) for token in tokens):
        return Translation([], False)
    kept: list[str] = []
    leading: list[list[str]] = []
    ahead: list[str] = []
    depth, look_depth, exact, branches = 0, None, True, False
    for token in map(_respelled, tokens):
        if token in _LOOKAROUNDS and look_depth is None:
            look_depth, ahead = depth, []
        depth += token.startswith("(") - (token == ")")
        if look_depth is not None:
            ahead.append(token)
            if depth == look_depth:
                look_depth = None
                leading.append(ahead if kept == ["^"] else [])
        elif token in (r"\b", r"\B"):
            exact = False
        else:
            branches |= token == "|" and not depth
            kept.append(token)
    conditions = [None if branches else _condition(one) for one in leading]
    return Translation(["".join(kept), *filter(None, conditions)], exact and all(conditions))


def few_matches(pattern: str) -> list[str] | None:
    """Every string in which the pattern finds a match, or None unless those are few."""
    if len(pattern) > 8 * _MAX_NAME_LENGTH or re.search(r"\\[bB]", pattern):
        return None
    try:
        found = _strings(_parser.parse(pattern))
    except (_TooManyError, re.error, RecursionError, OverflowError):
        return None
    names = [one[1:-1] for one in found if one[:1] == one[-1:] == "\0" and one.count("\0") == 2]
    return list(dict.fromkeys(names)) if len(names) == len(found) else None


def _strings(parts: Any) -> list[str]:
    """An anchor is written as a null character."""
    found = [""]
    for kind, value in parts:
        found = _joined([found, _choices(str(kind), value)])
    return found


def _choices(kind: str, value: Any) -> list[str]:
    if kind == "LITERAL":
        return [chr(value)]
    if kind == "RANGE" and value[1] - value[0] < _MAX_NAMES:
        return list(map(chr, range(value[0], value[1] + 1)))
    if kind == "CATEGORY" and str(value) == "CATEGORY_DIGIT":
        return list("0123456789")
    if kind == "AT":
        return ["\0"]
    if kind == "SUBPATTERN" and not value[1]:
        return _strings(value[3])
    if kind in ("IN", "BRANCH"):
        branches = value[1] if kind == "BRANCH" else [[one] for one in value]
        return [text for branch in branches[: _MAX_NAMES + 1] for text in _strings(branch)]
    if kind in ("MAX_REPEAT", "MIN_REPEAT") and value[1] <= _MAX_NAME_LENGTH:
        once = _strings(value[2])
        return [text for times in range(value[0], value[1] + 1) for text in _joined([once] * times)]
    raise _TooManyError


def _joined(parts: list[list[str]]) -> list[str]:
    if math.prod(map(len, parts)) > _MAX_NAMES or sum(max(map(len, one)) for one in parts) > _MAX_NAME_LENGTH:
        raise _TooManyError
    return list(map("".join, product(*parts)))


def _respelled(token: str) -> str:
    if token in _SPELLINGS or len(token) == 1:
        return _SPELLINGS.get(token, token)
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.startswith("["):
        # Rust gives these a meaning inside a class.
        return "[" + re.sub(r"\\.|([\[&~])", lambda match: "\\" * bool(match[1]) + match[0], token[1:])
    return token


def _condition(tokens: list[str]) -> str | None:
    """A lookahead at the start of the string, as a pattern of its own. Of the negative ones, only the common forms."""
    kind, body = tokens[:1], tokens[1:-1]
    body = body[1:] if body[:1] == ["^"] else body
    if kind == ["(?="] and not any(token in (*_LOOKAROUNDS, r"\b", r"\B") for token in body):
        return f"^(?:{''.join(body)})"
    if kind != ["(?!"]:
        return None
    match body:
        case [one] if other := _complement(one):
            return f"^(?:{other}|$)"
        case [one, "*", "$"] if other := _complement(one):
            return other
        case [".", "*", one] if other := _complement(one):
            return f"^{other}*$"
        case [".", "*", one, again] if one == again and (other := _complement(one)):
            return f"^(?:{one}?{other})*{one}?$"
    return None


def _complement(token: str) -> str | None:
    """Any character but those that the token matches."""
    if token.startswith("[") and len(token) > 2:
        return f"[{token[2:]}" if token.startswith("[^") and token[2] != "^" else f"[^{token}]"
    return f"[^{token}]" if token.startswith("\\") or token.isalnum() or token in "-_ /" else None
