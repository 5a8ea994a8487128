"""`oneOf`, `minProperties` and `maxProperties`, which no mask follows as they are, as choices that one can follow.

Each rewrite may allow less than the schema does, and never more. It returns False, and changes nothing, if it cannot.
"""

import json
import math
from itertools import combinations
from typing import Any

from everyflop.frontend import argument_schemas as schemas
from everyflop.frontend.argument_schemas import Schema

_MAX_STEPS, _MAX_DEPTH, _MAX_CHOICES = 100_000, 6, 128


def _required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


class Choices:
    """Of one whole schema, `root`. The work on all of them has one limit."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0

    def keep_apart(self, schema: Schema) -> bool:
        """Leave out of each of `oneOf` a key that another requires, wherever a value could match both."""
        choices = schema["oneOf"]
        shared = {"type": schema["type"]} if "type" in schema else {}
        opened = [[shared | one for one in self._variants(choice)] for choice in choices]
        banned: list[list[str]] = [[] for _ in choices]
        for first, second in combinations(range(len(choices)), 2):
            if self._steps > _MAX_STEPS:
                return False
            if self._all_differ(opened[first], opened[second], 0):
                continue
            for own, other in ((first, second), (second, first)):
                key = self._key_of_other(opened[own], opened[other], schema)
                if key is None:
                    return False
                banned[own].append(key)
        schema["oneOf"] = [
            {"allOf": [choice, {"type": "object", "properties": dict.fromkeys(keys, False)}]} if keys else choice
            for choice, keys in zip(choices, banned, strict=True)
        ]
        return True

    def _key_of_other(self, own: list[Schema], other: list[Schema], parent: Schema) -> str | None:
        if len(own) != 1 or len(other) != 1 or "object" not in schemas.own_types(own[0]):
            return None
        needed = {*_required(own[0]), *_required(parent)}
        return next((name for name in _required(other[0]) if name not in needed), None)

    def _variants(self, schema: Any) -> list[Schema]:
        """They allow at least what `schema` does."""
        found = []
        for one in schemas.variants(schema, self._root):
            parts = [one, *(one["allOf"] if isinstance(one.get("allOf"), list) else ())]
            parts += [schemas.referred(part.get("$ref"), self._root) for part in parts if isinstance(part, dict)]
            merged: Schema = {}
            # Any one of the parts that it must match will do.
            for part in filter(lambda part: isinstance(part, dict), parts):
                merged = part if "type" in part or not merged else merged
            found.append(merged)
        return found

    def _all_differ(self, first: list[Schema], second: list[Schema], depth: int) -> bool:
        return all(self._differ(one, other, depth) for one in first for other in second)

    def _differ(self, one: Schema, other: Schema, depth: int) -> bool:
        """Whether it is certain that no value matches both."""
        self._steps += 1
        types = schemas.own_types(one) & schemas.own_types(other)
        if not types or {} in (one.get("not"), other.get("not")):
            return True
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            return False
        values, others = schemas.listed_values(one), schemas.listed_values(other)
        if values is not None and others is not None:
            self._steps += len(values) * len(others) // 16
            return self._steps <= _MAX_STEPS and not any(value in others for value in values)
        if types == {"object"}:
            return any(self._member_differs(one, other, name, depth) for name in _required(one) + _required(other))
        limits = {
            "number": ("minimum", "maximum"),
            "string": ("minLength", "maxLength"),
            "array": ("minItems", "maxItems"),
        }
        return all(kind in limits and _ranges_differ(one, other, *limits[kind]) for kind in types)

    def _member_differs(self, one: Schema, other: Schema, name: str, depth: int) -> bool:
        def member(schema: Schema) -> list[Schema]:
            unlisted = {} if schema.get("patternProperties") else schema.get("additionalProperties", {})
            return self._variants(schemas.properties(schema).get(name, unlisted))

        return self._all_differ(member(one), member(other), depth + 1)


def _ranges_differ(one: Schema, other: Schema, least: str, most: str) -> bool:
    def lies_below(low: Schema, high: Schema) -> bool:
        tops = [(low.get(most), False), (low.get("exclusiveMaximum") if most == "maximum" else None, True)]
        bottoms = [(high.get(least), False), (high.get("exclusiveMinimum") if most == "maximum" else None, True)]
        return any(
            top < bottom or (top == bottom and (top_is_open or bottom_is_open))
            for top, top_is_open in tops
            for bottom, bottom_is_open in bottoms
            if top is not None and bottom is not None and {type(top), type(bottom)} <= {int, float}
        )

    return lies_below(one, other) or lies_below(other, one)


def count_properties(schema: Schema, characters: int) -> bool:
    """Spell out which optional properties may come together, in at most `characters`. llguidance counts the others."""
    listed, required = schemas.properties(schema), _required(schema)
    optional = [name for name in listed if name not in required]
    least, most = schema.get("minProperties", 0), schema.get("maxProperties", math.inf)
    if not optional or type(least) is not int or not isinstance(most, int | float):
        return True
    fewest, greatest = max(0, least - len(set(required))), most - len(set(required))
    if fewest > min(greatest, len(optional)):
        schema["required"] = required + optional * (fewest <= greatest)
        return fewest <= greatest
    # Where the most cannot be passed, naming the fewest keys is enough.
    is_bounded = greatest < len(optional)
    sizes = range(fewest, int(greatest) + 1) if is_bounded else [fewest]
    count = sum(math.comb(len(optional), size) for size in sizes[:_MAX_CHOICES])
    if count > 1 and (count > _MAX_CHOICES or count * len(json.dumps(listed)) > characters):
        return False
    choices = [
        {"required": list(names), "properties": {name: not is_bounded or name in names for name in optional}}
        for size in sizes
        for names in combinations(optional, size)
    ]
    if most < math.inf:
        schema |= {"additionalProperties": False, "patternProperties": {}}
        schema["properties"] = listed | {name: True for name in required if name not in listed}
    schema.pop("minProperties", None)
    schema.pop("maxProperties", None)
    if is_bounded or fewest:
        schema["allOf"] = [*(schema["allOf"] if isinstance(schema.get("allOf"), list) else ()), {"anyOf": choices}]
    return True
