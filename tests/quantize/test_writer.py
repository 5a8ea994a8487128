import json
import shutil
import signal
from functools import partial

import pytest
import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from safetensors.torch import load_file, save_file

from everyflop import LLM, SamplingParams
from everyflop.models.config import read_spec
from everyflop.models.linears import layer_linears
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.quantized.formats import SCHEMES
from everyflop.quantize import folder
from tests.quantize.moments import calibration_errors
from tests.tiny import save_tiny_model

TOKENS = list(range(20, 60))


def our_logprobs(model):
    llm = LLM(model, device="cpu", max_num_seqs=1, max_model_len=64)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    scored = llm.generate({"prompt_token_ids": TOKENS}, params, use_tqdm=False)[0].prompt_logprobs
    return torch.tensor([each[token].logprob for each, token in zip(scored[1:], TOKENS[1:], strict=True)])


def load_in_transformers(model):
    from transformers import AutoModelForCausalLM

    loaded, report = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    if hasattr(loaded, "hf_quantizer"):
        # FP4 would otherwise be unpacked to bfloat16 in the first pass, beside float32 activations.
        loaded.hf_quantizer.compressor.decompress_model(loaded)
        torch.nn.Module.float(loaded)
    return loaded


@torch.no_grad()
def their_logprobs(loaded):
    tokens = torch.tensor(TOKENS)
    return loaded(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]


def round_to_int8(module, given):
    step = given[0].abs().amax(-1, keepdim=True) / 127
    return (given[0] / step).round() * step


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_what_we_wrote_and_gives_our_logprobs(everyflop, source, tmp_path, scheme):
    assert scheme in everyflop("quantize", source, tmp_path, "--scheme", scheme)
    theirs, spec = load_in_transformers(tmp_path), read_spec(tmp_path)
    loader = Loader(spec, SafetensorsCheckpoint(tmp_path, torch.device("cpu")), torch.float32, 64)
    for linear_spec in layer_linears(spec, 1):
        for module, rows in linear_spec.parts:
            matrix, expected = loader.matrix(module, rows, linear_spec.columns), theirs.get_submodule(module).weight
            torch.testing.assert_close(matrix.dequantized(), expected, rtol=1e-6, atol=0)
    for name, module in theirs.named_modules():
        if scheme == "int8" and name.endswith("_proj"):
            # The checkpoint leaves the activations' step open, and the library's is the largest value over 127.5.
            module.quantization_enabled = False
            module.register_forward_pre_hook(round_to_int8)
        if scheme == "w4a8" and name.endswith("_proj"):
            assert module.quantization_scheme.input_activations == PRESET_SCHEMES["W4AFP8"]["input_activations"]
            # Only Hopper's large steps round them.
            module.quantization_enabled = False
    differences = (our_logprobs(tmp_path) - their_logprobs(theirs)).abs()
    # The last bit can tip an activation's rounding, which then moves the tokens after it.
    assert differences.mean() < (0.1 if scheme in ("fp8", "int8") else 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {"tie_word_embeddings": True}), ("qwen3", {}), ("phi3", {})]
)
def test_biases_head_norms_tied_heads_and_fused_matrices_survive(everyflop, tmp_path, texts, family, settings):
    model = save_tiny_model(tmp_path / "source", family, num_hidden_layers=1, **settings)
    everyflop("quantize", model, tmp_path / "out", "--scheme", "w4a16", "--calibration", texts[0])
    torch.testing.assert_close(
        our_logprobs(tmp_path / "out"), their_logprobs(load_in_transformers(tmp_path / "out")), rtol=0, atol=1e-3
    )


def test_fused_modules_share_nvfp4s_second_scale(everyflop, source, tmp_path):
    everyflop("quantize", source, tmp_path, "--scheme", "nvfp4")
    tensors = load_file(tmp_path / "model.safetensors")
    for block, parts in [("self_attn", "qkv"), ("mlp", ["gate", "up"])]:
        assert len({float(tensors[f"model.layers.1.{block}.{part}_proj.weight_global_scale"]) for part in parts}) == 1


def test_calibration_beats_plain_rounding_on_another_text(everyflop, source, texts, tmp_path):
    everyflop("quantize", source, tmp_path / "plain", "--scheme", "w4a16")
    printed = everyflop("quantize", source, tmp_path / "gptq", "--scheme", "w4a16", "--calibration", texts[0])
    assert "groups of 64, calibrated on 1,024 tokens" in printed
    plain, calibrated = (
        json.loads(everyflop("perplexity", tmp_path / name, texts[1], "--against", source, "--json"))["against"]
        for name in ("plain", "gptq")
    )
    assert calibrated["kl_divergence"] < 0.5 * plain["kl_divergence"]


