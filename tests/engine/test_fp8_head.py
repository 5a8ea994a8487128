"""`lm_head_dtype="fp8"`, against transformers with the same rounded head."""

import numpy as np
import pytest
import torch

from everyflop.models.loading.quantized import head as head_module
from tests.engine.common import exactly, open_llm, random_ids, run, tokens
from tests.oracle import load_oracle
from tests.parallel.common import answers, sizes, threaded_llm
from tests.rollouts.common import INPROC, answer, assert_from, update, weights_in
from tests.speculation.heads import HEADS
from tests.tiny import save_tiny_model

FP8 = {"lm_head_dtype": "fp8"}
TIED = pytest.mark.parametrize("tied", [False, True])


def round_inputs(module, given):
    step = given[0].abs().amax(-1, keepdim=True) / 448
    return (given[0] / step).to(torch.float8_e4m3fn).float() * step


def rounded_oracle(folder, llm):
    """The head that the engine holds must be the stored one to within half a step of E4M3, and nothing else changed."""
    oracle, weight = load_oracle(folder), llm.engine.runner.decoder.head.weight
    held = (weight.values.float() * weight.scale.T).cpu()
    torch.testing.assert_close(held, oracle.lm_head.weight.detach(), rtol=2**-4, atol=1e-4)
    oracle.lm_head.weight = torch.nn.Parameter(held, requires_grad=False)
    oracle.lm_head.register_forward_pre_hook(round_inputs)
    return oracle


@TIED
def test_logprobs_are_those_of_the_rounded_head_before_and_after_an_update(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(head_module, "VALUES_AT_ONCE", 64 * 100)
    old, new = (save_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied) for seed in range(2))
    llm = open_llm(old, device="cpu", **FP8, **INPROC)
    assert_from(rounded_oracle(old, llm), *answer(llm))
    update(llm, weights_in(new))
    assert_from(rounded_oracle(new, llm), *answer(llm))
    assert llm.engine.cost.weight_bytes == open_llm(old, device="cpu").engine.cost.weight_bytes - 320 * (64 * 3 - 4)


@TIED
def test_ranks_give_the_single_process_output(tmp_path, tied):
    folder = save_tiny_model(tmp_path, "qwen3", tie_word_embeddings=tied, vocab_size=331)
    expected = answers(open_llm(folder, device="cpu", **FP8))
    assert not np.allclose(expected[1], answers(open_llm(folder, device="cpu"))[1], rtol=0, atol=1e-3)
    with threaded_llm(folder, **FP8, **sizes(2, 2)) as llm:
        # The last bit of a sum over ranks can tip the rounding of a row's input.
        assert np.quantile(np.abs(answers(llm)[1] - expected[1]), 0.9) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3.5", "dflash"])
def test_a_drafter_that_shares_the_head_changes_no_token(tmp_path, kind):
    head, prompts = HEADS[kind](tmp_path), [random_ids(30)]
    expected = tokens(open_llm(head.model, device="cpu", **FP8), prompts, exactly(12))
    llm = open_llm(head.model, device="cpu", speculative_config=head.settings | {"num_speculative_tokens": 3}, **FP8)
    assert tokens(llm, prompts, exactly(12)) == expected


@pytest.mark.gpu
def test_the_kernels_give_the_cpus_logprobs(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=1)
    on_gpu, on_cpu = (
        run(
            open_llm(folder, device=device, enforce_eager=True, **FP8), [random_ids(150)], exactly(1, prompt_logprobs=0)
        )[0]
        for device in ("cuda", "cpu")
    )
    pairs = zip(on_gpu.prompt_logprobs[1:], on_cpu.prompt_logprobs[1:], strict=True)
    # Hopper's FP8 sums keep about 14 bits. Rounding the head moves these by 0.1.
    assert (
        np.median([abs(ours[token].logprob - theirs[token].logprob) for ours, theirs in pairs for token in theirs])
        < 0.01
    )
