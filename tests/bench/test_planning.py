"""`plan`, and the roofline checks that share its model. Expected values are worked by hand or published."""

import json

import pytest

from everyflop.bench.load.metrics import combine
from everyflop.bench.physics import Physics
from everyflop.bench.planning.footprint import read_footprint
from everyflop.bench.results import Load, Setup
from everyflop.core.errors import EveryflopError
from everyflop.hardware.datasheets import DATASHEETS, FIGURES, find_datasheet, match_device
from everyflop.models.quantized.formats import scheme_format
from everyflop.quantize.encoding import quantization_config
from tests.bench.harness import LLAMA_8B, command, virtual_trial
from tests.bench.mock_server import Mock

LAYERS, HEAD, KV_BYTES = 6_979_321_856, 525_336_576, 131_072  # Llama-3.1-8B.


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(tmp_path)


@pytest.fixture
def plan(tmp_path):
    def run(model, *flags):
        result = command("plan", model, "--gpu", "h100", "--json", tmp_path / "plan.json", *flags)
        return json.loads((tmp_path / "plan.json").read_text()) | {"stdout": result.stdout}

    return run


def test_llama_8b_on_an_h100(llama, plan):
    result = plan(llama, "--input-len", 2048, "--output-len", 2, "--sources")
    free = 0.92 * 80 * 2**30 - 2 * 2**30 - 2 * (LAYERS + 2 * HEAD)
    assert result["fits"]
    assert result["users_by_context"]["8192"] == free // (8192 * KV_BYTES) == 56
    assert result["decode_ceiling_tokens_s"] == pytest.approx(3.35e12 / (2 * (LAYERS + HEAD) + 2049 * KV_BYTES))
    prefill_flops = 2 * LAYERS * 2048 + 2 * HEAD + 32 * 4 * 4096 * 2048 * 2049 / 2
    assert result["prefill_ceiling_tokens_s"] == pytest.approx(2048 * 989e12 / prefill_flops)
    assert "h100_sxm.yaml" in result["stdout"]


def test_memory_sets_the_longest_context(llama, plan):
    free = 0.92 * 31.84 * 2**30 - 2 * 2**30 - 2 * (LAYERS + 2 * HEAD)
    assert plan(llama, "--gpu", "RTX 5090")["max_context"] == free // KV_BYTES
    assert plan(llama, "--gpu", "rtx5090", "--kv-cache-dtype", "fp8")["max_context"] == 131_072
    narrow = plan(llama, "--gpu", "rtx5090", "--kv-cache-dtype", "nvfp4")
    assert (narrow["kv_cache_dtype"], narrow["kv_bytes_per_token"]) == ("nvfp4", KV_BYTES * 9 // 32)


@pytest.mark.parametrize(
    ("scheme", "gpu", "bits", "prefill_gain"),
    [("fp8", "h100", 8, 2), ("fp8", "a100", 8, 1), ("w4a16", "h100", 4.125, 1), ("nvfp4", "b200", 4.5, 4)],
)
def test_quantisation_shrinks_weights_and_speeds_only_the_cards_that_have_it(
    llama, plan, scheme, gpu, bits, prefill_gain
):
    plain, narrow = (plan(llama, "--gpu", gpu, "--quantization", name) for name in ("bf16", scheme))
    assert narrow["weight_bytes"] == LAYERS * bits / 8 + 4 * HEAD
    gain = narrow["prefill_ceiling_tokens_s"] / plain["prefill_ceiling_tokens_s"]
    assert gain == pytest.approx(prefill_gain, rel=0.06)  # Attention stays in 16 bits.


@pytest.mark.parametrize(
    ("name", "billions", "scheme"),
    [
        ("Meta-Llama-3.1-70B", 70.6, "bf16"),
        ("Llama-3.2-1B-Instruct", 1.24, "bf16"),
        ("Qwen3-8B-FP8", 8.19, "fp8"),
        ("Qwen3-30B-A3B-FP8", 30.5, "fp8"),
        ("Qwen3-235B-A22B-NVFP4", 235, "nvfp4"),
        ("Mixtral-8x7B-v0.1", 46.7, "bf16"),
        ("gpt-oss-20b", 20.9, "mxfp4"),
        ("gemma-3-27b-it", 27.0, "bf16"),
        ("gemma-3-1b-it", 1.0, "bf16"),
        ("Gemma-4-31B-IT-NVFP4", 30.7, "nvfp4"),
        ("Qwen2-VL-2B-Instruct-AWQ", 1.54, "w4a16"),
        ("Genz-70b-GPTQ", 69.0, "w3a16"),
    ],
)
def test_real_configs_give_their_published_sizes(data_dir, plan, name, billions, scheme):
    result = plan(data_dir / f"hf_configs/{name}.json")
    assert (result["parameters"] / 1e9, result["quantization"]) == (pytest.approx(billions, rel=0.005), scheme)


def test_a_w4a8_checkpoint_has_the_ceiling_of_8_bit_gemms(tmp_path, plan):
    def prefill(scheme):
        settings = quantization_config(scheme_format(scheme, {4096}), ["lm_head"])
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"quantization_config": settings}))
        result = plan(tmp_path, "--gpu", "h100")
        assert result["quantization"] == scheme
        return result["prefill_ceiling_tokens_s"]

    assert prefill("w4a8") / prefill("w4a16") == pytest.approx(2, rel=0.06)