def test_calibration_sees_the_inputs_that_transformers_gives_each_gemm(source):
    errors = calibration_errors(source, [TOKENS, TOKENS[::-1]], "cpu", torch.float32)
    assert len(errors) == 8 and max(errors) < 1e-5


def test_a_large_model_is_written_in_shards(everyflop, source, tmp_path, monkeypatch):
    everyflop("quantize", source, tmp_path / "whole", "--scheme", "w4a16")
    monkeypatch.setattr(folder, "SHARD_BYTES", 100_000)
    everyflop("quantize", source, tmp_path / "sharded", "--scheme", "w4a16")
    assert len(list((tmp_path / "sharded").glob("model-*-of-*.safetensors"))) > 2
    whole = our_logprobs(tmp_path / "whole")
    assert torch.equal(our_logprobs(tmp_path / "sharded"), whole)
    torch.testing.assert_close(their_logprobs(load_in_transformers(tmp_path / "sharded")), whole, rtol=0, atol=1e-3)
    modes = {path.stat().st_mode for path in (tmp_path / "sharded").iterdir()}
    assert len(modes) == 1 and (tmp_path / "sharded/chat_template.jinja").exists()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", "model.norm.weight"])
def test_a_failure_leaves_nothing_behind(everyflop, source, tmp_path, monkeypatch, name):
    broken = shutil.copytree(source, tmp_path / "broken")
    tensors = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
    tensors[name][3] = float("nan")
    save_file(tensors, broken / "model.safetensors")
    monkeypatch.setattr(folder, "SHARD_BYTES", 1)
    assert name in everyflop("quantize", broken, tmp_path / "out", "--scheme", "fp8", status=1)
    assert list(tmp_path.iterdir()) == [broken]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_run_that_is_stopped_has_shown_progress_and_leaves_nothing(
    everyflop, source, tmp_path, monkeypatch, number, request
):
    # As in a new process in a terminal, whatever the test run inherited or an earlier command left.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, usual)))
    monkeypatch.setattr(folder, "SHARD_BYTES", 1)
    monkeypatch.setattr(folder.ShardWriter, "finish", lambda writer: signal.raise_signal(number))
    printed = everyflop("quantize", source, tmp_path / "new/parents/out", "--scheme", "int8", status=128 + number)
    assert "Quantising layers: 1 of 2\nQuantising layers: 2 of 2" in printed and not list(tmp_path.iterdir())


def test_what_a_killed_run_left_is_removed_by_the_next_and_a_live_run_is_left_alone(tmp_path):
    (tmp_path / ".out.0123abcd.partial").mkdir()
    (tmp_path / ".out.0123abcd.partial/0").touch()
    with pytest.raises(KeyError), folder.atomic_folder(tmp_path / "out") as live:
        with folder.atomic_folder(tmp_path / "out") as second:
            assert set(tmp_path.iterdir()) == {live, second}
        raise KeyError
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_mount_point_is_refused_before_the_work_starts(everyflop, source, tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "is_mount", lambda path: path == tmp_path.resolve())
    assert "mount point" in everyflop("quantize", source, tmp_path, "--scheme", "fp8", status=2)


def test_bad_arguments_are_refused(everyflop, source, tmp_path):
    assert "already exists" in everyflop("quantize", source, source, "--scheme", "fp8", status=2)
    assert "one of fp8, int8" in everyflop("quantize", source, tmp_path, "--scheme", "w3a16", status=2)
    missing = "--calibration", tmp_path / "none.txt"
    assert "Cannot read" in everyflop("quantize", source, tmp_path, "--scheme", "w4a16", *missing, status=2)
    everyflop("quantize", source, tmp_path, "--scheme", "int8")
    assert "already quantised" in everyflop("quantize", tmp_path, tmp_path / "again", "--scheme", "fp8", status=2)


@pytest.mark.parametrize(("preset", "scheme"), [("W4AFP8", "w4a8"), ("W4A8", "w4a16")])
def test_w4a8_loads_as_the_library_itself_stores_it(tmp_path, preset, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    folder = save_tiny_model(tmp_path / "source", "llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    model = load_in_transformers(folder)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    down = model.model.layers[0].mlp.down_proj
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.data.unflatten(1, (-1, 128)).abs().amax(2) / 7
    steps = down.weight_scale.data.repeat_interleave(128, 1)
    expected = (down.weight.data / steps).round() * steps
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    spec = read_spec(folder)
    loader = Loader(spec, SafetensorsCheckpoint(folder, torch.device("cpu")), torch.float32, 64)
    assert spec.quantization.schemes == scheme
    assert torch.equal(loader.matrix("model.layers.0.mlp.down_proj", 128, 256).dequantized(), expected)
