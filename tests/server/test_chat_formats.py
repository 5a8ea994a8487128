"""Each family's tool calls and reasoning on each route, through the real SDKs, and what happens to an image."""

import json
import re

import jsonschema
import pytest

from everyflop.server.protocols.responses.harmony_messages import harmony_messages
from tests.frontend.families import FAMILIES, save_family_tokenizer, written_answer
from tests.server.running import running_server
from tests.server.scripted_engine import say
from tests.tiny import save_tiny_model

PROPERTIES = {"city": {"type": "string", "maxLength": 8}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"], "additionalProperties": False}
CALLS = [("weather", {"city": "1862", "days": 2}), ("weather", {"city": '東"京', "days": 1})]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def chat(server, text, stream, forced=False, extra=THINKING):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": "weather"}} if forced else "auto"
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "tools": tools, "tool_choice": choice}
    completions = server.openai().chat.completions
    if stream:
        with completions.stream(**body, extra_body=extra) as events:
            answer = events.get_final_completion()
    else:
        answer = completions.create(**body, extra_body=extra)
    message = answer.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert answer.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    return getattr(message, "reasoning", None), message.content, calls


def responses(server, text, stream, forced=False, extra=THINKING):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
    choice = {"type": "function", "name": "weather"} if forced else "auto"
    body = {"model": "m", "input": text, "tools": tools, "tool_choice": choice, "extra_body": extra}
    if stream:
        with server.openai().responses.stream(**body) as events:
            answer = events.get_final_response()
    else:
        answer = server.openai().responses.create(**body)
    reasoning = "".join(item.content[0].text for item in answer.output if item.type == "reasoning")
    assert bool(reasoning) <= (answer.usage.output_tokens_details.reasoning_tokens > 0)
    calls = [(item.name, json.loads(item.arguments)) for item in answer.output if item.type == "function_call"]
    return reasoning, answer.output_text, calls


def messages(server, text, stream, forced=False, extra=THINKING):
    choice = {"type": "tool", "name": "weather"} if forced else {"type": "auto"}
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 1000, "extra_body": extra}
    body |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], "tool_choice": choice}
    if stream:
        with server.anthropic().messages.stream(**body) as events:
            answer = events.get_final_message()
    else:
        answer = server.anthropic().messages.create(**body)
    calls = [(block.name, block.input) for block in answer.content if block.type == "tool_use"]
    assert answer.stop_reason == ("tool_use" if calls else "end_turn")
    joined = ("".join(getattr(block, kind, "") for block in answer.content) for kind in ("thinking", "text"))
    return *joined, calls


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_text_and_calls_arrive_on_every_route(tmp_path, family):
    (save_family_tokenizer(tmp_path, family) / "config.json").write_text("{}")
    with running_server(tmp_path, "--served-model-name", "m", scripted=True) as server:
        for route in (chat, responses, messages):
            for calls in (CALLS, []):
                for stream in (False, True):
                    text = "FAST " + say(written_answer(family, "Two cities.", "Looking.", calls))
                    assert route(server, text, stream) == ("Two cities.", "Looking.", calls)


def save_family_model(folder, family):
    save_tiny_model(folder, vocab_size=336, max_position_embeddings=2048)
    return save_family_tokenizer(folder, family)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["openai", "qwen3_xml", "gemma4"])
def test_a_random_model_is_held_to_a_named_tool_on_every_route(tmp_path, family):
    with running_server(save_family_model(tmp_path, family), "--served-model-name", "m") as server:
        # Harmony always lets the model reason, and a random one would do so for ever.
        (end,) = server.ok("/tokenize", {"prompt": "<|end|>" if family == "openai" else "<|im_end|>"})["tokens"]
        extra = {"chat_template_kwargs": {"enable_thinking": False}, "logit_bias": {end: 100}}
        for seed, route in enumerate((chat, responses, messages)):
            _, text, [(name, arguments)] = route(server, "Hi", bool(seed % 2), True, extra | {"seed": seed})
            assert not text and name == "weather"
            jsonschema.validate(arguments, SCHEMA)


@pytest.mark.slow
def test_in_python_harmony_ends_at_a_call_keeps_its_markers_and_refuses_an_image(tmp_path):
    from everyflop import LLM, SamplingParams, StructuredOutputsParams
    from everyflop.api.chat_session import ChatSession
    from everyflop.core.errors import RequestError

    llm = LLM(save_family_model(tmp_path, "openai"))
    ids, asked = llm.get_tokenizer().added_tokens, [{"role": "user", "content": "Hi"}]
    (result,) = llm.chat(asked, SamplingParams(logit_bias={ids["<|call|>"]: 100}), use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (1, "stop")
    only_b = StructuredOutputsParams(choice=["b"])
    params = SamplingParams(max_tokens=60, logit_bias={ids["<|end|>"]: 100}, structured_outputs=only_b)
    opening = SamplingParams(max_tokens=1, logit_bias={ids["<|channel|>"]: 100})
    assert llm.chat(asked, opening, use_tqdm=False)[0].outputs[0].text == "<|channel|>"
    shown = []
    assert ChatSession(llm, params).say("Hi", shown.append).content == "b"
    assert "".join(shown) == "b"
    with pytest.raises(RequestError, match="only the text model is loaded"):
        llm.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": object()}]}])


def test_an_image_or_audio_gets_a_400_that_says_why_on_every_route(script_folder):
    def turn(*parts):
        return [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, *parts]}]

    url, source = {"url": "data:,"}, {"type": "base64", "media_type": "image/png", "data": ""}
    image = {"type": "image", "source": source}
    bodies = [
        ("/v1/chat/completions", {"messages": turn({"type": "image_url", "image_url": url}), "stream": True}),
        ("/v1/chat/completions", {"messages": turn({"type": "input_audio", "input_audio": {"data": ""}})}),
        ("/v1/chat/completions", {"messages": turn({"text": "This.", "image_url": url})}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "This.", "images": [""]}]}),
        ("/tokenize", {"messages": turn({"type": "video_url", "video_url": url})}),
        ("/v1/responses", {"input": turn({"type": "input_image", "image_url": "data:,"})}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]}),
        ("/v1/messages", {"messages": turn(image), "max_tokens": 1}),
        ("/v1/messages", {"messages": turn({"type": "tool_result", "content": [image]}), "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": turn({"type": "document", "source": source})}),
    ]
    with running_server(script_folder, scripted=True) as server:
        for path, body in bodies:
            status, answer = server.call(path, body)
            reasons = "only the text model is loaded|which cannot be read"
            assert status == 400 and re.search(reasons, answer["error"]["message"]), (body, answer)


def test_harmony_text_comes_back_as_its_messages():
    text = written_answer("openai", "Why?", "So.", CALLS[:1]) + "<|call|>"
    text += "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Rain.<|end|><|start|>assistant"
    found = [
        (one["role"], one["channel"], one["recipient"], one["content"][0]["text"]) for one in harmony_messages(text)
    ]
    assert found == [
        ("assistant", "analysis", None, "Why?"),
        ("assistant", "commentary", None, "So."),
        ("assistant", "commentary", "functions.weather", json.dumps(CALLS[0][1])),
        ("tool", "commentary", "assistant", "Rain."),
    ]
