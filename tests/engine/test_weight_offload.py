"""Weights in host memory give the very answer of weights on the device."""

import json
import logging
from functools import cache

import pytest

from everyflop import EveryflopError, LoRARequest
from everyflop.engine import offloading
from everyflop.layers.host_weights import HostExperts, HostWeight
from everyflop.layers.parts import find_parts
from everyflop.models.config import spec_from_config
from everyflop.models.fields import Fields
from everyflop.models.placement import GIB, Sizes, place_weights, working_bytes
from everyflop.models.quantization import movable_bytes, weight_bytes
from tests.adapters import save_adapter
from tests.bench.harness import command
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.tiny import save_tiny_model

PROMPTS = [random_ids(length, length) for length in (40, 3, 17)]
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
LAYER_BYTES = 128 * 3 * 2048 * 768 * 2


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family, num_hidden_layers=4))


def answers(llm, **options):
    """Together, then one alone, which has other kernels."""
    params = exactly(12, temperature=5, seed=1, logprobs=2)
    results = run(llm, PROMPTS, params, **options) + run(llm, [random_ids(9, 77)], params, **options)
    return [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results]


def half_of_movable(llm):
    cost = llm.engine.cost
    return (cost.routed_bytes or cost.weight_bytes) / 2 / GIB


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("llama", {}),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"speculative_config": {"method": "ngram"}}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"load_format": "dummy", "quantization": "w4a16"}, marks=pytest.mark.slow),
        pytest.param("llama", {"quantization": "fp8"}, marks=pytest.mark.slow),
    ],
)
def test_offloaded_weights_give_the_same_bits(made, family, settings, caplog):
    whole = open_llm(made(family), **settings)
    with caplog.at_level(logging.WARNING):
        llm = open_llm(made(family), cpu_offload_gb=half_of_movable(whole), **settings)
    assert "in pinned host memory" in caplog.text
    assert answers(llm) == answers(whole)
    assert llm.engine.cost == whole.engine.cost
    moved = list(find_parts(llm.engine.runner.decoder, HostWeight if family == "llama" else HostExperts))
    assert moved
    if family != "llama":
        needed, fetched = moved[0].state.totals.tolist()
        assert len(moved[0].state.places) < fetched < needed


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_adapters_and_ranks_go_with_offloaded_weights(made, family, tmp_path):
    settings = {"enable_lora": True, "tensor_parallel_size": 2, "device": "cpu"}
    adapter, whole = LoRARequest("a", 1, str(save_adapter(made(family), tmp_path))), open_llm(made(family), **settings)
    expected, asked = answers(whole, lora_request=adapter), half_of_movable(whole) / 2
    del whole
    llm = open_llm(made(family), cpu_offload_gb=asked, **settings)
    assert any(find_parts(llm.engine.runner.decoder, HostWeight if family == "llama" else HostExperts))
    assert answers(llm, lora_request=adapter) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [True, False])
def test_real_widths_give_the_same_bits_in_graphs(tmp_path, experts):
    config = QWEN3_30B | {"num_hidden_layers": 3, "vocab_size": 320} | ({} if experts else {"model_type": "qwen3"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"load_format": "dummy", "dtype": "bfloat16", "max_model_len": 256, "max_num_seqs": 8}
    whole = open_llm(tmp_path, num_gpu_blocks_override=64, **settings)
    expected, asked = answers(whole), half_of_movable(whole)
    del whole
    llm = open_llm(tmp_path, cpu_offload_gb=asked, num_gpu_blocks_override=64, **settings)
    assert llm.engine.info.cuda_graphs
    assert answers(llm) == expected


def with_card(monkeypatch, spec, weights):
    batch = 4, 256
    monkeypatch.setattr(offloading, "_card", lambda *_: (working_bytes(spec, *batch) + weights, batch))


def test_expert_model_that_does_not_fit_starts_with_no_flag(made, monkeypatch):
    whole = open_llm(made("qwen3_moe"), max_model_len=64)
    with_card(monkeypatch, whole.engine.cost.spec, weight_bytes(whole.engine.cost.spec, None, 4) * 0.9)
    llm = open_llm(made("qwen3_moe"), max_model_len=64)
    assert any(find_parts(llm.engine.runner.decoder, HostExperts))
    assert answers(llm) == answers(whole)
    with pytest.raises(EveryflopError, match="sleep mode and weight updates need them all on the card"):
        open_llm(made("qwen3_moe"), max_model_len=64, enable_sleep_mode=True)


@pytest.mark.parametrize("card_gib", [12, 24, 32, 48, 56])
@pytest.mark.parametrize("host_gib", [16, 32, 64, 256])
def test_a_placement_fits_both_memories_or_is_refused(card_gib, host_gib):
    spec = spec_from_config(Fields(QWEN3_30B))
    sizes = Sizes.of(spec, weight_bytes(spec, None, 2), movable_bytes(spec, None, 2), 8192, 2)
    assert (sizes.movable, sizes.least_kv) == (48 * LAYER_BYTES, 8192 * 48 * 2 * 4 * 128 * 2)
    room = card_gib * GIB - working_bytes(spec, 256, 2048) - sizes.least_kv
    if sizes.weights - room + 2 * LAYER_BYTES < 0.85 * host_gib * GIB:
        placed = place_weights(sizes, card_gib * GIB, (256, 2048), host_gib * GIB)
        assert sizes.weights - placed.host_bytes + placed.cache_bytes == pytest.approx(room, abs=2)
        assert LAYER_BYTES <= placed.cache_bytes < placed.host_bytes == placed.layers * LAYER_BYTES < host_gib * GIB
    elif sizes.weights - room > 0.85 * host_gib * GIB:
        with pytest.raises(EveryflopError, match=rf"need 56.9 GiB.* can pin {0.85 * host_gib:.1f}\."):
            place_weights(sizes, card_gib * GIB, (256, 2048), host_gib * GIB)


def test_model_that_fits_in_neither_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B | {"num_hidden_layers": 1000}))
    with_card(monkeypatch, spec_from_config(Fields(QWEN3_30B)), 100 * GIB)
    with pytest.raises(EveryflopError, match=r"The weights need 1,16\d.\d GiB. The card has 100.0 GiB.* The host must"):
        open_llm(tmp_path, dtype="bfloat16")


def test_plan_predicts_the_engines_placement(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    command("plan", tmp_path, "--gpu", "rtx5090", "--host-memory-gb", 50, "--json", tmp_path / "plan.json")
    planned = json.loads((tmp_path / "plan.json").read_text())["offload"]

    def stop(*arguments):
        raise EveryflopError(json.dumps(vars(place_weights(*arguments))))

    monkeypatch.setattr(offloading, "_card", lambda *_: (0.92 * 31.84 * GIB, (256, 2048)))
    monkeypatch.setattr(offloading, "_host_bytes", lambda: 50 * GIB)
    monkeypatch.setattr(offloading, "place_weights", stop)
    with pytest.raises(EveryflopError) as stopped:
        open_llm(tmp_path, dtype="bfloat16", load_format="dummy")
    assert json.loads(str(stopped.value)) == pytest.approx(planned["placement"], rel=1e-6)
    assert 10 < planned["tokens_s"] < 50e9 / planned["placement"]["fetched_bytes"]
