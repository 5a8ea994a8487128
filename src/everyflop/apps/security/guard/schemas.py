"""Checks a call's arguments against the schema that the client declared."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from everyflop.apps.security.wire import Json

SCHEMA_CPU_SECONDS = 0.25


def _as_2020_12(schema: Any) -> Any:
    """`$schema` would make jsonschema switch to its own validator, which has no deadline."""
    if not isinstance(schema, dict):
        return [_as_2020_12(item) for item in schema] if isinstance(schema, list) else schema
    converted = {key: _as_2020_12(value) for key, value in schema.items() if key != "$schema"}
    # Draft 7, which zod writes, has a tuple's items as a list.
    if isinstance(converted.get("items"), list):
        converted["prefixItems"], converted["items"] = converted["items"], converted.get("additionalItems", True)
    return converted


def _matches(expression: str, text: str) -> bool:
    return bool(regex.search(expression, text, timeout=SCHEMA_CPU_SECONDS))


def _pattern(_validator: Any, expression: str, instance: Any, _schema: Json) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matches(expression, instance):
        yield ValidationError("The text does not match the pattern.")


def _pattern_properties(validator: Any, patterns: Json, instance: Any, _schema: Json) -> Iterator[ValidationError]:
    for name in instance if isinstance(instance, dict) else ():
        for expression, schema in patterns.items():
            if _matches(expression, name):
                yield from validator.descend(instance[name], schema)


def _additional_properties(validator: Any, others: Any, instance: Any, schema: Json) -> Iterator[ValidationError]:
    for name in instance.keys() - schema.get("properties", {}).keys() if isinstance(instance, dict) else ():
        if not any(_matches(expression, name) for expression in schema.get("patternProperties", ())):
            yield from validator.descend(instance[name], others)


# jsonschema's own use `re`, which cannot be interrupted. Its unevaluatedProperties does too, and is left out.
_KEYWORDS = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": lambda *_: (),
}


def conforms(arguments: Any, schema: Json) -> bool:
    """The client wrote the schema, so it gets a deadline and an empty registry: no `$ref` is ever fetched."""
    full_collections = gc.get_stats()[-1]["collections"]
    try:
        return _conforms_in_time(arguments, schema)
    except TimeoutError:
        # In a large process one full collection takes longer than the deadline, and is not the schema's fault.
        if gc.get_stats()[-1]["collections"] == full_collections:
            raise
    return _conforms_in_time(arguments, schema)


def _conforms_in_time(arguments: Any, schema: Json) -> bool:
    deadline = time.thread_time() + SCHEMA_CPU_SECONDS

    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(*context: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError
            return keyword(*context)

        return check

    validator = validators.extend(Draft202012Validator, {name: timed(check) for name, check in _KEYWORDS.items()})
    return validator(_as_2020_12(schema), registry=Registry()).is_valid(arguments)
