"""Every field of vLLM 0.36's requests is honoured, refused by name, or changes no answer there either."""

import json
import re
from itertools import count, product

import pytest

from everyflop.core.errors import RequestError
from everyflop.server.body import decode_body
from everyflop.server.protocols.chat import BatchChat, Chat
from everyflop.server.protocols.completions import Completions
from everyflop.server.protocols.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from tests.frontend.conftest import sentencepiece_folder  # noqa: F401
from tests.server.in_process import InProcess
from tests.server.scripted_engine import say

TOOLS = [{"type": "function", "function": {"name": "f"}}]
SCRIPT = "FAST" + say("<think>hm</think>la la la la")
USER = [{"role": "user", "content": SCRIPT}]
STREAM, BEAMS, CUT = {"stream": True}, {"use_beam_search": True}, {"truncate_prompt_tokens": 9}
TEMPLATE = "{{ documents }}{{ reasoning_effort }}{{ x }}{% for message in messages %}{{ message.content }}{% endfor %}"

# A name has a value that must change what is run or answered, and perhaps other fields that it needs for that.
SHARED = {
    "model": "other",
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 3,
    "min_p": 0.1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.5,
    "logit_bias": {"9": 1},
    "seed": 1,
    "max_tokens": 2,
    "min_tokens": 1,
    "stop": "la",
    "stop_token_ids": [9],
    "include_stop_str_in_output": True,
    "ignore_eos": (True, {"max_tokens": 3}),
    "skip_special_tokens": False,
    "bad_words": ["la"],
    "allowed_token_ids": [9],
    "thinking_token_budget": 1,
    "repetition_detection": {"max_pattern_size": 4, "min_count": 2},
    "response_format": {"type": "json_object"},
    "structured_outputs": {"regex": "a"},
    "use_beam_search": True,
    "length_penalty": (2, BEAMS),
    "truncate_prompt_tokens": 9,
    "truncation_side": ("right", CUT),
    "prompt_logprobs": 1,
    "return_token_ids": True,
    "priority": -1,
    "cache_salt": "teal",
    "request_id": "r",
    "stream": True,
    "stream_options": ({"include_usage": True}, STREAM),
    "stream_interval": (4, STREAM),
}
CHAT = SHARED | {
    "messages": [{"role": "user", "content": "FAST"}],
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": (2, {"logprobs": True}),
    "return_tokens_as_token_ids": (True, {"logprobs": True}),
    "logprob_token_ids": ([9], {"logprobs": True}),
    "tools": TOOLS,
    "tool_choice": ("required", {"tools": TOOLS}),
    "parallel_tool_calls": (False, {"tools": TOOLS, "tool_choice": "required"}),
    "include_reasoning": False,
    "reasoning_effort": "none",
    "echo": (True, {"messages": [*USER, {"role": "assistant", "content": "So"}], "continue_final_message": True}),
    "add_generation_prompt": False,
    "continue_final_message": True,
    "chat_template": TEMPLATE,
    "chat_template_kwargs": ({"x": 1}, {"chat_template": TEMPLATE}),
    "documents": ([{"text": "a"}], {"chat_template": TEMPLATE}),
    "return_prompt_text": True,
}
COMPLETION = SHARED | {
    "prompt": "FAST",
    "echo": True,
    "logprobs": 1,
    "logprob_token_ids": ([9], {"logprobs": 1}),
    "return_tokens_as_token_ids": (True, {"logprobs": 1}),
}
REFUSED = {
    "watermarking": True,
    "return_weight_versions": True,
    "routed_experts_prompt_start": 1,
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"a": 1},
    "vllm_xargs": {"a": 1},
}
NO_EFFECT = {
    # Labels for logs and routers.
    "user": "u",
    "session_id": "s",
    # No space is put between special tokens by a tokenizer.json, in vLLM either.
    "spaces_between_special_tokens": False,
    # These concern media, of which the request has none.
    "media_io_kwargs": {"video": {}},
    "mm_processor_kwargs": {"a": 1},
    "mm_payload": "none",
    "return_mm_kwargs": False,
}
# Tested below, where they show: on a tokenizer that adds tokens, and on the routes that render.
ELSEWHERE = {"add_special_tokens", "return_token_offsets"}
BASES = {Chat: {"messages": USER}, Completions: {"prompt": SCRIPT}}


@pytest.fixture(scope="module")
def served(script_folder):
    return InProcess(script_folder, trust_request_chat_template=True)


