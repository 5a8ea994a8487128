"""A tool's schema as a grammar for arguments in XML, in Python and in Gemma's notation.

What these notations cannot be held to is written as JSON, which their parsers also read. So the schema always holds.
A schema of None allows any arguments.
"""

import json
import re
from typing import Any

from everyflop.frontend import argument_schemas as schemas
from everyflop.frontend.argument_schemas import Schema
from everyflop.frontend.formats import XmlTags
from everyflop.frontend.grammars.lark import Lark, literal, text_without
from everyflop.frontend.grammars.schemas import MAX_CONSTRAINT_CHARACTERS

_BARE_KEY = re.compile(r"[\w$@.-]+")
_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)|"\$(?:id|anchor|dynamicRef|recursiveRef)":')
_MAX_PROPERTIES, _MAX_DEPTH, _MAX_VALUES = 64, 8, 2_048
_KEYWORD = re.compile(r"[\w-]+")


def _can_be_taken_apart(lark: Lark, root: Schema) -> bool:
    """Each part that has a reference takes a copy of the definitions, and can refer to nothing else."""
    text = json.dumps(root)
    copies = len(text) * max(1, text.count('"$ref"'))
    return not _REFERENCE.search(text) and lark.part_characters + copies <= 4 * MAX_CONSTRAINT_CHARACTERS


def _has_bare_keys(schema: Schema) -> bool:
    names = schemas.properties(schema)
    return schemas.is_record(schema) and len(names) <= _MAX_PROPERTIES and all(map(_BARE_KEY.fullmatch, names))


def xml_arguments(lark: Lark, root: Schema | None, tags: XmlTags) -> str:
    """All that lies between the function's opening tag, with its line break, and its closing tag."""
    if root is None:
        value = lark.followed_by(text_without(tags.parameter_end), tags.parameter_end + tags.between)
        keys = " | ".join(lark.followed_by(f"/{_BARE_KEY.pattern}/", end) for end in tags.key_ends)
        return f"({lark.fixed(tags.parameter)} {keys and f'({keys})'} {value})*"
    if not (_has_bare_keys(root) and _can_be_taken_apart(lark, root)):
        return f"{lark.json(root)} {literal(tags.between)}"
    parameters = []
    for name, schema in schemas.properties(root).items():
        parameter = lark.rule(_xml_parameter(lark, name, schema, root, tags))
        parameters.append(parameter if name in root.get("required", ()) else f"{parameter}?")
    return " ".join(parameters)


def _xml_parameter(lark: Lark, name: str, schema: Schema, root: Schema, tags: XmlTags) -> str:
    before_text, before_json = (lark.fixed(tags.parameter + name + tags.key_end(is_text)) for is_text in (True, False))
    end = tags.line + tags.parameter_end + tags.between
    if not schemas.is_bare_text(schema, root):
        return f"{before_json} {lark.json(schemas.standing_alone(schema, root))} {lark.fixed(end)}"
    ways: list[str] = []
    texts: list[str] = []
    for one in schemas.variants(schema, root):
        if count := schemas.length_range(one):
            texts.append(lark.terminal(text_without(tags.parameter_end, count=count)))
        elif (choices := schemas.string_choices(one)) or before_text == before_json:
            texts += map(json.dumps, choices or ["null"])
        else:
            ways.append(f"{before_json} {lark.fixed('null' + end)}")
    if texts:
        ways.append(f"{before_text} {lark.followed_by(' | '.join(texts), end)}")
    return " | ".join(ways)


def _members(lark: Lark, members: list[tuple[str, bool]], separator: str) -> str:
    """Each member, in order, with whether it is required."""
    # Built from the last member back: what may come while no member is written yet, and after one is.
    first = later = ""
    for member, required in reversed(members):
        first = lark.rule(f"{member} {later}" + (f" | {first}" if first and not required else ""))
        later = lark.rule(f"({literal(separator)} {member}){'' if required else '?'} {later}")
    return f"{first}?" if first and not any(required for _, required in members) else first


def python_arguments(lark: Lark, root: Schema | None) -> str:
    """All that lies between the parentheses: keywords, with their values in JSON."""
    if root is None:
        keyword = lark.rule(f"{lark.terminal(f'/{_KEYWORD.pattern}=/')} {lark.json({})}")
        return f'({keyword} (", " {keyword})*)?'
    listed, required = schemas.properties(root), root.get("required", ())
    if not (_has_bare_keys(root) and _can_be_taken_apart(lark, root) and all(map(_KEYWORD.fullmatch, listed))):
        return lark.json(root)
    values = {name: lark.json(schemas.standing_alone(schema, root)) for name, schema in listed.items()}
    return _members(lark, [(f'"{name}=" {value}', name in required) for name, value in values.items()], ", ")


class _GemmaValues:
    def __init__(self, lark: Lark, root: Schema, quote: str) -> None:
        self._lark, self._root, self._quote = lark, root, quote
        self._values_left = _MAX_VALUES

    def value(self, schema: Any, depth: int = 0) -> str:
        variants = schemas.variants(schema, self._root)
        self._values_left -= len(variants)
        if depth > _MAX_DEPTH or self._values_left < 0:
            return self._json(schema)
        return self._lark.rule(" | ".join(self._variant(one, depth) for one in variants))

    def _json(self, schema: Schema) -> str:
        return self._lark.json(schemas.standing_alone(schema, self._root))

    def _variant(self, schema: Schema, depth: int) -> str:
        quote = self._lark.fixed(self._quote)
        if count := schemas.length_range(schema):
            return f"{quote} {self._lark.text_up_to(self._quote, count)}"
        if (choices := schemas.string_choices(schema)) and not any(self._quote in one for one in choices):
            return " | ".join(f"{quote} {literal(one)} {quote}" for one in choices)
        if _has_bare_keys(schema):
            return self._record(schema, depth)
        if schema.get("type") == "array" and schemas.only_has(schema, "type", "items", "minItems", "maxItems"):
            return self._array(schema, depth)
        return self._json(schema)

    def _record(self, schema: Schema, depth: int) -> str:
        """The template sorts keys, so the model has learnt them in that order."""
        listed, required = schemas.properties(schema), schema.get("required", ())
        names = sorted(listed, key=str.lower)
        members = [(f'"{name}:" {self.value(listed[name], depth + 1)}', name in required) for name in names]
        return f'"{{" {_members(self._lark, members, ",")} "}}"'

    def _array(self, schema: Schema, depth: int) -> str:
        items, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        bounded = type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= max(2, least)))
        if not (isinstance(items, dict) and bounded):
            return self._json(schema)
        item = self.value(items, depth + 1)
        more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        return f'"[" ({item} ("," {item}){more}){"" if least else "?"} "]"'


def gemma_arguments(lark: Lark, root: Schema | None, quote: str) -> str:
    """From the opening brace to the closing one."""
    if root is None:
        bare = lark.terminal(r"/[\w$@.:,{}\[\] +-]*/")
        return f'"{{" {bare} ({lark.fixed(quote)} {lark.text_up_to(quote)} {bare})*'
    return _GemmaValues(lark, root, quote).value(root) if _can_be_taken_apart(lark, root) else lark.json(root)
