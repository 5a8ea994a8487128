"""The wire protocols, through the real SDKs, against an engine whose words the test chooses."""

import json
import re
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

from tests.server.running import running_server
from tests.server.scripted_engine import say

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}]
FLAT_TOOLS = [{"type": "function", "name": "weather", "description": "Today's.", "parameters": SCHEMA, "strict": False}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
CITIES = [{"city": "Zürich </tool_call>"}, {"city": "東京"}]
CALLS = "\n".join(f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(one)}}}\n</tool_call>' for one in CITIES)
THINK_SAY_CALL = say(f"<think>Two cities.</think>\n\nLooking.\n{CALLS}")
ENDPOINTS = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {"messages": user(text)},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 16},
}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def server(script_folder):
    flags = ("--served-model-name", "m", "org/other", "--max-model-len", "4K")
    with running_server(script_folder, *flags, scripted=True) as server:
        yield server
        server.wait_until_idle()
        assert "SAY" not in server.log


def rendered(server, messages, **fields):
    tokens = server.ok("/tokenize", {"messages": messages, **fields})["tokens"]
    return server.ok("/detokenize", {"tokens": tokens})["prompt"]


def test_chat_stream_joins_to_the_unstreamed_answer_and_ends_with_usage(server):
    body = {"messages": user(say("Grüße, 世界 😀 and the rest")), "n": 2}
    whole = ChatCompletion.model_validate(server.ok("/v1/chat/completions", body))
    *chunks, done = server.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    *chunks, usage = map(ChatCompletionChunk.model_validate, chunks)
    assert done == "[DONE]" and usage.choices == [] and usage.usage == whole.usage
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (
            "".join(one.delta.content or "" for one in own) == choice.message.content == "Grüße, 世界 😀 and the rest"
        )
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + ["stop"]
        assert (own[0].delta.role, own[0].delta.content) == ("assistant", "G")
    assert whole.usage.prompt_tokens == server.ok("/tokenize", {"messages": body["messages"]})["count"]


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_tool_round_trip(server, streamed):
    client, messages = server.openai(), user(THINK_SAY_CALL)
    if streamed:
        strict = [{"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": True}}]
        with client.chat.completions.stream(model="m", messages=messages, tools=strict) as stream:
            answer = stream.get_final_completion()
    else:
        answer = client.chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS)
    message = answer.choices[0].message
    assert answer.choices[0].finish_reason == "tool_calls"
    assert (message.reasoning, message.reasoning_content, message.content) == ("Two cities.", "Two cities.", "Looking.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len({call.id for call in message.tool_calls}) == 2
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": say("It is sunny.")}]
    second = client.chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS).choices[0]
    assert (second.message.content, second.finish_reason, second.message.tool_calls) == ("It is sunny.", "stop", None)
    prompt = rendered(server, [*messages[:1], message.model_dump(), *messages[2:]])
    assert "<think>Two cities.</think>" in prompt and '{"name": "weather", "arguments": {"city": "東京"}}' in prompt


def test_tool_choice_none_and_no_parallel_calls(server):
    def ask(**fields):
        return server.ok("/v1/chat/completions", {"messages": user(say(CALLS)), "tools": CHAT_TOOLS, **fields})

    assert ask(tool_choice="none")["choices"][0]["message"]["content"] == CALLS
    message = ask(parallel_tool_calls=False)["choices"][0]["message"]
    assert message["content"] is None and len(message["tool_calls"]) == 1
    assert ask(max_tokens=45)["choices"][0]["finish_reason"] == "length"


def test_reasoning_is_counted_and_can_be_turned_off(server):
    body = {"messages": user(say("<think>xyz</think>No"))}
    answer = server.ok("/v1/chat/completions", body)
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5
    hidden = server.ok("/v1/chat/completions", body | {"include_reasoning": False})["choices"][0]["message"]
    assert (hidden["reasoning"], hidden["content"]) == (None, "No")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert (
            server.ok("/v1/chat/completions", body | off)["usage"]["prompt_tokens"]
            == answer["usage"]["prompt_tokens"] + 2
        )


