"""`quantize` on models with experts, other mixers and vision towers, against transformers and compressed-tensors."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from everyflop import LLM, SamplingParams
from everyflop.core.config import EngineConfig
from everyflop.models.config import read_spec
from everyflop.models.linears import layer_linears
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.quantized.formats import SCHEMES
from everyflop.quantize import experts, writer
from everyflop.quantize.calibration import Calibration
from tests.engine.common import exactly, open_llm, tokens
from tests.quantize.test_writer import TOKENS, load_in_transformers, our_logprobs, their_logprobs
from tests.speculation.heads import HEADS
from tests.tiny import save_tiny_model
from tests.vision.families import FAMILIES, PICTURES, TinyModel

CPU = torch.device("cpu")
LAYER = "model.layers.0"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32, "num_experts": 4}
    return save_tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=1, **sizes)


def written(folder):
    return load_file(folder / "model.safetensors")


def relative(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_decodes_each_expert_as_we_run_it(everyflop, moe, tmp_path, scheme):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    everyflop("quantize", moe, tmp_path, "--scheme", scheme)
    source, tensors = written(moe), written(tmp_path)
    settings = QuantizationConfig(**json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    decoder = BaseCompressor.get_value_from_registry(settings.format)
    (block,) = Loader(read_spec(tmp_path), SafetensorsCheckpoint(tmp_path, CPU), torch.float32, 64).layer(0).feeds
    for expert in range(4):
        gate, up = block.gate_up.matrices.matrix(expert).unflatten(0, (-1, 2)).unbind(1)
        for part, ours in {"gate": gate, "up": up, "down": block.down.matrices.matrix(expert)}.items():
            prefix = f"{LAYER}.mlp.experts.{expert}.{part}_proj."
            own = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            theirs = decoder.decompress(own, settings.config_groups["group_0"])["weight"].float()
            torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
            assert relative(ours, source[f"{prefix}weight"]) < (0.03 if scheme in ("fp8", "int8") else 0.13)
    router = f"{LAYER}.mlp.gate"
    assert torch.equal(tensors[f"{router}.weight"], source[f"{router}.weight"]) and router in settings.ignore


SLOW = ("deepseek_v32", "glm4_moe", "qwen3_next", "llama4_text", "nemotron_h", "opt")


@pytest.mark.parametrize("family", ["deepseek_v3", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_transformers_loads_a_calibrated_model_and_gives_our_logprobs(everyflop, tmp_path, texts, family):
    model, out = save_tiny_model(tmp_path / "source", family), tmp_path / "out"
    everyflop("quantize", model, out, "--scheme", "w4a16", "--calibration", texts[0], "--calibration-tokens", 64)
    torch.testing.assert_close(our_logprobs(out), their_logprobs(load_in_transformers(out)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_stacked_experts_are_written_as_separate_ones_are(everyflop, tmp_path, family):
    model = save_tiny_model(tmp_path / "usual", family, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(
        tmp_path / "stacked", save_original_format=False
    )
    assert f"{LAYER}.mlp.experts.gate_up_proj" in written(tmp_path / "stacked")
    for name in ("usual", "stacked"):
        everyflop("quantize", tmp_path / name, tmp_path / f"{name}.out", "--scheme", "nvfp4")
    usual, stacked = ((tmp_path / f"{name}.out/model.safetensors").read_bytes() for name in ("usual", "stacked"))
    assert usual == stacked


def test_gpt_oss_keeps_its_interleaved_experts_and_their_biases(everyflop, tmp_path, texts):
    model = save_tiny_model(tmp_path / "source", "gpt_oss", num_hidden_layers=1)
    everyflop("quantize", model, tmp_path / "out", "--scheme", "int8", "--calibration", texts[0])
    tensors, source, under = written(tmp_path / "out"), written(model), f"{LAYER}.mlp.experts"
    up = tensors[f"{under}.5.up_proj.weight"] * tensors[f"{under}.5.up_proj.weight_scale"]
    assert relative(up, source[f"{under}.gate_up_proj"][5, :, 1::2].T) < 0.02
    assert torch.equal(tensors[f"{under}.5.up_proj.bias"], source[f"{under}.gate_up_proj_bias"][5, 1::2])
    assert (our_logprobs(tmp_path / "out") - our_logprobs(model)).abs().median() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
def test_a_model_that_takes_images_keeps_its_tower_and_names(everyflop, tmp_path, texts, family):
    (tmp_path / "source").mkdir()
    model, out = TinyModel(FAMILIES[family], tmp_path / "source"), tmp_path / "out"
    everyflop("quantize", model.folder, out, "--scheme", "w4a16", "--calibration", texts[0], "--calibration-tokens", 64)
    oracle, report = transformers.AutoModelForImageTextToText.from_pretrained(
        out, dtype=torch.float32, output_loading_info=True
    )
    prompt, params = model.prompt(PICTURES[0]), SamplingParams(max_tokens=2, temperature=0, logprobs=3)
    (result,) = LLM(out, device="cpu", max_num_seqs=1, max_model_len=256).generate(prompt, params, use_tqdm=False)
    assert not any(report.values()) and model.error(prompt, result, oracle) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3.5 moe", "deepseek v3"])
def test_a_prediction_layer_is_copied_and_still_drafts(everyflop, tmp_path, caplog, kind):
    head, out = HEADS[kind](tmp_path / "source"), tmp_path / "out"
    everyflop("quantize", head.model, out, "--scheme", "w4a16")
    llm = open_llm(out, device="cpu", speculative_config=head.settings | {"adaptive": False})
    assert tokens(llm, [TOKENS], exactly(6)) == tokens(open_llm(out, device="cpu"), [TOKENS], exactly(6))
    assert "unquantised" not in caplog.text


def test_an_expert_is_calibrated_on_the_tokens_that_transformers_routes_to_it(moe, monkeypatch):
    monkeypatch.setattr(experts, "SAMPLE_WORTH", 0)
    monkeypatch.setattr(experts, "CHUNK_TOKENS", 16)
    model, given, windows = transformers.AutoModelForCausalLM.from_pretrained(moe), [], [TOKENS, TOKENS[::-1]]
    stack = model.requires_grad_(False).model.layers[0].mlp.experts
    stack.register_forward_pre_hook(lambda _, arguments: given.extend(arguments))
    model(torch.tensor(windows))
    calibration = Calibration(read_spec(moe), SafetensorsCheckpoint(moe, CPU), torch.float32, windows)
    calibration.observe(0)
    x, chosen, weights = given
    for expert in range(4):
        weight = (weights * (chosen == expert)).sum(1, keepdim=True)
        gate, up = (x @ stack.gate_up_proj[expert].T).chunk(2, 1)
        inputs = x * weight, torch.nn.functional.silu(gate) * up * weight
        for moments, rows in zip(calibration.routed.moments(expert), inputs, strict=True):
            assert relative(moments, rows.T @ rows) < 1e-5


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_other_mixers_are_calibrated_on_what_transformers_gives_them(tmp_path, family):
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, family)), {}
    for name, module in model.requires_grad_(False).named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0].flatten(0, -2)}))
    spec, windows = read_spec(tmp_path), [TOKENS, TOKENS[::-1]]
    model(torch.tensor(windows))
    calibration = Calibration(spec, SafetensorsCheckpoint(tmp_path, CPU), torch.float32, windows)
    for index in range(len(spec.layers)):
        calibration.observe(index)
        for linear_spec in layer_linears(spec, index):
            rows = inputs[linear_spec.name]
            assert relative(calibration.take_moments(linear_spec), rows.T @ rows) < 1e-4
        calibration.advance()


def test_an_expert_that_no_token_reaches_is_still_better_than_plain_rounding(everyflop, tmp_path, texts, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_VALUES", 40_000)
    settings = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    model = save_tiny_model(tmp_path / "source", "deepseek_v3", **settings)
    source = {name: value.clone() for name, value in written(model).items()}
    source[f"{LAYER}.mlp.gate.e_score_correction_bias"].zero_()[3] = -100
    save_file(source, model / "model.safetensors")
    everyflop("quantize", model, tmp_path / "plain", "--scheme", "w4a16")
    printed = everyflop("quantize", model, tmp_path / "gptq", "--scheme", "w4a16", "--calibration", texts[0])
    assert "No token was routed to 1 of the experts" in printed
    theirs, given = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False), []
    theirs.model.layers[0].mlp.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0][0]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    theirs(torch.tensor([tokenizer.encode(texts[1].read_text(encoding="utf-8"))[:400]]))
    for expert in range(8):
        module, errors = f"{LAYER}.mlp.experts.{expert}.up_proj", []
        for folder in (tmp_path / "plain", tmp_path / "gptq"):
            loader = Loader(read_spec(folder), SafetensorsCheckpoint(folder, CPU), torch.float32, 64)
            change = loader.matrix(module, 32, 64).dequantized() - source[f"{module}.weight"]
            errors.append((given[0] @ change.T).norm())
        assert errors[1] < 0.9 * errors[0]


def test_experts_that_could_not_be_loaded_are_not_written(everyflop, tmp_path):
    narrow = save_tiny_model(tmp_path / "narrow", "qwen3_moe", num_hidden_layers=1, moe_intermediate_size=48)
    assert "experts' 48 columns" in everyflop("quantize", narrow, tmp_path / "out", "--scheme", "w4a16", status=1)
    extra = f"{LAYER}.mlp.experts.8.up_proj.weight"
    save_file(
        {name: value.clone() for name, value in written(narrow).items()} | {extra: torch.ones(48, 64)},
        narrow / "model.safetensors",
    )
    assert extra in everyflop("quantize", narrow, tmp_path / "out", "--scheme", "fp8", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_a_gpu_calibrates_as_the_cpu_does(tmp_path, texts, family):
    model = save_tiny_model(tmp_path / "source", family, first_k_dense_replace=0)
    for device in ("cpu", "cuda"):
        source = EngineConfig(model=str(model), device=device, dtype="float32")
        writer.quantize_model(source, tmp_path / device, "w4a16", texts[0], 256)
    on_cpu, on_gpu = written(tmp_path / "cpu"), written(tmp_path / "cuda")
    words = [(on_cpu[name] == on_gpu[name]).flatten() for name in on_cpu if re.match(rf"{LAYER}\..*_packed", name)]
    # One tipped rounding changes the rest of its row. With other moments, hardly a word would be the same.
    assert torch.cat(words).float().mean() > 0.9
