"""Harmony, Qwen's XML, Gemma 4, GLM and DeepSeek: what is read from an answer, and what is written into a prompt."""

import json
import random

import pytest

from everyflop.core.errors import InputError, RequestError
from everyflop.frontend import formats
from everyflop.frontend.chat_format import ChatFormat, Conversation
from everyflop.frontend.parsers.pieces import merge_pieces
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools, function_definition
from tests.frontend.families import (
    CALL_BEGIN,
    CALLS_BEGIN,
    FAMILIES,
    SEPARATOR,
    Q,
    save_family_tokenizer,
    template_tokenizer,
    written_answer,
)

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/O"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "day": {"type": "string", "format": "date"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"O": {"type": "object"}}}
TOOLS = Tools([function_definition("f", None, SCHEMA), function_definition("g-1.x", None, None)])
CLOSERS = (
    f"</arg_value> </parameter></function></tool_call> <tool_call|> <|end|><|start|> <|call|> ``` {formats.CALL_END}"
)
TRICKY = {"s": f' é "}}\\\n</parameter>\n{CLOSERS}\n', "n": -7, "b": False, "o": {"a": [CLOSERS, {}, 1.5, None]}}
USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {
        name: Tokenizer.from_folder(save_family_tokenizer(tmp_path_factory.mktemp(name), name)) for name in FAMILIES
    }


def parser_maker(tokenizer, thinking=False, tools=TOOLS, **fields):
    chat_format = ChatFormat(tokenizer)
    fields = {"messages": USER, "tools": tools, "template_variables": {"enable_thinking": thinking}} | fields
    conversation = Conversation(**fields)
    return chat_format.reading(conversation, chat_format.render(conversation, {}), None).new_parser


