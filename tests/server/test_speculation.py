"""Steps that give several tokens, against stop strings and limits."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.server.running import running_server

CONTEXT = 128


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    """Its model's layers add nothing and its head is its embedding, so it repeats the last token."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("repeats") / "model")
    weights = load_file(folder / "model.safetensors")
    weights |= {name: 0 * weight for name, weight in weights.items() if "o_proj" in name or "down_proj" in name}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    save_file(weights, folder / "model.safetensors")
    speculation = '{"method": "ngram", "num_speculative_tokens": 4}'
    with running_server(
        folder, "--device", "cpu", "--max-model-len", CONTEXT, "--speculative-config", speculation
    ) as server:
        yield server
        server.wait_until_idle()


def repeating(server, length):
    """A request whose answer is the one word that its prompt repeats, so that every draft is right."""
    (word,) = server.ok("/tokenize", {"prompt": " the"})["tokens"]
    return {"prompt": [word] * length, "temperature": 0}


def test_a_length_limit_never_hides_a_stop_string_inside_a_draft(server):
    before = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    for max_tokens in range(2, 9):
        answer = server.ok("/v1/completions", repeating(server, 20) | {"stop": "e the the t", "max_tokens": max_tokens})
        (choice,) = answer["choices"]
        got = choice["text"], choice["finish_reason"], answer["usage"]["completion_tokens"]
        assert got == ((" th", "stop", 4) if max_tokens >= 4 else (" the" * max_tokens, "length", max_tokens))
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert before < accepted <= server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert server.metric("vllm:spec_decode_num_drafts_total") > 0


@pytest.mark.parametrize("length", range(120, 130))
def test_drafts_never_pass_the_end_of_the_context(server, length):
    status, answer = server.call("/v1/completions", repeating(server, length) | {"max_tokens": None, "logprobs": 0})
    assert status == (200 if length < CONTEXT else 400)
    if status == 200:
        assert answer["usage"]["total_tokens"] == CONTEXT
        assert answer["choices"][0]["logprobs"]["tokens"] == [" the"] * (CONTEXT - length)