def test_experts_and_windows_cost_only_what_is_touched(data_dir):
    model = read_footprint(str(data_dir / "hf_configs/gpt-oss-20b.json"))
    # The model card gives 3.6B active parameters and a checkpoint of 12.8 GiB.
    assert (model.active_parameters / 1e9, model.weight_bytes / 2**30) == pytest.approx((3.6, 12.8), rel=0.005)
    assert model.kv_bytes(1000) == 2 * 2 * 8 * 64 * (12 * 1000 + 12 * 128)
    assert model.step_bytes(1) < 0.3 * model.step_bytes(1000)
    assert model.step_bytes(1000) == pytest.approx(model.weight_bytes - 2 * 201_088 * 2880)


def test_a_model_that_does_not_fit_is_told_how_many_gpus_it_needs(data_dir, plan):
    result = plan(data_dir / "hf_configs/Meta-Llama-3.1-70B.json")
    assert (result["fits"], result["max_context"]) == (False, 0)
    assert "It fits with --tp 2" in result["stdout"]


def test_measured_all_reduces_end_the_gain_from_more_gpus(data_dir, llama, plan, tmp_path):
    log = data_dir / "nccl/h100x4_all_reduce.txt"
    result = plan(llama, "--tp", 4, "--collectives", log)
    streaming_s = (2 * (LAYERS + HEAD) + 1088 * KV_BYTES) / (4 * 3.35e12)
    assert result["decode_ceiling_tokens_s"] == pytest.approx(1 / (streaming_s + 64 * 23.76e-6))
    assert result["gain_ends_at_tp"] == 8
    command("bench_collectives", "--from-log", log, "--json", tmp_path / "links.json")
    assert plan(llama, "--tp", 4, "--collectives", tmp_path / "links.json") == result
    with pytest.raises(EveryflopError, match="start the sweep at 8 bytes"):
        plan(llama, "--collectives", data_dir / "nccl/h100x4_all_reduce_ring_debug.log.gz")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ("--tp", 3), "split 1, 2, 4, 8, 16 ways, not 3"),
        ({}, ("--quantization", "fp7"), "quantization must be one of"),
        ({}, ("--input-len", 200_000), "context of 131,072"),
        ({"model_type": "mamba"}, (), "model_type is 'mamba'"),
        ({"hidden_size": None}, (), "hidden_size"),
        ({"quantization_config": {"quant_method": "other"}}, (), "'other' is not known"),
    ],
)
def test_what_cannot_be_planned_is_named(tmp_path, plan, changes, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | changes))
    with pytest.raises(EveryflopError, match=message):
        plan(tmp_path, *flags)


def test_datasheets_have_sources_and_do_not_match_their_slower_variants():
    assert all(".co" in sheet.source_of(figure) for sheet in DATASHEETS.values() for figure in FIGURES)
    assert find_datasheet("NVIDIA H100 80GB HBM3").key == "h100"
    assert [match_device(f"NVIDIA {name}") for name in ("H100 PCIe", "H200 NVL", "GH200", "GB200")] == [None] * 4


@pytest.mark.parametrize(
    ("users", "input_len", "ttft_ms", "itl_ms", "settings", "codes"),
    [
        (1, 16, 6, 5, {}, []),
        (1, 16, 6, 3, {}, ["above_roofline"]),
        (1, 16, 6, 3, {"quantization": "fp8"}, []),
        (1, 16, 6, 3, {"tp": 2}, []),
        (1, 16, 6, 3, {"speculative": True}, []),
        (1, 16, 500, 3, {}, ["above_roofline"]),  # A proxy that holds the stream back, then lets it go.
        (4, 4000, 6, 6, {}, ["above_roofline"]),  # Prompts that were never computed.
        (1, 16, 15, 12, {}, ["far_below_roofline"]),
        (4, 16, 15, 12, {}, []),
    ],
)
def test_a_server_is_held_against_physics(llama, users, input_len, ttft_ms, itl_ms, settings, codes):
    load = Load(num_prompts=2 * users, max_concurrency=users, input_len=input_len, output_len=16)
    run = combine(load, [virtual_trial(Mock(ttft_s=ttft_ms / 1000, itl_s=itl_ms / 1000), load)[1]])
    setup = Setup(**settings)
    Physics(read_footprint(llama, setup.quantization), DATASHEETS["h100"], setup).check(run)
    assert [finding.code for finding in run.warnings] == codes
    if (users, itl_ms) == (1, 5):
        assert run.roofline.share == pytest.approx(16 * 2 * (LAYERS + HEAD) / 3.35e12 / 0.081, rel=0.005)


def test_each_group_of_a_mixed_checkpoint_has_its_own_format(tmp_path):
    def group(bits, *targets):
        return {"weights": {"num_bits": bits, "type": "float", "group_size": 16}, "targets": targets}

    def weight_bytes(*groups):
        settings = {"quant_method": "compressed-tensors", "config_groups": dict(zip("ab", groups, strict=False))}
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"quantization_config": settings}))
        return read_footprint(str(tmp_path)).weight_bytes

    mlp = 32 * 3 * 4096 * 14336
    assert weight_bytes(group(8, "Linear"), group(4, "re:.*mlp.*")) == (LAYERS - mlp) + mlp * 4.5 / 8 + 4 * HEAD
    assert weight_bytes(group(8, "re:.*mlp.*", "lm_head")) == 2 * (LAYERS - mlp) + mlp + 3 * HEAD
