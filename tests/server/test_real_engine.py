"""The whole server on a tiny model, checked against transformers."""

import json
import re
import shutil

import jsonschema
import pytest

from everyflop.frontend.tokenizer import Tokenizer
from tests.server.running import running_server, sse

PROMPT = "the cat and the hat"
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "unit": {"enum": ["°C", "°F"]}},
    "required": ["ok", "unit"],
    "additionalProperties": False,
}
ECHO = {"echo": True, "return_token_ids": False}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(model_folder):
    with running_server(model_folder, "--served-model-name", "m", "--device", "cpu", "--block-size", 16) as server:
        yield server
        server.wait_until_idle()


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return Tokenizer.from_folder(model_folder)


@pytest.fixture(scope="module")
def oracle(model_folder):
    """From token ids to transformers' log-probabilities at each position."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


def complete(server, **fields):
    return server.ok("/v1/completions", {"prompt": PROMPT, "return_token_ids": True} | GREEDY | fields)["choices"][0]


def test_greedy_tokens_and_echoed_logprobs_equal_transformers(server, oracle, tokenizer):
    for _ in ("cold", "cached"):
        choice = complete(server, prompt=PROMPT * 4, logprobs=2, return_tokens_as_token_ids=True, **ECHO)
        prompt, logprobs = tokenizer.encode(PROMPT * 4), choice["logprobs"]
        ids = [int(name.removeprefix("token_id:")) for name in logprobs["tokens"]]
        answer = ids[len(prompt) :]
        assert ids[: len(prompt)] == prompt and len(answer) == 24
        expected = oracle(ids)[:-1]
        assert answer == expected[len(prompt) - 1 :].argmax(-1).tolist()
        assert choice["text"] == PROMPT * 4 + tokenizer.decode(answer)
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(
            expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3
        )
        for row, top in zip(expected, logprobs["top_logprobs"][1:], strict=True):
            assert sorted(top, key=top.get)[:-3:-1] == [f"token_id:{one}" for one in row.topk(2).indices.tolist()]
    scored = complete(server, prompt=prompt, logprobs=0, max_tokens=0, **ECHO)
    assert scored["text"] == PROMPT * 4
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(
        logprobs["token_logprobs"][1 : len(prompt)], abs=1e-3
    )


def test_every_protocol_gives_transformers_answer_streamed_or_not(server, oracle, tokenizer):
    body = {
        "messages": HI,
        "logprobs": True,
        "top_logprobs": 3,
        "return_token_ids": True,
        "prompt_logprobs": 0,
    } | GREEDY
    whole = server.ok("/v1/chat/completions", body)
    prompt, (choice,) = whole["prompt_token_ids"], whole["choices"]
    expected = oracle(prompt + choice["token_ids"])
    best = expected[len(prompt) - 1 : -1].max(-1)
    text, entries = tokenizer.decode(best.indices), choice["logprobs"]["content"]
    assert choice["message"]["content"] == text
    assert [entry["logprob"] for entry in entries] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert all(len(entry["top_logprobs"]) == 3 for entry in entries)
    assert whole["prompt_logprobs"][1][str(prompt[1])]["logprob"] == pytest.approx(
        float(expected[0, prompt[1]]), abs=1e-3
    )
    chunks = [one["choices"][0] for one in server.events("/v1/chat/completions", body | {"prompt_logprobs": None})[:-1]]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == text
    assert [one["bytes"] for chunk in chunks for one in chunk["logprobs"]["content"]] == [
        one["bytes"] for one in entries
    ]
    assert server.ok("/v1/messages", {"messages": HI} | GREEDY)["content"][0]["text"] == text
    asking = {"input": "Hi", "max_output_tokens": 24, "include": ["message.output_text.logprobs"]} | GREEDY
    (part,) = server.ok("/v1/responses", asking)["output"][0]["content"]
    assert (part["text"], len(part["logprobs"])) == (text, 24)


@pytest.mark.parametrize("ends", [0, 60])
def test_beams_are_those_of_a_plain_search_over_transformers_logprobs(server, oracle, tokenizer, ends):
    prompt, stops, live, ended = tokenizer.encode(PROMPT), [2, *range(100, 100 + ends)], [([], 0.0)], []
    for _ in range(4):
        tops = [(ids, total, oracle(prompt + ids)[-1].topk(6)) for ids, total in live]
        grown = [([*ids, int(t)], total + float(p)) for ids, total, top in tops for p, t in zip(*top, strict=True)]
        ended += [(ids, total / (len(prompt) + len(ids) - 1)) for ids, total in grown if ids[-1] in stops]
        live = sorted((beam for beam in grown if beam[0][-1] not in stops), key=lambda beam: -beam[1])[:3]
    ended += [(ids, total / (len(prompt) + 4)) for ids, total in live]
    body = {"prompt": [PROMPT] * 2, "n": 3, "max_tokens": 4, "stop_token_ids": stops, "return_token_ids": True}
    choices = server.ok("/v1/completions", body | {"use_beam_search": True})["choices"]
    assert [one["token_ids"] for one in choices] == [ids for ids, _ in sorted(ended, key=lambda b: -b[1])[:3]] * 2
    assert any(one["finish_reason"] == "stop" for one in choices) == bool(ends)


def test_named_tokens_get_transformers_logprobs_beside_a_request_for_the_likeliest(server, oracle, tokenizer):
    named, fields = [300, 7, 41], {"logprobs": 2, "return_tokens_as_token_ids": True}
    with server.open("/v1/completions", {"prompt": PROMPT, "stream": True} | GREEDY | fields) as stream:
        choice = complete(server, logprob_token_ids=named, **fields)
        others = [chunk["choices"][0]["logprobs"]["top_logprobs"][0] for chunk in sse(stream.read())[:-1]]
    prompt = tokenizer.encode(PROMPT)
    rows = oracle(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    for row, token, top, other in zip(
        rows, choice["token_ids"], choice["logprobs"]["top_logprobs"], others, strict=True
    ):
        assert top == pytest.approx({f"token_id:{one}": float(row[one]) for one in (token, *named)}, abs=1e-3)
        assert list(other) == [f"token_id:{one}" for one in row.topk(2).indices.tolist()]


def test_a_stop_string_that_starts_in_mid_token_is_never_sent(server, tokenizer):
    words = {"logit_bias": dict.fromkeys(range(290, 320), 100)}
    plain = complete(server, **words)
    pieces = [tokenizer.token_text(one) for one in plain["token_ids"]]
    stop = pieces[3][1:] + pieces[4] + pieces[5][:1]
    for sent, text, reason in [
        (stop, plain["text"].partition(stop)[0], "stop"),
        (stop[:-1] + "§", plain["text"], "length"),
    ]:
        *chunks, _ = server.events("/v1/completions", {"prompt": PROMPT, "stop": sent} | GREEDY | words)
        assert (
            "".join(chunk["choices"][0]["text"] for chunk in chunks)
            == complete(server, stop=sent, **words)["text"]
            == text
        )
        assert chunks[-1]["choices"][0]["finish_reason"] == reason


def test_each_sampling_field_reaches_the_engine(server):
    sampled = {"temperature": 2, "seed": 1}
    greedy, seeded = complete(server)["token_ids"], complete(server, **sampled)["token_ids"]
    assert (
        greedy
        != seeded
        == complete(server, **sampled)["token_ids"]
        != complete(server, temperature=2, seed=2)["token_ids"]
    )
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert complete(server, **sampled, **narrow)["token_ids"] == greedy
    long = complete(server, max_tokens=80)["token_ids"]
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert complete(server, max_tokens=80, **{penalty: 2})["token_ids"] != long
    stopped = complete(server, stop_token_ids=[greedy[0]])
    assert (stopped["text"], stopped["stop_reason"]) == ("", greedy[0])
    ending = {"logit_bias": {"2": 100}, "ignore_eos": False}
    assert len(complete(server, **ending, min_tokens=3)["token_ids"]) == 4
    assert (
        complete(server, **ending, skip_special_tokens=False, include_stop_str_in_output=True)["text"] == "<|im_end|>"
    )
    samples = server.ok("/v1/completions", {"prompt": PROMPT, "n": 3, **GREEDY, **sampled})["choices"]
    assert len({choice["text"] for choice in samples}) == 3


def test_odd_values_are_answered_or_refused_and_another_stream_finishes(server):
    with server.open("/v1/completions", {"prompt": PROMPT, "stream": True} | GREEDY | {"max_tokens": 200}) as stream:
        for fields, status in [
            ({"seed": 2**63 - 1}, 200),
            ({"seed": 2**63}, 400),
            ({"seed": -1}, 200),
            ({"seed": 2**64}, 400),
            ({"top_k": 10**9}, 200),
            ({"prompt": [319], "logit_bias": {"319": 1}}, 200),
            ({"logit_bias": {"-1": 1}}, 400),
            ({"prompt": [9] * 511, "max_tokens": 9999}, 200),
        ]:
            assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 2} | fields)[0] == status, fields
        *chunks, _ = sse(stream.read())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == complete(server, max_tokens=200)["text"]


def test_cached_tokens_are_reported_and_kept_apart_by_salt_and_reset(server):
    body = {"messages": [{"role": "user", "content": "z" * 70}], "max_tokens": 1}

    def cached(**fields):
        return server.ok("/v1/chat/completions", body | fields)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="teal")] == [0, 64, 0]
    usage = server.ok("/v1/messages", body)["usage"]
    total = server.ok("/v1/messages/count_tokens", body)["input_tokens"]
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (64, total - 64)
    server.ok("/reset_prefix_cache", {})
    assert cached() == 0


def test_hanging_up_and_resending_gives_the_cold_answer(server):
    body = {"messages": [*HI, {"role": "assistant", "content": "x" * 100}, *HI]} | GREEDY
    cold = server.ok("/v1/chat/completions", body | {"cache_salt": "cold", "max_tokens": 8})["choices"]
    for attempt in range(20):
        with server.send("/v1/chat/completions", body | {"max_tokens": 380, "stream": attempt % 4 > 0}) as connection:
            if attempt % 2:
                connection.recv(1)
        assert server.ok("/v1/chat/completions", body | {"max_tokens": 8})["choices"] == cold
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") > 0


def test_structured_output_through_each_protocol(server, tokenizer):
    blanks = {"logit_bias": {tokenizer.encode(blank)[0]: 30 for blank in " \n"}, "seed": 0}
    chat = server.ok(
        "/v1/chat/completions",
        {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}} | blanks,
    )["choices"][0]
    output_format = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = server.ok("/v1/messages", {"messages": HI, "max_tokens": 99, "output_config": output_format})
    response = server.ok("/v1/responses", {"input": "Hi", "text": output_format})
    assert (chat["finish_reason"], message["stop_reason"], response["status"]) == ("stop", "end_turn", "completed")
    for text in (
        chat["message"]["content"],
        message["content"][0]["text"],
        response["output"][0]["content"][0]["text"],
    ):
        jsonschema.validate(json.loads(text), SCHEMA)
    ending = {"ignore_eos": False, "max_tokens": 99}
    assert re.fullmatch(r"[0-9]{3}-x", complete(server, structured_outputs={"regex": "[0-9]{3}-x"}, **ending)["text"])
    assert complete(server, guided_choice=["yes", "no"], **ending)["text"] in ("yes", "no")
    closing = {"logit_bias": {tokenizer.encode("}")[0]: 100}, "response_format": {"type": "json_object"}}
    assert complete(server, **closing, **ending)["text"] == "{}"


def test_forced_tool_calls_fit_their_schema_and_their_results_go_back_in(server):
    openai, tools = server.openai(), [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    for tool_choice in ("required", {"type": "function", "function": {"name": "f"}}):
        options = {"model": "m", "tools": tools, "parallel_tool_calls": False}
        choice = openai.chat.completions.create(messages=HI, tool_choice=tool_choice, **options).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "f")
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
        messages = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
        assert openai.chat.completions.create(messages=messages, max_tokens=1, **options).usage.completion_tokens == 1
    forced = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}}
    with server.anthropic().messages.stream(model="m", max_tokens=200, messages=HI, **forced) as stream:
        (block,) = stream.get_final_message().content
    jsonschema.validate(block.input, SCHEMA)


@pytest.mark.slow
def test_a_config_alone_serves_token_ids_with_dummy_weights(model_folder, tmp_path):
    shutil.copy(model_folder / "config.json", tmp_path)
    with running_server(tmp_path, "--load-format", "dummy") as server:
        *chunks, _ = server.events("/v1/completions", {"prompt": [5, 6], "logprobs": 1} | GREEDY)
        assert len(chunks) == 24 and chunks[0]["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
        for path, body in [("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": HI})]:
            status, answer = server.call(path, body)
            assert status == 400 and "--tokenizer" in answer["error"]["message"]
