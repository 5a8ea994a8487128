"""Shared prefixes: the kernels against the reference, and the engine against transformers."""

import pytest

from everyflop.hardware.chip import chip_of
from everyflop.kernels.validation import attention_cases
from everyflop.runner import shared_prefixes as inputs
from everyflop.scheduler import shared_prefixes as tree
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.kernels.devices import DEVICE, HALF
from tests.oracle import all_logprobs, load_oracle
from tests.tiny import save_tiny_model


@pytest.mark.kernel
@pytest.mark.slow
def test_groups_among_unrelated_sequences_match_the_reference():
    case = attention_cases.shared_case((6, 2), 24, fp8=True, sinks=True, dtype=HALF)
    assert case.error(DEVICE) <= case.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("page_size", "fp8"), [(16, False), (32, False), (32, True), (128, False)])
def test_real_heads_match_the_reference_on_any_size_of_page(page_size, fp8, monkeypatch):
    monkeypatch.setattr(attention_cases, "PAGE_SIZE", page_size)
    case = attention_cases.shared_case((32, 8), 128, fp8=fp8)
    if not case.applies(chip_of(DEVICE)):
        pytest.skip("not for this chip")
    assert case.error(DEVICE) <= case.tolerance


@pytest.mark.kernel
@pytest.mark.slow
def test_nested_groups_with_drafts_and_samples_match_transformers(tmp_path, monkeypatch):
    for module in (inputs, tree):
        monkeypatch.setattr(module, "MIN_SAVED_KEYS", 1)
    monkeypatch.setattr(tree, "MIN_SHARED_KEYS", 128)
    monkeypatch.setattr(tree, "MEMBER_COST_KEYS", 0)
    plans, send = [], inputs.SharedPrefixInputs.send
    monkeypatch.setattr(
        inputs.SharedPrefixInputs, "send", lambda self, plan, *rest: plans.append(plan) or send(self, plan, *rest)
    )
    folder = save_tiny_model(tmp_path, num_hidden_layers=1)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
    llm = open_llm(folder, max_num_seqs=4, max_model_len=300, async_scheduling=True, speculative_config=drafts)
    system, document = random_ids(130), random_ids(140, 1)
    prompts = [system + document, random_ids(9, 2), system + random_ids(5, 3)]
    results = run(llm, prompts, [exactly(6, n=count, temperature=1, seed=0, logprobs=0) for count in (2, 1, 1)])

    assert any(plan.assumed_lengths is not None and plan.shared.ends.tolist() == [128, 256] for plan in plans)
    oracle = load_oracle(folder)
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            expected = all_logprobs(oracle, prompt + output.token_ids)[len(prompt) - 1 :]
            for entry, token, row in zip(output.logprobs, output.token_ids, expected, strict=False):
                assert entry[token].logprob == pytest.approx(row[token].item(), abs=2e-3)
