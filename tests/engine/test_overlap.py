"""Steps that run as two halves out of phase."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from everyflop.core.errors import EveryflopError
from everyflop.core.overlap import OverlapCosts
from everyflop.hardware.chip import CHIPS
from everyflop.hardware.roofline import Ceilings
from everyflop.kernels.runtime.lanes import Lane, Lanes
from everyflop.kernels.runtime.launch import intercepting
from everyflop.runner import overlap
from everyflop.runner import runner as runner_module
from everyflop.runner.halves import Halves
from everyflop.runner.overlap import is_plain
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.oracle import all_logprobs, load_oracle
from tests.tiny import save_tiny_model


def always_split(halves, monkeypatch):
    """Returns the list that gets each plan which runs in halves."""
    plans = []

    def choose(plan):
        plans.append(plan)
        return min(size for size in halves.costs.sizes if size >= len(plan.token_ids))

    monkeypatch.setattr(halves, "choose", choose)
    return plans


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_halves_give_the_logprobs_of_transformers(family, tmp_path, monkeypatch):
    save_tiny_model(tmp_path, family)
    llm = open_llm(tmp_path, device="cpu", max_num_batched_tokens=32)
    runner, lane = llm.engine.runner, Lane(torch.cpu.Stream(), 1)
    costs = OverlapCosts((16, 32), *[1.0] * 4)
    runner.halves = Halves(runner.model, runner.page_tables[0], costs, Lanes(lane, lane))
    monkeypatch.setattr(runner_module, "MOST_WHOLE_TOKENS", 1)
    plans = always_split(runner.halves, monkeypatch)

    prompts = [random_ids(length, length) for length in (1, 3, 2, 70, 5, 31, 17, 44)]
    results = run(llm, prompts, exactly(9, logprobs=0))
    assert any(plan.is_decode for plan in plans) and any(plan.counts.max() > 16 > plan.counts.min() for plan in plans)
    oracle = load_oracle(tmp_path)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        expected = all_logprobs(oracle, prompt + output.token_ids)[len(prompt) - 1 : -1]
        assert output.token_ids == expected.argmax(1).tolist()
        logprobs = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def test_only_dense_fp8_layers_with_full_attention_run_in_halves(tmp_path):
    save_tiny_model(tmp_path)
    fp8, wide = (open_llm(tmp_path, device="cpu", quantization=name).engine.runner.decoder for name in ("fp8", None))
    layer = fp8.layers[0]
    assert is_plain(layer) and not is_plain(wide.layers[0])
    assert not is_plain(replace(layer, mixer=replace(layer.mixer, window=8)))
    assert not is_plain(replace(layer, feeds=wide.layers[0].feeds))


def test_steps_stay_whole_where_the_sms_cannot_be_divided_or_the_card_has_little_power(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, head_dim=128)
    settings = {"dtype": "bfloat16", "block_size": 32, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 512}
    runner = open_llm(tmp_path, device="cpu", quantization="fp8", **settings).engine.runner

    def opened(divide, flops=1.45e15, chip="sm_90"):
        monkeypatch.setattr(overlap, "divide_sms", divide)
        with intercepting(CHIPS[chip], None):
            return overlap.open_halves(runner.model, runner.page_tables[0], Ceilings(3.1e12, flops / 2, flops))

    monkeypatch.setattr("everyflop.core.overlap.LEAST_GAIN", 0)
    assert opened(divide := Mock()) and divide.call_args.args[1] == 96
    assert opened(divide, flops=1e15) is opened(divide, chip="sm_120") is None
    assert opened(Mock(side_effect=EveryflopError("refused"))) is opened(Mock(side_effect=RuntimeError)) is None


@pytest.mark.gpu
def test_halves_in_graphs_give_what_whole_steps_give(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    save_tiny_model(tmp_path, head_dim=128, max_position_embeddings=512, **sizes)
    monkeypatch.setattr("everyflop.core.overlap.LEAST_GAIN", 0)
    monkeypatch.setattr(overlap, "LEAST_FP8_FLOPS_PER_SECOND", 0)
    settings = {"dtype": "bfloat16", "block_size": 32, "max_num_seqs": 700, "max_num_batched_tokens": 1024}
    llm = open_llm(tmp_path, quantization="fp8", kv_cache_dtype="fp8", **settings)
    if (halves := llm.engine.runner.halves) is None:
        pytest.skip("needs Hopper")
    prompts = [random_ids(20 + seed % 100, seed) for seed in range(700)]

    def logprobs():
        llm.reset_prefix_cache()
        results = run(llm, prompts, exactly(100, logprobs=0, allowed_token_ids=[7]))
        return torch.tensor([[entry[7].logprob for entry in result.outputs[0].logprobs] for result in results])

    monkeypatch.setattr(halves, "choose", lambda plan: None)
    whole, plans = logprobs(), always_split(halves, monkeypatch)
    errors = (logprobs() - whole).abs()
    assert any(plan.is_decode for plan in plans) and not all(plan.is_decode for plan in plans)
    # A wrong context moves a logprob as far as the requests lie apart.
    assert errors.mean(1).max() < whole.std(0).mean() / 5
