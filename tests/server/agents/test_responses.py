"""/v1/responses without its store. The requests have the shapes that Codex CLI 0.177 sends."""

import json
import logging
import random

import pytest

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.server.errors import ApiError
from everyflop.server.protocols.responses import tools
from everyflop.server.protocols.responses.codex import CodexOverflows, is_codex
from everyflop.server.protocols.responses.custom_input import CustomInput
from everyflop.server.protocols.responses.exchange import Responses
from tests.server.agents.play_engine import call
from tests.server.agents.wire import CITY, fast, prompt_of, streamed, user
from tests.server.running import sse

WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "strict": False, "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edit files.", "format": GRAMMAR}
SKY = {"type": "namespace", "name": "mcp__sky", "description": "All about the sky.", "tools": [WEATHER, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": CITY}
DEFERRED_SKY = SKY | {"tools": [WEATHER | {"defer_loading": True}]}
RAW = 'a "line"\n\\ and 😀\n'
CODEX = {
    "model": "m",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"turn_id": "t", "x-codex-turn-metadata": '{"request_kind": "turn", "window_id": "w:0"}'},
}


def message(role, *texts):
    parts = [{"type": "output_text" if role == "assistant" else "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": parts}


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id", "status")} for item in items]


def output(served, body):
    """It is the same streamed or not, and the same as the events say."""
    items, events = served.answer(Responses, body)["output"], streamed(served, Responses, body)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] and without_ids(done) == without_ids(items)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for item in done:
        deltas = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        whole = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
        assert deltas == ("" if item["type"] == "tool_search_call" else whole)
    return items


def test_each_kind_of_tool_gets_its_own_item_and_goes_back_as_the_model_wrote_it(served):
    calls = [call("mcp__sky__weather", city="Oslo"), call("patch", input=RAW), call("tool_search", city="Rome")]
    opening = [
        message("developer", "Be brief.", "Be kind."),
        message("user", fast("<think>Hm.</think>" + "".join(calls))),
    ]
    body = CODEX | {"input": opening, "tools": [PATCH, SKY, SEARCH]}
    reasoning, *made = items = output(served, body)
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert without_ids(made) == [
        {"type": "function_call", "name": "weather", "namespace": "mcp__sky", "arguments": '{"city": "Oslo"}'},
        {"type": "custom_tool_call", "name": "patch", "namespace": None, "input": RAW},
        {"type": "tool_search_call", "execution": "client", "arguments": {"city": "Rome"}},
    ]
    results = [
        {"type": "function_call_output", "output": [{"type": "input_text", "text": "Cold."}]},
        {"type": "custom_tool_call_output", "output": "Patched."},
        {"type": "tool_search_output", "execution": "client", "status": "completed", "tools": []},
    ]
    results = [result | {"call_id": one["call_id"]} for result, one in zip(results, made, strict=True)]
    prompt = prompt_of(served, Responses, body | {"input": [*opening, *items, *results]})
    shown = ("Hm.", "Be kind.", "start: hunk+", "All about the sky.", "Cold.", "Patched.", "No tools were found.")
    assert all(text in prompt for text in (*shown, "".join(calls).replace("\\ud83d\\ude00", "😀")))


def test_a_member_is_found_by_its_bare_name_unless_that_is_ambiguous(served):
    (item,) = output(served, {"input": fast(call("patch", input="x")), "tools": [SKY]})
    assert (item["type"], item["namespace"], item["input"]) == ("custom_tool_call", "mcp__sky", "x")
    named = {"input": "a", "tools": [SKY], "tool_choice": {"type": "function", "name": "weather"}}
    assert "mcp__sky__weather" in served.exchange(Responses, named).job.reading.grammar
    with pytest.raises(RequestError, match="could be any of mcp__sky__weather, sea__weather"):
        served.exchange(Responses, named | {"tools": [SKY, SKY | {"name": "sea"}]})


@pytest.mark.parametrize("declared", [[], [DEFERRED_SKY]])
def test_a_found_tool_can_be_called_and_the_prompt_keeps_its_start(served, declared):
    search = {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"city": "sky"}}
    found = {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [DEFERRED_SKY]}
    first = {"input": [user(fast(call("mcp__sky__weather", city="Oslo")))], "tools": [SEARCH, *declared]}
    second = first | {"input": [*first["input"], search, found, search, found]}
    before, after = (prompt_of(served, Responses, body) for body in (first, second))
    assert "Today's." not in before and after.startswith(before) and after.count("Today's.") == 1
    assert output(served, second)[0]["namespace"] == "mcp__sky"
    assert "mcp__sky__weather" in served.exchange(Responses, second | {"tool_choice": "required"}).job.reading.grammar


