"""The tools of one request, and how a model is told about them."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from everyflop.core.errors import RequestError
from everyflop.text.chat_template import Message, plain_messages
from everyflop.text.formats import MISTRAL, ToolFormat

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_INSTRUCTIONS = """You can call these tools, each given with the JSON schema of its arguments:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>"""


@dataclass(frozen=True)
class Tools:
    """`definitions` have the shape of OpenAI's chat API. With `only`, that tool is called exactly once."""

    definitions: list[dict[str, Any]] = field(default_factory=list)
    mode: Literal["auto", "none", "required"] = "auto"
    only: str | None = None
    parallel: bool = True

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
        return bool(self.definitions) and self.mode != "none"

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        """Each tool's name, with the schema of its arguments."""
        functions = (tool["function"] for tool in self.definitions)
        nothing = {"additionalProperties": False}
        return {one["name"]: {"type": "object", **(one.get("parameters") or nothing)} for one in functions}


def function_definition(name: Any, description: Any, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function}


def _check_definition(tool: dict[str, Any], place: str) -> None:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise RequestError(f"{place} must be a function; there are no built-in tools.", place)
    if not isinstance(function.get("name"), str) or not _NAME.fullmatch(function["name"]):
        raise RequestError(f"The name of {place} must be 1 to 128 letters, digits or any of _ . : -", place)
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of {place} must be the JSON schema of an object.", place)


def fit_to_template(messages: list[Message], tools: Tools, template: str, tool_format: ToolFormat) -> list[Message]:
    """Rewrite tools, calls and results where the template would drop or refuse them."""
    if not tools.definitions and not any(one.get("tool_calls") or one.get("role") == "tool" for one in messages):
        return messages
    messages = plain_messages(messages)
    if tool_format is MISTRAL:
        messages = [_with_mistral_ids(message) for message in messages]
    if "tool_calls" not in template:
        messages = _calls_as_text(messages)
    if tools.callable and not re.search(r"\btools\b", template):
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.definitions)
        system = [messages.pop(0)["content"]] if messages[0]["role"] in ("system", "developer") else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(tools=listing)])})
    return messages


def _calls_as_text(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            earlier = rewritten.pop()["content"] + "\n" if after_result else ""
            content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
            rewritten.append({"role": "user", "content": content})
        else:
            calls = [_call_text(call["function"]) for call in message.get("tool_calls", ())]
            rewritten.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        after_result = message["role"] == "tool"
    return rewritten


def _call_text(function: dict[str, Any]) -> str:
    call = json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _with_mistral_ids(message: Message) -> Message:
    """Mistral's templates refuse an id that is not nine letters or digits."""

    def short(id_: Any) -> str:
        return id_ if _MISTRAL_ID.fullmatch(str(id_)) else hashlib.sha256(str(id_).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message
