"""The API's kinds of tool, each shown to the model as a plain function, and the way back from the model's call."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec

from everyflop.core.errors import RequestError
from everyflop.frontend.tools import MAX_TOOLS, Tools
from everyflop.server.protocols.late_tools import Definition, Toolbox, checked_definition, name_of
from everyflop.server.protocols.responses.request import ResponsesRequest, Tool, ToolChoice

log = logging.getLogger("everyflop.server")

SEARCH = "tool_search"
MAX_KNOWN_TOOLS = 10_000
# OpenAI's servers run these. Their types may end in a date.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "programmatic_tool", SEARCH)
# Prompts call the members of this one by their bare names.
_DEFAULT_NAMESPACE = "functions"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


class ClientTools:
    def __init__(self, declared: list[dict[str, Any]]) -> None:
        self._toolbox = Toolbox()
        self._callees: dict[str, Callee] = {}
        self._has_search = False
        self.declare(declared, "tools")

    def declare(self, given: Any, place: str) -> None:
        """For tools that the prompt starts with. Without the client's search, nothing could load a deferred one."""
        tools, seen = _typed(given, place), set()
        self._has_search |= any(map(_is_own_search, tools))
        for definition, deferred in self._functions(tools, place):
            if (name := name_of(definition)) in seen:
                raise RequestError(f"Two tools have the name {name}.", place)
            seen.add(name)
            self._toolbox.declare(definition, deferred and self._has_search)

    def load(self, given: Any, place: str) -> str:
        """For tools that arrive later. Returns what to tell the model."""
        return self._toolbox.load(definition for definition, _ in self._functions(_typed(given, place), place))

    def chosen(self, body: ResponsesRequest) -> Tools:
        choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
        if isinstance(choice, str):
            return self._toolbox.tools(choice, None, parallel)
        if choice.type != "allowed_tools":
            return self._toolbox.tools("required", self._named(choice), parallel)
        if len(choice.tools or ()) > MAX_TOOLS:
            raise RequestError(f"tool_choice may allow at most {MAX_TOOLS} tools.", "tool_choice")
        allowed = [one for one in choice.tools or () if one.type == SEARCH or not one.type.startswith(_HOSTED)]
        self._toolbox.keep_only([name for one in allowed for name in self._allowed(one)])
        return self._toolbox.tools(choice.mode or "auto", None, parallel)

    def callee(self, name: str) -> Callee:
        """A model may leave out the namespace. A name that is no tool's goes to the client, which says so."""
        matches = self._matches(name)
        return self._callees[matches[0]] if len(matches) == 1 else Callee("function", name)

    def _matches(self, name: str) -> list[str]:
        return [name] if name in self._callees else [flat for flat, one in self._callees.items() if one.name == name]

    def _allowed(self, choice: ToolChoice) -> list[str]:
        if choice.type == "namespace":
            return [flat for flat, one in self._callees.items() if one.namespace == choice.name]
        return [self._named(choice)]

    def _named(self, choice: ToolChoice) -> str:
        if choice.type not in ("function", "custom", SEARCH):
            raise RequestError(f"tool_choice is of type {choice.type!r:.40}, which is not supported.", "tool_choice")
        name = SEARCH if choice.type == SEARCH else flat_name(choice.namespace, choice.name or "")
        if len(matches := self._matches(name)) != 1:
            fault = f"could be any of {', '.join(matches[:5])}" if matches else "is not among the tools"
            raise RequestError(f"tool_choice names {name!r:.80}, which {fault}.", "tool_choice")
        return matches[0]

    def _functions(
        self, tools: list[Tool], place: str, namespace: Tool | None = None
    ) -> Iterator[tuple[Definition, bool]]:
        """Each with whether it is deferred."""
        for index, tool in enumerate(tools):
            field = f"{place}[{index}]"
            if tool.type == "namespace" and namespace is None:
                yield from self._functions(tool.tools or [], f"{field}.tools", tool)
            elif tool.type in ("function", "custom") or _is_own_search(tool):
                callee = Callee(tool.type, SEARCH if tool.type == SEARCH else tool.name or "")
                description, parameters = _as_function(tool)
                if namespace is not None:
                    callee = callee._replace(namespace=namespace.name)
                    if namespace.description and index == 0:
                        description += f"\n\nAbout all the tools in {namespace.name}: {namespace.description}"
                name = callee.name and flat_name(callee.namespace, callee.name)
                self._callees[name] = callee
                if len(self._callees) > MAX_KNOWN_TOOLS:
                    raise RequestError(f"There are over {MAX_KNOWN_TOOLS:,} tools, deferred ones included.", field)
                deferred = tool.defer_loading or (namespace and namespace.defer_loading)
                yield checked_definition(name, description.strip(), parameters, tool.strict, field), bool(deferred)
            elif hosted := next(filter(tool.type.startswith, _HOSTED), None):
                _report_once(hosted)
            else:
                message = f"{field} is of type {tool.type!r:.40}, which is not supported. Declare it as a function."
                raise RequestError(message, field)


def _typed(tools: Any, place: str) -> list[Tool]:
    try:
        return msgspec.convert(tools, list[Tool])
    except msgspec.ValidationError as error:
        raise RequestError(f"{place} is not valid. {error!s:.200}.", place) from error


def _is_own_search(tool: Tool) -> bool:
    return tool.type == SEARCH and tool.execution == "client"


def _as_function(tool: Tool) -> tuple[str, dict[str, Any] | None]:
    """The description, and the schema of the arguments."""
    description = tool.description or ""
    if tool.type == "function":
        return description, tool.parameters
    if tool.type == SEARCH:
        return description or "Find and load more tools.", tool.parameters or _one_string("query")
    # Its description may well say that the input is not JSON.
    description += "\n\nPass the whole raw text as the string argument `input`."
    if tool.format and tool.format.get("type") == "grammar":
        description += f" It must follow this {tool.format.get('syntax')} grammar:\n{tool.format.get('definition')}"
    return description, _one_string("input")


def _one_string(name: str) -> dict[str, Any]:
    properties = {name: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}


@cache
def _report_once(kind: str) -> None:
    log.warning("Requests offer the hosted tool %s, which this server cannot run. The model does not see it.", kind)
