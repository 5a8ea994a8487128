"""Each `logprobs_mode`, against transformers' own logits processors."""

import pytest
import torch
import transformers

from everyflop import BeamSearchParams, RequestError
from tests.engine.common import exactly, open_llm, run
from tests.rollouts.common import PROMPT
from tests.tiny import VOCAB_SIZE

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 3.0, "top_k": 7, "top_p": 0.8},
    {"temperature": 3.0, "top_p": 0.6, "repetition_penalty": 1.4},
    {"temperature": 2.0, "min_p": 0.1, "logit_bias": {5: 9.0}},
    {"temperature": 5.0, "allowed_token_ids": [4, 9, 77]},
    {"temperature": 0, "top_k": 2, "repetition_penalty": 1.4},
]


def processed(logits, tokens, params):
    scores = logits[None].clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    if params.allowed_token_ids:
        scores[0, [token not in params.allowed_token_ids for token in range(VOCAB_SIZE)]] = -torch.inf
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))]
    if params.temperature:
        steps += [transformers.TemperatureLogitsWarper(params.temperature), transformers.MinPLogitsWarper(params.min_p)]
        steps += [
            transformers.TopKLogitsWarper(params.top_k or VOCAB_SIZE),
            transformers.TopPLogitsWarper(params.top_p),
        ]
    return transformers.LogitsProcessorList(steps)(torch.tensor([tokens]), scores)[0]


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
@torch.no_grad()
def test_every_token_has_the_value_that_the_mode_names(old, old_oracle, mode):
    llm = open_llm(old, logprobs_mode=mode, max_logprobs=-1, speculative_config={"method": "ngram"})
    each = [exactly(3, logprobs=VOCAB_SIZE, prompt_logprobs=0, seed=1, **settings) for settings in SETTINGS]
    # Alone, a row with top-k takes another path than beside one that needs all logits sorted.
    results = run(llm, [PROMPT] * len(each), each) + run(llm, [PROMPT], each[1])

    def shown(scores):
        return scores.log_softmax(-1) if mode.endswith("logprobs") else scores

    for params, result in zip([*each, each[1]], results, strict=True):
        tokens = PROMPT + result.outputs[0].token_ids
        logits = old_oracle(torch.tensor([tokens])).logits[0]
        assert abs(result.prompt_logprobs[1][PROMPT[1]].logprob - shown(logits[0])[PROMPT[1]]) < 1e-4
        for end, table in enumerate(result.outputs[0].logprobs, len(PROMPT)):
            scores = processed(logits[end - 1], tokens[:end], params) if "processed" in mode else logits[end - 1]
            got = torch.tensor([table[token].logprob if token in table else -torch.inf for token in range(VOCAB_SIZE)])
            torch.testing.assert_close(got, shown(scores), rtol=1e-5, atol=1e-4)
    if mode.endswith("logits"):
        with pytest.raises(RequestError, match="logprobs_mode"):
            llm.beam_search([PROMPT], BeamSearchParams(2, 2))