def parse(new_parser, chunks):
    parser = new_parser()
    return merge_pieces([piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish())


def parse_however_cut(new_parser, text):
    whole = parse(new_parser, [text])
    for chunks in (text, *([text[:cut], text[cut:]] for cut in range(0, len(text), 1 + len(text) // 30))):
        assert parse(new_parser, chunks) == whole, chunks
    return whole


def decoded(pieces):
    return [json.loads(text) if kind == "arguments" else (kind, text) for kind, text in pieces]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_read_the_same_wherever_it_is_cut(tokenizers, family):
    assert ChatFormat(tokenizers[family]).tool_format is formats.TOOL_FORMATS[family]
    text = written_answer(family, "Why <not>?", "Let me see.", [("f", TRICKY), ("g-1.x", {})])
    pieces = decoded(parse_however_cut(parser_maker(tokenizers[family], thinking=True), text))
    said = [("reasoning", "Why <not>?"), ("text", "Let me see.")]
    assert pieces == [*said, ("call", "f"), TRICKY, ("call", "g-1.x"), {}]
    one_only = parser_maker(tokenizers[family], True, Tools(TOOLS.definitions, parallel=False))
    assert decoded(parse(one_only, text)) == pieces[:4]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_streams_and_a_call_that_is_cut_short_is_not_valid(tokenizers, family):
    text = written_answer(family, "r", "t", [("f", {"n": 12, "s": "abcdef"})])
    new_parser = parser_maker(tokenizers[family], thinking=True)
    assert new_parser().push(text[: text.index("def")])[-1] == ("arguments", '{"n": 12, "s": "abc')
    for cut in range(text.index("12"), text.index("def") + 3):
        with pytest.raises(json.JSONDecodeError):
            decoded(parse(new_parser, [text[:cut]]))


def xml(**texts):
    return written_answer("qwen3_xml", "", "", [("f", texts)]).removeprefix("</think>")


F = ("call", "f")
CASES = [
    ("qwen3_xml", xml(s="12", n="12", b="True", maybe="None"), [F, {"s": "12", "n": 12, "b": True, "maybe": None}]),
    ("qwen3_xml", xml(s="null", maybe="nullify", n="many"), [F, {"s": "null", "maybe": "nullify", "n": "many"}]),
    ("qwen3_xml", xml(s='"q"', day="2026", o="{'a': (None,)}"), [F, {"s": '"q"', "day": "2026", "o": {"a": [None]}}]),
    ("qwen3_xml", xml(s="", n="NaN", x="[1]", y="word"), [F, {"s": "", "n": "NaN", "x": [1], "y": "word"}]),
    (
        "qwen3_xml",
        "<function=f><parameter=n>1</parameter><parameter=s>a</parameter></function>",
        [F, {"n": 1, "s": "a"}],
    ),
    ("qwen3_xml", "<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>\n", [F, {"s": "a"}]),
    (
        "qwen3_xml",
        xml(s="a\n</function>\n</tool_call>\nb") + "\nDone.",
        [F, {"s": "a\n</function>\n</tool_call>\nb"}, ("text", "Done.")],
    ),
    ("qwen3_xml", " Use <tool_call> and <function=h> or <function=f \n", None),
    ("gemma4", f"<|channel>thought\n<channel|>call:f{{s:{Q}a{Q}}}", [F, {"s": "a"}]),
    (
        "gemma4",
        '<|tool_call>call:f{ a b: None, "c": [x y, "\\"]",], n:1e3,}',
        [F, {"a b": None, "c": ["x y", '"]'], "n": 1e3}],
    ),
    ("gemma4", "call:h{} is no tool, nor is <|tool_call> this ", None),
    ("deepseek_v3", f"{CALLS_BEGIN}{CALL_BEGIN}f{SEPARATOR} and nothing", None),
    ("openai", " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", [F, {}]),
    ("openai", "<|channel|>analysis to=f<|constrain|>json<|message|><|call|>", [F, {}]),
    ("openai", "<|channel|>analysis to=python<|message|>1 + 1", [("reasoning", "1 + 1")]),
    (
        "openai",
        "<|channel|>final <|constrain|>json<|message|>End with <|end|>.<|return|>",
        [("text", "End with <|end|>.")],
    ),
    ("openai", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", [("reasoning", "a")]),
    (
        "openai",
        "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
        [("text", "a\nb")],
    ),
    ("openai", " No header <at> all ", None),
]


@pytest.mark.parametrize(("family", "text", "expected"), CASES)
def test_what_models_write_beside_the_usual_form(tokenizers, family, text, expected):
    assert decoded(parse_however_cut(parser_maker(tokenizers[family]), text)) == (expected or [("text", text)])


@pytest.mark.parametrize("family", FAMILIES)
def test_damaged_answers_parse_the_same_streamed_and_whole(tokenizers, family):
    rng, new_parser = random.Random(0), parser_maker(tokenizers[family], thinking=True)
    whole = written_answer(family, "r", "t", [("f", {"maybe": None, "s": "a", "o": {"a": ["b", 1]}}), ("g-1.x", {})])
    for _ in range(60):
        text = whole
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(text) + 1), rng.randrange(len(whole))
            text = text[:at] + whole[source : source + rng.randrange(25)] + text[at + rng.randrange(15) :]
        assert parse(new_parser, text) == parse(new_parser, [text]), text


@pytest.mark.slow
@pytest.mark.parametrize(("family", "model_type"), [("qwen3_xml", "qwen3_5"), ("gemma4", "gemma4")])
def test_transformers_reads_the_same_calls(tokenizers, family, model_type):
    from types import SimpleNamespace

    from transformers.cli.serving.utils import get_response_template
    from transformers.utils.chat_parsing import parse_response

    arguments = {"s": "1\n2", "n": 3, "b": True, "o": {"a": ["x", 0.5, {"y": False}]}}
    text = written_answer(family, "Why?", "", [("f", arguments), ("f", {"s": "4"})])
    template = get_response_template(None, SimpleNamespace(model_type=model_type))
    prefix = "<|turn>model\n" if family == "gemma4" else "<|im_start|>assistant\n<think>\n"
    # It follows no reference.
    tools = [function_definition("f", None, {"properties": PROPERTIES | {"o": {"type": "object"}}})]
    theirs = parse_response(text, template, prefix=prefix, tools=tools)
    calls = [call["function"] for call in theirs["tool_calls"]]
    expected = [part for call in calls for part in (("call", call["name"]), call["arguments"])]
    ours = decoded(parse(parser_maker(tokenizers[family], thinking=True), text))
    assert ours == [("reasoning", theirs["reasoning_content"]), *expected] and len(calls) == 2


def call(id_, name):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": '{"n": 1}'}}


HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "Be kind."},
    *USER,
    {"role": "assistant", "reasoning": "Both.", "content": "Wait.", "tool_calls": [call("a", "f"), call("b", "g")]},
    {"role": "tool", "tool_call_id": "b", "content": '{"from": "g"}'},
    {"role": "tool", "tool_call_id": "a", "content": "from f"},
]


def render(tokenizer, messages=HISTORY, tools=TOOLS, **variables):
    return ChatFormat(tokenizer).render(Conversation(messages=messages, tools=tools), variables)


def test_harmony_shows_every_instruction_and_each_call_with_its_own_result(tokenizers):
    prompt = render(tokenizers["openai"])
    asked = '<|start|>assistant to=functions.{}<|channel|>commentary <|constrain|>json<|message|>{{"n": 1}}<|call|>'
    told = "<|start|>functions.{} to=assistant<|channel|>commentary<|message|>{}<|end|>"
    assert "Be brief.\n\nBe kind." in prompt
    assert prompt.endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Both.<|end|>"
        + "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        + (asked.format("f") + told.format("f", "from f") + asked.format("g") + told.format("g", '{"from": "g"}'))
        + "<|start|>assistant"
    )
    assert "g-1.x" in prompt and "g-1.x" not in render(tokenizers["openai"], tools=Tools(TOOLS.definitions, "none"))


def test_harmony_knows_three_efforts(tokenizers):
    for asked, shown in (("high", "high"), ("xhigh", "high"), ("none", "low"), (None, "medium")):
        assert f"Reasoning: {shown}<" in render(tokenizers["openai"], reasoning_effort=asked)
    assert "Reasoning: low<" in render(tokenizers["openai"], enable_thinking=False)
    with pytest.raises(RequestError, match="low, medium or high"):
        render(tokenizers["openai"], reasoning_effort=["hard"])


def test_a_continued_harmony_answer_is_text_from_its_first_character(tokenizers):
    messages = [*USER, {"role": "assistant", "content": "Set"}]
    new_parser = parser_maker(tokenizers["openai"], messages=messages, continue_final_message=True)
    assert parse(new_parser, " to=5") == [("text", " to=5")]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v31"])
def test_deepseek_is_taught_its_own_form_and_shown_its_calls(tokenizers, family):
    prompt = render(tokenizers[family])
    said = written_answer(family, "", "Wait.", [("f", {"n": 1}), ("g", {"n": 1})]).removeprefix("</think>")
    assert f"assistant: {said}\n" in prompt and prompt.count(CALLS_BEGIN) == 2 and "<tool_call>" not in prompt


def test_gemma_keeps_the_words_before_a_call_before_it(tokenizers):
    assert "Both.<channel|>Wait.<|tool_call>" in render(tokenizers["gemma4"])


def test_the_tokens_that_end_a_turn_are_end_tokens(tokenizers):
    ends = {
        name: {one.token_text(id_) for id_ in one.end_token_ids} - {"<|im_end|>"} for name, one in tokenizers.items()
    }
    assert ends["openai"] == {"<|call|>", "<|return|>"} and ends["gemma4"] == {"<turn|>", "<|tool_response>"}
    assert not ends["qwen3_xml"]


def test_parsers_can_be_chosen_by_name(tokenizers):
    harmony, other = tokenizers["openai"], tokenizers["qwen3_xml"]
    assert ChatFormat(harmony, "openai", "openai_gptoss").tool_format is formats.HARMONY
    new_parser = ChatFormat(harmony, None, "none").reading(Conversation(messages=USER), "", None).new_parser
    assert parse(new_parser, written_answer("openai", "a", "b", [])) == [("text", "a\nb")]
    for tokenizer, *names in ((harmony, "hermes", None), (harmony, None, "qwen3"), (other, "openai", None)):
        with pytest.raises(InputError, match="Harmony"):
            ChatFormat(tokenizer, *names)


@pytest.mark.parametrize(
    ("sign", "parser", "text"),
    [
        (
            "<TOOLCALL>",
            None,
            '<TOOLCALL>[{"name": "f", "arguments": {"n": 1}}, {"name": "g-1.x", "arguments": {}}]</TOOLCALL>',
        ),
        ("\u53ef\u7528\u5de5\u5177 <|assistant|> metadata", None, 'f\n{"n": 1}<|assistant|>g-1.x\n{}'),
        (
            "",
            "glm47",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call><tool_call>g-1.x</tool_call>",
        ),
        ("", "glm45", '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>\n<tool_call>g-1.x\n</tool_call>'),
    ],
)
def test_calls_of_nemotron_nano_and_of_each_glm(sign, parser, text):
    chat_format = ChatFormat(template_tokenizer(sign + "{{ messages[-1].content }}"), parser)
    new_parser = chat_format.reading(Conversation(messages=USER, tools=TOOLS), "", None).new_parser
    assert decoded(parse_however_cut(new_parser, text)) == [F, {"n": 1}, ("call", "g-1.x"), {}]
    prose = "f\nis a tool, and <tool_call> a tag."
    assert parse_however_cut(new_parser, prose) == [("text", prose)]
