"""The engine with an NVFP4 cache. A value near the middle of two codes may get either, so errors are judged in bulk."""

import shutil

import pytest
import scipy.linalg
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from everyflop import EveryflopError
from everyflop.runner import paged_model
from tests.engine.common import exactly, open_llm, random_ids, run, tokens
from tests.engine.test_families import MODELS
from tests.engine.test_features_together import NGRAM, chosen_logprobs, oracle_logprobs
from tests.oracle import all_logprobs, load_oracle
from tests.parallel.common import sizes, threaded_llm
from tests.tiny import save_tiny_model

PROMPT = random_ids(100)


def open_nvfp4(folder, **settings):
    return open_llm(folder, kv_cache_dtype="nvfp4", **settings)


def logprobs(folder, **settings):
    return chosen_logprobs(run(open_nvfp4(folder, **settings), [PROMPT], exactly(1, prompt_logprobs=0))[0])


def changed_copy(folder, target, change):
    weights = load_file(shutil.copytree(folder, target) / "model.safetensors")
    for name, weight in weights.items():
        change(name, weight)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def rounded(x):
    """As docs/cache.md defines it, by search."""
    blocks, magnitudes = 4 * x.unflatten(-1, (-1, 1, 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = (blocks.abs().amax(-1, keepdim=True) / 6).half().float().mul(1.0001).to(torch.float8_e4m3fn)
    scales = (
        (nearest.view(torch.int8) + torch.tensor([[0], [-1], [4], [5]], dtype=torch.int8)).view(nearest.dtype).float()
    )
    tried = (
        magnitudes[(blocks.abs()[..., None] / scales[..., None] - magnitudes).abs().argmin(-1)] * scales * blocks.sign()
    )
    return (
        tried.take_along_dim((tried - blocks).norm(dim=-1, keepdim=True).argmin(-2, keepdim=True), -2).flatten(-3) / 4
    )


def test_predictions_match_transformers_over_rounded_keys_and_values(tiny):
    turn = torch.tensor(scipy.linalg.hadamard(16)) / 4

    def attend(module, query, key, value, *rest, **options):
        return sdpa_attention_forward(module, query @ turn, rounded(key @ turn), rounded(value), *rest, **options)

    transformers.AttentionInterface.register("over_nvfp4", attend)
    oracle = load_oracle(tiny)
    oracle.set_attn_implementation("over_nvfp4")
    ours = logprobs(tiny, max_num_batched_tokens=24)
    assert (ours - all_logprobs(oracle, PROMPT)[range(99), PROMPT[1:]]).abs().median() < 2e-3
    assert (ours - oracle_logprobs(tiny, None, PROMPT)).abs().median() > 5e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "gemma4_shared_cache", "qwen3_5", "llama4"])
