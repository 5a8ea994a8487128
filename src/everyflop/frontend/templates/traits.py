"""Learns what a template shows, by rendering small conversations and looking for their words in the prompt."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from everyflop.core.errors import RequestError
from everyflop.frontend.templates.messages import Message, Verbatim, reasoning_fields
from everyflop.frontend.tools import function_definition

Render = Callable[[list[Message], list[dict[str, Any]]], str]

_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}
_WORD = re.compile(r"probe[a-z]+[0-9]+x")
_STRING = {"type": "string"}
_TOOL = function_definition(
    "sample_tool", "A sample.", {"type": "object", "properties": {"sample_key": _STRING | {"description": "A key."}}}
)


def _conversation(layout: str, encode: Callable[[dict[str, str]], Any] = dict) -> list[Message]:
    """One message a letter: System, Developer, User, Assistant or Result; a Call, one after Text, or a Pair of calls.

    A small letter is a message without content.
    """
    messages: list[Message] = []
    unanswered: list[Message] = []
    for index, letter in enumerate(layout):
        message: Message = {"role": _ROLES.get(letter.upper(), "assistant")}
        message["content"] = "" if letter in "CP" or letter.islower() else f"probetext{index}x"
        if letter in "CTP":
            numbers = [f"{index:02}{number}" for number in range(1 + (letter == "P"))]
            message["tool_calls"] = [_call(number, encode({"key": f"probevalue{number}x"})) for number in numbers]
            unanswered = message["tool_calls"].copy()
        elif letter == "R":
            message["role"] = "tool"
            if unanswered:
                message |= {"tool_call_id": unanswered.pop(0)["id"], "name": "sample_tool"}
        messages.append(message)
    return messages


def _call(number: str, arguments: Any) -> Message:
    return {"id": f"callid{number}", "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}


def _as_json(arguments: dict[str, str]) -> str:
    return Verbatim(f'{{"key": "{arguments["key"]}"}}')


class Traits:
    """Each trait is tried when it is first needed. A template may act otherwise once it is given tools."""

    def __init__(self, render: Render, source: str, with_tools: bool) -> None:
        self._render, self._source = render, source
        self._tools = [_TOOL] if with_tools else []
        self._roles: dict[str, bool] = {}

    def prompt(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, self._tools if tools is None else tools)
        except RequestError:
            return ""

    def _in_order(self, messages: list[Message]) -> bool:
        prompt = self.prompt(messages)
        return bool(prompt) and _WORD.findall(prompt) == _WORD.findall(str(messages))

    def _shows(self, *layouts: str) -> bool:
        encode = _as_json if any(set(one) & set("CTP") for one in layouts) and self.text_arguments else dict
        return all(self._in_order(_conversation(layout, encode)) for layout in layouts)

    def _tells_apart(self, layout: str, other: str) -> bool:
        return self._shows(layout) and self.prompt(_conversation(layout)) != self.prompt(_conversation(other))

    def _only_adds(self, layout: str) -> bool:
        messages = _conversation(layout, _as_json if self.text_arguments else dict)
        messages[1] |= reasoning_fields("A thought.")
        before = self.prompt(messages[:-1]).partition(messages[-2]["content"])[0]
        return self.prompt(messages).startswith(before)

    def names(self, role: str) -> bool:
        return f'"{role}"' in self._source or f"'{role}'" in self._source

    def shows_role(self, role: str) -> bool:
        """For a role beyond the usual ones. All that the template does not name fare alike."""
        role = role if len(role) < 64 and self.names(role) else "critic"
        if role not in self._roles:
            conversations = [_conversation(layout) for layout in ("UAU", "UUU", "UUA", "UAUA")]
            for messages, index in zip(conversations, (2, 1, 1, 2), strict=True):
                messages[index]["role"] = role
            self._roles[role] = all(map(self._in_order, conversations))
        return self._roles[role]

    @cached_property
    def one_message(self) -> bool:
        """The template shows a question, and no history."""
        return self._shows("U") and not self._shows("UAU")

    @cached_property
    def system(self) -> bool:
        """A system message stays at the start, however the conversation goes on."""
        return self._shows("SU", "SUAU", "SUA")

    @cached_property
    def two_systems(self) -> bool:
        return self.system and self._tells_apart("SSU", "SUU")

    @cached_property
    def late_system(self) -> bool:
        """A later one is shown where it stands, and changes nothing before it."""
        shown = self.system and self._shows("SUSASU", "UAUS", *["UCRSAU"] * self.calls)
        return shown and all(map(self._only_adds, ["UAUS", *["UCRS"] * self.calls]))

    @cached_property
    def developer(self) -> bool:
        later = ["SDU"] * self.two_systems + ["UDADU"] * self.late_system
        return self.names("developer") and self._shows("DU", *later)

    @cached_property
    def users_twice(self) -> bool:
        return self._shows("UU", "UAUU")

    @cached_property
    def assistants_twice(self) -> bool:
        return self._shows("UAAU")

    @cached_property
    def assistant_first(self) -> bool:
        shown = self._tells_apart("AU", "UU") and (not self.system or self._tells_apart("SAU", "SUU"))
        return shown and (not self.calls or self._shows("CRAU"))

    @cached_property
    def no_user(self) -> bool:
        """Even the tools are shown, which some templates attach to a user message."""
        layouts = ["S", *["SA", "A"] * self.assistant_first]
        listed = not self._tools or all("sample_tool" in self.prompt(_conversation(one)) for one in layouts)
        return listed and self._shows(*layouts)

    @cached_property
    def empty_content(self) -> bool:
        return self._shows("uAU", "UaU")

    @cached_property
    def text_arguments(self) -> bool:
        """The template prints arguments as they are, so it needs their JSON."""
        failed = "probevalue" not in (prompt := self.prompt(_conversation("UC"))) or "{'key': " in prompt
        return failed and '{"key": "probevalue' in self.prompt(_conversation("UC", _as_json))

    @cached_property
    def broken_arguments(self) -> bool:
        """The template writes arguments as JSON, and takes any text in their place."""
        cut = _conversation("UC", lambda arguments: Verbatim(_as_json(arguments)[:-2]))
        is_json = self.text_arguments or '{"key": "probevalue' in self.prompt(_conversation("UC"))
        return is_json and '{"key": "probevalue' in self.prompt(cut)

    @cached_property
    def calls(self) -> bool:
        return self._shows("UC", "UCR", "UCRCRAU") and (self.text_before_calls or self.call_lead is not None)

    @cached_property
    def parallel_calls(self) -> bool:
        return self._shows("UPRR")

    @cached_property
    def text_before_calls(self) -> bool:
        return self._shows("UTR", "UTRAU")

    @cached_property
    def call_lead(self) -> str | None:
        """What stands between the place of an answer's text and the name of its first call."""
        said = self.prompt(_conversation("UA"))
        called = self.prompt(_conversation("UC", _as_json if self.text_arguments else dict))
        before = said.partition("probetext1x")[0]
        lead, name, _ = called.removeprefix(before).partition("sample_tool")
        return lead if name and called.startswith(before) else None

    @cached_property
    def results(self) -> bool:
        """Results are shown after calls that were written as text."""
        return self._shows("UAR", "UARRARAU", "UARU")

    @cached_property
    def lone_results(self) -> bool:
        return self._shows("UR", "URU", "UARU", "UARA", "UCRRA", "UCRUAR")

    @cached_property
    def user_after_result(self) -> bool:
        return self._shows("UCRU", "UCRUAU") if self.calls else self.results

    @cached_property
    def unanswered_calls(self) -> bool:
        return self._shows("UCU", "UCUAU")

    @cached_property
    def tools(self) -> bool:
        layouts = ("U", "UAU", *["SU"] * self.system, *["SSU"] * self.two_systems)
        return all("sample_tool" in self.prompt(_conversation(layout)) for layout in layouts)

    @cached_property
    def tools_in_system(self) -> bool:
        """Phi-4-mini reads them, as JSON, from a field of the system message."""
        system, user = _conversation("SU")
        return "sample_tool" in self.prompt([system | {"tools": '[{"name": "sample_tool"}]'}, user], [])

    @cached_property
    def whole_schemas(self) -> bool:
        """The template prints any schema as JSON, and picks nothing out."""
        inner = {"properties": {"probekey0x": {"oneOf": [{"const": "probevalue0x"}]}}}
        schema = {"type": "object", "anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": inner}}
        return self.keyword_names and "probevalue0x" in self.listing({"name": "f", "parameters": schema})

    @cached_property
    def keyword_names(self) -> bool:
        """A parameter is shown although it has the name of one of JSON Schema's keywords."""
        schema = {"type": "object", "properties": {"description": _STRING | {"description": "probetext0x"}}}
        return "probetext0x" in self.listing({"name": "f", "description": "", "parameters": schema})

    def listing(self, function: dict[str, Any]) -> str:
        """The shortest prompt with this tool."""
        return self.prompt(_conversation("U"), [{"type": "function", "function": function}])
