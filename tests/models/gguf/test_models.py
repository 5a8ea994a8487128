"""Whole models from GGUF files, against the library's dequantised weights in transformers."""

import logging

import pytest
import torch

from everyflop import LoRARequest
from everyflop.bench.planning.footprint import read_footprint
from everyflop.frontend.tokenizer import load_tokenizer
from everyflop.layers.host_weights import HostExperts, HostWeight
from everyflop.layers.parts import find_parts
from everyflop.layers.weights import GgufWeight, PackedWeight
from everyflop.models.config import read_spec
from everyflop.models.decoder import decoder_cost
from everyflop.models.loading.loader import load_decoder
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.quantization import movable_bytes, weight_bytes
from tests.adapters import save_adapter
from tests.engine.common import exactly, open_llm, random_ids, run, tokens
from tests.engine.test_families import TOP, errors
from tests.models.gguf.files import logprob_errors, own_logprobs, write_model
from tests.oracle import all_logprobs, load_oracle

DENSE = {
    "0.attn_q": "Q4_K",
    "0.attn_k": "Q4_K",
    "0.attn_v": "Q6_K",
    "0.attn_output": "Q5_K",
    "0.ffn_down": "MXFP4",
    "0.ffn": "IQ4_XS",
    "1.attn_q": "Q4_0",
    "1.attn_k": "Q5_0",
    "1.attn_v": "Q8_0",
    "1.attn_output": "BF16",
    "1.ffn_down": "Q4_1",
    "1.ffn": "F16",
    "token_embd": "Q6_K",
}
EXPERTS = {
    "0.ffn_down_exps": "Q5_0",
    "0.ffn_gate_exps": "Q4_K",
    "0.ffn_up_exps": "Q4_K",
    "1.ffn_down_exps": "MXFP4",
    "1.ffn_gate_exps": "Q4_K",
    "1.ffn_up_exps": "Q5_K",
    "attn": "Q8_0",
    "output": "Q6_K",
    "token_embd": "Q4_K",
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("dense"), "llama", DENSE, split_tensors=8, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", EXPERTS, moe_intermediate_size=64)


@pytest.fixture(params=["dense", "experts"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["dense", "experts"])
def smooth_model(request, tmp_path_factory):
    """Every token takes all its experts. Among so few, one choice that rounding flips outweighs all other errors."""
    if request.param == "dense":
        return request.getfixturevalue("dense")
    sizes = {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 4}
    return write_model(tmp_path_factory.mktemp("smooth"), "qwen3_moe", EXPERTS, **sizes)


def packed_decoder(path):
    spec = read_spec(path)
    return load_decoder(spec, open_checkpoint(path, spec, torch.device("cpu")), torch.bfloat16, 64, spec.quantization)


def test_float32_logprobs_equal_transformers(model):
    assert logprob_errors(open_llm(model), load_oracle(model.parent)).max() < 1e-3


def test_packed_logprobs_are_about_as_close_as_bfloat16_transformers(smooth_model):
    exact, prompt = load_oracle(smooth_model.parent), random_ids(150)
    ours = logprob_errors(open_llm(smooth_model, dtype="bfloat16"), exact, prompt)
    theirs = all_logprobs(load_oracle(smooth_model.parent, dtype=torch.bfloat16), prompt) - all_logprobs(exact, prompt)
    assert ours.mean() <= 1.5 * theirs.abs().mean()


def test_listed_types_stay_packed_and_mixed_ones_share_a_gemm(dense):
    decoder = packed_decoder(dense)
    first, second = decoder.layers
    assert first.mixer.qkv.weight.layout.parts == (("Q4_K", 384), ("Q6_K", 128))
    assert [kind for kind, _ in second.mixer.qkv.weight.layout.parts] == ["Q4_0", "Q5_0", "Q8_0"]
    assert isinstance(first.feeds[0].down.weight, PackedWeight) and isinstance(decoder.head.weight, GgufWeight)
    assert decoder.packed_embedding is decoder.head.weight and not len(decoder.embedding)


def test_another_type_is_expanded_with_a_line_on_the_cost(dense, caplog):
    with caplog.at_level(logging.WARNING):
        open_llm(dense, dtype="bfloat16")
    (line,) = [record.message for record in caplog.records if "expanded" in record.message]
    assert "Q4_1" in line and "3.2 times" in line


def test_sizes_are_foreseen(model):
    decoder = packed_decoder(model)
    spec, cost = decoder.spec, decoder_cost(decoder, None, 2)
    held = cost.weight_bytes + cost.routed_bytes + decoder.packed_embedding.nbytes * (not spec.tied_head)
    assert weight_bytes(spec, spec.quantization, 2) == read_footprint(str(model)).weight_bytes == held
    layers = cost.routed_bytes or cost.weight_bytes - decoder.head.weight.nbytes
    assert movable_bytes(spec, spec.quantization, 2) == layers


@pytest.mark.parametrize(("origin", "dtype"), [(torch.float16, "float16"), (torch.bfloat16, None)])
def test_an_f16_file_runs_in_the_type_that_rounds_nothing(tmp_path, origin, dtype):
    path = write_model(tmp_path, "llama", {"": "F16"}, num_hidden_layers=1, origin=origin)
    assert read_spec(path).checkpoint_dtype == dtype


def test_chat_is_tokenised_as_by_the_original(dense):
    chat = [{"role": "user", "content": "<think> that is the  end,\n\nof it 🙂"}]
    assert load_tokenizer(dense).encode_chat(chat) == load_tokenizer(dense.parent).encode_chat(chat)


def test_weights_in_host_memory_give_the_same_answer(model):
    on_device, offloaded = (open_llm(model, dtype="bfloat16", cpu_offload_gb=size) for size in (0, 3e-4))
    assert any(find_parts(offloaded.engine.runner.decoder, HostExperts | HostWeight))
    assert torch.equal(own_logprobs(on_device)[1], own_logprobs(offloaded)[1])


def test_dummy_weights_take_the_files_types(experts):
    llm = open_llm(experts, dtype="bfloat16", load_format="dummy")
    assert llm.engine.cost.routed_bytes == decoder_cost(packed_decoder(experts), None, 2).routed_bytes
    assert len(tokens(llm, [random_ids(5)], exactly(2))[0]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=["tp", "pp"])
def test_ranks_share_a_file(experts, settings):
    llm = open_llm(experts, device="cpu", **settings)
    assert logprob_errors(llm, load_oracle(experts.parent)).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"cpu_offload_gb": 2e-4}, {"dtype": "float16"}], ids=["bf16", "host", "fp16"])