def test_tools_may_come_as_an_item_at_the_start_or_later(served):
    added = {"type": "additional_tools", "role": "developer", "tools": [SKY | {"name": "functions"}]}
    ask = user(fast(call("patch", input="x")))
    assert output(served, {"input": [added, ask]})[0]["namespace"] == "functions"
    assert prompt_of(served, Responses, {"input": [added, ask]}) == prompt_of(
        served, Responses, {"input": [ask], "tools": added["tools"]}
    )
    first = {"input": [user("Hi")], "tools": [SEARCH]}
    later = first | {"input": [user("Hi"), message("assistant", "Yes?"), added, ask]}
    assert prompt_of(served, Responses, later).startswith(prompt_of(served, Responses, first))
    assert output(served, later)[0]["type"] == "custom_tool_call"


def test_hosted_tools_are_left_out_with_one_line(served, caplog, monkeypatch):
    tools._report_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("everyflop"), "propagate", True)
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "web_search_preview"}]
    plain = prompt_of(served, Responses, {"input": "Hi", "tools": [WEATHER]})
    for _ in range(2):
        assert prompt_of(served, Responses, {"input": "Hi", "tools": [*hosted, WEATHER]}) == plain
    assert caplog.text.count("hosted tool web_search") == 1
    # No search is left that could load it.
    assert "Today's." in prompt_of(served, Responses, {"input": "Hi", "tools": [DEFERRED_SKY, {"type": "tool_search"}]})


def test_allowed_tools_are_the_only_ones_shown(served):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    job = served.exchange(Responses, {"input": "Hi", "tools": [WEATHER, PATCH], "tool_choice": choice}).job
    assert all("patch" in text and "weather" not in text for text in (job.texts[0], job.reading.grammar))


def test_a_custom_tools_text_is_the_same_however_it_is_split():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('ab"\\\n\tu/é😀\0 ', k=rng.randrange(12)))
        arguments, reader = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5), CustomInput()
        cuts = sorted(rng.choices(range(len(arguments)), k=6))
        pieces = [reader.push(arguments[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) + reader.finish() == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "x"}', "x"),
        ('{"why": "y", "input": "x"}', "x"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        (r'{"input": "\d \ud83d"}', r"\d ?"),
        ("not JSON", "not JSON"),
    ],
)
def test_a_custom_tool_forgives_other_arguments(arguments, text):
    reader = CustomInput()
    assert "".join(map(reader.push, arguments)) + reader.finish() == text


def test_a_call_that_was_cut_short_is_not_offered_to_run_and_can_be_sent_back(served):
    for tool, arguments in ((PATCH, {"input": "rm -r /tmp/old"}), (WEATHER, {"city": "Llanfairpwllgwyngyll"})):
        body = {"input": [user(fast(call(tool["name"], **arguments)))], "tools": [tool], "max_output_tokens": 48}
        *events, last = streamed(served, Responses, body)
        (item,) = last["response"]["output"]
        assert (last["type"], item["status"]) == ("response.incomplete", "incomplete")
        assert tool is WEATHER or "response.output_item.done" not in [event["type"] for event in events]
        begun = item.get("input") or item["arguments"].rpartition('"')[2]
        assert begun and begun in prompt_of(served, Responses, body | {"input": [*body["input"], item, user("Go on.")]})