def test_each_kind_of_attention_keeps_the_models_predictions(name, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    exact = oracle_logprobs(folder, None, PROMPT)
    assert 1e-3 < (logprobs(folder, max_num_batched_tokens=24) - exact).abs().mean() < exact.std() / 3


def test_outliers_in_the_key_norm_cost_nothing(tmp_path):
    def unbalance(name, weight):
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            weight[7::8] *= 64 if "k_norm" in name else 1 / 64

    even = save_tiny_model(tmp_path / "even", "qwen3")
    assert (logprobs(changed_copy(even, tmp_path / "uneven", unbalance)) - logprobs(even)).abs().median() < 2e-3


def test_outliers_in_the_key_bias_cost_less_for_smoothing(tmp_path, monkeypatch):
    def enlarge(name, weight):
        if name.endswith("k_proj.bias"):
            weight[7::16] = 100
        if "q_proj" in name:
            weight[7::8] /= 100

    folder = changed_copy(save_tiny_model(tmp_path / "even", "qwen2", rope_theta=1e6), tmp_path / "uneven", enlarge)
    exact, smoothed = oracle_logprobs(folder, None, PROMPT), logprobs(folder)
    monkeypatch.setattr(paged_model, "key_smoothing", lambda *layer: None)
    assert (smoothed - exact).abs().mean() < 0.7 * (logprobs(folder) - exact).abs().mean()


def test_biases_that_no_smoothing_helps_get_a_warning(tmp_path, caplog):
    def enlarge(name, weight):
        if name.endswith("bias") and ".1." in name:
            weight[7::16] = 40

    open_nvfp4(even := save_tiny_model(tmp_path / "even", "qwen2"))
    assert "NVFP4" not in caplog.text
    open_nvfp4(changed_copy(even, tmp_path / "uneven", enlarge))
    assert "layer 1 are so large" in caplog.text


@pytest.mark.slow
def test_ranks_predict_as_one_device_does(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2")
    with threaded_llm(folder, kv_cache_dtype="nvfp4", **sizes(tensor=2, pipeline=2)) as llm:
        shared = chosen_logprobs(run(llm, [PROMPT], exactly(1, prompt_logprobs=0))[0])
    assert (shared - logprobs(folder, device="cpu")).abs().median() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [NGRAM, "itself"], ids=str)
def test_drafts_prefix_hits_and_preemption_change_no_token(tiny, always_drafting, drafts):
    prompts = [PROMPT[:40] + random_ids(4, seed) * 3 for seed in range(4)]
    alone = tokens(open_nvfp4(tiny, enable_prefix_caching=False, max_num_seqs=1), prompts, exactly(30))
    drafts = {"model": str(tiny), "num_speculative_tokens": 2} if drafts == "itself" else drafts
    llm = open_nvfp4(tiny, speculative_config=drafts, num_gpu_blocks_override=9, max_model_len=100)
    assert tokens(llm, prompts, exactly(30)) == alone
    assert llm.engine.stats().prefix_hit_tokens and sum(llm.engine.stats().accepted_by_position)


def test_offloaded_pages_serve_a_later_engine_of_the_same_type_and_no_other(tiny, tmp_path):
    results = []
    for kv_cache_dtype in "nvfp4", "fp8", "auto", "nvfp4":
        llm = open_llm(tiny, kv_cache_dtype=kv_cache_dtype, kv_offload_gb=0.01, kv_offload_dir=tmp_path)
        results += run(llm, [PROMPT], exactly(8))
        llm.engine.close()
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 96]
    assert results[3].outputs[0].token_ids == results[0].outputs[0].token_ids


def test_the_same_memory_holds_16_tokens_for_9_of_fp8(tiny):
    engines = [open_llm(tiny, kv_cache_dtype=name, kv_cache_memory_bytes=9 << 16).engine for name in ("fp8", "nvfp4")]
    assert [engine.info.num_pages for engine in engines] == [288, 512]
    assert [engine.runner.model.storage.nbytes for engine in engines] == [9 << 16] * 2


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [("deepseek_v3", {}, "latent attention"), ("llama", {"head_dim": 24}, "24 channels")],
)
def test_a_model_that_cannot_have_it_is_refused_with_the_cause(tmp_path, family, settings, cause):
    with pytest.raises(EveryflopError, match=f"NVFP4 KV cache.*{cause}.*fp8"):
        open_nvfp4(save_tiny_model(tmp_path, family, **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"speculative_config": NGRAM}, {"deterministic": True}], ids=str)
def test_decoding_in_graphs_errs_no_more_than_the_cpu_path_does(tmp_path, always_drafting, settings):
    folder = save_tiny_model(tmp_path, "qwen3", head_dim=128, max_position_embeddings=2048)
    prompts, oracle = [random_ids(1500) + random_ids(3, seed) * 4 for seed in range(8)], load_oracle(folder)
    errors = []
    for llm in (
        open_nvfp4(folder, dtype="bfloat16", block_size=32, max_num_seqs=8, **settings),
        open_nvfp4(folder, device="cpu"),
    ):
        misses = []
        for prompt, result in zip(prompts, run(llm, prompts, exactly(40, logprobs=0)), strict=True):
            answer = result.outputs[0]
            exact = all_logprobs(oracle, prompt + list(answer.token_ids))[len(prompt) - 1 :]
            pairs = zip(answer.token_ids, answer.logprobs, exact, strict=False)
            misses += [abs(table[token].logprob - float(row[token])) for token, table, row in pairs]
        errors.append(sum(misses) / len(misses))
    assert errors[0] < 1.4 * errors[1]