@pytest.fixture(scope="module")
def llama(sentencepiece_folder):  # noqa: F811
    (sentencepiece_folder / "config.json").write_text("{}")
    return InProcess(sentencepiece_folder)


def outcome(served, kind, fields):
    """All that reaches the engine, and the answer without what differs from call to call."""
    body = {"request_id": "same"} | BASES[kind] | fields
    job, answer = served.exchange(kind, body).job, json.dumps(served.answer(kind, body))
    return job.requests(count(), None), job.beam_length_penalty, re.sub(r'"created": \d+|call_\w+', "", answer)


@pytest.mark.parametrize(("kind", "table"), [(Chat, CHAT), (Completions, COMPLETION)])
def test_each_field_is_honoured_or_refused_by_name(served, kind, table):
    for name, value in table.items():
        value, needed = value if isinstance(value, tuple) else (value, {})
        assert outcome(served, kind, needed) != outcome(served, kind, needed | {name: value}), name
    refused = REFUSED | ({"suffix": "x", "prompt_embeds": "eA=="} if kind is Completions else {})
    for name, value in refused.items():
        with pytest.raises(RequestError, match=name):
            served.exchange(kind, BASES[kind] | {name: value})
    assert outcome(served, kind, NO_EFFECT) == outcome(served, kind, {})
    assert set(kind.body_type.__struct_fields__) >= ELSEWHERE


def test_tokenize_gives_the_prompt_that_chat_would_run(served):
    for name in (
        *("messages", "tools", "add_generation_prompt", "continue_final_message"),
        *("chat_template", "chat_template_kwargs", "reasoning_effort", "documents"),
    ):
        value, needed = CHAT[name] if isinstance(CHAT[name], tuple) else (CHAT[name], {})
        body = BASES[Chat] | needed | {name: value}
        tokens = tokenize(served.model, decode_body(json.dumps(body).encode(), TokenizeRequest))["tokens"]
        assert [tokens] == served.exchange(Chat, body).job.prompts, name


def test_a_message_reaches_the_template_under_any_name_that_clients_use(served):
    said = [{"type": "thinking", "thinking": "pondered"}, {"type": "text", "text": "said"}]
    messages = [
        *USER,
        {"role": "assistant", "content": said, "function_call": {"name": "lookup", "arguments": "{}"}},
        {"role": "function", "name": "lookup", "content": None},
        {"role": "assistant", "content": None, "refusal": "declined"},
    ]
    (prompt,) = served.exchange(Chat, {"messages": messages}).job.texts
    assert all(word in prompt for word in ("pondered", "said", "lookup", "declined"))


def test_special_tokens_are_added_and_cut_as_in_vllm(llama):
    def prompt(**fields):
        return llama.exchange(Completions, {"prompt": "the hat is"} | fields).job.prompts[0]

    whole = llama.model.tokenizer.backend.encode("the hat is").ids
    assert (prompt(), prompt(add_special_tokens=False)) == (whole, whole[1:])
    assert prompt(truncate_prompt_tokens=3, truncation_side="right") == whole[:3]
    assert prompt(truncate_prompt_tokens=3, truncation_side="left") == whole[-3:]
    assert prompt(truncate_prompt_tokens=3) == [whole[0], *whole[-2:]]
    assert prompt(truncate_prompt_tokens=1) == whole[:1]
    assert len(prompt(prompt="a " * 5000, truncate_prompt_tokens=-1, max_tokens=96)) == 4000
    assert llama.exchange(Chat, {"messages": USER, "add_special_tokens": True}).job.prompts[0][:2] == [1, 1]
    assert detokenize(llama.model, DetokenizeRequest(whole)) == {"prompt": "<s> the hat is"}


def test_answers_have_vllms_keys_even_where_they_are_null(served):
    shared = "id object created model choices usage service_tier system_fingerprint kv_transfer_params metrics"
    in_choice = "index logprobs finish_reason stop_reason token_ids routed_experts weight_versions"
    for kind, own, own_in_choice in [
        (Completions, "", "text prompt_logprobs prompt_token_ids"),
        (Chat, "prompt_logprobs prompt_token_ids prompt_text", "message"),
    ]:
        answer = served.answer(kind, BASES[kind])
        assert answer.keys() == {*shared.split(), "ec_transfer_params", *own.split()}
        assert answer["choices"][0].keys() == {*in_choice.split(), *own_in_choice.split()}
    assert answer["choices"][0]["message"].keys() >= {"content", "refusal", "audio", "function_call", "reasoning"}


