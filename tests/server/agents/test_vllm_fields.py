"""Every field of vLLM 0.36's Responses and Anthropic requests is honoured, refused by name, or changes no answer."""

import json
import re
from itertools import count

import pytest

from everyflop.core.errors import EveryflopError
from everyflop.server.body import decode_body
from everyflop.server.protocols.messages.exchange import Messages, count_tokens
from everyflop.server.protocols.messages.request import CountTokensRequest
from everyflop.server.protocols.responses.exchange import Responses
from tests.server.agents.wire import CITY, fast, user

SCRIPT = fast("<think>hm</think>la la")
BASES = {Responses: {"input": SCRIPT}, Messages: {"messages": [user(SCRIPT)], "max_tokens": 99}}
FUNCTIONS = {"tools": [{"type": "function", "name": "f"}]}
TOOLS = {"tools": [{"name": "f", "input_schema": CITY}]}
SCORED = {"include": ["message.output_text.logprobs"]}

# A name has a value that must change what is run or answered, and perhaps other fields that it needs for that.
SHARED = {
    "model": "other",
    "stream": True,
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 3,
    "min_tokens": 1,
    "cache_salt": "teal",
    "chat_template_kwargs": {"enable_thinking": False},
}
HONOURED = {
    Responses: SHARED
    | {
        "input": "FAST",
        "instructions": "Be brief.",
        "max_output_tokens": 2,
        "include": SCORED["include"],
        "top_logprobs": (2, SCORED),
        "reasoning": {"effort": "none"},
        "include_reasoning": False,
        "text": {"format": {"type": "json_object"}},
        "structured_outputs": {"regex": "a"},
        "tools": FUNCTIONS["tools"],
        "tool_choice": ("required", FUNCTIONS),
        "parallel_tool_calls": (False, FUNCTIONS | {"tool_choice": "required"}),
        "truncation": ("auto", {"input": [user("7" * 3600), user(SCRIPT)]}),
        "logit_bias": {"9": 1},
        "min_p": 0.1,
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "repetition_penalty": 1.5,
        "seed": 1,
        "stop": "la",
        "stop_token_ids": [9],
        "include_stop_str_in_output": True,
        "ignore_eos": (True, {"max_output_tokens": 3}),
        "skip_special_tokens": False,
        "thinking_token_budget": 1,
        "priority": -1,
        "enable_response_messages": True,
    },
    Messages: SHARED
    | {
        "messages": [user("FAST")],
        "system": "Be brief.",
        "max_tokens": 2,
        "stop_sequences": ["la"],
        "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": CITY}},
        "tools": TOOLS["tools"],
        "tool_choice": ({"type": "any"}, TOOLS),
    },
}
NEVER = {
    "watermarking": True,
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"a": 1},
    "vllm_xargs": {"a": 1},
}
REFUSED = {
    Responses: NEVER | {"prompt": {"id": "p"}, "previous_input_messages": [{"role": "user"}]},
    Messages: NEVER,
}
# Labels and hints. max_tool_calls counts only the calls of hosted tools.
REPEATED = {
    "metadata": {"a": "b"},
    "user": "u",
    "safety_identifier": "s",
    "service_tier": "flex",
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "max_tool_calls": 1,
}
# These concern media, which are refused.
MEDIA = {"mm_payload": "none", "return_mm_kwargs": False}
NO_EFFECT = {
    Responses: REPEATED
    | MEDIA
    | {"media_io_kwargs": {"video": {}}, "mm_processor_kwargs": {"a": 1}}
    | {"session_id": "s", "spaces_between_special_tokens": False},
    Messages: MEDIA | {"metadata": {"user_id": "u"}},
}
# test_stored_responses.py has store, previous_response_id, background and request_id.


def outcome(served, kind, fields):
    """All that reaches the engine, and the answer without ids, times and the request's own fields."""
    body = BASES[kind] | fields
    answer = served.answer(kind, body)
    if isinstance(answer, dict):
        answer = [answer.get(key) for key in ("model", "output", "output_messages", "content", "stop_reason")]
    requests = served.exchange(kind, body).job.requests(count(), None)
    return requests, re.sub(r"[0-9a-f]{24}", "", json.dumps(answer))


@pytest.mark.parametrize("kind", [Responses, Messages])
def test_each_field_is_honoured_or_refused_by_name(served, kind):
    plain = outcome(served, kind, {})
    for name, value in HONOURED[kind].items():
        value, needed = value if isinstance(value, tuple) else (value, {})
        without = outcome(served, kind, needed) if needed else plain
        assert without != outcome(served, kind, needed | {name: value}), name
    for name, value in REFUSED[kind].items():
        with pytest.raises(EveryflopError, match=name) as caught:
            served.exchange(kind, BASES[kind] | {name: value})
        assert caught.value.field == name
    assert outcome(served, kind, NO_EFFECT[kind]) == plain


def test_count_tokens_counts_the_prompt_that_would_run(served):
    for name in ("messages", "system", "thinking", "output_config", "tools", "tool_choice", "chat_template_kwargs"):
        value, needed = HONOURED[Messages][name] if name == "tool_choice" else (HONOURED[Messages][name], {})
        body = BASES[Messages] | needed | {name: value}
        length = len(served.exchange(Messages, body).job.prompts[0])
        counted = count_tokens(served.model, decode_body(json.dumps(body).encode(), CountTokensRequest))
        assert counted == {"input_tokens": length, "context_management": {"original_input_tokens": length}}, name


def test_answers_have_vllms_keys_even_where_they_are_null(served):
    def has(value, keys):
        return not set(keys.split()).difference(value)

    response = served.answer(Responses, BASES[Responses] | REPEATED)
    assert REPEATED.items() <= response.items()
    assert has(
        response,
        "id created_at incomplete_details instructions model object output parallel_tool_calls temperature tool_choice "
        "tools top_p background max_output_tokens previous_response_id prompt reasoning status text top_logprobs "
        "truncation presence_penalty frequency_penalty kv_transfer_params ec_transfer_params input_messages "
        "output_messages",
    )
    usage = response["usage"]
    assert has(usage["input_tokens_details"], "cached_tokens cache_write_tokens input_tokens_per_turn")
    assert has(usage["output_tokens_details"], "reasoning_tokens tool_output_tokens output_tokens_per_turn")
    assert response["max_output_tokens"] == 4096 - usage["input_tokens"]
    message = served.answer(Messages, BASES[Messages])
    assert has(message, "id type role content model stop_reason stop_sequence")
    assert has(message["usage"], "input_tokens output_tokens cache_creation_input_tokens cache_read_input_tokens")