@pytest.mark.parametrize("streamed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_anthropic_tool_round_trip(server, streamed):
    client = server.anthropic()

    def ask(messages):
        arguments = {
            "model": "m",
            "max_tokens": 500,
            "messages": messages,
            "tools": ANTHROPIC_TOOLS,
            "system": "Be brief.",
        }
        if not streamed:
            answer = client.messages.create(**arguments)
        else:
            with client.messages.stream(**arguments) as stream:
                answer = stream.get_final_message()
        del arguments["max_tokens"]
        usage, count = answer.usage, client.messages.count_tokens(**arguments).input_tokens
        assert usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens == count
        return answer

    answer = ask(user(THINK_SAY_CALL))
    thinking, text, *calls = answer.content
    assert (thinking.thinking, text.text, answer.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert [call.input for call in calls] == CITIES
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": say("Sunny.")} for call in calls]
    second = ask([*user(THINK_SAY_CALL), {"role": "assistant", "content": answer.content}, *user(results)])
    assert ([block.text for block in second.content], second.stop_reason) == (["Sunny."], "end_turn")


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"stop_sequences": ["zz", "wo th"]}, "one t", "stop_sequence", "wo th"),
        ({"max_tokens": 1}, "on", "max_tokens", None),
    ],
)
def test_anthropic_stop_reasons_and_every_required_key_on_the_wire(server, fields, text, reason, sequence):
    body = {"model": "m", "max_tokens": 99, "messages": user(say("one two three"))} | fields
    whole = anthropic.types.Message.model_validate(server.ok("/v1/messages", body))
    assert (whole.content[0].text, whole.stop_reason, whole.stop_sequence) == (text, reason, sequence)
    events = server.events("/v1/messages", body)
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    start, block_start, *deltas, block_stop, ending, stop = events
    assert {"type": "message", "role": "assistant", "stop_reason": None}.items() <= start["message"].items()
    assert [one["type"] for one in (block_start, block_stop, stop)] == [
        "content_block_start",
        "content_block_stop",
        "message_stop",
    ]
    assert "".join(delta["delta"]["text"] for delta in deltas) == text
    assert ending["delta"] == {"stop_reason": reason, "stop_sequence": sequence}
    assert ending["usage"]["output_tokens"] == whole.usage.output_tokens


def test_anthropic_drops_the_billing_block_and_continues_a_final_assistant_turn(server):
    def count(**fields):
        return server.ok("/v1/messages/count_tokens", {"messages": user("Hi"), **fields})["input_tokens"]

    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=123"}
    assert count(system=[billing, {"type": "text", "text": "Be brief."}]) == count(system="Be brief.") > count()
    assert count(messages=[*user("Hi"), {"role": "assistant", "content": "xy"}]) == count() + 2


def test_anthropic_shows_a_call_with_broken_arguments_as_text(server):
    broken = say('<tool_call>{"name": "weather", "arguments": {"city": "Os}}')
    answer = server.ok("/v1/messages", {"max_tokens": 99, "messages": user(broken), "tools": ANTHROPIC_TOOLS})
    assert answer["content"] == [{"type": "text", "text": '{"name": "weather", "arguments": {"city": "Os}}}'}]
    assert answer["stop_reason"] == "end_turn"


