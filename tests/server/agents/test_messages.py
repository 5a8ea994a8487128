"""/v1/messages. The requests have the shapes that Claude Code 2.1 sends."""

import os
import re
from pathlib import Path

import pytest

from everyflop.core.errors import RequestError
from everyflop.server.errors import ApiError
from everyflop.server.protocols.messages.exchange import Messages
from everyflop.server.protocols.responses.exchange import Responses
from tests.server.agents.play_engine import call
from tests.server.agents.wire import CITY, fast, prompt_of, streamed, user
from tests.server.in_process import InProcess

READ = {"name": "Read", "description": "Read a file.", "input_schema": CITY}
WEATHER = {"name": "weather", "description": "Today's.", "input_schema": CITY, "defer_loading": True}
CACHED = {"cache_control": {"type": "ephemeral"}}
CLAUDE_CODE = {
    "model": "m",
    "max_tokens": 32000,
    "tools": [READ, WEATHER],
    "metadata": {"user_id": "{}"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def used(name, *result):
    use = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {"city": "Oslo"}}
    return [turn("assistant", use), turn("user", {"type": "tool_result", "tool_use_id": "toolu_1", "content": result})]


def prompt(served, messages, **fields):
    return prompt_of(served, Messages, CLAUDE_CODE | {"messages": messages} | fields)


@pytest.mark.slow
def test_a_session_keeps_its_earlier_tokens_and_loses_nothing_under_published_templates(play):
    if not (data := os.environ.get("EVERYFLOP_TEST_DATA")):
        pytest.skip("needs EVERYFLOP_TEST_DATA for the templates")
    # Mistral's moves the system prompt to the last turn, and gpt-oss's needs its own tokens.
    for name in ("qwen2_5", "qwen3_5_think", "llama3_1", "gemma3", "Phi-4-mini-instruct"):
        served = InProcess(play.folder, 99_999, chat_template=str(Path(data, "templates", f"{name}.jinja")))
        messages, earlier = [user("First."), user("Second.")], ""
        for step in range(3):
            asking, answering = used("Read", text(f"Result {step}."))
            asking["content"].append(asking["content"][0] | {"id": "toolu_2", "input": {"city": f"Town {step}"}})
            messages += [asking, answering, turn("system", text(f"Reminder {step}.") | CACHED)]
            system = [text(f"x-anthropic-billing-header: cch={step}"), text("Be brief.") | CACHED]
            now = prompt(served, messages, system=system)
            shown = ("First.", "Second.", "Be brief.", "Read a file.", f"Town {step}", f"Result {step}.")
            assert now.startswith(earlier) and all(words in now for words in shown), name
            earlier = now[: now.index(f"Reminder {step}.") + len("Reminder 0.")]


def test_a_system_message_in_each_turn_leaves_the_earlier_prompt_as_it_was(served):
    messages, earlier = [user("Hi")], ""
    for step in range(3):
        billing = text(f"x-anthropic-billing-header: cch={step}")
        messages += [*used("Read", text("Done.")), turn("system", text(f"Reminder {step}.")), turn("system", billing)]
        now = prompt(served, messages, system=[billing, text("Be brief.")])
        assert now.startswith(earlier) and f"Reminder {step}." in now and "billing" not in now
        earlier = now


@pytest.mark.parametrize(
    "loading",
    [
        used(
            "Read", {"type": "tool_reference", "tool_name": "weather"}, {"type": "tool_reference", "tool_name": "gone"}
        ),
        [turn("system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}})],
        [turn("system", {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}})],
    ],
)
def test_a_deferred_tool_is_shown_once_where_it_is_loaded(served, loading):
    first = [user("Hi"), {"role": "assistant", "content": "Yes?"}, user("Weather.")]
    before, after = prompt(served, first), prompt(served, first + loading * 2)
    assert "Today's." not in before and after.count("Today's.") == 1
    assert after.startswith(before.removesuffix("assistant\n"))

    def grammar(messages):
        body = CLAUDE_CODE | {"messages": messages, "tool_choice": {"type": "any"}}
        return served.exchange(Messages, body).job.reading.grammar

    removal = turn("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}})
    offered = ["weather" in grammar(messages) for messages in (first, first + loading, [*first, *loading, removal])]
    assert offered == [False, True, False]


def test_a_deferred_tool_that_nothing_could_load_is_listed(served):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    forced = {"tool_choice": {"type": "tool", "name": "weather"}}
    for fields in ({"tools": [search, READ, WEATHER]}, {"tools": [WEATHER]}, forced):
        assert "Today's." in prompt(served, [user("Hi")], **fields)


def test_budget_tokens_is_the_thinking_token_budget(served):
    def rules(**fields):
        return served.exchange(Messages, {"messages": [user("Hi")], "max_tokens": 2000} | fields).job.rules

    (own,) = rules(thinking={"type": "enabled", "budget_tokens": 1024})
    assert [own] == rules(thinking_token_budget=1024) and own.reasoning is not None
    assert rules(thinking={"type": "adaptive"}) == [None]


def test_thinking_has_a_signature_and_an_empty_answer_has_a_block(served):
    body = {"messages": [user(fast("<think>Hm.</think>No."))], "max_tokens": 99}
    assert served.answer(Messages, body)["content"][0]["signature"]
    assert [
        event["delta"].get("type")
        for event in streamed(served, Messages, body)
        if "signature" in event.get("delta", ())
    ] == ["signature_delta"]
    body["messages"] = [user(fast(""))]
    assert (
        served.answer(Messages, body)["content"] == [streamed(served, Messages, body)[1]["content_block"]] == [text("")]
    )


@pytest.mark.parametrize(
    ("script", "fields", "reason"),
    [
        (call("Read", city="Oslo") + " END", {"stop_sequences": ["END"]}, "tool_use"),
        ("<think>END</think>Fine.", {"stop_sequences": ["END"]}, "end_turn"),
        ("la " * 30, {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}}, "max_tokens"),
        ("la " * 30, {"max_tokens": -1}, "end_turn"),
    ],
)
def test_stop_reasons_streamed_or_not(served, script, fields, reason):
    body = CLAUDE_CODE | {"messages": [user(fast(script))]} | fields
    assert served.answer(Messages, body)["stop_reason"] == reason
    assert streamed(served, Messages, body)[-2]["delta"] == {"stop_reason": reason, "stop_sequence": None}


def test_usage_is_the_same_at_a_streams_start_and_end_and_adds_up(served):
    body = {"messages": [user(fast("No."))], "max_tokens": 9}
    start, *_, end, _ = streamed(served, Messages, body)
    length = len(served.exchange(Messages, body).job.prompts[0])
    counts = {"input_tokens": length % 16, "cache_creation_input_tokens": length - length % 16}
    assert counts.items() <= end["usage"].items() and start["message"]["usage"] == end["usage"] | {"output_tokens": 0}
    assert served.answer(Responses, {"input": fast("No.")})["usage"]["input_tokens"] == length


def test_an_overflow_has_anthropics_words_and_a_gap_between_the_numbers(served):
    frame = len(served.exchange(Messages, {"messages": [user("")], "max_tokens": 1}).job.prompts[0])
    for length, maximum in ((5000, 4096), (4096, 4095)):
        with pytest.raises(ApiError) as caught:
            served.exchange(Messages, {"messages": [user("7" * (length - frame))], "max_tokens": 1})
        error = caught.value.anthropic_body()["error"]
        assert (caught.value.status, error["type"]) == (400, "invalid_request_error")
        assert error["message"].startswith(f"prompt is too long: {length} tokens > {maximum} maximum")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [READ, READ]}, "Two tools have the name Read"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"messages": [user("a"), turn("system", {"type": "tool_removal"})]}, "messages[1].content[0].tool"),
        ({"messages": [turn("user", {"type": "tool_addition"})]}, "messages[0].content[0]"),
        ({"messages": used("Read", {"type": "tool_reference"}, {"type": "image"})}, "content[0].content[1]"),
    ],
)
def test_a_refusal_names_the_cause(served, fields, words):
    with pytest.raises(RequestError, match=re.escape(words)):
        served.exchange(Messages, {"messages": [user("Hi")], "max_tokens": 1} | fields)


def test_structured_output_is_the_first_block_unless_thinking_is_asked_for(served, play):
    def turns_thinking_off(server, **fields):
        shape = {"format": {"type": "json_schema", "schema": CITY}}
        body = {"max_tokens": 9, "messages": [user("Hi")], "output_config": shape} | fields
        return server.exchange(Messages, body).job.texts[0].endswith("<think></think>")

    assert turns_thinking_off(served) and not turns_thinking_off(served, output_config={})
    assert not turns_thinking_off(served, thinking={"type": "adaptive"})
    assert not turns_thinking_off(InProcess(play.folder, reasoning_parser="qwen3"))
