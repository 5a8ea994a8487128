"""Builds one of llguidance's grammars from Lark rules and the JSON schemas that they name."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from everyflop.frontend.grammars.schemas import json_schema
from everyflop.frontend.tokenizer import Tokenizer

# How models spell their markers: <|a|>, <a>, [A], or <a before an attribute.
_BRACKETED = re.compile(r"(<\w{1,64}(?= )|<[^<>]{1,64}>|\[[^\[\]]{1,64}\])")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def any_of(texts: Iterable[str]) -> str:
    """As part of a regular expression."""
    spelled = ("".join(one if one.isalnum() else rf"\x{{{ord(one):x}}}" for one in text) for text in texts)
    return f"(?:{'|'.join(spelled)})"


def text_without(*markers: str, count: str = "*") -> str:
    """Spelled out letter by letter, a marker would end the text for the parser but not for the grammar."""
    return f"/(?s:.{count})/" + (f" & ~/(?s:.*){any_of(markers)}(?s:.*)/" if markers else "")


class Lark:
    """Each method returns what to write in a rule. Equal bodies share one name.

    Without a tokenizer, markers are spelled out in ordinary tokens.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._token_ids = tokenizer.added_tokens if tokenizer else {}
        self._special_ids = tokenizer.special_ids if tokenizer else frozenset()
        self._rules: dict[str, str] = {}
        self._lines: list[str] = []
        self._parts: dict[str, dict[str, Any]] = {}
        self.part_characters = 0

    def is_token(self, marker: str) -> bool:
        """llguidance lets no text match a special token, nor an added one in angle brackets."""
        id_ = self._token_ids.get(marker)
        return id_ is not None and (id_ in self._special_ids or (marker[0], marker[-1]) == ("<", ">"))

    @cached_property
    def text_markers(self) -> list[str]:
        """The markers that are part of an answer's text, such as Qwen's <think>."""
        return [one for one, id_ in self._token_ids.items() if id_ not in self._special_ids and self.is_token(one)]

    def allow_in_text(self, *markers: str) -> None:
        self.text_markers += [one for one in markers if self.is_token(one) and one not in self.text_markers]

    def split(self, text: str) -> list[str]:
        """Into tokens that no text can match, and the texts between them."""
        if self.is_token(text):
            return [text]
        runs: list[list[str]] = [[]]
        for part in _BRACKETED.split(text):
            if self.is_token(part):
                runs += [[part], []]
            else:
                runs[-1].append(part)
        return list(filter(None, map("".join, runs)))

    def fixed(self, text: str) -> str:
        """This very text, with the model's own tokens for the markers in it."""
        return " ".join(
            f"<[{self._token_ids[one]}]>" if self.is_token(one) else literal(one) for one in self.split(text)
        )

    def rule(self, body: str) -> str:
        return self._define("rule", body.strip() or '""')

    def terminal(self, body: str) -> str:
        return self._define("TEXT", body)

    def followed_by(self, terminal: str, text: str) -> str:
        """The lexer is greedy, so text that is not a token must be part of the terminal before it."""
        first = self.split(text)[0]
        if self.is_token(first):
            return f"{self.terminal(terminal)} {self.fixed(text)}"
        return f"{self.terminal(f'({terminal}) {literal(first)}')} {self.fixed(text[len(first) :])}"

    def text_up_to(self, marker: str, count: str = "*") -> str:
        """Free text, and the marker that ends it."""
        return self.followed_by(text_without(marker, count=count), marker)

    def json(self, schema: dict[str, Any]) -> str:
        return self.part({"json_schema": json_schema(schema, is_a_tools=True)})

    def part(self, grammar: dict[str, Any]) -> str:
        self.part_characters += len(text := json.dumps(grammar))
        return "@" + self._parts.setdefault(text, grammar | {"name": f"part{len(self._parts)}"})["name"]

    def serialise(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts.values()]})

    def _define(self, prefix: str, body: str) -> str:
        if (key := f"{prefix} {body}") not in self._rules:
            self._rules[key] = f"{prefix}{len(self._rules)}"
            self._lines.append(f"{self._rules[key]}: {body}")
        return self._rules[key]
