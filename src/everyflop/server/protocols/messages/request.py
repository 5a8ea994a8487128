"""A request's fields, and the conversation that they describe."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from everyflop.core.errors import RequestError
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.images.parts import Content, ImageSource, content_with_images, image_source
from everyflop.frontend.templates.messages import Message, refuse_media
from everyflop.server.protocols.late_tools import Definition, Toolbox, checked_definition, name_of
from everyflop.server.protocols.sampling_fields import ResponseFormat, SamplingFields

# A client puts this first in the system prompt, and it differs on each request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_HOSTED_SEARCH = "tool_search_tool_"


class ToolDefinition(Struct):
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    type: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ToolDefinition | None = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    source: Any = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class CountTokensRequest(SamplingFields, kw_only=True):
    messages: list[Turn]
    system: str | list[ContentBlock] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # Listed so that a value is refused, not ignored.
    mcp_servers: Any = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None


def conversation_of(body: CountTokensRequest) -> Conversation:
    body.refuse_unsupported("mcp_servers")
    toolbox = _declared_tools(body.tools or [])
    messages = _turn_messages("system", body.system or [], "system", toolbox)
    opening = len(messages)
    for index, turn in enumerate(body.messages):
        messages += _turn_messages(turn.role, turn.content, f"messages[{index}].content", toolbox)
    if len(messages) == opening:
        raise RequestError("messages must be a list of at least one message.", "messages")
    choice = body.tool_choice or ToolChoice("auto")
    mode = "required" if choice.type in ("any", "tool") else choice.type
    only = choice.name or "" if choice.type == "tool" else None
    return Conversation(
        messages=messages,
        tools=toolbox.tools(mode, only, parallel=not choice.disable_parallel_tool_use),
        continue_final_message=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
        template_variables=_thinking_variables(body) | (body.chat_template_kwargs or {}),
    )


def _thinking_variables(body: CountTokensRequest) -> dict[str, Any]:
    if body.thinking and not body.thinking.is_on:
        return {"enable_thinking": False}
    effort = body.output_config and body.output_config.effort
    return ({"enable_thinking": True} if body.thinking else {}) | ({"reasoning_effort": effort} if effort else {})


def _declared_tools(tools: list[ToolDefinition]) -> Toolbox:
    # Anthropic's own search cannot run here. The model needs none if it sees every tool.
    own = {index: tool for index, tool in enumerate(tools) if not (tool.type or "").startswith(_HOSTED_SEARCH)}
    can_defer = len(own) == len(tools) and not all(tool.defer_loading for tool in tools)
    toolbox = Toolbox()
    for index, tool in own.items():
        definition = _definition(tool, f"tools[{index}]")
        if name_of(definition) in toolbox.known:
            raise RequestError(f"Two tools have the name {tool.name}.", "tools")
        toolbox.declare(definition, deferred=can_defer and bool(tool.defer_loading))
    return toolbox


def _definition(tool: ToolDefinition, place: str) -> Definition:
    if tool.type not in (None, "custom"):
        message = f"{place}: the type {tool.type!r:.40} is not supported. Give each tool a name and an input_schema."
        raise RequestError(message, place)
    return checked_definition(tool.name, tool.description, tool.input_schema, tool.strict, place)


def _turn_messages(role: str, content: str | list[ContentBlock], place: str, toolbox: Toolbox) -> list[Message]:
    """A turn's tool results become messages of their own, ahead of its text."""
    results: list[Message] = []
    texts: list[str | ImageSource] = []
    thoughts, calls = [], []
    for index, block in enumerate([ContentBlock("text", content)] if isinstance(content, str) else content):
        field = f"{place}[{index}]"
        if block.type == "tool_result" and role == "user":
            result = _result(block.content or "", f"{field}.content", toolbox)
            if block.is_error:
                result = f"Error: {result}" if isinstance(result, str) else ["Error:", *result]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": result})
        elif role == "user" and (image := image_source({"type": block.type, "source": block.source}, field)):
            texts.append(image)
        elif block.type == "tool_use" and role == "assistant":
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type in ("thinking", "redacted_thinking") and role == "assistant":
            thoughts.append(block.thinking or "")
        elif block.type == "tool_reference" and role != "assistant":
            texts.append(_load([block.tool_name], toolbox))
        elif block.type in ("tool_addition", "tool_removal") and role == "system":
            texts.append(_change_tools(block, f"{field}.tool", toolbox))
        elif block.type != "text" or block.text is None:
            refuse_media(block.type, field)
            raise RequestError(f"{field}, of type {block.type!r:.40}, is not text that a {role} turn can hold.", field)
        elif not (role == "system" and block.text.startswith(_BILLING_HEADER)):
            texts.append(block.text)
    if (results or role == "system") and not any(texts):
        return results
    said = {"role": role, "content": _joined(texts), "reasoning_content": "".join(thoughts) or None}
    return [*results, said | {"tool_calls": calls}]


def _joined(parts: list[str | ImageSource]) -> Content:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _result(content: str | list[dict[str, Any]], field: str, toolbox: Toolbox) -> Content:
    if isinstance(content, str):
        return content
    references = [part for part in content if part.get("type") == "tool_reference"]
    # The places of the other parts stay the same, for errors.
    said = content_with_images(["" if part.get("type") == "tool_reference" else part for part in content], field)
    if not references:
        return said
    names = [part.get("tool_name") or part.get("name") for part in references]
    parts = [said.strip("\n")] if isinstance(said, str) else said
    return _joined([part for part in (*parts, _load(names, toolbox)) if part])


def _load(names: list[Any], toolbox: Toolbox) -> str:
    """A tool that has gone since, with its MCP server, must not end the session."""
    return toolbox.load(toolbox.known[name] for name in names if isinstance(name, str) and name in toolbox.known)


def _change_tools(block: ContentBlock, field: str, toolbox: Toolbox) -> str:
    change = block.tool or ToolChange("tool_reference")
    if change.definition and block.type == "tool_addition":
        return toolbox.load([_definition(change.definition, f"{field}.definition")])
    if change.name is None or change.name not in toolbox.known:
        raise RequestError(f"{field} names {change.name!r:.80}, which is not among the tools.", field)
    return _load([change.name], toolbox) if block.type == "tool_addition" else toolbox.remove(change.name)
