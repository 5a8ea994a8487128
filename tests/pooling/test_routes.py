"""The pooling routes of a real server, with OpenAI's client."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from everyflop.core.errors import RequestError
from everyflop.server.protocols.pooling import Embeddings
from tests.pooling.checkpoints import CONTEXT, TEXTS, hidden_states, save_pooling_model
from tests.server.in_process import InProcess
from tests.server.running import ROOT, running_server, wait_for
from tests.tiny import save_tiny_tokenizer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    oracle = save_pooling_model(folder, modules={"Pooling": {}, "Normalize": {}}, is_matryoshka=True)
    flags = "--runner", "pooling", "--device", "cpu", "--max-num-batched-tokens", 64
    with running_server(folder, *flags, environment={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        rows = torch.stack([hidden_states(*oracle, text).mean(0) for text in TEXTS])
        running.expected, running.tokenizer = torch.nn.functional.normalize(rows).numpy(), oracle[1]
        yield running


def vectors(server, **fields):
    answer = server.openai().embeddings.create(model=server.model, **fields)
    assert [one.index for one in answer.data] == list(range(len(answer.data)))
    return np.array([one.embedding for one in answer.data])


def test_embeddings_in_each_form_of_input_and_output(server):
    ids = server.tokenizer(TEXTS).input_ids
    for fields in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}):
        np.testing.assert_allclose(vectors(server, **fields), server.expected, atol=1e-5)
    for one in (TEXTS[1], ids[1]):
        np.testing.assert_allclose(vectors(server, input=one), server.expected[1:2], atol=1e-5)
    short = server.expected[:, :8] / np.linalg.norm(server.expected[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(server, input=TEXTS, dimensions=8), short, atol=1e-5)
    form = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    answer = server.ok("/v1/embeddings", {"input": TEXTS} | form)
    halves = np.frombuffer(base64.b64decode(answer["data"][2]["embedding"]), ">f2")
    np.testing.assert_allclose(halves, server.expected[2], atol=1e-3)
    assert answer["usage"]["prompt_tokens"] == answer["usage"]["total_tokens"] == sum(map(len, ids))


def test_concurrent_requests_each_get_their_own_rows_and_are_counted(server):
    orders = [np.random.default_rng(seed).integers(0, len(TEXTS), 1 + seed**2) for seed in range(18)]
    before = server.metric("vllm:request_success_total")
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda order: server.ok("/v1/embeddings", {"input": [TEXTS[at] for at in order]}), orders)
        for order, answer in zip(orders, answers, strict=True):
            np.testing.assert_allclose([one["embedding"] for one in answer["data"]], server.expected[order], atol=1e-5)
    assert server.metric("vllm:request_success_total") - before == sum(map(len, orders))


def test_a_client_that_leaves_frees_its_place(server):
    with server.send("/v1/embeddings", {"input": ["x" * 40] * 2048}):
        wait_for(lambda: server.metric("vllm:num_requests_waiting"), "the request to be queued")
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 2048, "the abort")
    server.wait_until_idle()


def test_scores_and_reranking_by_cosine(server):
    cosines = server.expected @ server.expected[1]
    for sides in (("queries", "documents"), ("text_1", "text_2")):
        answer = server.ok("/score", dict(zip(sides, (TEXTS[1], TEXTS), strict=True)))
        np.testing.assert_allclose([one["score"] for one in answer["data"]], cosines, atol=1e-5)
    paired = server.ok("/v1/score", {"text_1": TEXTS[:2], "text_2": TEXTS[1:3]})["data"]
    np.testing.assert_allclose([one["score"] for one in paired], cosines[[0, 2]], atol=1e-5)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = server.ok(path, {"query": TEXTS[1], "documents": [*TEXTS[:4], {"text": TEXTS[4]}], "top_n": 3})
        found = [(one["index"], one["document"]["text"]) for one in results["results"]]
        assert found == [(index, TEXTS[index]) for index in np.argsort(-cosines)[:3]]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input must have from 1 to 2,048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "has 2,049"),
        ("/v1/embeddings", {"input": ["a", "x" * CONTEXT]}, "input[1] is too long"),
        ("/v1/embeddings", {"input": [[]]}, "input[0] is empty"),
        ("/v1/embeddings", {"input": [[5, 9999]]}, "9999, which is out of vocabulary"),
        ("/v1/embeddings", {"input": ["a", 5]}, "a text or a list of token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "from 1 to 32"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, f"from 3 to {CONTEXT}"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "2 queries and 3 documents"),
        ("/rerank", {"query": "a", "documents": []}, "documents must have"),
        ("/pause", {}, "cannot pause"),
        ("/classify", {"input": "a"}, "has no classifier"),
        ("/v1/completions", {"prompt": "a"}, "generates no text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "generates no text"),
    ],
)
def test_a_wrong_request_is_told_why(server, path, body, words):
    status, answer = server.call(path, body)
    assert status == 400 and words in answer["error"]["message"], answer


def test_a_model_that_generates_names_the_flag(tmp_path):
    (save_tiny_tokenizer(tmp_path) / "config.json").write_text("{}")
    with pytest.raises(RequestError, match="--runner pooling"):
        InProcess(tmp_path).exchange(Embeddings, {"input": "a"})


@pytest.mark.slow
def test_a_batch_file_reranks_with_a_cross_encoder(tmp_path):
    model, tokenizer = save_pooling_model(tmp_path, "Bert", "ForSequenceClassification", num_labels=1)
    body = {"query": "the hat", "documents": TEXTS[:3]}
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/rerank", "body": body}))
    flags = "-i", source, "-o", tmp_path / "out.jsonl", "--model", tmp_path, "--device", "cpu"
    subprocess.run([sys.executable, "-m", "everyflop", "run-batch", *flags], check=True, cwd=ROOT)
    results = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["results"]
    expected = [
        model(**tokenizer(["the hat"], [text], return_tensors="pt")).logits.sigmoid().item() for text in TEXTS[:3]
    ]
    assert {one["index"]: one["relevance_score"] for one in results} == pytest.approx(
        dict(enumerate(expected)), abs=1e-5
    )