def test_kernels_under_graphs_are_about_as_close_as_transformers(smooth_model, settings):
    """The batches take the GEMV and both GEMMs. The 64 prompts fill steps so long that the matrices are expanded."""
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "max_model_len": 128, "num_gpu_blocks_override": 600}
    llm = open_llm(smooth_model, **{"dtype": "bfloat16"} | sizes | settings)
    exact, rounded = load_oracle(smooth_model.parent), load_oracle(smooth_model.parent, dtype=torch.bfloat16)
    for batch in (1, 5, 64):
        results = run(llm, [random_ids(70, seed) for seed in range(batch)], exactly(40, logprobs=TOP))[::4]
        assert errors(results, exact).mean() <= 1.5 * errors(results, exact, rounded).mean()
    assert llm.engine.info.cuda_graphs


@pytest.mark.slow
def test_an_adapter_and_a_gguf_draft_model_work_beside_a_file(dense, tmp_path):
    adapter = save_adapter(dense.parent, tmp_path, target_modules=["q_proj", "k_proj", "down_proj"])
    drafts = {"model": str(dense), "num_speculative_tokens": 2}
    llm = open_llm(dense, enable_lora=True, speculative_config=drafts)
    results = run(llm, [random_ids(20)], exactly(8, logprobs=TOP), lora_request=LoRARequest("one", 1, str(adapter)))
    assert llm.engine.stats().draft_tokens > 0
    assert errors(results, load_oracle(dense.parent, adapter)).max() < 1e-3


def test_a_draft_head_gets_the_whole_embedding(experts):
    expected = load_oracle(experts.parent).model.embed_tokens.weight.bfloat16()
    assert torch.equal(packed_decoder(experts).with_whole_embedding().embedding, expected)