@pytest.mark.parametrize("streamed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_responses_tool_round_trip(server, streamed):
    client = server.openai()

    def ask(items):
        if not streamed:
            return client.responses.create(model="m", input=items, tools=FLAT_TOOLS, instructions="Be brief.")
        with client.responses.stream(model="m", input=items, tools=FLAT_TOOLS, instructions="Be brief.") as stream:
            return stream.get_final_response()

    answer = ask(THINK_SAY_CALL)
    reasoning, _, *calls = answer.output
    assert (reasoning.content[0].text, answer.output_text, answer.status) == ("Two cities.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": say("Sunny.")}
    assert ask([*user(THINK_SAY_CALL), *answer.output, result]).output_text == "Sunny."


def test_completions_take_batches_of_text_or_ids_and_echo_them(server):
    prompts = [say("first"), say("second")]
    ids = [server.ok("/tokenize", {"prompt": prompt})["tokens"] for prompt in prompts]
    for batch in (prompts, ids):
        answer = server.openai().completions.create(model="org/other", prompt=batch, n=2, echo=True)
        assert [choice.text for choice in answer.choices] == [prompts[0] + "first"] * 2 + [prompts[1] + "second"] * 2
        assert answer.usage.prompt_tokens == len(ids[0]) + len(ids[1]) and answer.model == "org/other"
    cut = server.ok("/v1/completions", {"prompt": ids[0], "truncate_prompt_tokens": 3, "return_token_ids": True})
    assert cut["choices"][0]["prompt_token_ids"] == ids[0][-3:]


def test_a_stop_string_ends_the_sequence_in_the_engine_too(server):
    body = {"prompt": say("abc "), "ignore_eos": True, "max_tokens": None, "stop": "c a"}
    (choice,) = server.ok("/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("ab", "stop", "c a")
    before = server.metric("everyflop:steps_total")
    server.wait_until_idle()
    assert server.metric("everyflop:steps_total") - before < 2000


def test_clients_cannot_load_or_unload_adapters_by_default(server):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        status, answer = server.call(path, {"lora_name": "a", "lora_path": "."})
        assert status == 403 and "--lora-dir" in answer["error"]["message"]


def test_models_version_and_embeddings(server):
    assert [model.id for model in server.openai().models.list()] == ["m", "org/other"]
    assert [model.display_name for model in server.anthropic().models.list()] == ["m", "org/other"]
    assert server.openai().models.retrieve("org/other").max_model_len == 4096
    assert server.ok("/version")["version"]
    with pytest.raises(openai.BadRequestError, match="computes no embeddings"):
        server.openai().embeddings.create(model="m", input="x")
    with pytest.raises(openai.NotFoundError, match="This server has: m, org/other"):
        server.openai().completions.create(model="nope", prompt="x")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic().messages.create(model="nope", max_tokens=1, messages=user("x"))


@pytest.mark.parametrize("path", ENDPOINTS)
@pytest.mark.parametrize(
    ("text", "expected"), [("x" * 9000, r"9,?0\d\d tokens.* 4,?096|4096 tokens.* 90\d\d"), ("REFUSE", "refuses")]
)
def test_a_refusal_comes_before_any_event(server, path, text, expected):
    status, answer = server.call(path, ENDPOINTS[path](text) | {"stream": True})
    assert status == 400 and re.search(expected, answer["error"]["message"])


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_failure_in_mid_stream_is_an_error_event(server, path):
    body = ENDPOINTS[path]("FAIL" + say("a long answer"))
    assert server.call(path, body)[0] == 500
    last = [event for event in server.events(path, body) if event != "[DONE]"][-1]
    assert last.get("response", last)["error"]["message"] == "The sampler failed."


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [1, "a"]}, "prompt"),
        ("/v1/completions", {"prompt": [320]}, "prompt"),
        ("/v1/completions", {"prompt": [[5], [-1]]}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ("/v1/completions", {"logit_bias": {"320": 1}}, "logit_bias"),
        ("/v1/completions", {"logit_bias": {"x": 1}}, "logit_bias"),
        ("/v1/completions", {"seed": 2**64}, "seed"),
        ("/v1/completions", {"top_k": 0.5}, "top_k"),
        ("/v1/completions", {"n": 129}, "n"),
        ("/v1/completions", {"stop": ["a"] * 65}, "stop"),
        ("/v1/completions", {"max_tokens": 0}, "max_tokens"),
        ("/v1/completions", {"suffix": "x"}, "suffix"),
        ("/v1/completions", {"use_beam_search": True, "guided_regex": "a"}, "use_beam_search"),
        ("/v1/completions", {"guided_regex": "(", "stream": True}, "structured_outputs"),
        ("/v1/completions", {"guided_regex": "a", "response_format": {"type": "json_object"}}, "structured_outputs"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"content": "x"}]}, "messages[0].role"),
        ("/v1/chat/completions", {"messages": user(IMAGE)}, "messages[0].content[0]"),
        ("/v1/chat/completions", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("/v1/chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("/v1/chat/completions", {"tools": [{"type": "web_search"}]}, "tools[0]"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_schema", "schema": {"$ref": "#/no"}}},
            "response_format",
        ),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"max_output_tokens": -2}, "max_output_tokens"),
        ("/v1/responses", {"input": user([{"type": "input_image"}])}, "input[0].content[0]"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"stop_sequences": [""]}, "stop_sequences"),
        ("/v1/messages", {"messages": user([{"type": "image"}])}, "messages[0].content[0]"),
    ],
)
def test_errors_have_the_protocols_shape_and_name_the_field(server, path, fields, param):
    status, answer = server.call(path, ENDPOINTS[path]("Hi") | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    if path == "/v1/messages":
        assert answer["type"] == "error" and param in answer["error"]["message"]
    else:
        assert answer["error"]["param"] == param


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "Expected `object`"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "\\ud8"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64"),
        (b'{"prompt": "a", "x": ' + b"[" * 63 + b"]" * 63 + b', "y": []}', 200, "choices"),
        (b'{"prompt": "\\\\\\"' + b"[" * 99 + b'"}', 200, "choices"),
        (b'{"prompt": [' + b"[]," * 200_000 + b"[]]}", 400, "more than 200,000"),
        (b'{"prompt": "' + b"x " * 2_000_000 + b'"}', 400, "about 4000000 tokens"),
        (b'{"prompt": "' + b"x" * (8 << 20) + b'"}', 413, "8,388,608 bytes"),
        ('{"prompt": "é"}\r\n'.encode("utf-8-sig"), 200, "choices"),
        ('{"prompt": "é"}\r\n'.encode("utf-16"), 200, "choices"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_limits_of_the_body(server, data, status, words):
    got, answer = server.call("/v1/completions", data)
    assert got == status and words in json.dumps(answer)


@pytest.mark.slow
def test_any_field_may_hold_anything_without_a_500(server):
    document = server.ok("/openapi.json")
    odd = [None, "", "x", -1, 0, 0.5, 10**30, True, [], [None], [[]], [{}], {}, {"type": "x"}]
    bodies = {path: body("FAST" + say("")) for path, body in ENDPOINTS.items()}
    bodies |= {"/tokenize": {"messages": user("a")}, "/detokenize": {"tokens": [1]}}
    for path, body in bodies.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for field in document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]:
            for value in odd if field != "ignore_eos" else []:
                with server.open(path, body | {field: value}) as response:
                    assert response.status in (200, 400, 404), (path, field, value, response.read())


@pytest.mark.slow
def test_a_costly_schema_is_refused_while_another_stream_moves(server):
    levels = {
        f"d{i}": {
            "allOf": [
                {
                    "anyOf": [
                        {"$ref": f"#/$defs/d{i + 1}", key: {"type": "null"}}
                        for key in ("items", "additionalProperties")
                    ]
                }
            ]
            * 2
        }
        for i in range(25)
    }
    nested = {"$defs": levels | {"d25": {"type": ["object", "array"]}}, "$ref": "#/$defs/d0"}
    # No limit inside llguidance stops this one: it compares every pair of patterns.
    patterns = {"type": "object", "patternProperties": {f"^a{i}x[0-9]$": {"type": "null"} for i in range(3000)}}
    with server.open("/v1/completions", {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True}):
        before = server.metric("vllm:generation_tokens_total")
        for schema, words in [(nested, "compile"), (patterns, "too complex to compile in 1 s")]:
            status, answer = server.call("/v1/completions", {"prompt": "a", "guided_json": schema})
            assert status == 400 and words in answer["error"]["message"]
        assert server.metric("vllm:generation_tokens_total") > before
    assert server.call("/v1/completions", {"prompt": "a", "guided_choice": ["la "]})[0] == 200


def test_metrics_carry_vllms_names_and_count_a_request(server):
    server.wait_until_idle()
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        **dict.fromkeys(("prefix_cache_hits_total", "prefix_cache_queries_total", "num_preemptions_total"), 0),
        "kv_cache_usage_perc": 0,
    }
    before = {name: server.metric(f"vllm:{name}", model_name="m") for name in expected}
    server.ok("/v1/completions", {"prompt": [9, 9, 9], "ignore_eos": True, "max_tokens": 5})
    assert {name: server.metric(f"vllm:{name}", model_name="m") - before[name] for name in expected} == expected


