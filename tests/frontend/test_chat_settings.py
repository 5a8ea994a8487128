"""What the operator's settings do to a prompt, and to how its answer is held."""

import pytest

from everyflop.core.errors import InputError, RequestError
from everyflop.sampling.grammar import GrammarMasks
from everyflop.server.protocols.chat import BatchChat, Chat
from everyflop.server.protocols.completions import Completions
from everyflop.server.protocols.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from tests.server.conftest import script_folder  # noqa: F401
from tests.server.in_process import InProcess

HI = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather"}}]}


@pytest.fixture
def job(script_folder):  # noqa: F811
    return lambda body, kind=Chat, **settings: InProcess(script_folder, **settings).exchange(kind, body).job


def test_an_effort_is_mapped_before_the_template_sees_it(job):
    mapped = job(HI | {"reasoning_effort": "minimal"}, reasoning_effort_map={"minimal": "none"})
    assert mapped.texts == job(HI | {"reasoning_effort": "none"}).texts != job(HI).texts


def test_tools_that_may_not_be_called_can_be_hidden(job):
    body = HI | TOOLS | {"tool_choice": "none"}
    assert job(body, exclude_tools_when_tool_choice_none=True).texts == job(HI).texts != job(body).texts


def test_the_strict_level_holds_calls_that_the_request_leaves_free(job):
    assert job(HI | TOOLS).reading.grammar is None and job(HI | TOOLS, tool_strict_level="function").reading.grammar


def test_a_thinking_budget_ends_with_the_operators_words(job, tiny):
    ending = {"reasoning_end_str": "Enough.</think>"}
    (rules,) = job(HI | {"thinking_token_budget": 1}, reasoning_config=ending).rules
    assert tiny.decode(rules.reasoning.closing_ids, False) == "Enough.</think>"
    with pytest.raises(InputError, match="must end with </think>"):
        job(HI, reasoning_config={"reasoning_end_str": "</thought>"})


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_with_a_parser_named_a_plain_prompts_open_thought_comes_before_the_constraint(
    job, tiny, byte_level_folder, parser
):
    body = {"prompt": ["So <think>", "So"], "structured_outputs": {"choice": ["a"]}}
    made, masks = job(body, Completions, reasoning_parser=parser), GrammarMasks(byte_level_folder, len(tiny), [2])
    for index, text in enumerate(("Hm.</think>a" if parser else "a", "a")):
        masks.start(index, made.reading_of(index).grammar)
        assert [masks.accept(index, token) for token in [*tiny.encode(text), 2]] == [None] * (
            len(tiny.encode(text)) + 1
        )


def test_counting_has_the_operators_limit(script_folder):  # noqa: F811
    model = InProcess(script_folder, max_tokenize_tokens=3).model
    assert tokenize(model, TokenizeRequest(prompt="123"))["count"] == 3
    for route, body in ((tokenize, TokenizeRequest(prompt="1234")), (detokenize, DetokenizeRequest([9] * 4))):
        with pytest.raises(RequestError, match="--max-tokenize-tokens"):
            route(model, body)


def test_lists_of_prompts_have_the_operators_limit(script_folder):  # noqa: F811
    server = InProcess(script_folder)
    server.model.max_prompts = 2
    for kind, field, one in ((Completions, "prompt", "a"), (BatchChat, "messages", HI["messages"])):
        assert len(server.exchange(kind, {field: [one] * 2}).job.prompts) == 2
        with pytest.raises(RequestError, match="at most 2 items"):
            server.exchange(kind, {field: [one] * 3})


def test_a_chats_own_token_ids_need_the_operators_trust(job):
    body = HI | {"kv_transfer_params": {"prompt_token_ids": [7, 8]}}
    assert job(body, enable_prompt_token_ids=True).prompts == [[7, 8]] and job(body).prompts == job(HI).prompts
