"""Which fields of a request reach the model's server, and how large a request may be."""

from collections.abc import Collection
from typing import Any

from everyflop.apps.security.guard.refusal import Refusal, malformed
from everyflop.apps.security.wire import Json

MAX_NESTING = 64
BYTES_PER_TOKEN = 4
_ASSUMED_OUTPUT_TOKENS = 512

# An allow-list, because servers have fields that replace the template, echo the prompt or steer single tokens.
_SHARED_FIELDS = (
    "model stream stream_options n max_tokens temperature top_p top_k min_p presence_penalty frequency_penalty "
    "repetition_penalty seed stop logit_bias logprobs user min_tokens ignore_eos cache_salt response_format"
)
_CHAT_FIELDS = (
    "messages max_completion_tokens top_logprobs tools tool_choice parallel_tool_calls reasoning_effort verbosity "
    "chat_template_kwargs metadata store service_tier prompt_cache_key safety_identifier"
)
_ALLOWED = {True: {*_SHARED_FIELDS.split(), *_CHAT_FIELDS.split()}, False: {*_SHARED_FIELDS.split(), "prompt"}}
_TYPES = {"stream": bool, "stream_options": dict, "chat_template_kwargs": dict}
_COUNTS = ("n", "max_tokens", "max_completion_tokens")


def checked_copy(request: Any, chat: bool, extra_fields: Collection[str]) -> Json:
    if not isinstance(request, dict):
        raise malformed("The body must be a JSON object.")
    _check_nesting(request)
    kept = {}
    for name, value in request.items():
        if name in _ALLOWED[chat] or name in extra_fields:
            kept[name] = value
        elif value is not None and value is not False:
            raise Refusal(f"The guard does not pass {name!r:.60} on. The policy's extra_fields can allow it.", "field")
    for name, kind in _TYPES.items():
        if kept.get(name) is not None and not isinstance(kept[name], kind):
            raise malformed(f"{name} must be {'true or false' if kind is bool else 'an object'}.")
    for name in _COUNTS:
        if kept.get(name) is not None and (type(kept[name]) is not int or kept[name] < 1):
            raise malformed(f"{name} must be a whole number of at least 1.")
    # Some servers merge these into the renderer's own arguments, where a string could replace the template.
    for name, value in (kept.get("chat_template_kwargs") or {}).items():
        if not isinstance(value, bool | None) and name != "reasoning_effort":
            raise malformed("The guard passes on only true or false in chat_template_kwargs.")
    return kept


def _check_nesting(request: Json) -> None:
    level: list[Any] = [request]
    for _ in range(MAX_NESTING):
        children = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in children if isinstance(item, dict | list)]):
            return
    raise malformed(f"The request is nested more than {MAX_NESTING} levels deep.")


def choice_count(request: Json) -> int:
    prompt = request.get("prompt")
    batched = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return (request.get("n") or 1) * (len(request["prompt"]) if batched else 1)


def output_allowance(request: Json, tokens_per_minute: int) -> int:
    """What to set aside for one choice, until the server reports what it used."""
    stated = max(request.get("max_completion_tokens") or 0, request.get("max_tokens") or 0)
    return stated or min(_ASSUMED_OUTPUT_TOKENS, tokens_per_minute // 4)
