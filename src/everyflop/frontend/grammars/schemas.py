"""A JSON schema as llguidance takes it. What a mask cannot enforce is named in the log, or refused."""

import json
import logging
import re
from functools import cache
from itertools import pairwise
from typing import Any

from everyflop.core.errors import RequestError
from everyflop.frontend import argument_schemas as schemas
from everyflop.frontend.argument_schemas import Schema
from everyflop.frontend.grammars.exclusions import Choices, count_properties
from everyflop.frontend.grammars.patterns import few_matches, translate

log = logging.getLogger(__name__)

MAX_CONSTRAINT_CHARACTERS = 256 * 1024
FIELD = "structured_outputs"
# One optional space after a comma or a colon. Free whitespace lets a model that favours it go on for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPTIONS |= {"lenient": True, "coerce_one_of": True}
_UNENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# Generators write the limits of their language's numbers as bounds, and llguidance cannot spell those.
_MAX_BOUND = 10**18
_LITERAL_START = re.compile(r"\^([\w-]*)(?![*?{])")
_MAX_DEPTH = 100


class _Rewrite:
    """Of one whole schema. `characters` is how much it may still grow: rewrites copy parts of it."""

    def __init__(self, root: Schema, is_lenient: bool) -> None:
        self.choices, self.characters = Choices(root), MAX_CONSTRAINT_CHARACTERS
        self._is_lenient = is_lenient

    def give_up(self, what: str, way_out: str) -> None:
        """A tool's schema is lenient: it comes from a server that the client cannot mend."""
        if not self._is_lenient:
            raise RequestError(f"The JSON schema has {what}, which cannot be enforced. {way_out}", FIELD)
        _note(what)


def check_size(text: str) -> None:
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise RequestError(
            f"The output constraint has {len(text):,} characters; the limit is {MAX_CONSTRAINT_CHARACTERS:,}.", FIELD
        )


def parse_object(given: Any, what: str) -> dict[str, Any]:
    """From JSON text, or from what can be written as JSON."""
    try:
        check_size(text := given if isinstance(given, str) else json.dumps(given))
        parsed = json.loads(text)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}.", FIELD) from error
    if not isinstance(parsed, dict):
        raise RequestError(f"{what} must be an object.", FIELD)
    return parsed


def json_schema(schema: str | Schema | None, is_a_tools: bool = False) -> Schema:
    """None stands for any object."""
    given = parse_object({"type": "object"} if schema is None else schema, "The JSON schema")
    root = _enforceable(given, _Rewrite(given, is_a_tools or _asks_for_leniency(given)))
    return ({"enum": []} if root is False else root) | {"x-guidance": _OPTIONS}


def _asks_for_leniency(root: Schema) -> bool:
    return any(schemas.members(root, "x-guidance").get(name) for name in ("lenient", "coerce_one_of"))


def without_dangling_references(root: Schema) -> Schema:
    """Tools come from servers that the client cannot mend. A reference that leads nowhere there allows anything."""
    text = json.dumps(root)
    if '"$ref"' not in text or '"$anchor"' in text or '"$id"' in text:
        return root

    def mended(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("$ref"), str) and schemas.referred(part["$ref"], root) is None:
            _note("a $ref that leads nowhere")
            del part["$ref"]
        return part

    return json.loads(text, object_hook=mended)


@cache
def _note(what: str) -> None:
    log.warning("A schema has %s, which the output's mask cannot enforce. The rest of it is enforced.", what)


