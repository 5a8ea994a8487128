"""What a tool's JSON schema says about arguments, for the formats that do not write them as JSON."""

import json
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Every other keyword is an annotation.
_CONSTRAINTS = frozenset(
    (
        *("$ref", "$dynamicRef", "$recursiveRef", "type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if"),
        *("pattern", "format", "minLength", "maxLength", "contentEncoding", "contentMediaType"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "minItems", "maxItems"),
        *("uniqueItems", "properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties", "dependencies", "dependentRequired"),
        *("dependentSchemas", "nullable"),
    )
)
DEFINITIONS = ("$defs", "definitions")
# The keywords that hold schemas by name, and those that hold one schema or a list.
BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
IN_PLACE = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "then",
    "else",
)
_MAX_STEPS = 64
# llguidance runs out of fuel on a long count in text that must also avoid a marker.
_MAX_COUNTED = 128
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
JSON_TYPES = frozenset(_TYPE_NAMES.values())
# Schemas that people write by hand name types the way Python does.
SPELLINGS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
SPELLINGS |= {"list": "array", "tuple": "array"}


def only_has(schema: Schema, *keywords: str) -> bool:
    return _CONSTRAINTS.intersection(schema) <= set(keywords)


def referred(reference: Any, root: Schema) -> Any:
    """The part of `root` that a reference points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(part, list):
            part = part[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(part) else None
        else:
            part = part.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(part, dict) else None
    return part


def variants(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must match one: references, `anyOf` and lists of types are opened up."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_STEPS):
        one = waiting.pop()
        one = one if isinstance(one, dict) else {} if one is not False else {"not": {}}
        if only_has(one, "$ref") and (target := referred(one.get("$ref"), root)) is not None:
            waiting.append(target)
        elif only_has(one, "anyOf") and isinstance(one.get("anyOf"), list) and one["anyOf"]:
            waiting += one["anyOf"][:_MAX_STEPS]
        elif isinstance(one.get("type"), list) and one["type"]:
            waiting += [one | {"type": kind} for kind in one["type"][:_MAX_STEPS]]
        else:
            found.append(one)
        if not waiting:
            return found[::-1]
    return [{"allOf": [schema]}]


def own_types(schema: Schema) -> frozenset[str]:
    """The JSON types that the schema's own keywords allow, with integers as numbers."""
    kind = schema.get("type")
    named = {
        SPELLINGS.get(one, one.lower()) for one in (kind if isinstance(kind, list) else [kind]) if isinstance(one, str)
    }
    types = JSON_TYPES & {"number" if one == "integer" else one for one in named}
    if not types and (values := listed_values(schema)):
        types = frozenset(_TYPE_NAMES.get(each, "string") for each in set(map(type, values)))
    return types | {"null"} if types and schema.get("nullable") is True else types or JSON_TYPES


def is_null(schema: Schema) -> bool:
    return schema.get("type") == "null" and only_has(schema, "type", "minLength", "maxLength")


def string_choices(schema: Schema) -> list[str] | None:
    """The values of a schema that does nothing but list strings."""
    values = listed_values(schema)
    plain = schema.get("type", "string") == "string" and only_has(
        schema, "type", "const" if "const" in schema else "enum"
    )
    return values if plain and values and set(map(type, values)) == {str} else None


def length_range(schema: Schema) -> str | None:
    """A regular expression's count, for a string that is free but for its length."""
    if schema.get("type") != "string" or not only_has(schema, "type", "minLength", "maxLength"):
        return None
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    limit = _MAX_COUNTED if most is None else most
    if not (type(least) is type(limit) is int and 0 <= least <= limit <= _MAX_COUNTED):
        return None
    return f"{{{least},{'' if most is None else most}}}"


def is_bare_text(schema: Any, root: Schema) -> bool:
    """Whether text without quotes says all there is to say: the value is a simple string, or else null."""
    others = [one for one in variants(schema, root) if not is_null(one)]
    return bool(others) and all(length_range(one) or string_choices(one) for one in others)


def members(schema: Schema, keyword: str) -> dict[str, Any]:
    listed = schema.get(keyword)
    return listed if isinstance(listed, dict) else {}


def properties(schema: Schema) -> dict[str, Any]:
    return members(schema, "properties")


def subschemas(schema: Schema) -> list[Any]:
    found = [one for keyword in BY_NAME for one in members(schema, keyword).values()]
    for keyword in IN_PLACE:
        if (inner := schema.get(keyword)) is not None:
            found += inner if isinstance(inner, list) else [inner]
    return found


def is_record(schema: Schema) -> bool:
    """Whether the schema is an object that its listed properties describe in full."""
    required, extra = schema.get("required", []), schema.get("additionalProperties")
    return (
        schema.get("type") == "object"
        and only_has(schema, "type", "properties", "required", "additionalProperties")
        and (extra is False or (extra is None and bool(properties(schema))))
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties(schema) for name in required)
        and all(isinstance(one, dict) for one in properties(schema).values())
    )


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with the definitions that it may refer to and the options that it was given."""
    shared = ("x-guidance", *(DEFINITIONS if '"$ref"' in json.dumps(schema) else ()))
    return schema | {name: root[name] for name in shared if name in root}


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None
