"""Embeddings and scores from `LLM`, against transformers, which takes one text at a time."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from everyflop import LLM, PoolingParams
from everyflop.core.errors import InputError, ModelError, RequestError
from everyflop.core.pooling import PoolRequest
from everyflop.scheduler.packing import Packer, PoolJob
from tests.pooling.checkpoints import CONTEXT, TEXTS, hidden_states, save_pooling_model

pytestmark = pytest.mark.usefixtures("unmeasured")
normalize = torch.nn.functional.normalize


@pytest.fixture
def unmeasured(monkeypatch):
    from everyflop.engine import pooling
    from everyflop.hardware.roofline import Ceilings

    monkeypatch.setattr(pooling, "measure_ceilings", lambda device, dtype: Ceilings(1e9, 1e9))


def start(folder, **settings):
    return LLM(folder, dtype="float32", max_num_batched_tokens=32, **settings)


def embedded(llm, texts=TEXTS, **options):
    return torch.tensor([result.outputs.embedding for result in llm.embed(texts, use_tqdm=False, **options)])


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.stack(list(expected)), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "Qwen3", "Mistral"])
def test_every_pooling_mode_matches_on_each_family(tmp_path, family):
    keys = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    oracle = save_pooling_model(tmp_path, family, modules={"Pooling": {f"pooling_mode_{key}": True for key in keys}})

    def pooled(text):
        rows = hidden_states(*oracle, text)
        weights = torch.arange(1.0, len(rows) + 1)
        means = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, weights @ rows / weights.sum()
        return torch.cat([rows[0], rows.amax(0), *means, rows[-1]])

    assert_close(embedded(start(tmp_path)), map(pooled, TEXTS))


def test_dense_layers_normalising_lowercasing_and_the_trained_length_follow_the_files(tmp_path):
    modules = {"Pooling": {"pooling_mode": "cls"}, "Dense": {"in_features": 32, "out_features": 8}, "Normalize": {}}
    oracle, dense = save_pooling_model(tmp_path, modules=modules), torch.nn.Linear(32, 8).requires_grad_(False)
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense" / "model.safetensors")
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 40, "do_lower_case": True}))
    llm = start(tmp_path, hf_overrides={"matryoshka_dimensions": [4]})
    raw = torch.stack([dense(hidden_states(*oracle, text.lower())[0]).tanh() for text in TEXTS])
    assert llm.model_config.max_model_len == 40
    assert_close(embedded(llm), normalize(raw))
    assert_close(embedded(llm, pooling_params=PoolingParams(use_activation=False)), raw)
    assert_close(embedded(llm, pooling_params=PoolingParams(dimensions=4)), normalize(raw[:, :4]))
    assert_close([result.outputs.score for result in llm.score(TEXTS[1], TEXTS)], normalize(raw) @ normalize(raw)[1])
    with pytest.raises(RequestError, match=r"one of \[4\]"):
        embedded(llm, pooling_params=PoolingParams(dimensions=5))
    with pytest.raises(RequestError, match="gives embeddings, and generates no text"):
        llm.generate("a")


@pytest.mark.parametrize("settings", [{"runner": "pooling"}, {"task": "embed"}, {"convert": "embed"}])
def test_a_model_that_generates_pools_its_last_token_when_asked(tmp_path, settings):
    oracle = save_pooling_model(tmp_path, "Qwen3", "ForCausalLM")
    rows = [hidden_states(*oracle, text) for text in TEXTS]
    assert_close(embedded(start(tmp_path, **settings)), (normalize(one[-1], dim=0) for one in rows))
    llm = start(tmp_path, pooler_config={"pooling_type": "MEAN", "use_activation": False}, **settings)
    assert_close(embedded(llm), (one.mean(0) for one in rows))


def test_a_decoder_that_was_trained_to_look_ahead_does(tmp_path):
    model, tokenizer = save_pooling_model(tmp_path, "Qwen3", modules={"Pooling": {}}, is_causal=False)
    ids = tokenizer([TEXTS[2]], return_tensors="pt").input_ids
    everything = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
    assert_close(embedded(start(tmp_path), TEXTS[2]), model(ids, everything).last_hidden_state.mean(1))


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_pairs_are_framed_cut_and_scored_as_in_transformers(tmp_path, family):
    model, tokenizer = save_pooling_model(tmp_path, family, "ForSequenceClassification", num_labels=1)
    llm, draw = start(tmp_path), random.Random(0)
    for kept in (CONTEXT, 21, 12):
        queries, documents = (["".join(draw.choices("xyz?", k=draw.randint(1, 40))) for _ in range(20)] for _ in "qd")
        results = llm.score(queries, documents, tokenization_kwargs={"truncate_prompt_tokens": kept})
        options = {"truncation": True, "max_length": kept, "return_tensors": "pt"}
        inputs = [tokenizer([query], [text], **options) for query, text in zip(queries, documents, strict=True)]
        assert [result.prompt_token_ids for result in results] == [one.input_ids[0].tolist() for one in inputs]
        assert_close(
            [result.outputs.score for result in results], (model(**one).logits[0, 0].sigmoid() for one in inputs)
        )
    with pytest.raises(RequestError, match="gives no embeddings"):
        llm.embed("a")


def test_a_classifier_gives_each_labels_probability(tmp_path):
    model, tokenizer = save_pooling_model(tmp_path, "Bert", "ForSequenceClassification", num_labels=3)
    expected = (model(**tokenizer([text], return_tensors="pt")).logits[0].softmax(0) for text in TEXTS)
    llm = start(tmp_path)
    assert_close([result.outputs.probs for result in llm.classify(TEXTS)], expected)
    with pytest.raises(RequestError, match="one label, and this has 3"):
        llm.score("a", "b")


def test_a_long_text_is_refused_by_its_place_or_cut_inside_its_special_tokens(tmp_path):
    _, tokenizer = save_pooling_model(tmp_path, "Bert", "ForMaskedLM")
    llm, long = start(tmp_path), "abc" + " the end" * 10_000
    with pytest.raises(RequestError, match=rf"prompts\[600\] is too long.* {CONTEXT} tokens"):
        llm.embed(["a"] * 600 + [long])
    for side in ("right", "left"):
        tokenizer.truncation_side = side
        (result,) = llm.embed(long, tokenization_kwargs={"truncate_prompt_tokens": -1, "truncation_side": side})
        assert result.prompt_token_ids == tokenizer(long, truncation=True, max_length=CONTEXT).input_ids
    assert_close(embedded(llm, {"prompt_token_ids": result.prompt_token_ids}), [torch.tensor(result.outputs.data)])
    many = embedded(llm, [f"{number}" for number in range(600)])
    assert_close(many[[0, 255, 256, 599]], embedded(llm, ["0", "255", "256", "599"]))
    cosines = [result.outputs.score for result in llm.score("0", [f"{number}" for number in range(600)])]
    assert_close(cosines, many @ many[0])
    assert llm.embed([]) == [] and not llm.engine.has_work


@pytest.mark.parametrize(
    ("made", "settings", "words"),
    [
        ({"modules": {"Pooling": {}, "LSTM": {}}}, {}, "lists Transformer, Pooling, LSTM"),
        ({"modules": {"Pooling": {"pooling_mode": "median"}}}, {}, "pooling_mode is 'median'"),
        ({"ending": "ForTokenClassification"}, {}, "architectures is"),
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type is"),
        ({}, {"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({}, {"runner": "generate"}, "Only a model that generates"),
        ({}, {"tensor_parallel_size": 2}, "--tensor-parallel-size is not supported"),
        ({}, {"max_model_len": CONTEXT + 1}, f"context is {CONTEXT}"),
        ({"family": "Qwen3", "ending": "ForSequenceClassification"}, {}, "cannot classify"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, made, settings, words):
    save_pooling_model(tmp_path, **made)
    with pytest.raises((ModelError, InputError), match=words):
        start(tmp_path, **settings)


def test_passes_hold_every_sequence_once_within_their_limits_and_small_requests_do_not_wait():
    def job(lengths):
        return PoolJob(PoolRequest(0, b"", lengths))

    draw = random.Random(0)
    for _ in range(200):
        packer = Packer(draw.randint(1, 200), draw.randint(1, 20))
        jobs = [job([draw.randint(1, 60) for _ in range(draw.randint(1, 30))]) for _ in range(draw.randint(1, 6))]
        packer.waiting.extend(jobs)
        done = {one: [] for one in jobs}
        while shares := packer.next_pass():
            lengths = np.concatenate([one.lengths[first:end] for one, first, end in shares])
            assert len(lengths) <= packer.max_sequences and (lengths.sum() <= packer.max_tokens or len(lengths) == 1)
            for one, first, end in shares:
                done[one] += range(first, end)
        assert all(places == list(range(len(one.lengths))) for one, places in done.items())
    packer = Packer(100, 100)
    packer.waiting.extend([job([10] * 1000), small := job([10, 10])])
    assert sum(10 * (end - first) for _, first, end in packer.next_pass()) == 100 and not small.sequences_left


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "Qwen3", "Mistral"])
def test_16_bits_on_the_gpu_stay_near_float32_in_small_and_large_passes(tmp_path, family):
    sizes = {"hidden_size": 128, "intermediate_size": 256} | ({"head_dim": 64} if family == "Qwen3" else {})
    oracle = save_pooling_model(tmp_path, family, modules={"Pooling": {}, "Normalize": {}}, **sizes)
    expected = torch.stack([normalize(hidden_states(*oracle, text).mean(0), dim=0) for text in TEXTS])
    llm = LLM(tmp_path, dtype="float16", max_num_batched_tokens=2048)
    for copies in (1, 200):
        assert (embedded(llm, TEXTS * copies) - expected.repeat(copies, 1)).norm(dim=1).max() < 2e-2
