"""Checks a client's messages and brings them into the one form that every template reads."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from everyflop.core.errors import RequestError

Message = dict[str, Any]

MAX_MESSAGES = 20_000
OPERATOR_ROLES = ("system", "developer")
_REASONING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
# Under this key a message keeps what its parts said beside their text, such as TranslateGemma's languages.
PART_FIELDS = "part_fields"
_OWN_PART_KEYS = ("type", "text", "cache_control")
_MEDIA = re.compile("image|audio|video|file|document|screenshot")


class Verbatim(str):
    """Text that `tojson` leaves as it is."""


def plain_messages(messages: Sequence[Any]) -> list[Message]:
    """Content is a string and no key holds None. Arguments are an object, or `Verbatim` if they spell none."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"There are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.", "messages")
    plain = [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if (calls := sum(len(message.get("tool_calls", ())) for message in plain)) > MAX_MESSAGES // 2:
        raise RequestError(f"The messages hold {calls:,} tool calls; the limit is {MAX_MESSAGES // 2:,}.", "messages")
    return plain


def _plain_message(message: Any, field: str) -> Message:
    if hasattr(message, "model_dump"):
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise RequestError(f"{field} must be an object with a role and content.", field)
    plain = {key: value for key, value in message.items() if value is not None}
    if not isinstance(plain.get("role"), str) or not plain["role"]:
        raise RequestError(f"{field} needs a role, such as system, user, assistant or tool.", f"{field}.role")
    for name in ("audio", "images"):
        if plain.get(name):
            refuse_media(name, f"{field}.{name}")
    if "content" not in message and plain["role"] not in ("assistant", "tool"):
        raise RequestError(f"{field} has no content.", f"{field}.content")
    if plain["role"] == "assistant":
        _read_assistant_fields(plain, field)
    else:
        plain.pop("tool_calls", None)
    if plain["role"] == "function":
        plain["role"] = "tool"
    if plain["role"] == "tool" and isinstance(plain.get("content"), Mapping | int | float):
        plain["content"] = msgspec.json.encode(plain["content"], enc_hook=str).decode()
    if plain["role"] == "user" and (extras := _part_fields(plain.get("content"))):
        plain[PART_FIELDS] = extras
    plain["content"] = content_text(plain.get("content", ""), f"{field}.content")
    return plain


def _part_fields(content: Any) -> Message:
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    return {key: value for part in parts for key, value in part.items() if key not in _OWN_PART_KEYS}


def _read_assistant_fields(message: Message, field: str) -> None:
    """Clients send reasoning, refusals and calls back under several names."""
    content, thoughts = message.get("content") or message.get("refusal") or "", []
    if isinstance(content, list):
        thoughts = [part.get(part["type"]) or part.get("text") or "" for part in content if _is_reasoning(part)]
        content = [part for part in content if not _is_reasoning(part)]
    message["content"] = content
    given = [message.pop(name, None) for name in ("reasoning_content", "reasoning", "thinking")]
    texts = (content_text(one, f"{field}.reasoning") for one in [*filter(None, given)][:1] or thoughts)
    message |= reasoning_fields("\n".join(filter(None, texts)))
    calls, only = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := calls or (only and [{"function": only}]):
        if not isinstance(calls, list):
            raise RequestError(f"{field}.tool_calls must be a list.", f"{field}.tool_calls")
        message["tool_calls"] = [_plain_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REASONING_PART_TYPES


def reasoning_fields(reasoning: str) -> Message:
    """Each template reads one of these."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning) if reasoning else {}


def content_text(content: Any, field: str) -> str:
    """The text of a message's content, which is a string or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return "\n".join(_part_text(part, f"{field}[{index}]") for index, part in enumerate(content))


def refuse_media(kind: Any, field: str) -> None:
    """Raise if `kind`, the type of a part, is an image or the like."""
    if isinstance(kind, str) and _MEDIA.search(kind.lower()):
        reason = "which cannot be read. Only text can, and images in a user's message or a tool's result"
        raise RequestError(f"{field} is of type {kind!r:.40}, {reason}.", field)


def _part_text(part: Any, field: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    refuse_media(kind, field)
    if kind not in _TEXT_PART_TYPES:
        raise RequestError(f"{field} is of type {kind!r:.40}, and this model reads only text.", field)
    # A part may give its kind by its key alone.
    for key, value in part.items():
        if value is not None:
            refuse_media(key, field)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError(f"{field} needs a string under text.", field)
    return text


def _plain_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input") or ""}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{field} needs a function with a name.", field)
    arguments = _plain_arguments(function.get("arguments"))
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _plain_arguments(arguments: Any) -> dict[str, Any] | Verbatim:
    if isinstance(arguments, Verbatim):
        return arguments
    if isinstance(arguments, Mapping) or not arguments:
        return dict(arguments or {})
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments, enc_hook=str).decode()
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, Any] | None) or {}
    except (ValueError, RecursionError):
        return Verbatim(text)
