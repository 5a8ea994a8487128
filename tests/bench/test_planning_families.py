"""`plan` for each family, against the parameters and caches that transformers makes for the same config."""

import json

import pytest
import torch
import transformers

from everyflop.bench.planning.footprint import read_footprint
from everyflop.bench.planning.plan import Deployment
from everyflop.hardware.datasheets import DATASHEETS
from everyflop.models.families import FAMILIES
from tests.bench.harness import command
from tests.tiny import tiny_settings

GEMMA_4_SMALL = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 320,
}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
QWEN_2_EXPERTS = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
MODELS = [
    *((family, {}) for family in (*FAMILIES, "granite", "olmo2", "gemma")),
    ("nemotron_h", {"moe_latent_size": 32}),
    ("gemma4_text", GEMMA_4_SMALL),
    ("gemma4_text", GEMMA_4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("qwen2_moe", QWEN_2_EXPERTS),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
]
QWEN_3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262_144,
}


def save(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def matrices(model):
    """Biases of experts have two axes too."""
    left_out = ("bias", "conv1d.weight")
    return {name: p.numel() for name, p in model.named_parameters() if p.ndim > 1 and not name.endswith(left_out)}


@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_parameters_are_those_of_transformers(tmp_path, family, changes):
    config = transformers.AutoConfig.for_model(family, **tiny_settings(family, **changes))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        sizes = matrices(transformers.AutoModelForCausalLM.from_config(config))
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    looked_up = sum(size for name, size in sizes.items() if any(table in name for table in ("embed", "wte", "wpe")))
    values = config.to_dict()
    active = values.get("num_experts_per_tok") or values.get("top_k_experts") or 0
    count = values.get("n_routed_experts") or values.get("num_local_experts") or values.get("num_experts") or 1

    model = read_footprint(str(tmp_path))
    assert model.parameters == model.weight_bytes / 2 == sum(sizes.values())
    assert model.active_parameters == sum(sizes.values()) - looked_up - routed + routed * active // count
    assert model.step_bytes(1) == pytest.approx(2 * model.active_parameters)


@pytest.mark.parametrize(("family", "changes"), [("gpt_oss", {}), ("gemma4_text", GEMMA_4_SMALL), ("qwen3_5_text", {})])
def test_a_sequence_keeps_what_the_cache_of_transformers_does(tmp_path, family, changes):
    config = transformers.AutoConfig.for_model(family, **tiny_settings(family, **changes))
    config.save_pretrained(tmp_path)
    with torch.no_grad():
        cache = transformers.AutoModelForCausalLM.from_config(config)(torch.arange(50)[None]).past_key_values
    paged = state = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            # transformers keeps one token less than the window, and one more than the convolution's tail.
            paged += 2 * 2 * layer.keys[:, :, 0].numel() * (layer.keys.shape[2] + layer.is_sliding)
        elif hasattr(layer, "conv_states"):
            state += 2 * layer.conv_states[0][..., 1:].numel() + 4 * layer.recurrent_states[0].numel()
    model = read_footprint(str(tmp_path))
    assert (model.kv_bytes(50), model.state_bytes) == (paged, state)


def test_layers_that_share_a_cache_each_read_it(tmp_path):
    model = read_footprint(save(tmp_path, tiny_settings("gemma4_text", model_type="gemma4_text", **GEMMA_4_SMALL)))
    assert model.kv_read_bytes(50) == 2 * model.kv_bytes(50)


def test_deepseek_v3_keeps_one_latent_vector_a_token_on_every_gpu(tmp_path):
    transformers.DeepseekV3Config().save_pretrained(tmp_path)
    model = read_footprint(str(tmp_path))
    # The paper gives 671B parameters, and 37B active.
    assert (round(model.parameters / 1e9), round(model.active_parameters / 1e9)) == (671, 37)
    assert model.kv_bytes(1000) == 1000 * 61 * (512 + 64) * 2 == model.kv_bytes(1000, tp=8) / 8


def test_recurrent_state_limits_users_and_is_read_and_written_each_step(tmp_path):
    folder = save(tmp_path, {"model_type": "qwen3_5", "text_config": QWEN_3_5_27B})
    result = command("plan", folder, "--gpu", "h100", "--json", tmp_path / "plan.json")
    plan, matrix_bytes = json.loads((tmp_path / "plan.json").read_text()), 48 * 48 * 128 * 128 * 4
    token_bytes, state_bytes = 16 * 2 * 4 * 256 * 2, matrix_bytes + 48 * 3 * 10_240 * 2
    assert (plan["kv_bytes_per_token"], plan["state_bytes_per_user"]) == (token_bytes, state_bytes)
    assert plan["users_by_context"]["1152"] == plan["kv_budget_bytes"] // (1152 * token_bytes + state_bytes)
    assert "147 MiB of recurrent state a user" in result.stdout
    moved = 2 * plan["active_parameters"] + 32 * (1000 * token_bytes + 2 * matrix_bytes)
    assert Deployment(read_footprint(folder), DATASHEETS["h100"]).decode_step_s(32, 1000) == pytest.approx(
        moved / 3.35e12
    )


def test_skipped_modules_stay_in_16_bits(tmp_path):
    def weight_bytes(*skipped):
        settings = {"quant_method": "fp8", "modules_to_not_convert": list(skipped)}
        return read_footprint(save(tmp_path, QWEN_3_5_27B | {"quantization_config": settings})).weight_bytes

    assert weight_bytes("model.language_model.layers.0.linear_attn.in_proj_a") - weight_bytes() == 48 * 5120
    assert weight_bytes("re:.*linear_attn.*") - weight_bytes() == 48 * 5120 * (10_240 + 2 * 6144 + 2 * 48)


def test_a_setting_that_the_engine_refuses_does_not_stop_a_plan(tmp_path):
    plain = tiny_settings("qwen3_moe", model_type="qwen3_moe")
    odd = plain | {"rope_scaling": {"rope_type": "invented"}, "dual_chunk_attention_config": {"chunk_size": 8}}
    first, second = (read_footprint(save(tmp_path, config)) for config in (plain, odd))
    assert (first.parameters, first.kv_bytes(9)) == (second.parameters, second.kv_bytes(9))
