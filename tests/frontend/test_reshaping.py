"""Every conversation that a client may send reaches the model whole, through the templates that models publish."""

import json
import os
import random
from functools import cache
from pathlib import Path

import pytest

from everyflop.core.errors import RequestError
from everyflop.frontend.chat_format import ChatFormat, Conversation
from everyflop.frontend.templates import loops
from everyflop.frontend.templates.call_text import as_object
from everyflop.frontend.templates.messages import MAX_MESSAGES, Verbatim
from everyflop.frontend.tools import Tools, function_definition
from tests.frontend.conversations import Client, check_earlier_turns_stay, check_whole
from tests.frontend.families import FAMILIES, template_tokenizer
from tests.tiny import CHAT_TEMPLATE

LLAMA, NEMO, GEMMA4 = "llama3_1", "mistralai-Mistral-Nemo-Instruct-2407", "google-gemma-4-31B-it"
PHI, QWEN35 = "Phi-4-mini-instruct", "qwen3_5_think"
PUBLISHED = [LLAMA, NEMO, GEMMA4, PHI, QWEN35, "gemma3", "gptoss", "qwen2_5", "qwen3"]
OWN = {
    "tiny": CHAT_TEMPLATE,
    "deepseek": FAMILIES["deepseek_v31"][0],
    "deepseek_v32": FAMILIES["deepseek_v32"][0],
    "glm4": """{{ '\u53ef\u7528\u5de5\u5177' + tools | tojson if tools }}{% for m in messages %}
        {%- if m.role in ('system', 'user', 'assistant', 'observation') %}<|{{ m.role }}|>{{ m.metadata }}
{{ m.content }}{% endif %}{% endfor %}<|assistant|>""",
    "tools_at_user": """{% for m in messages %}{{ tools | tojson if tools and m.role == 'user' }}
        [{{ m.role }}: {{ m.content }}]{% endfor %}""",
    "needs_reasoning": """{% for m in messages %}
        [{{ m.role }}: {{ m.reasoning_content + '|' if m.role == 'assistant' }}{{ m.content }}]{% endfor %}""",
    "needs_functions": "{{ functions + datetime }}{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}",
    "last_message": "In: {{ messages[-1].content }}",
    "strict": """{% for m in messages %}
        {% if m.role != loop.cycle('user', 'assistant') or not m.content %}{{ raise_exception('No.') }}{% endif %}
        [{{ m.content }}]{% endfor %}""",
}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = Tools([function_definition("weather", "Tells the weather.", CITY)])


@cache
def tokenizer_of(name):
    if name in OWN:
        return template_tokenizer(OWN[name])
    if not (data := os.environ.get("EVERYFLOP_TEST_DATA")):
        pytest.skip("The published templates are in EVERYFLOP_TEST_DATA, which is not set.")
    return template_tokenizer((Path(data) / "templates" / f"{name}.jinja").read_text(encoding="utf-8"))


@cache
def format_of(name):
    return ChatFormat(tokenizer_of(name))


def render(name, *messages, tools=TOOLS, **variables):
    return format_of(name).render(Conversation(messages=list(messages), tools=tools), variables)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*cities, content=None, **fields):
    functions = {city: {"name": "weather", "arguments": json.dumps({"city": city})} for city in cities}
    calls = [{"id": city.ljust(9, "0"), "type": "function", "function": one} for city, one in functions.items()]
    return said("assistant", content, tool_calls=calls, **fields)


def result(city):
    return said("tool", f"Rain in {city}.", tool_call_id=city.ljust(9, "0"))


SYSTEM, ASKED = said("system", "Be brief."), said("user", "Weather?")


