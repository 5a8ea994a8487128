"""Large steps run the last feed-forward block only on the tokens that give logits."""

import pytest
import torch

from everyflop.runner import last_feed
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.engine.test_windows_and_state import assert_match_transformers
from tests.oracle import all_logprobs, load_oracle
from tests.tiny import save_tiny_model


@pytest.fixture
def counts(monkeypatch):
    """Every step counts as large, and so none may have a graph. Gives the rows of each shortened block."""
    seen, write = [], last_feed._ForRows.write
    monkeypatch.setattr(last_feed, "MOST_WHOLE_TOKENS", 0)
    monkeypatch.setattr(last_feed._ForRows, "write", lambda self, *args: (seen.append(self.count), write(self, *args)))
    return seen


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text"])
def test_prompts_in_chunks_beside_decoding_requests_match_transformers(tmp_path, counts, family):
    folder = save_tiny_model(tmp_path, family)
    llm = open_llm(folder, max_num_batched_tokens=32, enforce_eager=True)
    prompts = [random_ids(length, seed) for seed, length in enumerate((70, 1, 5, 9, 50))]
    assert_match_transformers(folder, run(llm, prompts, exactly(6, logprobs=0)))
    assert {0, 4} <= set(counts)


def test_a_scored_prompt_keeps_every_token(tiny, counts):
    prompt = random_ids(40)
    (result,) = run(open_llm(tiny, enforce_eager=True), [prompt], exactly(1, prompt_logprobs=0))
    expected = all_logprobs(load_oracle(tiny), prompt)[torch.arange(39), prompt[1:]]
    found = [table[token].logprob for table, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(found), expected, atol=3e-4, rtol=0)
    assert not counts
