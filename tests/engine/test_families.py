"""Each family against transformers: past the window's length, chunked, batched, cached and preempted."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from everyflop import EveryflopError, LoRARequest
from everyflop.cli.models import app
from everyflop.models.config import read_spec, spec_from_config
from everyflop.models.families import FAMILIES, MULTIMODAL
from everyflop.models.fields import Fields
from everyflop.models.linears import model_linears
from everyflop.models.parameters import count_parameters
from tests.adapters import random_adapter, save_adapter
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.oracle import all_logprobs, load_oracle
from tests.tiny import save_random_model, save_tiny_model, tiny_settings

YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
LINEAR_WHERE_FULL = {
    "full_attention": {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": {"rope_type": "default"},
}
MODELS = {
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 3}),
    "gpt_oss": ("gpt_oss", {}),
    "deepseek_v2": ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": YARN}),
    "gemma3": ("gemma3_text", {"rope_parameters": LINEAR_WHERE_FULL, "tie_word_embeddings": True}),
    "gemma4": (
        "gemma4_text",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 9.0},
    ),
    "gemma4_experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4_shared_cache": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": 320,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True}),
    "opt": ("opt", {}),
    "gemma2": ("gemma2", {}),
    "gemma4_unified": ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "qwen3_next": ("qwen3_next", {}),
    "nemotron_h": ("nemotron_h", {}),
    "nemotron_latent": ("nemotron_h", {"moe_latent_size": 32, "routed_scaling_factor": 2.5, "use_conv_bias": False}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "ministral": ("ministral", {}),
    "ministral3": ("ministral3", {}),
    "llama4": ("llama4_text", {}),
    "deepseek_v32": ("deepseek_v32", {}),
}
# These differ in a few settings from another.
VARIANTS = ("opt", "gemma4_unified", "nemotron_latent", "glm", "glm4_moe", "glm4_moe_lite", "ministral", "ministral3")
DISTINCT = [name for name in MODELS if name not in VARIANTS]
TOP = 5


def crowded_run(folder, dtype):
    """Sampled answers to prompts that share a start, in a pool too small for them, then a second turn."""
    llm = open_llm(folder, dtype=dtype, max_num_batched_tokens=32, max_model_len=160, num_gpu_blocks_override=26)
    prompts = [
        random_ids(shared) + random_ids(own, own) for shared, own in [(0, 1), (0, 9), (40, 5), (40, 30), (40, 2)]
    ]
    results = run(llm, prompts, [exactly(70, temperature=1.0, seed=seed, logprobs=TOP) for seed in range(5)])
    assert llm.engine.stats().preemptions > 0
    (turn,) = run(llm, [random_ids(50, 50)], exactly(20, logprobs=TOP))
    (next_turn,) = run(llm, [turn.prompt_token_ids + turn.outputs[0].token_ids + [7]], exactly(10, logprobs=TOP))
    assert next_turn.num_cached_tokens == 64
    return llm, [*results, turn, next_turn]


def errors(results, exact, other=None):
    """In the likeliest tokens' logprobs at each position: ours, or those of the `other` model."""
    found = []
    for result in results:
        output, first = result.outputs[0], len(result.prompt_token_ids) - 1
        tokens = result.prompt_token_ids + output.token_ids[:-1]
        ids = torch.tensor([list(table)[:TOP] for table in output.logprobs])
        values = torch.tensor([[entry.logprob for entry in table.values()][:TOP] for table in output.logprobs])
        if other is not None:
            values = all_logprobs(other, tokens)[first:].gather(1, ids)
        found.append(values - all_logprobs(exact, tokens)[first:].gather(1, ids))
    return torch.cat(found).abs()