def test_the_http_process_has_not_loaded_torch(server):
    assert not any("libtorch" in one.path for one in psutil.Process(server.process.pid).memory_maps())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_gateways_request_id_names_the_answer_and_comes_back(server, streamed):
    body = {"messages": user("FAST"), "request_id": "own", "stream": streamed}
    with server.open("/v1/chat/completions", body, {"X-Request-Id": "trace-7"}) as response:
        assert response.headers["X-Request-Id"] == "trace-7" and b'"id":"chatcmpl-trace-7"' in response.read()
    assert server.call("/v1/completions", {"prompt": "a"}, {"X-Request-Id": "x" * 513})[0] == 400


@pytest.mark.slow
def test_megabytes_of_digits_take_little_memory_on_any_route(server):
    def peak_mib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10

    digits, before = "1234567890" * 800_000, peak_mib()
    status, answer = server.call("/tokenize", {"prompt": digits})
    assert status == 400 and "1,048,576" in answer["error"]["message"]
    assert server.ok("/tokenize", {"prompt": digits[:500_000]})["count"] == 500_000
    for side in ("left", "right"):
        cut = {"prompt": digits, "truncate_prompt_tokens": 100, "truncation_side": side}
        assert server.ok("/v1/completions", cut)["usage"]["prompt_tokens"] == 100
    assert server.call("/v1/chat/completions", {"messages": user(digits)})[0] == 400
    assert peak_mib() - before < 200


def test_invocations_a_batch_of_chats_and_the_tokenizers_facts(server):
    chats = [user("FAST" + say(text)) for text in ("a", "b")]
    assert server.ok("/invocations", {"messages": chats[0]})["choices"][0]["message"]["content"] == "a"
    assert server.ok("/invocations", {"prompt": say("c")})["choices"][0]["text"] == "c"
    choices = server.ok("/v1/chat/completions/batch", {"messages": chats})["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["a", "b"]
    assert server.ok("/tokenizer_info")["eos_token"] == "<|im_end|>"