@pytest.mark.parametrize("model", ["served", "llama"])
@pytest.mark.parametrize("fields", [{}, STREAM, STREAM | {"stream_interval": 3}, {"truncate_prompt_tokens": 78}])
def test_text_offsets_count_the_characters_of_the_returned_text(request, model, fields):
    text, served = "Grüße, 世界 😀! the end", request.getfixturevalue(model)
    body = {"prompt": f"😀 né {say(text)}FAST 界", "echo": True, "logprobs": 2, "max_tokens": 99, "n": 2} | fields
    columns = {}
    for as_ids in (False, True):
        answer = served.answer(Completions, body | {"return_tokens_as_token_ids": as_ids})
        parts = [
            one for chunk in (answer if "stream" in fields else [answer]) for one in chunk["choices"] if one["index"]
        ]
        for name in ("tokens", "text_offset"):
            columns[name, as_ids] = [value for part in parts for value in part["logprobs"][name]]
    whole, tokens = "".join(part["text"] for part in parts), columns["tokens", False]
    spoken = ["" if token in ("<s>", "</s>", "<|im_end|>") else token for token in tokens]
    assert "".join(spoken) == whole and whole.endswith(text)
    starts = [len("".join(spoken[:index])) for index in range(len(tokens))]
    assert columns["text_offset", False] == columns["text_offset", True] == starts


def test_offsets_stay_inside_a_text_that_a_stop_string_cut(served):
    body = {"prompt": "FAST" + say("é1 2345"), "logprobs": 0, "stop": "234"}
    (choice,) = served.answer(Completions, body)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é1 ", [0, 0, 1, 2, 3, 3, 3])


def test_a_stop_string_spares_the_reasoning(served):
    messages = [{"role": "user", "content": "FAST" + say("<think>Q: hm</think>yes. Q: no")}]
    message = served.answer(Chat, {"messages": messages, "stop": "Q:"})["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Q: hm", "yes. ")


def test_a_stream_has_token_ids_and_the_prompt_once_and_usage_only_if_asked(served):
    body = BASES[Chat] | {"return_token_ids": True, "return_prompt_text": True}
    whole = served.answer(Chat, body)
    unasked = {"stream_options": {"include_usage": False, "continuous_usage_stats": True}, "stream_interval": 5}
    first, *rest = chunks = served.answer(Chat, body | STREAM | unasked)
    assert (first["prompt_token_ids"], first["prompt_text"]) == (whole["prompt_token_ids"], whole["prompt_text"])
    assert served.model.tokenizer.encode(whole["prompt_text"]) == whole["prompt_token_ids"]
    assert not any("prompt_token_ids" in chunk for chunk in rest) and not any("usage" in chunk for chunk in chunks)
    sent = [chunk["choices"][0]["token_ids"] for chunk in chunks]
    assert [token for ids in sent for token in ids] == whole["choices"][0]["token_ids"]
    assert list(map(len, sent[:3])) == [1, 5, 5]
    hidden = served.answer(Chat, body | {"include_reasoning": False, "logprobs": True})["choices"][0]
    assert hidden["token_ids"] is hidden["logprobs"] is None


@pytest.mark.parametrize(
    ("script", "detection", "text"),
    [
        ("x12121212", {"max_pattern_size": 4, "min_count": 3}, "x121212"),
        ("x1111231231234", {"max_pattern_size": 3, "min_pattern_size": 3, "min_count": 2}, "x111123123"),
        ("x123123123", {"max_pattern_size": 2, "min_count": 2}, None),
    ],
)
def test_a_loop_ends_the_answer(served, script, detection, text):
    body = {"prompt": "FAST" + say(script), "repetition_detection": detection, "stream_interval": 4}
    (choice,) = served.answer(Completions, body)["choices"]
    ending = (text, "repetition", "repetition_detected") if text else (script, "stop", None)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ending
    assert not served.engine.has_work


def test_max_new_tokens_is_the_models_default_and_the_operators_limit(script_folder, tmp_path):
    def limits(served):
        asked = [{}, {"max_tokens": 50}, {"max_tokens": -1}]
        return [served.exchange(Chat, BASES[Chat] | fields).job.params.max_tokens for fields in asked]

    for file in script_folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 30, "presence_penalty": 1.5}')
    assert InProcess(tmp_path).exchange(Chat, BASES[Chat]).job.params.presence_penalty == 1.5
    assert limits(InProcess(tmp_path)) == [30, 50, None]
    assert limits(InProcess(tmp_path, generation_config="vllm")) == [None, 50, None]
    assert limits(InProcess(script_folder, generation_config=str(tmp_path))) == [30, 30, 30]
    assert limits(InProcess(tmp_path, override_generation_config={"max_new_tokens": 40})) == [40, 40, 40]


