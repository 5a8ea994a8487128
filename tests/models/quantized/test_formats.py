"""Each format, loaded and multiplied by the engine's own layers, against an independent decoder."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from everyflop import LLM, SamplingParams
from everyflop.core.errors import ModelError
from everyflop.hardware.chip import CHIPS
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.runtime.launch import intercepting
from everyflop.layers.members import tensors_of
from everyflop.layers.parts import map_parts
from everyflop.layers.weights import DenseWeight, PackedWeight, ScaledWeight, StackedWeight, StripedWeight
from everyflop.models.config import read_fields, read_spec, spec_from_config
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.loader import Loader, load_decoder
from everyflop.models.quantization import weight_bytes
from tests.models.quantized import stored
from tests.models.quantized.stored import GPTQ, LAYER, PLAIN_FORMATS, edit_tensors, save_checkpoint

CPU = torch.device("cpu")
FLOAT8, INT8, INT4, FLOAT4 = (
    {"num_bits": bits, "type": kind} for bits, kind in [(8, "float"), (8, "int"), (4, "int"), (4, "float")]
)
BY_TOKEN = {"strategy": "token", "dynamic": True}
MICROSCALED = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = FLOAT4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": stored.FP8, "zp_dtype": stored.FP8}
LIBRARY_FORMATS = {
    "fp8 static": ("float-quantized", FLOAT8 | {"strategy": "tensor"}, FLOAT8 | {"strategy": "tensor"}),
    "fp8 dynamic": ("float-quantized", FLOAT8 | {"strategy": "channel"}, FLOAT8 | BY_TOKEN),
    "fp8 block": ("float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [64, 64]}, FLOAT8 | BY_TOKEN),
    "int8": ("int-quantized", INT8 | {"strategy": "channel"}, INT8 | BY_TOKEN),
    "w4a16": ("pack-quantized", INT4 | {"strategy": "group", "group_size": 64}),
    "w4a16 asymmetric": ("pack-quantized", INT4 | {"strategy": "group", "group_size": 32, "symmetric": False}),
    "w4a16 by row": ("pack-quantized", INT4 | {"strategy": "channel"}),
    "nvfp4": ("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
    "mxfp4": ("mxfp4-pack-quantized", FLOAT4 | MICROSCALED),
    "mxfp8": ("mxfp8-quantized", FLOAT8 | MICROSCALED, FLOAT8 | MICROSCALED | {"dynamic": True}),
}


def load(folder):
    return load_decoder(read_spec(folder), SafetensorsCheckpoint(folder, CPU), torch.float32, 128)


def assert_multiplies_as(decoder, meant, rtol=1e-6):
    """The GEMM with the identity is the matrix itself: rounding activations leaves a one-hot row as it is."""
    expected = [
        torch.cat([meant["q_proj"], meant["k_proj"], meant["v_proj"]]),
        meant["o_proj"],
        torch.stack([meant["gate_proj"], meant["up_proj"]], 1).flatten(0, 1),
        meant["down_proj"],
        meant["lm_head"],
    ]
    for linear, matrix in zip([*decoder.layers[0].linears, decoder.head], expected, strict=True):
        result = replace(linear, gated=False)(torch.eye(matrix.shape[1]))
        torch.testing.assert_close(result.T, matrix.float(), rtol=rtol, atol=0)


def assert_stays_packed(folder, decoder):
    spec, weights = read_spec(folder), [linear.weight for linear in decoder.layers[0].linears]
    assert all(isinstance(weight, ScaledWeight | PackedWeight) for weight in weights)
    predicted = weight_bytes(spec, spec.quantization, 4) - 2 * decoder.embedding.nbytes
    assert sum(weight.nbytes for weight in weights) == pytest.approx(predicted, rel=0.12)


@pytest.mark.parametrize("name", PLAIN_FORMATS)
def test_format_decodes_as_a_plain_unpacker_does(tmp_path, name):
    meant = save_checkpoint(tmp_path, *PLAIN_FORMATS[name])
    decoder = load(tmp_path)
    assert_multiplies_as(decoder, meant)
    assert_stays_packed(tmp_path, decoder)
    loader = Loader(read_spec(tmp_path), SafetensorsCheckpoint(tmp_path, CPU), torch.float32, 128)
    matrix = loader.matrix(f"{LAYER}.mlp.down_proj", stored.HIDDEN, stored.WIDTH)
    torch.testing.assert_close(matrix.rows(8, 24).dequantized(), meant["down_proj"][8:24], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", LIBRARY_FORMATS)
def test_format_decodes_as_the_compressed_tensors_library_does(tmp_path, name):
    meant = save_checkpoint(tmp_path, *stored.library_format(*LIBRARY_FORMATS[name]))
    decoder = load(tmp_path)
    # The library returns NVFP4 in bfloat16, which has eight bits of precision.
    assert_multiplies_as(decoder, meant, rtol=2**-8 if name == "nvfp4" else 1e-6)
    assert_stays_packed(tmp_path, decoder)


@pytest.mark.parametrize(
    ("format_", "chip", "rounds_inputs"),
    [
        (PLAIN_FORMATS["block fp8"], "sm_89", True),
        (PLAIN_FORMATS["block fp8"], "sm_86", False),
        (PLAIN_FORMATS["fp8"], "sm_80", False),
        (PLAIN_FORMATS["modelopt block fp8"], "sm_90", False),
        (("float-quantized", FLOAT8 | {"strategy": "channel"}), "sm_90", False),
    ],
)
def test_fp8_keeps_its_inputs_whole_if_made_so_or_on_a_chip_without_fp8(tmp_path, format_, chip, rounds_inputs):
    format_ = stored.library_format(*format_) if isinstance(format_[0], str) else format_
    meant, x = save_checkpoint(tmp_path, *format_), torch.randn(5, stored.WIDTH, generator=torch.manual_seed(0))
    with intercepting(CHIPS[chip], None):
        decoder = load(tmp_path)
    assert_stays_packed(tmp_path, decoder)
    error = (decoder.layers[0].feeds[0].down(x) - x @ meant["down_proj"].T).abs().max()
    assert 1e-2 < error < 0.3 if rounds_inputs else error < 1e-5


def test_only_formats_made_for_block_scaled_inputs_are_marked_for_them(tmp_path):
    def marked(settings, writer):
        save_checkpoint(tmp_path, settings, writer)
        weight = load(tmp_path).layers[0].mixer.qkv.weight
        return weight.mxfp8 if isinstance(weight, ScaledWeight) else weight.nvfp4_inputs

    plain = {name for name, format_ in PLAIN_FORMATS.items() if marked(*format_)}
    assert plain == {"mxfp8", "modelopt mxfp8", "modelopt nvfp4"}
    assert marked(*stored.library_format(*LIBRARY_FORMATS["nvfp4"]))
    assert not marked(*stored.library_format("nvfp4-pack-quantized", NVFP4))


@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_under_the_wrong_label_loads_right_and_is_flagged(tmp_path, caplog, version, label):
    meant = save_checkpoint(tmp_path, GPTQ | {"checkpoint_format": label}, partial(stored.gptq, version=version))
    assert_multiplies_as(load(tmp_path), meant)
    assert len(caplog.records) == 1 and f"checkpoint_format {label}" in caplog.text


def test_both_gptq_zero_conventions_give_one_matrix_and_a_false_claim_of_symmetry_is_refused(tmp_path):
    save_checkpoint(tmp_path, GPTQ, partial(stored.gptq, symmetric=False))
    with pytest.raises(ModelError, match=r"q_proj\.qzeros gives a zero point of \d+.*sym"):
        load(tmp_path)
    meant = save_checkpoint(tmp_path, GPTQ | {"sym": False}, partial(stored.gptq, symmetric=False))
    second = GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}
    save_checkpoint(tmp_path, second, partial(stored.gptq, symmetric=False, version=2))
    assert_multiplies_as(load(tmp_path), meant)


def test_modules_that_cannot_be_fused_run_apart_and_say_so(tmp_path, caplog):
    first, second = (partial(stored.gptq, order_seed=seed) for seed in (1, 2))
    meant = save_checkpoint(tmp_path, GPTQ, first, up_proj=second, k_proj=stored.unquantized)
    decoder = load(tmp_path)
    assert_multiplies_as(decoder, meant)
    assert [type(linear.weight) for linear in decoder.layers[0].linears] == [StackedWeight, PackedWeight] * 2
    assert "q_proj and 1 more: not fused" in caplog.text and "k_proj: stored and run unquantised" in caplog.text


def test_gptq_overrides_and_a_quantised_head(tmp_path, caplog):
    dynamic = {r"+:.*\.down_proj": {"group_size": 64}, r"-:.*\.o_proj": {}}
    writers = {"down_proj": partial(stored.gptq, group=64), "o_proj": stored.unquantized, "lm_head": stored.gptq}
    meant = save_checkpoint(tmp_path, GPTQ | {"dynamic": dynamic, "lm_head": True}, stored.gptq, **writers)
    assert_multiplies_as(load(tmp_path), meant)
    assert not caplog.text


def test_each_module_takes_its_most_specific_group(tmp_path):
    wide, fp8 = stored.library_format(*LIBRARY_FORMATS["fp8 dynamic"])
    narrow, w4a16 = stored.library_format(*LIBRARY_FORMATS["w4a16"])
    groups = {
        "all": narrow["config_groups"]["group_0"] | {"format": "pack-quantized"},
        "down": wide["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"], "format": "float-quantized"},
    }
    settings = narrow | {"format": "mixed-precision", "config_groups": groups, "ignore": ["re:.*o_proj"]}
    meant = save_checkpoint(tmp_path, settings, w4a16, down_proj=fp8, o_proj=stored.unquantized)
    decoder = load(tmp_path)
    assert_multiplies_as(decoder, meant)
    kinds = [type(linear.weight) for linear in decoder.layers[0].linears]
    assert kinds == [PackedWeight, DenseWeight, PackedWeight, ScaledWeight]


@pytest.mark.parametrize(
    ("name", "settings", "writer"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, stored.modelopt_nvfp4),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "FP8"}}}},
            stored.static_fp8,
        ),
        ("quantize_config.json", {"bits": 4, "group_size": 32}, stored.gptq),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}, stored.awq),
    ],
)
def test_settings_beside_the_config_are_found(tmp_path, name, settings, writer):
    meant = save_checkpoint(tmp_path, None, writer)
    (tmp_path / name).write_text(json.dumps(settings))
    assert_multiplies_as(load(tmp_path), meant)


def with_first(value):
    def change(tensor):
        wide = tensor.float()
        wide.view(-1)[0] = value
        return wide.to(tensor.dtype)

    return change


NAN = float("nan")


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("fp8", "weight_scale", None, "lacks the tensor"),
        ("fp8", "weight_scale", with_first(NAN), "NaN"),
        ("fp8", "weight", with_first(NAN), "NaN"),
        ("fp8", "weight", lambda codes: codes.float().to(torch.float8_e5m2), "stored as torch.float8_e5m2"),
        ("fp8", "weight", lambda codes: codes.bfloat16(), "stored as torch.bfloat16"),
        ("fp8", "weight_zero_point", torch.ones(1), "is not zero"),
        ("fp8", "pre_quant_scale", torch.ones(192), "no place for"),
        ("block fp8", "weight_scale_inv", None, "lacks the tensor"),
        ("block fp8", "weight_scale_inv", torch.ones(2, 2), r"has shape \[2, 2\].*\[1, 2\]"),
        # Two formats with one type of value: the scales must tell them apart.
        ("modelopt fp8", "weight_scale", torch.full((128, 6), 120, dtype=torch.uint8), "has shape"),
        ("modelopt mxfp8", "weight_scale", torch.tensor(0.1), "has shape"),
        ("modelopt mxfp8", "weight_scale", lambda scale: scale.float(), "stored as torch.float32"),
        ("modelopt mxfp8", "weight_scale", with_first(255), "NaN"),
        ("modelopt nvfp4", "weight_scale", with_first(NAN), "NaN"),
        ("modelopt nvfp4", "weight_scale_2", None, "lacks the tensor"),
        ("modelopt nvfp4", "weight_scale_2", with_first(0), "positive"),
        ("gptq", "scales", lambda scale: scale.T, "has shape"),
        ("gptq", "scales", with_first(float("inf")), "infinite"),
        ("gptq", "qweight", lambda words: words.repeat(2, 1), "has shape"),
        ("gptq", "g_idx", with_first(99), "groups of the size"),
        ("gptq", "bias", with_first(1), "no place for"),
        ("awq", "qzeros", None, "lacks the tensor"),
        ("w4a16 act-order", "weight_zero_point", with_first(9), "4 bits"),
        ("w4a16 act-order", "weight_shape", with_first(64), r"is \[64, 192\]"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, name, tensor, change, message):
    save_checkpoint(tmp_path, *PLAIN_FORMATS[name])
    edit_tensors(tmp_path, {f"mlp.down_proj.{tensor}": change})
    with pytest.raises(ModelError, match=message) as refusal:
        load(tmp_path)
    assert f"{LAYER}.mlp.down_proj.{tensor}" in str(refusal.value)


def test_input_scale_that_calibration_never_reached_changes_nothing(tmp_path):
    meant = save_checkpoint(tmp_path, *stored.library_format(*LIBRARY_FORMATS["nvfp4"]))
    edit_tensors(tmp_path, {"mlp.down_proj.input_global_scale": with_first(float("inf"))})
    assert_multiplies_as(load(tmp_path), meant, rtol=2**-8)


def test_published_mixed_precision_config_gives_each_module_its_format(data_dir):
    quantization = spec_from_config(read_fields(data_dir / "hf_configs/Qwen3.6-27B-NVFP4.json")).quantization
    mlp, mixer = (quantization.format_of(f"{LAYER}.{name}") for name in ("mlp.up_proj", "linear_attn.out_proj"))
    assert (mlp.scheme, mlp.nvfp4_inputs, mixer.scheme) == ("nvfp4", False, "fp8")
    assert quantization.format_of(f"{LAYER}.linear_attn.in_proj_a") is None


def test_packed_tensors_without_settings_are_refused(tmp_path):
    save_checkpoint(tmp_path, None, stored.static_fp8)
    with pytest.raises(ModelError, match=r"q_proj\.weight is stored as torch\.float8_e4m3fn.*no quantisation"):
        load(tmp_path)


def prompt_logprobs(llm):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    tokens = list(range(5, 45))
    result = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)[0]
    return torch.tensor(
        [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)]
    )


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_cache_scales_apply_to_an_fp8_cache_and_to_no_other(tmp_path, names):
    def start(kv_cache_dtype):
        return LLM(tmp_path, device="cpu", kv_cache_dtype=kv_cache_dtype, max_num_seqs=1, max_num_batched_tokens=16)

    save_checkpoint(tmp_path, GPTQ, stored.gptq)
    exact = prompt_logprobs(start("auto"))
    edit_tensors(
        tmp_path, {f"self_attn.{name}": torch.tensor(scale) for name, scale in zip(names, (0.05, 3.0), strict=True)}
    )
    assert torch.equal(prompt_logprobs(start("auto")), exact)
    narrow = start("fp8")
    cache = narrow.engine.runner.model.caches[0]
    assert (cache.key_scale, cache.value_scale) == pytest.approx((0.05, 3.0))
    # A scale applied on one side only would be wrong by a factor of 20 or of 3.
    assert 0 < (prompt_logprobs(narrow) - exact).abs().mean() < 0.08


@pytest.mark.parametrize("name", [name for name in PLAIN_FORMATS if "fp8" not in name])
def test_hopper_holds_each_4_bit_format_striped_and_can_move_it(tmp_path, name):
    meant = save_checkpoint(tmp_path, *PLAIN_FORMATS[name])
    with intercepting(CHIPS["sm_90"], lambda *launch: None):
        decoder = load_decoder(read_spec(tmp_path), SafetensorsCheckpoint(tmp_path, CPU), torch.bfloat16, 128)
    down = map_parts(decoder.layers[0].linears[-1].weight, torch.Tensor, torch.clone)
    assert isinstance(down, StripedWeight)
    assert sum(tensor.nbytes for tensor in tensors_of(down.striped)) == down.nbytes
    result = torch.empty(len(x := torch.eye(down.striped.columns)), down.rows)
    down.multiply(x, None, Epilogue(result))
    # An INT4 scale is rounded to the model's type.
    torch.testing.assert_close(result.T, meant["down_proj"].float(), rtol=2**-8, atol=0)
