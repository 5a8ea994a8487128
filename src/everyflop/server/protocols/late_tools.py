"""Tools that arrive in the middle of a conversation.

A template lists tools at the start of the prompt, so one more there would cost the whole prefix cache. A late tool is
described where it arrives instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from everyflop.core.errors import RequestError
from everyflop.frontend.templates.call_text import as_json
from everyflop.frontend.tools import Tools, function_definition

Definition = dict[str, Any]


@dataclass(frozen=True)
class ListedTools(Tools):
    """The prompt starts with `definitions`, and the model may call what is `loaded`."""

    loaded: list[Definition] = field(default_factory=list)

    def __post_init__(self) -> None:
        Tools(self.definitions)
        Tools(self.loaded, self.mode, self.only)

    @property
    def offered(self) -> list[Definition]:
        return self.loaded


class Toolbox:
    def __init__(self) -> None:
        self.known: dict[str, Definition] = {}
        self._listed: dict[str, Definition] = {}
        self._offered: dict[str, Definition] = {}
        self._described: dict[str, Definition] = {}

    def declare(self, definition: Definition, deferred: bool) -> None:
        """A deferred tool is hidden until it is loaded."""
        name = name_of(definition)
        self.known[name] = definition
        if not deferred:
            self._listed[name] = self._offered[name] = self._described[name] = definition

    def load(self, definitions: Iterable[Definition]) -> str:
        """What to tell the model. No schema is given twice."""
        lines = []
        for definition in definitions:
            name = name_of(definition)
            described = self._described.get(name)
            is_new = described is not definition and described != definition
            lines.append(as_json(definition["function"]) if is_new else name)
            self.known[name] = self._offered[name] = self._described[name] = definition
        return "\n".join(["You can now call these tools:", *lines]) if lines else "No tools were found."

    def remove(self, name: str) -> str:
        self._offered.pop(name, None)
        return f"You can no longer call the tool {name}."

    def keep_only(self, names: list[str]) -> None:
        self._listed = self._offered = {name: self.known[name] for name in names}

    def tools(self, mode: Any, only: str | None, parallel: bool) -> Tools:
        if only is not None and only in self.known and only not in self._described:
            self.declare(self.known[only], deferred=False)
        offered = list(self._offered.values())
        # Only a template that lists tools explains how to call them.
        return ListedTools(list(self._listed.values()) or offered, mode, only, parallel, offered)


def checked_definition(name: Any, description: Any, parameters: Any, strict: bool | None, place: str) -> Definition:
    """An error names `place`, where the client put the tool."""
    definition = function_definition(name, description, parameters, strict)
    try:
        Tools([definition])
    except RequestError as error:
        raise RequestError(str(error).replace("tools[0]", place), place) from error
    return definition


def name_of(definition: Definition) -> str:
    return definition["function"]["name"]