def test_a_seed_of_minus_one_is_no_seed_and_a_large_bias_is_clamped(served):
    params = served.exchange(Completions, {"prompt": "a", "seed": -1, "logit_bias": {"9": -1000}}).job.params
    assert (params.seed, params.logit_bias) == (None, {9: -100})


def test_an_overlong_prompt_is_refused_in_openais_words_and_named(served):
    words = r"^This model's maximum context length is 4096 tokens\. However, your "
    with pytest.raises(RequestError, match=words + r"messages resulted in 50\d\d tokens"):
        served.exchange(Chat, {"messages": [{"role": "user", "content": "x" * 5000}]})
    with pytest.raises(RequestError, match=words + r"prompt \(number 1, "):
        served.exchange(Completions, {"prompt": ["a", "x" * 5000]})
    with pytest.raises(RequestError, match=r"Prompt 2 .* empty"):
        served.exchange(Completions, {"prompt": ["a", "b", ""]})


def test_a_requests_template_needs_the_operators_trust_and_is_never_a_path(served, llama, script_folder):
    path = str(script_folder / "chat_template.jinja")
    for server, template, words in [(llama, TEMPLATE, "--trust"), (served, path, "Jinja"), (served, "{% x %}", "line")]:
        with pytest.raises(RequestError, match=words):
            server.exchange(Chat, BASES[Chat] | {"chat_template": template})


def test_a_batch_of_chats_answers_each_in_order(served):
    chats = [[{"role": "user", "content": "FAST" + say(text)}] for text in ("<think>a</think>b", "c")]
    messages = [one["message"] for one in served.answer(BatchChat, {"messages": chats})["choices"]]
    assert [(message["reasoning"], message["content"]) for message in messages] == [("a", "b"), (None, "c")]


def test_structured_outputs_options(served):
    def grammar(**fields):
        return served.exchange(Completions, {"prompt": "a"} | fields).job.reading.grammar

    named = {"properties": {"type": "object", "properties": {}}}
    closed = {"properties": {"type": "object", "properties": {}, "additionalProperties": False}}
    asked = grammar(structured_outputs={"json": {"properties": named}, "disable_additional_properties": True})
    spelled = grammar(structured_outputs={"json": {"properties": closed, "additionalProperties": False}})
    assert json.loads(asked) == json.loads(spelled)
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "yes"}}
    assert "yes" in grammar(response_format=tag) == grammar(structured_outputs={"structural_tag": json.dumps(tag)})
    with pytest.raises(RequestError, match="whitespace_pattern"):
        grammar(structured_outputs={"json_object": True, "whitespace_pattern": " *"})


def test_the_operators_switches(script_folder):
    switches = dict.fromkeys(("enable_force_include_usage", "enable_per_request_metrics"), True)
    served = InProcess(script_folder, return_tokens_as_token_ids=True, max_logprobs=30, stream_interval=4, **switches)
    _, second, *_, last = served.answer(Chat, BASES[Chat] | STREAM | {"logprobs": True, "top_logprobs": 30})
    entries = second["choices"][0]["logprobs"]["content"]
    assert (len(entries), len(entries[0]["top_logprobs"]), second["usage"]["completion_tokens"]) == (4, 30, 5)
    assert entries[0]["token"].startswith("token_id:")
    assert 0 < last["metrics"]["time_to_first_token_ms"] < last["metrics"]["time_to_first_content_token_ms"]


def test_values_are_read_as_leniently_as_pydantic_reads_them():
    body = decode_body(b'{"messages": [], "max_tokens": 10.0, "temperature": "0.5", "logprobs": 0}', Chat.body_type)
    assert (body.max_tokens, body.temperature, body.logprobs) == (10, 0.5, False)


def test_half_of_an_emoji_becomes_a_replacement_character_and_nothing_else_changes():
    for pieces in product(["\ud83d", "\ude00", "\\", "ud83d", "a"], repeat=4):
        data = json.dumps({"prompt": "".join(pieces)}).encode()
        expected = json.loads(data)["prompt"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert decode_body(data, Completions.body_type).prompt == expected
