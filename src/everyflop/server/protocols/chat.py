"""POST /v1/chat/completions, and vLLM's /v1/chat/completions/batch."""

from collections import Counter
from itertools import pairwise
from typing import Any, ClassVar, Literal

from msgspec import Struct

from everyflop.core.errors import ModelError, RequestError
from everyflop.frontend.chat_format import ChatFormat, Conversation
from everyflop.frontend.choice import Update
from everyflop.frontend.generation import Usage
from everyflop.frontend.images.parts import take_images
from everyflop.frontend.templates.messages import plain_messages
from everyflop.frontend.tools import Tools
from everyflop.server.exchange import check_prompt_count, check_sequence_count
from everyflop.server.protocols.openai_common import ChoicesExchange, CompletionFields, openai_wording, token_logprob
from everyflop.server.protocols.prompt_embeds import take_embeddings
from everyflop.server.served_model import ServedModel

_ALWAYS_IN_MESSAGE = ("reasoning", "reasoning_content", "refusal", "audio", "function_call")


# The front end reads and checks a message, so that it means the same here as in `LLM.chat`.
ChatMessage = dict[str, Any]


class Function(Struct):
    name: str


class NamedToolChoice(Struct):
    function: Function


class ChatRequest(CompletionFields, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    return_prompt_text: bool | None = None
    functions: list[Any] | None = None
    audio: Any = None
    mm_processor_kwargs: dict[str, Any] | None = None


class BatchChatRequest(ChatRequest, kw_only=True):
    messages: list[list[ChatMessage]]  # type: ignore[assignment]


def effort_variables(effort: str | None) -> dict[str, Any]:
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def chat_format_of(model: ServedModel, body: ChatRequest) -> ChatFormat:
    if body.chat_template is None:
        return model.chat_format
    if not model.config.trust_request_chat_template:
        message = "chat_template is a program, and runs only if the server has --trust-request-chat-template."
        raise RequestError(message, "chat_template")
    # Anything else would be taken for the path of a file on the server.
    if "{{" not in body.chat_template and "{%" not in body.chat_template:
        raise RequestError("chat_template must be Jinja text.", "chat_template")
    try:
        return model.chat_format_for(body.chat_template)
    except ModelError as error:
        raise RequestError(str(error), "chat_template") from error


def conversation_of(body: ChatRequest, messages: list[ChatMessage]) -> Conversation:
    choice, definitions, parallel = body.tool_choice, body.tools or [], body.parallel_tool_calls is not False
    if isinstance(choice, NamedToolChoice):
        tools = Tools(definitions, "required", choice.function.name)
    else:
        tools = Tools(definitions, choice or "auto", parallel=parallel)
    variables = {"documents": body.documents} | effort_variables(body.reasoning_effort)
    return Conversation(
        messages=messages,
        tools=tools,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
        add_special_tokens=bool(body.add_special_tokens),
        template_variables=variables | (body.chat_template_kwargs or {}),
    )


def _check_calls_survived(messages: list[ChatMessage]) -> None:
    """vllm-router drops the tool calls that it cannot read, and says nothing."""
    for index, (message, following) in enumerate(pairwise(messages)):
        if (message.get("role"), following.get("role")) == ("assistant", "tool") and not message.get("tool_calls"):
            field = f"messages[{index}].tool_calls"
            raise RequestError(
                f"A tool's result follows, but {field} did not arrive. Behind the router, each call needs an id, "
                "a type, and its arguments as a JSON string.",
                field,
            )


def _final_words(conversation: Conversation) -> str:
    (final,) = plain_messages(take_images(conversation.messages[-1:])[0])
    return final["content"] if final["role"] == "assistant" else ""


class Chat(ChoicesExchange):
    body_type: ClassVar[type] = ChatRequest
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body)
        body.refuse_unsupported("functions", "audio")
        chats = self._chats(body)
        for messages in chats if model.in_fleet else ():
            _check_calls_survived(messages)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        try:
            params = body.completion_params(model, max_tokens, body.top_logprobs or 0 if body.logprobs else None)
        except RequestError as error:
            if error.field == "max_tokens" and body.max_completion_tokens is not None:
                error.field = "max_completion_tokens"
            raise
        check_sequence_count(len(chats) * params.n)
        # Only a batch has several, and vLLM names its field so.
        check_prompt_count(model, len(chats), "body.messages")
        conversations = [conversation_of(body, messages) for messages in chats]
        if model.config.enable_prompt_token_ids and body.kv_transfer_params and not body.return_prompt_text:
            conversations[0].token_ids = body.kv_transfer_params.prompt_token_ids
        with openai_wording("messages"):
            for conversation in conversations:
                conversation.embeddings = take_embeddings(conversation.messages, model.info)
            job = model.chats_job(conversations, params, body.prompt_options(), chat_format_of(model, body))
        if job.images and body.mm_processor_kwargs:
            message = "A request cannot set mm_processor_kwargs. Give them to the server as --mm-processor-kwargs."
            raise RequestError(message, "mm_processor_kwargs")
        self.job = body.searched(job)
        self._with_reasoning = body.include_reasoning is not False
        self._with_prompt_text = bool(body.return_prompt_text)
        self._calls: Counter[int] = Counter()
        self._echoes = [_final_words(conversation) if body.echo else "" for conversation in conversations]

    @classmethod
    def field_name(cls, field: str) -> str:
        return {"prompt": "messages", "logprobs": "top_logprobs"}.get(field, field)

    def choice(self, update: Update) -> dict[str, Any]:
        choice, fields = update.choice, self.fields
        message = self._message(update)
        finish_reason = choice.reported_reason if update.last else None
        if finish_reason == "stop" and self._calls[choice.index]:
            finish_reason = "tool_calls"
        # Tokens would spell out the reasoning that was to be left out.
        shows_tokens = self._with_reasoning or choice.reading.reasoning is None
        entry: dict[str, Any] = {
            "index": choice.index,
            "delta" if self.stream else "message": message,
            "logprobs": None,
            "finish_reason": finish_reason,
            "token_ids": update.token_ids if fields.return_token_ids and shows_tokens else None,
        }
        if update.last:
            entry["stop_reason"] = choice.stop_reason
        if update.logprobs and shows_tokens:
            shape = self.as_ids, bool(fields.logprob_token_ids)
            entry["logprobs"] = {"content": [token_logprob(self.model, one, *shape) for one in update.logprobs]}
        return entry

    def opening_fields(self) -> dict[str, Any]:
        job, text = self.job, None
        if self._with_prompt_text:
            is_cut = self.fields.truncate_prompt_tokens is not None
            text = self.model.need_tokenizer("messages").decode(job.prompts[0], False) if is_cut else job.texts[0]
        return {"prompt_token_ids": job.prompts[0] if self.fields.return_token_ids else None, "prompt_text": text}

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        scores = None if self.job.params.prompt_logprobs is None else self.prompt_logprobs(updates[0].choice)
        return super().whole(updates, usage) | self.opening_fields() | {"prompt_logprobs": scores}

    def _chats(self, body: Any) -> list[list[ChatMessage]]:
        return [body.messages]

    def _message(self, update: Update) -> dict[str, Any]:
        text, choice = update.text(), update.choice
        message: dict[str, Any] = {}
        if update.first:
            message = {"role": "assistant", "content": self._echoes[choice.index // self.job.params.n] + text}
        elif text or choice.reading.new_parser is None:
            message["content"] = text
        if choice.reading.new_parser is not None:
            if (reasoning := update.text("reasoning")) and self._with_reasoning:
                message["reasoning"] = message["reasoning_content"] = reasoning
            if calls := self._tool_calls(update):
                message["tool_calls"] = calls
            if not self.stream and not message["content"] and (calls or reasoning):
                message["content"] = None
        return message if self.stream else message | {key: message.get(key) for key in _ALWAYS_IN_MESSAGE}

    def _tool_calls(self, update: Update) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        index = update.choice.index
        for kind, text in update.pieces:
            if kind == "call":
                call = {
                    "id": self.new_call_id("call_"),
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                calls.append({"index": self._calls[index]} | call if self.stream else call)
                self._calls[index] += 1
            elif kind == "arguments":
                if not calls:
                    calls.append({"index": self._calls[index] - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += text
        return calls


class BatchChat(Chat):
    """`n` choices for each conversation, in order. The answer has no place for any one prompt."""

    body_type = BatchChatRequest

    def opening_fields(self) -> dict[str, Any]:
        return {"prompt_token_ids": None, "prompt_text": None}

    def _chats(self, body: Any) -> list[list[ChatMessage]]:
        body.refuse_unsupported("return_prompt_text")
        if body.kv_transfer_params and body.kv_transfer_params.prompt_token_ids:
            raise RequestError("A batch takes no prompt_token_ids.", "kv_transfer_params.prompt_token_ids")
        if body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not supported in a batch.", "prompt_logprobs")
        if not body.messages:
            raise RequestError("messages must be a list of at least one conversation.", "messages")
        return body.messages
