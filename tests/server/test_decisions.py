"""Closed questions, against transformers' probabilities for the labels."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from everyflop import LLM
from everyflop.core.errors import RequestError
from everyflop.server.protocols.decisions.openai import Decisions
from everyflop.server.protocols.decisions.systemone import SystemOne
from tests.server.in_process import InProcess
from tests.tiny import save_tiny_model

CHOICE = {"type": "choice", "instructions": "Which?", "choices": [{"value": "tea"}, {"value": True}, {"value": "rum"}]}
SCORE = {"type": "score", "instructions": "How?", "levels": [{"label": "bad"}, {"label": "good", "description": "ok"}]}
PREDICATE = {"type": "predicate", "instructions": "Is it?", "name": "is"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer has yes and no."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=322)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for id_, word in enumerate(("yes", "no"), 320):
        tokenizer["model"]["vocab"][word] = id_
    tokenizer["model"]["ignore_merges"] = True
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def served(folder):
    served = InProcess(folder, max_model_len=512)
    served.engine = LLM(folder, device="cpu").engine
    served.model.info = served.engine.info
    return served


def test_each_options_probability_is_that_of_its_label(folder, served):
    body = {"input": [{"role": "user", "content": "A text."}], "questions": [PREDICATE, CHOICE, SCORE]}
    (predicate, choice, score), job = served.answer(Decisions, body)["answers"], served.exchange(Decisions, body).job
    model, expected = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), []
    for prompt, labels in zip(job.prompts, (["yes", "no"], "ABC", "01"), strict=True):
        ids = [served.model.tokenizer.backend.token_to_id(label) for label in labels]
        expected.append(model(torch.tensor([prompt])).logits[0, -1].softmax(-1)[ids])
    shares = [(one / one.sum()).tolist() for one in expected]
    assert predicate == {"type": "predicate", "name": "is", "probability": pytest.approx(shares[0][0], abs=1e-4)}
    assert [one["probability"] for one in choice["probabilities"]] == pytest.approx(shares[1], abs=1e-4)
    assert choice["choice"] == ["tea", True, "rum"][expected[1].argmax()]
    assert choice["confidence"] == pytest.approx(expected[1].max().item(), rel=1e-3)
    assert score["score"] == pytest.approx(shares[2][1], abs=1e-4) and "1: good - ok" in job.texts[2]

    levels = {"type": "score", "instructions": "How?", "criteria": ["bad", "good - ok"]}
    named = served.answer(SystemOne, {"state": "A text.", "questions": {"how": levels}})["answers"]["how"]
    assert named["score"] == pytest.approx(score["score"], abs=1e-4) and named["legend"]["0"] == "bad"


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"questions": []}, "questions"),
        ({"questions": [CHOICE | {"choices": [{"value": "a"}] * 2}]}, "questions"),
        ({"questions": [SCORE | {"levels": [{"label": str(level)} for level in range(11)]}]}, "questions"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"joint": True}, "joint"),
    ],
)
def test_a_refusal_names_the_field(served, fields, place):
    with pytest.raises(RequestError) as caught:
        served.exchange(Decisions, {"input": "Hi", "questions": [PREDICATE]} | fields)
    assert caught.value.field == place