@pytest.mark.parametrize("name", [*DISTINCT, *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS)])
def test_float32_logprobs_equal_transformers(name, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    _, results = crowded_run(folder, "float32")
    assert errors(results, load_oracle(folder)).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_logprobs_are_about_as_close_as_transformers_own(name, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    llm, results = crowded_run(folder, "bfloat16")
    exact = load_oracle(folder)
    ours, theirs = errors(results, exact), errors(results, exact, load_oracle(folder, dtype=torch.bfloat16))
    print(f"{name}: {ours.mean():.4f} against {theirs.mean():.4f}")
    assert llm.engine.info.cuda_graphs
    assert ours.mean() <= 1.5 * theirs.mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DISTINCT, "opt", "nemotron_latent"])
def test_adapter_with_drafts_matches_peft(name, tmp_path):
    folder = save_tiny_model(tmp_path / "model", MODELS[name][0], **MODELS[name][1])
    modules = [module for each in model_linears(read_spec(folder)) for module, _ in each.parts]
    # Families differ in what comes before a layer's number, and PEFT refuses Mamba's way out.
    targets = [module.removeprefix("model.layers.") for module in modules if "mixer.out_proj" not in module]
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=targets)
    llm = open_llm(folder, enable_lora=True, speculative_config={"model": str(folder), "num_speculative_tokens": 3})
    results = run(llm, [random_ids(40)], exactly(12, logprobs=TOP), lora_request=LoRARequest("one", 1, str(adapter)))
    assert llm.engine.stats().draft_tokens > 0
    assert errors(results, load_oracle(folder, adapter)).max() < 1e-3 < errors(results, load_oracle(folder)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "first"), [("llama4", "gate_up_proj"), ("nemotron_latent", "up_proj")])
def test_adapter_on_transposed_or_ungated_experts_matches_peft(name, first, tmp_path):
    folder, stacks = save_tiny_model(tmp_path / "model", MODELS[name][0], **MODELS[name][1]), (first, "down_proj")
    targets = {"target_modules": ["q_proj"], "target_parameters": [f"experts.{stack}" for stack in stacks]}
    request = LoRARequest("one", 1, str(adapter := save_adapter(folder, tmp_path / "adapter", **targets)))
    results = run(open_llm(folder, enable_lora=True), [random_ids(30)], exactly(3, logprobs=TOP), lora_request=request)
    assert errors(results, load_oracle(folder, adapter)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_fp8_weights_and_cache_keep_the_models_predictions(name, tmp_path):
    # A random indexer is as likely to drop a key that matters as any other, so here it drops few.
    most_keys = {"index_topk": 160} if name == "deepseek_v32" else {}
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1] | most_keys)
    llm, oracle = open_llm(folder, quantization="fp8", kv_cache_dtype="fp8"), load_oracle(folder)
    (result,) = run(llm, [prompt := random_ids(200)], exactly(1, prompt_logprobs=0))
    ours = torch.tensor(
        [table[token].logprob for table, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    )
    exact = all_logprobs(oracle, prompt)[range(199), prompt[1:]]
    assert 1e-3 < (ours - exact).abs().mean() < exact.std() / 3


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
TOWERS = {
    "mistral3": VISION | {"model_type": "pixtral"},
    "qwen2_vl": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
    "qwen2_5_vl": QWEN_VISION,
    "qwen3_vl": QWEN_VISION | {"deepstack_visual_indexes": []},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "gemma3": VISION,
    "gemma4": VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
}


@pytest.mark.parametrize("kind", TOWERS)
def test_multimodal_checkpoint_runs_its_text_model_and_an_adapter_of_all_its_linear_layers(kind, tmp_path):
    text = tiny_settings(MULTIMODAL[kind].family)
    if kind.endswith("_vl"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    if kind == "mistral3":
        text["model_type"] = "mistral"
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=TOWERS[kind])
    model_class = transformers.AutoModelForImageTextToText
    folder = save_random_model(tmp_path, model_class, config)
    llm, oracle = open_llm(folder, enable_lora=True), model_class.from_pretrained(folder, dtype=torch.float32).eval()
    assert errors(run(llm, [random_ids(40)], exactly(4, logprobs=TOP)), oracle).max() < 1e-3

    adapted = random_adapter(oracle).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("vis" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    request = LoRARequest("all", 1, str(tmp_path / "adapter"))
    assert errors(run(llm, [random_ids(40)], exactly(4, logprobs=TOP), lora_request=request), adapted).max() < 1e-3


REFUSED = {"Genz-70b-GPTQ": "bits is 3"}


def test_published_configs_give_the_parameters_that_transformers_counts_or_a_refusal(data_dir, tmp_path):
    paths = [path for path in sorted((data_dir / "hf_configs").glob("*.json")) if "hf_quant_config" not in path.name]
    assert len(paths) > 10
    for path in paths:
        shutil.copyfile(path, tmp_path / "config.json")
        if refusal := REFUSED.get(path.stem):
            with pytest.raises(EveryflopError, match=refusal):
                read_spec(tmp_path)
            continue
        spec, config = read_spec(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
        assert spec.max_context == config.get_text_config().max_position_embeddings, path.name
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config.get_text_config())
        matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
        sizes = (weight.numel() for name, weight in matrices.items() if "bias" not in name and "conv1d" not in name)
        assert count_parameters(spec).total == sum(sizes) + (0 if spec.tied_head else spec.head_parameters), path.name


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 4}}}, "per_layer_config.2.sliding_window"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("qwen3_5_text", {"layer_types": ["mamba"] * 3}, "layer_types"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"scoring_func": "tanh"}, "scoring_func"),
        ("deepseek_v32", {"index_head_dim": 64}, "index_head_dim"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("nemotron_h", {"hybrid_override_pattern": "M-X*"}, "hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [0.0, 5.0]}, "time_step_limit"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e6}}, "llama_4_scaling_beta"),
    ],
)
def test_setting_that_cannot_be_honoured_is_refused_by_name(family, changes, named):
    with pytest.raises(EveryflopError, match=named):
        spec_from_config(Fields(tiny_settings(family, model_type=family, **changes)))


