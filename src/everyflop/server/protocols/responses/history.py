"""From input items to a conversation."""

from collections.abc import Sequence
from typing import Any

from everyflop.core.errors import RequestError
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.images.parts import Content, content_with_images
from everyflop.frontend.templates.messages import OPERATOR_ROLES, Message, content_text, refuse_media
from everyflop.server.protocols.chat import effort_variables
from everyflop.server.protocols.responses.request import InputItem, ResponsesRequest
from everyflop.server.protocols.responses.tools import SEARCH, ClientTools, flat_name

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_UNFINISHED = ("in_progress", "incomplete")


class History:
    """The request's own items are the last of `items`. Those before them come from the store."""

    def __init__(self, body: ResponsesRequest, items: Sequence[InputItem]) -> None:
        if not (items or body.instructions):
            raise RequestError("input is required, and must hold at least one item.", "input")
        self.tools = ClientTools(body.tools or [])
        self._messages: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self._effort = body.reasoning.effort if body.reasoning else None
        self._has_begun = False
        own = body.items()
        for index, item in enumerate(items, len(own) - len(items)):
            self._add(item, f"input[{index}]" if index >= 0 else "previous_response_id")
        if not self._messages:
            raise RequestError("input holds no message.", "input")
        for message in self._messages:
            if message["role"] == "assistant":
                for key in ("content", "reasoning_content"):
                    message[key] = "\n".join(filter(None, message[key]))
        self.conversation = Conversation(
            messages=self._messages,
            tools=self.tools.chosen(body),
            continue_final_message=bool(own) and _is_continued(own[-1], f"input[{len(own) - 1}]"),
            template_variables=effort_variables(self._effort) | (body.chat_template_kwargs or {}),
        )

    def _add(self, item: InputItem, field: str) -> None:
        kind = item.kind
        self._has_begun |= not _is_setup(item)
        if is_the_models(item):
            self._add_to_turn(item, field)
        elif kind == "message":
            if not item.role:
                raise RequestError(f"{field} needs a role.", f"{field}.role")
            self._say(item.role, content_with_images(item.content, f"{field}.content"))
        elif kind == "agent_message":
            self._say("user", content_with_images(_in_clear(item.content), f"{field}.content"))
        elif kind == "tool_search_output":
            self._say("tool", self.tools.load(item.tools or [], f"{field}.tools"), tool_call_id=item.call_id)
        elif kind in _RESULTS:
            self._say("tool", content_with_images(item.output or "", f"{field}.output"), tool_call_id=item.call_id)
        elif kind == "additional_tools" and self._has_begun:
            self._say("developer", self.tools.load(item.tools, f"{field}.tools"))
        elif kind == "additional_tools":
            self.tools.declare(item.tools, f"{field}.tools")
        elif kind == "configuration_update" and not (item.text or item.tools):
            self._effort = (item.reasoning and item.reasoning.effort) or self._effort
        else:
            refuse_media(kind, field)
            raise RequestError(f"{field} is of type {kind!r:.40}, which is not supported.", field)

    def _say(self, role: str, content: Content, **fields: Any) -> None:
        self._messages.append({"role": role, "content": content, **fields})

    def _add_to_turn(self, item: InputItem, field: str) -> None:
        """The reasoning, text and calls of one turn arrive as separate items."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        turn = self._messages[-1]
        if item.kind == "message":
            turn["content"].append(content_text(item.content, f"{field}.content"))
        elif item.kind == "reasoning":
            parts = item.content or item.summary or []
            texts = parts if isinstance(parts, str) else [part.get("text") for part in parts]
            turn["reasoning_content"].append(content_text(texts, f"{field}.content"))
        else:
            if not (name := SEARCH if item.kind == "tool_search_call" else item.name):
                raise RequestError(f"{field} needs a name.", f"{field}.name")
            arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else item.arguments
            function = {"name": flat_name(item.namespace, name), "arguments": arguments}
            turn["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})


def cut_points(items: Sequence[InputItem]) -> list[int]:
    """Where a shortened history may start: never between a call and its result."""
    return [
        index
        for index, item in enumerate(items)
        if item.kind not in _RESULTS
        and not _is_setup(item)
        and not (index and is_the_models(item) and is_the_models(items[index - 1]))
    ]


def from_item(items: Sequence[InputItem], start: int) -> list[InputItem]:
    """The operator's messages and the tools stay."""
    return [item for index, item in enumerate(items) if index >= start or _is_setup(item)]


def _is_setup(item: InputItem) -> bool:
    is_operators = item.kind == "message" and item.role in OPERATOR_ROLES
    return is_operators or item.kind in ("additional_tools", "configuration_update")


def is_the_models(item: InputItem) -> bool:
    return item.kind in (*_CALLS, "reasoning") or (item.kind == "message" and item.role == "assistant")


def _is_continued(last: InputItem, field: str) -> bool:
    if last.kind == "reasoning" and last.status in _UNFINISHED:
        raise RequestError(f"{field} is unfinished reasoning. Only an unfinished message can be continued.", field)
    return last.kind == "message" and last.role == "assistant" and last.status in _UNFINISHED


def _in_clear(content: str | list[dict[str, Any]] | None) -> Any:
    """Codex labels what one agent tells another as encrypted, but only OpenAI's servers encrypt it."""
    if not isinstance(content, list):
        return content
    return [part.get("encrypted_content") if part.get("type") == "encrypted_content" else part for part in content]
