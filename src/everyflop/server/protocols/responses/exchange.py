"""One response, from its request to its last event. It knows nothing of the store."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.choice import Update
from everyflop.frontend.formats import HARMONY
from everyflop.frontend.generation import Usage
from everyflop.server.errors import ApiError
from everyflop.server.exchange import CUT_SHORT, Exchange
from everyflop.server.protocols.openai_common import openai_wording
from everyflop.server.protocols.responses.harmony_messages import harmony_messages
from everyflop.server.protocols.responses.history import History, cut_points, from_item
from everyflop.server.protocols.responses.output import Events, Output
from everyflop.server.protocols.responses.request import InputItem, ResponsesRequest
from everyflop.server.protocols.responses.text_logprobs import TextLogprobs
from everyflop.server.served_model import ServedModel

_REPEATED = (
    *("instructions", "max_tool_calls", "previous_response_id", "prompt", "reasoning", "text", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
)
_NULL_AT_FIRST = ("error", "incomplete_details", "usage", "input_messages", "output_messages")
_NEVER_REPORTED = ("kv_transfer_params", "ec_transfer_params")
# With truncation and no max_output_tokens, the answer is left this share of the context.
_ANSWER_SHARE = 1 / 8


def new_response_id() -> str:
    """Whoever has the id can read the conversation, so it cannot be guessed."""
    return f"resp_{secrets.token_hex(16)}"


class Responses(Exchange):
    """`items` are the request's own, after those that the store holds. `on_end` runs before the client hears of it."""

    body_type = ResponsesRequest

    def __init__(self, model: ServedModel, body: ResponsesRequest, items: Sequence[InputItem] | None = None) -> None:
        super().__init__(model, body)
        body.refuse_unsupported("conversation", "previous_input_messages")
        if body.prompt:
            raise ApiError(400, "prompt, a stored template, is not supported.", "prompt")
        if items is None and body.previous_response_id:
            message = "previous_response_id works only in a POST to a server's /v1/responses."
            raise RequestError(message, "previous_response_id")
        self.on_end: Callable[[], None] = lambda: None
        # For a client that must be told in a way of its own. It takes the response and a message, and sets the status.
        self.on_full_context: Callable[[dict[str, Any], str], None] | None = None
        self.items = body.items() if items is None else items
        self._body = body
        logprobs = body.top_logprobs or 0 if "message.output_text.logprobs" in (body.include or ()) else None
        output_format = body.text.format if body.text else None
        params = body.sampling_params(model, output_format, body.max_output_tokens, stop=body.stop, logprobs=logprobs)
        history, options = History(body, self.items), body.prompt_options()
        if body.truncation == "auto":
            room = self._room_for_prompt(params)
            history, options = self._shortened(history, room), replace(options, truncate_tokens=room)
        with openai_wording("input"):
            self.job = model.chat_job(history.conversation, params, options)
        self._events, self._logprobs = Events(self.stream), TextLogprobs(model)
        self._output, self._tools = Output(self._events), history.tools
        self._written: list[str] = []
        self._token_ids: list[int] = []
        self._cut_short = False
        self.response = self._empty_response()

    @classmethod
    def field_name(cls, field: str) -> str:
        names = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        return (names | {"prompt": "input", "structured_outputs": "text.format"}).get(field, field)

    def announce(self) -> bytes:
        """For a response that will run in the background."""
        self.response["status"] = "queued"
        self._events.add("response.created", response=self.response)
        self._events.add("response.queued", response=self.response)
        return self._events.take()

    def events(self, update: Update) -> bytes:
        if update.first:
            if self.response["status"] != "queued":
                self._events.add("response.created", response=self.response)
            self.response["status"] = "in_progress"
            self._events.add("response.in_progress", response=self.response)
        logprobs = self._logprobs.of_pieces(update)
        for index, piece in enumerate(update.pieces):
            if piece.kind == "call":
                self._output.begin_call(self._tools.callee(piece.text), self.new_call_id("call_"))
            elif piece.kind != "reasoning" or self._body.include_reasoning is not False:
                self._output.push(piece, logprobs.get(index, []))
        if self._body.enable_response_messages:
            self._written.append(update.written)
            self._token_ids += update.token_ids
        if update.last:
            self._output.add_logprobs(self._logprobs.trailing(update))
            self._cut_short = update.choice.finish_reason in CUT_SHORT
        return self._events.take()

    def closing_events(self, usage: Usage) -> bytes:
        status, context = "incomplete" if self._cut_short else "completed", self.model.info.max_model_len
        self._output.close(status)
        self.response["usage"] = _usage_object(usage)
        if self._cut_short and self.on_full_context and usage.prompt_tokens + usage.completion_tokens >= context:
            message = f"This model's maximum context length is {context} tokens, and the answer did not fit."
            self.on_full_context(self.response, message)
            return self._end(self.response["status"])
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if self._cut_short else None
        if self._body.enable_response_messages:
            prompt = self.model.need_tokenizer("input").decode(self.job.prompts[0], False)
            self.response["input_messages"] = self._messages(prompt, self.job.prompts[0])
            self.response["output_messages"] = self._messages("".join(self._written), self._token_ids)
        return self._end(status)

    def failure_events(self, error: ApiError) -> bytes:
        self.response["error"] = {"code": error.code or "server_error", "message": str(error)}
        return self._end("failed")

    def cancel(self) -> None:
        self.response["status"] = "cancelled"

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        # The response is what the events build up.
        self.events(updates[0])
        self.closing_events(usage)
        return self.response

    def _end(self, status: str) -> bytes:
        self.response["status"] = status
        self._events.add(f"response.{status}", response=self.response)
        self.on_end()
        return self._events.take()

    def _messages(self, text: str, token_ids: list[int]) -> list[dict[str, Any]]:
        if self.model.chat_format.tool_format is HARMONY:
            return harmony_messages(text)
        return [{"type": "raw_message_tokens", "message": text, "tokens": token_ids}]

    def _room_for_prompt(self, params: SamplingParams) -> int:
        context, wanted = self.model.info.max_model_len, params.max_tokens
        return context - (wanted if wanted and wanted < context else max(1, int(context * _ANSWER_SHARE)))

    def _shortened(self, whole: History, room: int) -> History:
        """Without the oldest turns, as many as must go. The last one stays, even if it must then be cut."""

        def fits(history: History) -> bool:
            try:
                return len(self.model.encode(self.model.render(history.conversation), False)) <= room
            except ContextLengthError:
                return False

        def fits_from(start: int) -> bool:
            return fits(History(self._body, from_item(self.items, start)))

        if fits(whole) or not (starts := cut_points(self.items)):
            return whole
        self.items = from_item(self.items, starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits_from)])
        return History(self._body, self.items)

    def _empty_response(self) -> dict[str, Any]:
        body, params = self._body, self.job.params
        room = self.model.info.max_model_len - len(self.job.prompts[0])
        return {
            "id": body.request_id or new_response_id(),
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": "in_progress",
            "output": self._output.items,
            "background": bool(body.background),
            "max_output_tokens": min(params.max_tokens or room, room),
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "service_tier": body.service_tier or "auto",
            "store": False,
            "tool_choice": msgspec.to_builtins(body.tool_choice or "auto"),
            "tools": body.tools or [],
            "top_logprobs": params.logprobs,
            "truncation": body.truncation or "disabled",
            **{
                name: getattr(params, name)
                for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")
            },
            **{name: msgspec.to_builtins(getattr(body, name)) for name in _REPEATED},
            **dict.fromkeys(_NULL_AT_FIRST + _NEVER_REPORTED),
        }


def _usage_object(usage: Usage) -> dict[str, Any]:
    """The lists have an entry for each turn that the server took, and it runs no tool itself."""
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.newly_cached_tokens,
            "input_tokens_per_turn": [usage.prompt_tokens],
            "cached_tokens_per_turn": [usage.cached_tokens],
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [usage.completion_tokens],
            "tool_output_tokens_per_turn": [0],
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
