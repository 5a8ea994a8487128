"""Embeddings in place of tokens give what those tokens give, and what transformers makes of any others."""

import base64
import io

import pytest
import torch
from transformers import AutoModelForCausalLM

from everyflop import LLM, SamplingParams
from everyflop.core.errors import RequestError
from everyflop.frontend import embedded_prompts
from everyflop.server.protocols.chat import Chat
from everyflop.server.protocols.completions import Completions
from tests.server.in_process import InProcess

GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def oracle(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(model_folder):
    return LLM(model_folder, device="cpu", enable_prompt_embeds=True, max_num_batched_tokens=32, max_num_seqs=4)


@pytest.fixture(scope="module")
def served(model_folder, llm):
    served = InProcess(model_folder)
    served.engine, served.model.info = llm.engine, llm.engine.info
    return served


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def test_any_embeddings_are_continued_as_in_transformers_and_cached_by_their_content(llm, oracle, monkeypatch):
    monkeypatch.setattr(embedded_prompts, "_MAX_RUN", 20)
    prompts = torch.randn(3, 70, 64, generator=torch.Generator().manual_seed(0)) / 2
    expected = oracle.generate(inputs_embeds=prompts, max_new_tokens=6, min_new_tokens=6, do_sample=False).tolist()
    params = SamplingParams(min_tokens=6, **GREEDY)
    for given, cached in ((prompts[:2], [0, 0]), (prompts[1:], [64, 0])):
        results = llm.generate([{"prompt_embeds": one} for one in given], params, use_tqdm=False)
        assert [result.num_cached_tokens for result in results] == cached
        assert [result.outputs[0].token_ids for result in results] == expected[bool(cached[0]) :][:2]


def test_a_texts_embeddings_give_its_answer_in_a_completion_and_in_a_chat(served, oracle):
    text = "the user is with you"
    given = saved(oracle.get_input_embeddings().weight[served.model.encode(text, False)])
    embedded, plain = served.answer(Completions, GREEDY | {"prompt": text, "prompt_embeds": given})["choices"]
    assert embedded["text"] == plain["text"] != ""
    embedded, plain = (
        served.answer(Chat, GREEDY | {"messages": [{"role": "user", "content": [part, "Go on."]}]})
        for part in ({"type": "prompt_embeds", "data": given}, text)
    )
    assert embedded["choices"] == plain["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_embeds": "no base64"},
        {"prompt_embeds": saved(torch.zeros(2, 63))},
        {"prompt_embeds": saved(torch.zeros(0, 64))},
        {"prompt_embeds": saved(torch.full((2, 64), torch.nan))},
        {"prompt_embeds": saved(torch.zeros(1, 1).expand(500, 64))},
        {"prompt_embeds": saved(torch.zeros(2, 64).to_sparse())},
        {"prompt_embeds": saved({"a": 1})},
        {"prompt_embeds": saved(torch.zeros(2, 64)), "prompt_logprobs": 1},
        {"prompt_embeds": saved(torch.zeros(2, 64)), "echo": True},
    ],
    ids=range(9),
)
def test_a_refusal_names_the_field(served, fields):
    with pytest.raises(RequestError) as caught:
        served.exchange(Completions, fields)
    assert caught.value.field == "prompt_embeds"
