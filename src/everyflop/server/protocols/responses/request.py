"""A request's fields."""

from typing import Any, Literal

from msgspec import Struct

from everyflop.server.protocols.sampling_fields import ResponseFormat, SamplingFields


class Tool(Struct, omit_defaults=True):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    # Of a custom tool, of a namespace, and of a tool search.
    format: dict[str, Any] | None = None
    tools: list["Tool"] | None = None
    execution: str | None = None


class TextFormat(ResponseFormat, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextConfig(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class InputItem(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    summary: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[dict[str, Any]] | None = None
    tools: Any = None
    # Of a configuration update.
    reasoning: ReasoningConfig | None = None
    text: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not (self.role or self.content) else "message")


class ToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    # Of allowed_tools.
    mode: Literal["auto", "required"] | None = None
    tools: list["ToolChoice"] | None = None


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include_reasoning: bool | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_response_messages: bool | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    background: bool | None = None
    # These are only repeated in the answer.
    metadata: dict[str, str] | None = None
    max_tool_calls: int | None = None
    service_tier: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    # Codex names itself here.
    client_metadata: dict[str, Any] | None = None
    # Listed so that a value is refused, not ignored.
    conversation: Any = None
    prompt: Any = None
    previous_input_messages: Any = None

    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []
