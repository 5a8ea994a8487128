"""The answer: content blocks, streamed or whole."""

import json
from typing import Any

import msgspec

from everyflop.core.errors import ContextLengthError
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.choice import Choice, Update
from everyflop.frontend.formats import HARMONY
from everyflop.frontend.generation import Usage
from everyflop.frontend.parsers.pieces import Piece
from everyflop.server.errors import OVERFLOW, ApiError
from everyflop.server.exchange import CUT_SHORT, Exchange, new_id, typed_event
from everyflop.server.protocols.messages.request import CountTokensRequest, MessagesRequest, conversation_of
from everyflop.server.protocols.sampling_fields import ResponseFormat
from everyflop.server.served_model import ServedModel

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


def _output_format(body: CountTokensRequest) -> ResponseFormat | None:
    return (body.output_config and body.output_config.format) or body.output_format


def _conversation(model: ServedModel, body: CountTokensRequest) -> Conversation:
    """Anthropic's clients read structured output from the first block, unless they have asked for thinking."""
    conversation, config = conversation_of(body), model.config
    is_decided = config.reasoning_parser or "enable_thinking" in config.default_chat_template_kwargs
    # gpt-oss would only think less.
    if _output_format(body) and not is_decided and model.chat_format.tool_format is not HARMONY:
        conversation.template_variables.setdefault("enable_thinking", False)
    return conversation


def count_tokens(model: ServedModel, body: CountTokensRequest) -> dict[str, Any]:
    model.resolve_name(body.model)
    count = model.check_counted(len(model.encode_chat(_conversation(model, body))))
    return {"input_tokens": count, "context_management": {"original_input_tokens": count}}


class Messages(Exchange):
    body_type = MessagesRequest

    def __init__(self, model: ServedModel, body: MessagesRequest) -> None:
        super().__init__(model, body)
        budget = body.thinking.budget_tokens if body.thinking and body.thinking.is_on else None
        params = body.sampling_params(
            model, _output_format(body), body.max_tokens, stop=body.stop_sequences, thinking_token_budget=budget
        )
        try:
            self.job = model.chat_job(_conversation(model, body), params, body.prompt_options())
        except ContextLengthError as error:
            raise _too_long(error) from error
        self.id = f"msg_{body.request_id}" if body.request_id else new_id("msg_")
        self._open_kind: str | None = None
        self._index = -1
        # The pieces of the latest call's arguments.
        self._arguments: list[str] | None = None
        self._prompt_usage: dict[str, int] = {}
        self._ending: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}

    @classmethod
    def field_name(cls, field: str) -> str:
        return {"prompt": "messages", "stop": "stop_sequences", "structured_outputs": "output_config"}.get(field, field)

    def events(self, update: Update) -> bytes:
        events = b""
        if update.first:
            self._count_prompt(update.choice)
            events += typed_event("message_start", message=self._message([], output_tokens=0))
        for piece in update.pieces:
            if piece.kind == "call" or piece.kind not in (self._open_kind, "arguments"):
                events += self._close_block() + self._open_block(piece)
            if piece.kind != "call":
                kind, key = _DELTAS[piece.kind]
                events += typed_event("content_block_delta", index=self._index, delta={"type": kind, key: piece.text})
            if piece.kind == "arguments" and self._arguments is not None:
                self._arguments.append(piece.text)
        if update.last:
            self._end(update.choice)
        return events

    def closing_events(self, usage: Usage) -> bytes:
        events = b"" if self._open_kind else self._open_block(Piece("text", ""))
        totals = self._prompt_usage | {"output_tokens": usage.completion_tokens}
        events += self._close_block() + typed_event("message_delta", delta=self._ending, usage=totals)
        return events + typed_event("message_stop")

    def failure_events(self, error: ApiError) -> bytes:
        return typed_event("error", error=error.anthropic_body()["error"])

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        (update,) = updates
        blocks: list[dict[str, Any]] = []
        for piece in update.pieces or [Piece("text", "")]:
            if piece.kind == "arguments":
                blocks[-1] = _with_input(blocks[-1], piece.text, cut_short=update.choice.finish_reason in CUT_SHORT)
            else:
                content = {} if piece.kind == "call" else {_DELTAS[piece.kind][1]: piece.text}
                signature = {"signature": _signature()} if piece.kind == "reasoning" else {}
                blocks.append(self._empty_block(piece) | content | signature)
        self._arguments = [] if any(block["type"] == "tool_use" for block in blocks) else None
        self._count_prompt(update.choice)
        self._end(update.choice)
        return self._message(blocks, usage.completion_tokens)

    def _count_prompt(self, choice: Choice) -> None:
        """The three counts add up to the prompt's length."""
        length, page = len(self.job.prompts[0]), self.job.cached_page_size
        read = choice.start.cached_tokens if choice.start else 0
        written = max(0, length - length % page - read) if page else 0
        self._prompt_usage = {
            "input_tokens": length - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }

    def _message(self, content: list[dict[str, Any]], output_tokens: int) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        usage = self._prompt_usage | {"output_tokens": output_tokens}
        return {**head, "content": content, **self._ending, "usage": usage}

    def _empty_block(self, piece: Piece) -> dict[str, Any]:
        if piece.kind == "call":
            self._arguments = []
            return {"type": "tool_use", "id": self.new_call_id("toolu_"), "name": piece.text, "input": {}}
        if piece.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _open_block(self, piece: Piece) -> bytes:
        self._index, self._open_kind = self._index + 1, piece.kind
        return typed_event("content_block_start", index=self._index, content_block=self._empty_block(piece))

    def _close_block(self) -> bytes:
        events = typed_event("content_block_stop", index=self._index) if self._open_kind else b""
        if self._open_kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature()}
            return typed_event("content_block_delta", index=self._index, delta=delta) + events
        return events

    def _end(self, choice: Choice) -> None:
        if choice.finish_reason in CUT_SHORT:
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(choice.stop_reason, str) and not self._made_a_whole_call():
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        else:
            self._ending["stop_reason"] = "end_turn" if self._arguments is None else "tool_use"

    def _made_a_whole_call(self) -> bool:
        return self._arguments is not None and _as_object("".join(self._arguments) or "{}") is not None


def _too_long(error: ContextLengthError) -> ApiError:
    """Claude Code compacts on Anthropic's words, and drops as many tokens as the two numbers differ by."""
    tokens, limit = error.prompt_tokens, error.limit
    return ApiError(
        400,
        f"prompt is too long: {tokens} tokens > {min(limit, tokens - 1)} maximum. "
        f"The context holds {limit} tokens, answer included. Shorten the messages or raise --max-model-len.",
        "messages",
        OVERFLOW,
    )


def _signature() -> str:
    """It is never checked, but clients send back only the thinking that has one."""
    return new_id("")


def _as_object(arguments: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def _with_input(block: dict[str, Any], arguments: str, cut_short: bool) -> dict[str, Any]:
    """`input` must be an object. A call whose arguments are not one is shown as text, not run without them."""
    if (given := _as_object(arguments)) is not None:
        return block | {"input": given}
    text = f'{{"name": {json.dumps(block["name"])}, "arguments": {arguments}}}'
    return block if cut_short else {"type": "text", "text": text}
