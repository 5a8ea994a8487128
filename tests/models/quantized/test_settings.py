"""What configs and the `quantization` setting ask for, and what is refused before any weight is read."""

import json

import pytest
import torch

from everyflop import LLM, SamplingParams
from everyflop.core.errors import InputError, ModelError
from everyflop.models.config import read_fields, spec_from_config
from everyflop.models.fields import Fields
from everyflop.models.quantization import choose_quantization, weight_bytes
from everyflop.models.quantized.config import read_quantization
from everyflop.models.quantized.formats import SCHEMES, Format
from tests.models.quantized import stored
from tests.models.quantized.stored import CONFIG, GPTQ, PLAIN_FORMATS, save_checkpoint

SMALL = {"device": "cpu", "max_num_seqs": 1, "max_num_batched_tokens": 16}


def spec_with(settings):
    return spec_from_config(Fields(CONFIG | {"quantization_config": settings}))


def tensors_settings(storage="pack-quantized", inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("name", "quantized", "skipped", "expected"),
    [
        ("Qwen3-8B-FP8", "model.layers.3.mlp.up_proj", "lm_head", Format("fp8", "fp8", 128, 128)),
        (
            "Qwen3-30B-A3B-FP8",
            "model.layers.0.mlp.gate_proj",
            "model.layers.0.mlp.gate",
            Format("fp8", "fp8", 128, 128),
        ),
        ("Qwen2-VL-2B-Instruct-AWQ", "model.layers.0.mlp.up_proj", "visual.fc1", Format("int4", "awq", 128, 1, False)),
        (
            "Gemma-4-31B-IT-NVFP4",
            "model.language_model.layers.1.mlp.up_proj",
            "model.language_model.layers.1.self_attn.q_proj",
            Format("fp4", "modelopt", 16, nvfp4_inputs=True),
        ),
        (
            "Qwen3-235B-A22B-NVFP4.hf_quant_config",
            "model.layers.1.mlp.experts.0.gate_proj",
            "model.layers.1.mlp.gate",
            Format("fp4", "modelopt", 16, nvfp4_inputs=True),
        ),
        (
            "gpt-oss-20b",
            "model.layers.1.mlp.experts.down_proj",
            "model.layers.1.self_attn.q_proj",
            Format("fp4", "mxfp4", 32, microscaled=True),
        ),
    ],
)
def test_published_settings_are_understood(data_dir, name, quantized, skipped, expected):
    config = read_fields(data_dir / "hf_configs" / f"{name}.json")
    quantization = read_quantization(config.nested("quantization_config") if config.get("model_type") else config)
    assert (quantization.format_of(quantized), quantization.format_of(skipped)) == (expected, None)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; supported: compressed-tensors"),
        ("gptq", "quantization_config is 'gptq'"),
        (GPTQ | {"bits": 3}, "bits is 3; supported: 4"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "down_proj.bits is 8"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a valid regular expression"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}, "version"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        (tensors_settings(num_bits=2), "group_0.weights.num_bits is 2"),
        (tensors_settings(num_bits=8), "W8A8"),
        (tensors_settings("int-quantized", {"num_bits": 8}, num_bits=8, symmetric=False), "symmetric"),
        (tensors_settings("marlin-24"), "format is 'marlin-24'"),
        (tensors_settings("dense"), "format is 'dense'"),
        (tensors_settings(type="float", group_size=64), "group_size"),
        (tensors_settings() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (tensors_settings() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (tensors_settings() | {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "kv_cache_scheme.type"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(settings, field):
    with pytest.raises(ModelError, match=field):
        spec_with(settings)


def field_paths(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from field_paths(inner, (*path, key))


def test_no_value_of_any_field_gives_a_traceback():
    for settings, _ in PLAIN_FORMATS.values():
        for *parents, key in field_paths(settings):
            for odd in (None, "", "x", -1, 0, 1.5, 4.0, 2**70, True, [], [None], [[], {}], {}, {"a": 1}):
                changed = inner = json.loads(json.dumps(settings))
                for parent in parents:
                    inner = inner[parent]
                inner[key] = odd
                try:
                    spec = spec_with(changed)
                except ModelError as refusal:
                    assert "quantization_config" in str(refusal)
                else:
                    assert weight_bytes(spec, spec.quantization, 2) > 0


def test_the_setting_may_confirm_a_checkpoints_method_and_not_contradict_it():
    gptq, plain = spec_with(GPTQ), spec_with(None)
    for name in (None, "gptq", "gptq_marlin", "w4a16"):
        assert choose_quantization(name, gptq, dummy=False) is gptq.quantization
    for name, spec, message in [
        ("fp8", gptq, "already quantised by gptq"),
        ("awq", plain, "names no quantisation"),
        ("w4a16", plain, "everyflop quantize --scheme w4a16"),
        ("bitsandbytes", plain, "must be one of fp8"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_quantization(name, spec, dummy=False)


@pytest.mark.parametrize(
    ("settings", "scheme"), [*((None, scheme) for scheme in SCHEMES), (PLAIN_FORMATS["block fp8"][0], None)]
)
def test_dummy_weights_are_packed_and_run(tmp_path, settings, scheme):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": settings}))
    llm = LLM(tmp_path, load_format="dummy", quantization=scheme, **SMALL)
    result = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=3), use_tqdm=False)[0]
    assert len(result.outputs[0].token_ids) == 3
    cost, bits = llm.engine.cost, 8 if scheme in (None, "fp8", "int8") else 4
    stored_bits = 8 * (cost.weight_bytes - 4 * cost.spec.head_parameters) / cost.parameters.dense
    assert bits < stored_bits <= bits + 0.8 and cost.fp8_layers == (bits == 8 or scheme == "w4a8")


def test_fp8_on_load_beats_scaling_each_row_by_its_largest_value_and_leaves_the_head(tmp_path):
    meant = save_checkpoint(tmp_path, None, stored.unquantized)
    decoder = LLM(tmp_path, quantization="fp8", **SMALL).engine.runner.decoder
    exact = torch.cat([meant[f"{part}_proj"] for part in "qkv"])
    ours, plain = decoder.layers[0].mixer.qkv(torch.eye(stored.HIDDEN)).T, stored.fp8(exact, block=(1, None))[1]
    ratios = (ours - exact).norm(dim=1) / (plain - exact).norm(dim=1)
    assert ratios.max() < 1 + 1e-4 and 0.5 < ratios.mean() < 0.95
    assert torch.equal(decoder.head.weight.values, meant["lm_head"])


def test_the_fit_check_counts_packed_bytes(data_dir):
    spec = spec_from_config(read_fields(data_dir / "hf_configs/Meta-Llama-3.1-8B.json"))
    sizes = [weight_bytes(spec, choose_quantization(name, spec, True), 2) / 1e9 for name in (None, "fp8", "w4a16")]
    # 6.98 billion weights in the layers, and 1.05 billion in the embedding and the head.
    assert sizes == pytest.approx([16.06, 6.98 + 2.1, 6.98 * 4.125 / 8 + 2.1], abs=0.02)
