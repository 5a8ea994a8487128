"""The tools of one request."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from everyflop.core.errors import RequestError
from everyflop.frontend.argument_schemas import own_types

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tools:
    """`definitions` have the shape of OpenAI's chat API. With `only`, that tool is called exactly once.

    `strict_level` is vLLM's: `function` holds every call to its format, and `parameter` takes every tool for strict.
    """

    definitions: list[dict[str, Any]] = field(default_factory=list)
    mode: Literal["auto", "none", "required"] = "auto"
    only: str | None = None
    parallel: bool = True
    strict_level: str = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        if len(self.definitions) > MAX_TOOLS:
            raise RequestError(f"There are {len(self.definitions):,} tools; the limit is {MAX_TOOLS}.", "tools")
        for index, tool in enumerate(self.definitions):
            _check_definition(tool, f"tools[{index}]")
        if len(self.schemas) < len(self.definitions):
            raise RequestError("Two tools have the same name.", "tools")
        if self.mode == "required" and not self.definitions:
            raise RequestError("tool_choice demands a call, but there are no tools.", "tool_choice")
        if self.only is not None and self.only not in self.schemas:
            raise RequestError(f"tool_choice names {self.only!r:.80}, which is not among the tools.", "tool_choice")

    @property
    def callable(self) -> bool:
        return bool(self.offered) and self.mode != "none"

    @property
    def offered(self) -> list[dict[str, Any]]:
        """What the model may call."""
        return self.definitions

    @property
    def holds_free_calls(self) -> bool:
        """The model chooses whether to call, and a grammar holds it once it does."""
        return self.callable and self.mode == "auto" and (bool(self.strict) or self.strict_level != "auto")

    @cached_property
    def strict(self) -> set[str]:
        functions = (tool["function"] for tool in self.offered)
        return {one["name"] for one in functions if one.get("strict") is True or self.strict_level == "parameter"}

    @cached_property
    def schemas(self) -> dict[str, dict[str, Any]]:
        """Each tool's name, with the schema of its arguments."""
        functions = (tool["function"] for tool in self.offered)
        nothing = {"additionalProperties": False}
        return {one["name"]: {**(one.get("parameters") or nothing), "type": "object"} for one in functions}


def function_definition(name: Any, description: Any, parameters: Any, strict: bool | None = None) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def _check_definition(tool: dict[str, Any], place: str) -> None:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise RequestError(f"{place} must be a function; there are no built-in tools.", place)
    if not isinstance(function.get("name"), str) or not _NAME.fullmatch(function["name"]):
        raise RequestError(f"The name of {place} must be 1 to 128 letters, digits or any of _ . : / -", place)
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or "object" not in own_types(parameters):
        raise RequestError(f"The parameters of {place} must be the JSON schema of an object.", place)