@pytest.mark.parametrize("name", [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)])
def test_any_conversation_renders_whole_and_keeps_its_earlier_turns(name):
    for seed in range(40 if name in OWN else 250):
        conversation = Client(random.Random(seed)).conversation()
        check_whole(format_of(name), *conversation)
        if name != "last_message":
            check_earlier_turns_stay(format_of(name), *conversation)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_template_shows_already_renders_as_in_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages, tools = [SYSTEM, ASKED, said("assistant", "Where?"), said("user", "Oslo.")], Tools()
    if name == NEMO:
        del messages[0]
    if name not in (PHI, "gemma3"):
        asking, tools = calling("Oslo", content="", reasoning_content="Ask.", thinking="Ask."), TOOLS
        asking["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
        messages += [asking, result("Oslo")]
    tokens, source = tokenizer_of(name).named_tokens, tokenizer_of(name).chat_template
    [theirs], _ = render_jinja_template(
        [messages], tools.definitions or None, chat_template=source, add_generation_prompt=True, **tokens
    )
    if name == "gptoss":
        # The template departs in these two ways from the format that the model writes and was trained on.
        theirs = theirs.replace("commentary json", "commentary <|constrain|>json")
        theirs = theirs.replace('"Rain in Oslo."', "Rain in Oslo.")
    assert render(name, *messages, tools=tools) == theirs


def test_llama_sees_two_calls_each_with_its_own_result():
    prompt = render(LLAMA, ASKED, calling("Oslo", "Rome", content="Both."), result("Rome"), result("Oslo"))
    turn = '{0}{{"name": "weather", "parameters": {{"city": "{1}"}}}}<|eot_id|>'
    turn += '<|start_header_id|>ipython<|end_header_id|>\n\n"Rain in {1}."<|eot_id|>'
    turn += "<|start_header_id|>assistant<|end_header_id|>\n\n"
    assert prompt.endswith("\n\n" + turn.format("Both.\n\n", "Oslo") + turn.format("", "Rome"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", "<s><start_of_turn>user\nWeather?\n\nNow.<end_of_turn>\n<start_of_turn>model\n"),
        (NEMO, "<s>[INST]Weather?\n\nNow.[/INST]"),
    ],
)
def test_two_user_turns_in_a_row_become_one(name, expected):
    assert render(name, ASKED, said("user", "Now."), tools=Tools()) == expected


def test_phi_sees_its_tools_where_it_was_trained_to():
    listed = json.dumps([TOOLS.definitions[0]["function"]])
    expected = f"<|system|>Be brief.<|tool|>{listed}<|/tool|><|end|><|user|>Weather?<|end|><|assistant|>"
    assert render(PHI, SYSTEM, ASKED) == expected


def test_mistral_keeps_the_system_prompt_after_a_result_and_lists_the_tools_once():
    asking = calling("Oslo")
    asking["tool_calls"][0]["id"] = "call_1"
    prompt = render(NEMO, SYSTEM, ASKED, asking, result("Oslo"), *[ASKED, said("assistant", "Rain.")] * 2)
    assert prompt.startswith("<s>[INST]Be brief.\n\nWeather?[/INST][TOOL_CALLS]")
    assert prompt.count("[AVAILABLE_TOOLS]") == 1
    assert "Be brief." in render(NEMO, SYSTEM, ASKED, asking, result("Oslo"))


@pytest.mark.parametrize("name", [QWEN35, "gptoss"])
def test_a_system_message_in_each_later_turn_leaves_the_earlier_tokens(name):
    messages = [SYSTEM, ASKED, said("system", "It is Monday.")]
    for city in ("Oslo", "Rome"):
        before = render(name, *messages)
        messages += [calling(city, reasoning_content="Ask."), result(city), said("system", f"Mind {city}.")]
        assert (after := render(name, *messages)).startswith(before) and f"Mind {city}." in after


@pytest.mark.parametrize(
    ("name", "shown"),
    [("tiny", '"arguments": {"city": "Os}'), (QWEN35, "<parameter=city>\nOs\n"), (NEMO, '{"city": "Os"}')],
)
def test_a_call_that_was_cut_short_can_be_sent_back(name, shown):
    asking = calling("Oslo")
    asking["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert shown in render(name, ASKED, asking, said("user", "Go on."))


def test_arguments_are_closed_wherever_they_were_cut():
    text = json.dumps({"a": ['é"}', {"b": 12}], "cd": "e"})
    for cut in range(1, len(text)):
        closed = as_object(Verbatim(text[:cut]))
        assert "arguments" not in closed and (cut < text.index("]") or closed["a"] == ['é"}', {"b": 12}])


def test_a_template_that_ignores_tools_is_taught_them_and_shown_its_calls():
    prompt = render("strict", SYSTEM, ASKED, calling("Oslo"), result("Oslo"))
    assert prompt.index("Be brief.") < prompt.index('"description": "Tells the weather."') < prompt.index("Weather?")
    assert '[<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>]' in prompt
    assert prompt.endswith("[<tool_response>\nRain in Oslo.\n</tool_response>]")


def test_the_other_keys_of_a_text_part_reach_a_template_that_reads_them():
    template = "{% for m in messages %}{{ 'To ' + m.content[0].language + ': ' + m.content[0].text }}{% endfor %}"
    asked = said("user", [{"type": "text", "text": "Hi", "language": "es"}])
    assert ChatFormat(template_tokenizer(template)).render(Conversation(messages=[asked]), {}) == "To es: Hi"
    assert render("tiny", asked) == render("tiny", said("user", "Hi"))


def test_an_empty_answer_can_be_continued():
    conversation = Conversation(messages=[said("user", ""), said("assistant", "")], continue_final_message=True)
    assert format_of("strict").render(conversation, {}).split() == ["[...]", "["]


def test_older_and_other_spellings_render_like_the_usual_ones():
    usual = render("qwen3", ASKED, calling("Oslo", reasoning_content="Ask."), result("Oslo"))
    function, thought = calling("Oslo")["tool_calls"][0]["function"], [{"type": "thinking", "thinking": "Ask."}]
    older = [said("assistant", thought, function_call=function), said("function", "Rain in Oslo.", name="weather")]
    assert render("qwen3", ASKED, *older) == usual


def test_a_result_may_be_an_object_or_nothing():
    asked = [ASKED, calling("Oslo")]
    assert render("tiny", *asked, said("tool", {"a": 1})) == render("tiny", *asked, said("tool", '{"a":1}'))
    assert render("tiny", *asked, {"role": "tool"}) == render("tiny", *asked, said("tool", ""))


def test_reasoning_in_an_answer_is_dropped_but_a_mention_of_its_marker_is_kept():
    answers = ("<think>Hm.</think>Rain.", "Close it with </think>.")
    inline, mention = (render("qwen3", ASKED, said("assistant", answer), ASKED) for answer in answers)
    assert "assistant\nRain.<" in inline and "assistant\nClose it with </think>.<" in mention


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA4, "gptoss"])
def test_a_long_tool_loop_takes_a_bounded_number_of_steps_a_message(name, monkeypatch):
    messages = [ASKED, *[calling("Oslo"), result("Oslo")] * 100]
    cities = [f"c{number}c" for number in range(200)]
    messages += [calling(*cities), *map(result, cities)]
    expected = render(name, *messages)
    monkeypatch.setattr(loops, "MAX_ITERATIONS", 25 * len(messages))
    assert render(name, *messages) == expected


def test_conversations_and_loops_have_limits(monkeypatch):
    with pytest.raises(RequestError, match="limit is 20,000"):
        render("tiny", *[ASKED] * (MAX_MESSAGES + 1))
    monkeypatch.setattr(loops, "MAX_ITERATIONS", 1_000)
    endless = template_tokenizer("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    with pytest.raises(RequestError, match="1,000 iterations"):
        endless.render_chat([ASKED])