def test_other_items_that_agents_send(served):
    told = [{"type": "input_text", "text": "A task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    items = [
        {"type": "agent_message", "author": "/root", "recipient": "/root/child", "content": told},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "In short."}], "encrypted_content": "xx"},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    prompt = prompt_of(served, Responses, {"input": items})
    assert "user\nA task:\nCount." in prompt and "In short." in prompt and prompt.endswith("<think></think>")
    begun = message("assistant", "One, two") | {"status": "incomplete"}
    assert prompt_of(served, Responses, {"input": [user("Count."), begun]}).endswith("One, two")


def test_logprobs_spell_the_text_alone_streamed_or_not(served):
    text = "the end é"
    script = fast(f"<think>{text}</think>\n\n{text}\n{call('weather', city='Oslo')}")
    body = {"input": script, "tools": [WEATHER], "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    scores = output(served, body)[1]["content"][0]["logprobs"]
    assert bytes(byte for one in scores for byte in one["bytes"]).decode() == text
    assert [
        one for event in streamed(served, Responses, body) if "delta" in event for one in event.get("logprobs", ())
    ] == scores


def test_truncation_drops_the_oldest_turns_whole_and_leaves_room_for_the_answer(served):
    items = [message("developer", "Be brief.")]
    for number in range(40):
        made = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": f'{{"city": "#{number}#"}}'}
        items += [made, {"type": "function_call_output", "call_id": "c", "output": f"#{number}# " + "7" * 100}]
    body = {"input": items, "max_output_tokens": 1000}
    with pytest.raises(ContextLengthError):
        served.exchange(Responses, body)
    job = served.exchange(Responses, body | {"truncation": "auto"}).job
    assert 2900 < len(job.prompts[0]) <= 3096 and "Be brief." in job.texts[0]
    counts = [job.texts[0].count(f"#{number}#") for number in range(40)]
    assert counts == sorted(counts) and set(counts) == {0, 2}
    assert len(served.exchange(Responses, {"input": "7" * 9000, "truncation": "auto"}).job.prompts[0]) == 3584


def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(served):
    with pytest.raises(ContextLengthError) as caught:
        served.exchange(Responses, {"input": "7" * 5000})
    error = ApiError.of(caught.value, Responses.field_name).openai_body()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert (
        error["message"].startswith("This model's maximum context length is 4096") and error["code"] in error["message"]
    )


def test_codex_is_told_the_true_count_then_one_past_any_window_and_else_of_the_failure(served):
    overflows, history = CodexOverflows(), [user("Hi"), message("assistant", "Yes?"), user("More.")]

    def told(items, headers=None, **fields):
        body = served.exchange(Responses, CODEX | {"input": items, "stream": True} | fields)._body
        assert is_codex(headers or {}, body)
        last = sse(overflows.refusal(headers or {}, body, ContextLengthError(5000, 4096)))[-1]
        assert last["response"]["error"]["code"] == "context_length_exceeded"
        return last["type"], last["response"].get("end_turn"), last["response"]["usage"]["total_tokens"]

    failed = ("response.failed", None, 5000)
    assert told(history[:1]) == failed
    assert told(history, client_metadata={"x-codex-turn-metadata": '{"request_kind": "compaction"}'}) == failed
    assert told(history, {"originator": "codex_cli_rs"}, client_metadata=None) == failed
    asked = [("response.completed", False, total) for total in (5000, 100_000_000)]
    assert [told(history) for _ in range(3)] == [*asked, failed]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"input": []}, "input"),
        ({"input": [user("a"), {"type": "message", "role": "user"}]}, "input[1].content"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0].name"),
        ({"input": [{"type": "additional_tools"}]}, "input[0].tools"),
        ({"input": [user("a"), {"type": "reasoning", "status": "incomplete"}]}, "input[1]"),
        ({"tools": [WEATHER, {"type": "local_shell"}]}, "tools[1]"),
        ({"tools": [SKY | {"tools": [WEATHER, {"name": "a b"}]}]}, "tools[0].tools[1]"),
        ({"tools": [SKY | {"tools": [SKY]}]}, "tools[0].tools[0]"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER] * 513}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_place(served, fields, place):
    with pytest.raises(RequestError) as caught:
        served.exchange(Responses, {"input": "Hi"} | fields)
    assert caught.value.field == place