def _enforceable(schema: Any, rewrite: _Rewrite, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise RequestError(f"The JSON schema is nested more than {_MAX_DEPTH} levels deep.", FIELD)
    if isinstance(schema, list):
        return [_enforceable(one, rewrite, depth + 1) for one in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):
        return False
    kept = {key: value for key, value in schema.items() if (value is not None or key == "const") and key != "$schema"}
    for keyword in schemas.BY_NAME:
        if listed := schemas.members(kept, keyword):
            kept[keyword] = {name: _enforceable(one, rewrite, depth + 1) for name, one in listed.items()}
    kept |= {
        keyword: _enforceable(kept[keyword], rewrite, depth + 1) for keyword in schemas.IN_PLACE if keyword in kept
    }
    _drop_unenforced(kept)
    _respell_types(kept)
    if isinstance(kept.get("pattern"), str):
        _translate_pattern(kept)
    if schemas.members(kept, "patternProperties"):
        _list_literal_keys(kept, rewrite)
    if schemas.members(kept, "patternProperties"):
        _translate_key_patterns(kept)
    _make_exclusions_plain(kept, rewrite)
    if kept.pop("nullable", None) is True:
        definitions = {name: kept.pop(name) for name in schemas.DEFINITIONS if name in kept}
        return {"anyOf": [kept, {"type": "null"}], **definitions}
    return kept


def _make_exclusions_plain(schema: Schema, rewrite: _Rewrite) -> None:
    if isinstance(schema.get("oneOf"), list) and not rewrite.choices.keep_apart(schema):
        rewrite.give_up(
            "a oneOf whose choices may overlap", "Use anyOf, or give each choice a const that sets it apart."
        )
    if schema.keys() & {"minProperties", "maxProperties"}:
        if not count_properties(schema, rewrite.characters):
            rewrite.give_up(
                "minProperties or maxProperties over many optional properties", "Require those that you need."
            )
        rewrite.characters -= len(json.dumps(schema))


def _drop_unenforced(schema: Schema) -> None:
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    for keyword in _UNENFORCED:
        if schema.pop(keyword, None):
            _note(keyword)
    if schema.get("format", "uri") not in _FORMATS and "string" in schemas.own_types(schema):
        _note("a format that is not known")
    if schema.get("enum") == []:
        del schema["enum"]
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    for keyword in _BOUNDS:
        if isinstance(bound := schema.get(keyword), int | float) and not abs(bound) < _MAX_BOUND:
            _note("a bound of 1e18 or more")
            del schema[keyword]


def _respell_types(schema: Schema) -> None:
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "any" in kinds:
        del schema["type"]
    elif all(isinstance(one, str) for one in kinds):
        # Tools that were written for Gemini have their types in capitals.
        spelled = [schemas.SPELLINGS.get(one, one.lower()) for one in map(str, kinds)]
        schema["type"] = schema["type"] if spelled == kinds else spelled
    for keyword in _COUNTS:
        if isinstance(count := schema.get(keyword), float) and count.is_integer():
            schema[keyword] = int(count)


def _translate_pattern(schema: Schema) -> None:
    patterns, exact = translate(schema.pop("pattern"))
    if not exact:
        _note("a pattern with lookaround, a word boundary or a backreference")
    if patterns:
        schema["pattern"] = patterns[0]
    if patterns[1:] and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, *({"pattern": one} for one in patterns[1:])]


def _list_literal_keys(schema: Schema, rewrite: _Rewrite) -> None:
    """llguidance allows a comma wherever a pattern remains, even after every key that it matches has been written."""
    patterns, listed = dict(schema["patternProperties"]), dict(schemas.members(schema, "properties"))
    for pattern in list(patterns):
        if rewrite.characters > 0 and (names := few_matches(pattern)):
            rewrite.characters -= len(names) * (len(json.dumps(patterns[pattern])) + len(pattern))
            if rewrite.characters < 0:
                break
            value = patterns.pop(pattern)
            for name in names:
                listed[name] = {"allOf": [listed[name], value]} if name in listed else value
            schema |= {"properties": listed, "patternProperties": patterns}


def _translate_key_patterns(schema: Schema) -> None:
    """llguidance wants patterns that no key can match two of. Where that is not plain, they become one."""
    listed = schema["patternProperties"]
    patterns = [(translate(pattern).patterns or [".*"])[0] for pattern in listed]
    starts = sorted(match[1] if (match := _LITERAL_START.match(one)) and "|" not in one else "" for one in patterns)
    if any(later.startswith(earlier) for earlier, later in pairwise(starts)):
        _note("patternProperties that may overlap")
        schema["patternProperties"] = {"|".join(f"(?:{one})" for one in patterns): {"anyOf": [*listed.values()]}}
    else:
        schema["patternProperties"] = dict(zip(patterns, listed.values(), strict=True))
