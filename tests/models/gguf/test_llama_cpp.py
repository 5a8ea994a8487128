"""Against llama.cpp itself. EVERYFLOP_LLAMA_CPP names its source tree, and its programs are on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gguf_accuracy import llama_cpp_tokens, mixed_text
from everyflop.frontend.tokenizer import load_tokenizer
from tests.engine.common import open_llm
from tests.engine.test_families import MODELS
from tests.models.gguf.files import logprob_errors, own_logprobs, rewritten
from tests.oracle import load_oracle
from tests.tiny import save_tiny_model

CHECKOUT = os.environ.get("EVERYFLOP_LLAMA_CPP")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="EVERYFLOP_LLAMA_CPP names no source tree")]

STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA_3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
DEEPSEEK_YARN = STRETCHED | {"rope_type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707}
# A file has no place for some settings that no published model changes.
AS_PUBLISHED = {
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gpt_oss": {"rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False}},
    "deepseek_v2": {"rope_parameters": DEEPSEEK_YARN},
    "deepseek_v3": {"rope_parameters": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_inner": None, "n_ctx": 512},
    "gemma2": {"query_pre_attn_scalar": 16, "layer_types": None, "tie_word_embeddings": True},
    **{key: {"mamba_head_dim": 16, "hybrid_override_pattern": "ME*EM"} for key in ("nemotron_h", "nemotron_latent")},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm": {"head_dim": 16, "rms_norm_eps": 1e-5, "seq_length": 512},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192},
    **{name: {"mtp_num_hidden_layers": 0} for name in ("qwen3_5", "qwen3_5_moe")},
}
NOT_CONVERTED = ("opt", "ministral", "gemma4_unified")
FAMILIES = {
    name: (family, settings | AS_PUBLISHED.get(name, {}))
    for name, (family, settings) in MODELS.items()
    if name not in NOT_CONVERTED
} | {
    "llama": ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"head_dim": 32}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128, "sliding_window": 30}),
    "qwen2": ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {}),
    "nemotron_dense": ("nemotron_h", {"mamba_head_dim": 16, "hybrid_override_pattern": "M-*-M"}),
}
JOINS = dict.fromkeys(("llama", "qwen2", "qwen3"), "--fuse-qkv")
JOINS["qwen3_5_moe"] = "--fuse-gate-up-exps"
VOCABULARIES = ("llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3", "gpt-2", "starcoder", "deepseek-llm")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name, (family, settings) in FAMILIES.items():
        folder = save_tiny_model(root / name, family, **settings)
        extra = "--no-mtp" if family.startswith(("qwen3_5", "qwen3_next", "glm4_moe", "deepseek_v32")) else ""
        forms = {"f32": "--outtype f32", "q8_0": f"--outtype q8_0 {JOINS.get(name, '')}"}
        forms |= {"joined": f"--outtype f32 {JOINS[name]}"} if name in JOINS else {}
        jobs += [f"{folder} --outfile {root}/{name}-{form}.gguf {flags} {extra}" for form, flags in forms.items()]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("convert.py"), CHECKOUT, *jobs], capture_output=True
    )
    assert done.returncode == 0 and not done.stdout, done.stdout or done.stderr[-2000:]
    return root


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_as_the_converter_writes_it(converted, name):
    oracle = load_oracle(converted / name)
    for form in ("f32", "joined")[: 1 + (name in JOINS)]:
        assert logprob_errors(open_llm(converted / f"{name}-{form}.gguf"), oracle).max() < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_blocks_are_reordered_as_its_floats_are(converted, name, tmp_path):
    path = converted / f"{name}-q8_0.gguf"
    ours, expanded = (own_logprobs(open_llm(each))[1] for each in (path, rewritten(path, tmp_path / "f32.gguf", True)))
    assert (ours - expanded).abs().max() < 1e-3


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama-tokenize on PATH")
@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_equal_llama_cpps(name):
    path = Path(CHECKOUT, "models", f"ggml-vocab-{name}.gguf")
    tokenizer = load_tokenizer(path)
    text = mixed_text(tokenizer)
    assert tokenizer.encode(text) == llama_cpp_tokens(path, text)
