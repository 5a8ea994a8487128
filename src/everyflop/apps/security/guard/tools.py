"""Checks a finished tool call against the allow-list, its schema and the leak filter."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from everyflop.apps.security.guard.leaks import Blocked, check_text
from everyflop.apps.security.guard.policy import ToolPolicy
from everyflop.apps.security.guard.protected import Protected
from everyflop.apps.security.guard.refusal import malformed
from everyflop.apps.security.wire import Json

SCHEMA_CPU_SECONDS = 0.25


class ToolCheck:
    def __init__(self, policy: ToolPolicy, declared: Any, after_data: bool) -> None:
        self._policy = policy
        try:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in declared or ()}
        except (KeyError, TypeError) as error:
            raise malformed("tools must be a list of objects, each with a function that has a name.") from error
        if policy.check_schema and b'"patternProperties":' in msgspec.json.encode(list(schemas.values())):
            raise malformed("The guard cannot check a tool schema that uses patternProperties.")
        denied = policy.deny_after_data if after_data else ()
        self._schemas = {
            name: schema
            for name, schema in schemas.items()
            if (policy.allow is None or name in policy.allow) and name not in denied
        }

    def check(self, calls: list[Json], protected: Protected) -> None:
        values: list[str] = []
        for call in calls:
            name, text = call["function"]["name"], call["function"]["arguments"]
            if name not in self._schemas:
                raise Blocked("tool_not_allowed")
            check_text(protected, text)
            try:
                arguments = json.loads(text or "{}", object_pairs_hook=without_repeats)
            except ValueError as error:
                raise Blocked("tool_arguments") from error
            if self._policy.check_schema and not _conforms(arguments, self._schemas[name]):
                raise Blocked("tool_arguments")
            check_text(protected, json.dumps(arguments, ensure_ascii=False))
            values += _leaves(arguments)
        # Without the keys and escapes between them, pieces in separate arguments or calls join up.
        check_text(protected, " ".join(values))


def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """Parsers disagree on which of two equal keys wins, so the client might act on the one that was not checked."""
    if len(unique := dict(pairs)) != len(pairs):
        raise ValueError("A key is repeated.")
    return unique


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)


def _without_dialects(schema: Any) -> Any:
    """`$schema` would make jsonschema switch to its own validator, which has no deadline."""
    if isinstance(schema, dict):
        return {key: _without_dialects(value) for key, value in schema.items() if key != "$schema"}
    return [_without_dialects(item) for item in schema] if isinstance(schema, list) else schema


def _conforms(arguments: Any, schema: Json) -> bool:
    """The client wrote the schema, so it gets a deadline and an empty registry: no `$ref` is ever fetched."""
    deadline = time.thread_time() + SCHEMA_CPU_SECONDS

    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(*context: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError
            return keyword(*context)

        return check

    def pattern(_validator: Any, expression: str, instance: Any, _schema: Any) -> Iterator[ValidationError]:
        if isinstance(instance, str) and not regex.search(expression, instance, timeout=SCHEMA_CPU_SECONDS):
            yield ValidationError("The text does not match the pattern.")

    keywords = {**Draft202012Validator.VALIDATORS, "pattern": pattern}
    validator = validators.extend(Draft202012Validator, {name: timed(check) for name, check in keywords.items()})
    return validator(_without_dialects(schema), registry=Registry()).is_valid(arguments)