@pytest.mark.parametrize(
    ("architecture", "fields", "nearest"),
    [
        ("Qwen2MoeForCausalLM", {}, "Qwen3MoeForCausalLM"),
        ("Gemma3nForConditionalGeneration", {}, "Gemma3ForCausalLM"),
        ("KimiLinearForCausalLM", {"kv_lora_rank": 512}, "DeepseekV3ForCausalLM"),
        ("JambaForCausalLM", {"mamba_d_state": 16, "num_experts": 16}, "NemotronHForCausalLM"),
        ("FalconForCausalLM", {}, "LlamaForCausalLM"),
    ],
)
def test_refusal_names_the_architecture_and_the_nearest_that_runs(architecture, fields, nearest):
    with pytest.raises(EveryflopError, match=f"{architecture}.*nearest that runs is {nearest}"):
        spec_from_config(Fields({"architectures": [architecture], "model_type": "other"} | fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_any_field_gives_a_traceback(family):
    settings = transformers.AutoConfig.for_model(family, **tiny_settings(family)).to_dict()
    assert spec_from_config(Fields(settings)).family == family
    for name in settings:
        for odd in (None, "", "x", -1, 0, 1, 3, 1.5, 2**70, True, [], [None], [[], {}, 1], {}, {"a": 1}):
            try:
                spec = spec_from_config(Fields(settings | {name: odd}))
            except EveryflopError as refusal:
                assert str(refusal).startswith("config.json: ")
            else:
                assert count_parameters(spec).total > 0


def test_models_command_lists_names_that_transformers_knows():
    rows = json.loads(CliRunner().invoke(app, ["--json"]).output)
    names = {name for row in rows for name in (row["model_type"], *row["multimodal_types"])}
    assert {"gpt_oss", "gemma3", "qwen3_5"} < names <= {*transformers.CONFIG_MAPPING, "internvl_chat"}
    architectures = {entry.architecture for entry in (*FAMILIES.values(), *MULTIMODAL.values())}
    assert {name for name in architectures if not hasattr(transformers, name)} == {"InternVLChatModel"}
    assert "latent attention" in CliRunner().invoke(app, []).output
