"""Schemas as pydantic, zod and MCP servers emit them, and vLLM's structural tags: what their grammars let through."""

import json
import random
import re
from decimal import Decimal
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from everyflop.core.errors import RequestError
from everyflop.core.sampling import StructuredOutputsParams
from everyflop.frontend import formats
from everyflop.frontend.chat_format import ChatFormat, Conversation
from everyflop.frontend.grammars.constraints import compile_grammar
from everyflop.frontend.grammars.patterns import few_matches, translate
from everyflop.frontend.grammars.schemas import MAX_CONSTRAINT_CHARACTERS, json_schema
from everyflop.frontend.templates.call_text import written_calls
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools, function_definition
from tests.tiny import save_tiny_tokenizer

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A tokenizer with one special marker, and one that is text to the user."""
    tokenizer = Tokenizer.from_folder(folder := save_tiny_tokenizer(tmp_path_factory.mktemp("marked")))
    tokenizer.backend.add_special_tokens(["<|go|>", "</param>"])
    tokenizer.backend.add_tokens(["<note>"])
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_folder(folder)


@pytest.fixture(scope="module")
def admits(marked):
    from llguidance import LLMatcher, LLTokenizer

    vocabulary = LLTokenizer(marked.backend.to_str(), eos_token=marked.eos_token_id)

    def check(grammar, text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(marked.encode(text, False)) and matcher.is_accepting()

    return check


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (TEXT | {"pattern": ZOD_EMAIL}, "a.b@c.de", [".a@c.de", "a..b@c.de", "a"]),
        ({"anyOf": [{"type": "number"}, TEXT | {"pattern": PYDANTIC_DECIMAL}]}, "-1.50", ["", "-.", "a"]),
        (pydantic.TypeAdapter(Decimal).json_schema(), "-1.50", [None]),
        (pydantic.TypeAdapter(Path).json_schema(), "/a", [1]),
        (pydantic.TypeAdapter(set[int]).json_schema(), [1, 2], [["a"]]),
        (pydantic.TypeAdapter(dict[pydantic.UUID4, int]).json_schema(), {}, [{"a": "b"}]),
        ({"oneOf": [NUMBER, TEXT]}, 3, [1.5]),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", [1]),
        (TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d)[^]{3,}\Z"}, "aB1", ["ab1", "B1"]),
        (TEXT | {"pattern": r"^(['\"]).*\1$"}, "'a'", [1]),
        (TEXT | {"pattern": r"^\b[[&a]{,2}(?<!&){x}$"}, "[a{x}", ["b{x}"]),
        (NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1, "format": "int64"}, -5, [1.5]),
        (TEXT | {"nullable": True, "enum": None, "$schema": "urn:example"}, None, [1]),
        ({"type": "STRING", "maxLength": 2.0}, "ab", ["abc", 1]),
        ({"type": "dict", "required": None, "properties": {"not": {"type": "float"}}}, {"not": 1.5}, [{"not": "a"}]),
        ({"type": "object", "patternProperties": {"^a": TEXT, "^ab": TEXT}}, {"ab": "c"}, [{"ab": 1}]),
        ({"type": "object", "patternProperties": {"^a": TEXT, "^b": NUMBER}}, {"b": 1}, [{"b": "c"}]),
    ],
)
def test_a_generated_schema_is_accepted_and_enforced_as_far_as_it_can_be(marked, admits, schema, valid, invalid):
    grammar = compile_grammar(StructuredOutputsParams(json=schema))
    assert admits(grammar, json.dumps(valid))
    assert not any(admits(grammar, json.dumps(value)) for value in invalid)
    tools = Tools([function_definition("f", None, {"properties": {"v": schema}})], "required")
    forced = ChatFormat(marked).reading(Conversation(messages=[], tools=tools), "", None).grammar
    assert admits(forced, written_calls([{"name": "f", "arguments": {"v": valid}}], formats.HERMES))


class Cat(pydantic.BaseModel):
    a: Literal[1]


class Dog(pydantic.BaseModel):
    a: Literal[2]
    b: int = 0


KEYS = {"type": "object", "properties": dict.fromkeys("abc", NUMBER)}


@pytest.mark.parametrize(
    "schema",
    [
        *(KEYS | {"minProperties": least} for least in (1, 2, 3)),
        *(KEYS | {"maxProperties": most} for most in (0, 1, 2, 5)),
        KEYS | {"minProperties": 2, "maxProperties": 2, "required": ["b"]},
        KEYS | {"oneOf": [{"required": [name]} for name in "abc"]},
        {"oneOf": [KEYS | {"required": [name]} for name in "ab"]},
        pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="a")]).json_schema(),
        {
            "oneOf": [
                {"properties": {"a": NUMBER | side}, "type": "object", "required": ["a"]}
                for side in ({"maximum": 1}, {"minimum": 2})
            ]
        },
    ],
)
def test_counts_of_properties_and_one_of_admit_what_a_validator_does(admits, schema):
    grammar, validator = compile_grammar(StructuredOutputsParams(json=schema)), jsonschema.Draft202012Validator(schema)
    for names in (names for size in range(4) for names in combinations("abc", size)):
        for value in (dict.fromkeys(names, number) for number in (1, 2)):
            assert admits(grammar, json.dumps(value)) == validator.is_valid(value), value


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"oneOf": [NUMBER, {"type": "number", "maximum": 0}]}, "oneOf"),
        ({"type": "object", "properties": dict.fromkeys("abcdefghijklmn", TEXT), "maxProperties": 7}, "maxProperties"),
    ],
)
def test_what_cannot_be_made_exact_is_refused_by_name_but_in_a_tool_logged(marked, caplog, schema, named):
    with pytest.raises(RequestError, match=named):
        compile_grammar(StructuredOutputsParams(json=schema))
    compile_grammar(StructuredOutputsParams(json=schema | {"x-guidance": {"lenient": True}}))
    tools = Tools([function_definition("f", None, {"properties": {"v": schema}})], "required")
    assert ChatFormat(marked).reading(Conversation(messages=[], tools=tools), "", None).grammar
    assert named in caplog.text


def test_what_is_not_enforced_is_named_in_the_log(caplog):
    compile_grammar(StructuredOutputsParams(json={"type": "array", "unevaluatedItems": TEXT}))
    assert "unevaluatedItems" in caplog.text


def test_a_pattern_with_few_matches_is_listed_and_no_other():
    assert few_matches(r"^x\.(a|b[12])?$|^\d{1}$") == ["x.", "x.a", "x.b1", "x.b2", *"0123456789"]
    unlisted = ("^a", "a$", "^a|b$", "^a+$", "^[^a]$", "^.$", "^[a-z]{3}$", "^((a{200}){200}){200}$", r"\ba\b", "(")
    assert [few_matches(pattern) for pattern in unlisted] == [None] * len(unlisted)


def test_listing_keys_makes_a_schema_only_so_much_larger():
    schema = TEXT
    for _ in range(20):
        schema = {"patternProperties": {"^[a-p]{2}$": schema}}
    assert len(json.dumps(json_schema(schema))) < 2 * MAX_CONSTRAINT_CHARACTERS


def test_a_translated_pattern_matches_what_the_original_does(admits):
    rng = random.Random(0)
    looks = [r"(?!\.)", r"(?!.*\.\.)", r"(?!^[a.]*$)", r"(?=.*b)", r"(?!.*[^a.])", r"(?!ab)", r"(?=a|b\.)"]
    for _ in range(25):
        pattern = "^" + "".join(rng.sample(looks, 2)) + rng.choice(["[ab.]*$", r"a(?<!b)\b", "b|a$"])
        grammar = compile_grammar(StructuredOutputsParams(json={"anyOf": [TEXT | {"pattern": pattern}, NUMBER]}))
        for text in {"".join(rng.choices("ab.", k=rng.randrange(4))) for _ in range(8)}:
            matches, admitted = bool(re.search(pattern, text)), admits(grammar, json.dumps(text))
            assert admitted == matches if translate(pattern).exact else admitted >= matches, (pattern, text)


@pytest.mark.parametrize("parser", sorted({one.name for one in formats.TOOL_FORMATS.values()} - {"openai"}))
def test_a_forced_call_is_written_in_the_models_own_format(marked, admits, parser):
    schema = {"properties": {"a": TEXT, "n": NUMBER, "x": {"$ref": "#/$defs/lost"}}, "required": ["n"]}
    conversation = Conversation(messages=[], tools=Tools([function_definition("mcp/f", None, schema)], "required"))
    grammar = ChatFormat(marked, parser).reading(conversation, "", None).grammar
    for number, fits in ((1, True), ("one", False)):
        calls = [{"name": "mcp/f", "arguments": {"a": "b", "n": number}}] * 2
        assert admits(grammar, written_calls(calls, formats.TOOL_FORMATS[parser])) == fits


def const(text):
    return {"type": "const_string", "value": text}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


ANY, DIGIT = {"type": "any_text"}, {"type": "json_schema", "json_schema": NUMBER | {"minimum": 0, "maximum": 9}}
TAGS = [tag("<f=a>", DIGIT, "</f>"), tag("<f=b>", ANY, ["</f>", ";"])]
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}
SEPARATED = {"type": "tags_with_separator", "tags": TAGS, "separator": ", "}
XML = {"type": "json_schema", "style": "qwen_xml", "json_schema": {"type": "object", "properties": {"n": NUMBER}}}


@pytest.mark.parametrize(
    ("given", "valid", "invalid"),
    [
        (TRIGGERED, ["", "a <f <note>", "x<f=a>1</f><<f=b>y;z"], ["<f=c>", "<f=a>x</f>", "<f=a>1", "<f=b>y"]),
        (TRIGGERED | {"at_least_one": True}, ["<f=a>1</f> z<f=b>;"], ["", "x<f=a>1</f>"]),
        (TRIGGERED | {"stop_after_first": True, "excludes": ["no"]}, ["x", "x<f=a>1</f>"], ["<f=a>1</f>x", "a no"]),
        (
            TRIGGERED | {"triggers": ["<|go"], "tags": [tag("<|go|>a", DIGIT, "<note>")]},
            ["x<|go|>a1<note>y"],
            ["<|go|>b"],
        ),
        (sequence(tag("<t>", ANY, "</t>"), TRIGGERED), ["<t>a</</t>b<f=a>1</f>"], ["<t>a", "b"]),
        (tag("[", TRIGGERED, "]"), ["[a<f=a>1</f>b]", "[]"], ["[a", "[a]b]"]),
        (SEPARATED, ["", "<f=a>1</f>, <f=b>;"], ["<f=a>1</f><f=b>;", "x"]),
        (SEPARATED | {"at_least_one": True, "stop_after_first": True}, ["<f=b>;"], ["", "<f=b>;, <f=b>;"]),
        (sequence(ANY | {"max_chars": 2}, {"type": "optional", "content": const("!")}), ["ab", "a!"], ["abc", "!!"]),
        ({"type": "repeat", "min": 2, "max": 3, "content": const("a;")}, ["a;a;", "a;a;a;"], ["a;", "a;a;a;a;"]),
        (
            {
                "type": "or",
                "elements": [{"type": "regex", "pattern": "a+"}, {"type": "grammar", "grammar": 'root ::= "b"'}],
            },
            ["aa", "b"],
            ["ab"],
        ),
        ({"type": "dispatch", "rules": [["n=", sequence(DIGIT, const(";"))]]}, ["a n=1; n=2;"], ["n=x"]),
        (
            tag({"type": "token", "token": "<|go|>"}, XML, "."),
            ["<|go|><parameter=n>\n1\n</parameter>\n."],
            ["<|go|>{}."],
        ),
    ],
)
def test_a_structural_tag_admits_what_it_describes_and_nothing_else(marked, admits, given, valid, invalid):
    params = StructuredOutputsParams(structural_tag=json.dumps({"type": "structural_tag", "format": given}))
    grammar = compile_grammar(params, marked)
    assert [text for text in valid + invalid if admits(grammar, text)] == valid


def test_the_older_form_of_a_structural_tag_may_follow_reasoning(marked, admits):
    given = {"structures": [{"begin": "<f=a>", "schema": NUMBER, "end": "</f>"}], "triggers": ["<f="]}
    params = StructuredOutputsParams(structural_tag=json.dumps(given))
    grammar = ChatFormat(marked, None, "qwen3").reading(Conversation(messages=[]), "<think>", params).grammar
    assert admits(grammar, "<f=z></think>So <f=a>1</f>") and not admits(grammar, "</think><f=z>")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({}, "structures"),
        ({"format": {"type": "any_tokens"}}, "any_tokens"),
        ({"format": ANY | {"max_tokens": 3}}, "max_tokens"),
        ({"format": DIGIT | {"style": "glm_xml"}}, "glm_xml"),
        ({"format": TRIGGERED | {"triggers": ["<g"]}}, "no trigger"),
        ({"format": sequence(ANY, DIGIT)}, "followed by fixed text"),
        ({"format": sequence(*({"type": "optional", "content": const(str(n))} for n in range(200)))}, "limits"),
    ],
)
def test_a_structural_tag_that_cannot_be_enforced_is_refused_by_name(given, reason):
    with pytest.raises(RequestError, match=reason):
        compile_grammar(StructuredOutputsParams(structural_tag=json.dumps(given)))


@pytest.mark.parametrize("pattern", ["^score$", "^(score|rank)$", "^score$|^rank$", "^(sc[o]re|(rank){1})$"])
def test_no_comma_is_offered_once_a_patterns_few_keys_are_written(marked, admits, pattern):
    from llguidance import LLMatcher, LLTokenizer

    limited = {"patternProperties": {pattern: {"maximum": 5}}, "additionalProperties": False}
    grammar = compile_grammar(
        StructuredOutputsParams(json={"type": "object", "properties": {"score": NUMBER}} | limited)
    )
    whole = '{"score": 3, "rank": 1' if "rank" in pattern else '{"score": 3'
    assert admits(grammar, whole + "}")
    assert not admits(grammar, '{"score": 6}') and not admits(grammar, '{"score": "a"}')
    matcher = LLMatcher(LLTokenizer(marked.backend.to_str(), eos_token=marked.eos_token_id), grammar, log_level=0)
    assert matcher.consume_tokens(marked.encode(whole, False))
    assert matcher.validate_tokens(marked.encode(",", False)) == 0
