"""Batching, caching, preemption and sampling options, through the public API."""

import numpy as np
import pytest
import torch

from everyflop import EveryflopError, SamplingParams, StructuredOutputsParams
from everyflop.core.request import Request
from everyflop.core.watermark import watermark_uniforms
from everyflop.sampling import grammar
from tests.engine.common import exactly, open_llm, random_ids, run, tokens
from tests.oracle import all_logprobs, load_oracle
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE


@pytest.fixture(scope="module")
def llm(tiny):
    return open_llm(tiny, async_scheduling=True, seed=0)


@pytest.fixture(scope="module")
def oracle(tiny):
    return load_oracle(tiny)


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_request_matches_its_solo_run(tiny, llm, overlap):
    prompts = [random_ids(40, seed) for seed in range(6)]
    options = [{}, {"temperature": 1.5, "seed": 4}, {"frequency_penalty": 0.7, "repetition_penalty": 1.3}] * 2
    params = [exactly(150, **each) for each in options]
    crowded = open_llm(tiny, num_gpu_blocks_override=24, async_scheduling=overlap)
    alone = [tokens(llm, [prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    assert tokens(crowded, prompts, params) == alone
    assert crowded.engine.stats().preemptions > 0


def test_request_that_can_never_fit_is_refused_and_others_finish(tiny):
    with pytest.raises(EveryflopError, match="KV cache holds 256 tokens"):
        open_llm(tiny, num_gpu_blocks_override=16, max_model_len=300)
    small = open_llm(tiny, num_gpu_blocks_override=16)
    assert [len(each) for each in tokens(small, [random_ids(240), [5], random_ids(255), [6]], exactly(30))] == [
        16,
        30,
        1,
        30,
    ]
    with pytest.raises(EveryflopError, match="has 300 tokens, and the maximum context length is 256"):
        tokens(small, [random_ids(300)], exactly(1))


def test_long_prompt_among_long_decodes_does_not_thrash(tiny):
    crowded = open_llm(tiny, num_gpu_blocks_override=32, max_num_batched_tokens=32, async_scheduling=True)
    params = [exactly(200), exactly(200), exactly(20)]
    assert [len(each) for each in tokens(crowded, [[3] * 20, [4] * 20, random_ids(400)], params)] == [200, 200, 20]
    assert crowded.engine.stats().preemptions <= 2


@pytest.mark.parametrize("length", [15, 16, 17, 32, 300])
def test_prefix_hit_changes_neither_tokens_nor_prompt_logprobs(llm, oracle, length):
    prompt = random_ids(length, 1000 + length)
    cold, warm, scored, again = (run(llm, [prompt], exactly(4, prompt_logprobs=top))[0] for top in (None, None, 2, 2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, (length - 1) // 16 * 16)
    assert cold.outputs == warm.outputs == scored.outputs
    assert scored.prompt_logprobs == again.prompt_logprobs
    assert scored.prompt_logprobs[0] is None
    expected = all_logprobs(oracle, prompt)[:-1]
    for table, token, row in zip(scored.prompt_logprobs[1:], prompt[1:], expected, strict=True):
        assert table.keys() == {token, *row.topk(2).indices.tolist()}
        assert table[token].logprob == pytest.approx(row[token].item(), abs=2e-4)
    assert scored.prompt_logprobs[1][prompt[1]].rank == (expected[0] >= expected[0, prompt[1]]).sum()


def test_penalties_and_bias_follow_their_definitions(llm, oracle):
    prompt, bias = random_ids(12), {7: 6.0, 100: -100.0}
    settings = {"presence_penalty": 0.4, "frequency_penalty": -0.9, "repetition_penalty": 1.6, "logit_bias": bias}
    expected = []
    for _ in range(40):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + expected])).logits[0, -1]
        logits[list(bias)] += torch.tensor(list(bias.values()))
        seen = list({*prompt, *expected})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.6, logits[seen] * 1.6)
        counts = torch.tensor(expected, dtype=torch.long).bincount(minlength=VOCAB_SIZE)
        expected.append(int((logits + 0.9 * counts - 0.4 * (counts > 0)).argmax()))
    assert tokens(llm, [prompt], exactly(40, **settings)) == [expected]


def test_end_token_stop_ids_and_min_tokens(llm):
    def finish(**settings):
        output = run(llm, [[9, 9]], SamplingParams(temperature=0, **settings))[0].outputs[0]
        return len(output.token_ids), output.token_ids[-1], output.finish_reason, output.stop_reason

    assert finish(logit_bias={EOS_TOKEN_ID: 100}) == (1, EOS_TOKEN_ID, "stop", None)
    assert finish(logit_bias={EOS_TOKEN_ID: 100}, min_tokens=5) == (6, EOS_TOKEN_ID, "stop", None)
    assert finish(logit_bias={EOS_TOKEN_ID: 100}, ignore_eos=True) == (16, EOS_TOKEN_ID, "length", None)
    assert finish(logit_bias={50: 100}, stop_token_ids=[50], min_tokens=2) == (3, 50, "stop", 50)


def test_stop_string_cuts_the_text_before_it(llm):
    letters = dict.fromkeys(llm.get_tokenizer().encode("abcdefgh"), 30.0)
    settings = {"logit_bias": letters, "temperature": 3, "seed": 1}
    whole = llm.generate("Hello", exactly(40, **settings))[0].outputs[0].text
    stop = whole[20:24]
    output = llm.generate("Hello", exactly(40, stop=["never", stop], **settings))[0].outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (whole[: whole.index(stop)], "stop", stop)
    assert len(output.token_ids) < 40


def test_seeded_samples_differ_from_each_other_and_repeat_in_any_batch(llm):
    seeded = exactly(12, n=3, temperature=2, top_p=0.95, seed=2**64 - 1)
    alone = run(llm, [random_ids(40)], seeded)[0].outputs
    assert len({tuple(output.token_ids) for output in alone}) == 3
    assert run(llm, [[5], random_ids(40)], [exactly(3, temperature=1), seeded])[1].outputs == alone
    first, second = tokens(llm, [[5], [5]], exactly(12, temperature=2))
    assert first != second


def test_watermark_shows_only_under_its_key(tiny):
    (text,) = tokens(open_llm(tiny, watermark_key="secret", seed=0), [[5]], exactly(200, temperature=3))
    assert watermark_uniforms("secret", text).mean() > 0.8
    assert watermark_uniforms("other", text).mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("prompt", "settings", "named"),
    [
        ([], {}, "empty"),
        ([VOCAB_SIZE], {}, "token id 320"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "whole numbers"),
        ([5], {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ([5], {"top_k": 0.5}, "top_k"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"seed": 2**64}, "seed"),
    ],
)
def test_bad_request_is_refused_before_anything_runs(llm, prompt, settings, named):
    with pytest.raises(EveryflopError, match=named):
        tokens(llm, [[5], prompt], exactly(2, **settings))
    assert not llm.engine.stats().waiting


def test_numpy_token_ids_are_taken(llm):
    assert tokens(llm, [np.arange(3, 9)], exactly(3)) == tokens(llm, [list(range(3, 9))], exactly(3))


def test_nan_logits_fail_their_own_request_only(tiny, llm):
    poisoned = open_llm(tiny)
    poisoned.engine.runner.decoder.embedding[77] = torch.nan
    for request in Request(0, [5, 77], exactly(3)), Request(1, [5, 6], exactly(3)):
        poisoned.engine.add(request)
    outputs = [poisoned.engine.step() for _ in range(5)]
    assert {key: end.reason for output in outputs for key, end in output.finished.items()} == {0: "error", 1: "length"}
    assert [token for output in outputs for token in output.token_ids] == tokens(llm, [[5, 6]], exactly(3))[0]


def test_failed_request_leaves_no_nan_in_the_prefix_cache(tiny, llm):
    poisoned, shared = open_llm(tiny), [5] * 20
    poisoned.engine.runner.decoder.embedding[77] = torch.nan
    with pytest.raises(EveryflopError, match="NaN"):
        tokens(poisoned, [[*shared, 77]], exactly(1))
    assert tokens(poisoned, [shared], exactly(3)) == tokens(llm, [shared], exactly(3))


def test_interrupted_step_leaves_no_unwritten_page_in_the_prefix_cache(tiny, llm, monkeypatch):
    def interrupt(plan, batch):
        raise KeyboardInterrupt

    stopped, prompt = open_llm(tiny), random_ids(50)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stopped.engine.runner, "launch", interrupt)
        tokens(stopped, [prompt], exactly(5))
    (result,) = run(stopped, [prompt], exactly(5))
    assert result.num_cached_tokens == 0
    assert [result.outputs[0].token_ids] == tokens(llm, [prompt], exactly(5))


@pytest.mark.gpu
def test_graph_replayed_on_fewer_rows_matches_eager_and_nothing_compiles_late(tiny, monkeypatch):
    import triton

    graphs, eager = (open_llm(tiny, enforce_eager=flag) for flag in (False, True))
    late = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: late.append(details["repr"]))
    params = exactly(6, temperature=1, seed=1, top_k=20, presence_penalty=1, logprobs=1, prompt_logprobs=1)
    for count, length in ((16, 300), (9, 3), (1, 1), (70, 20)):
        prompts = [random_ids(length, seed) for seed in range(count)]
        assert tokens(graphs, prompts, params) == tokens(eager, prompts, params)
    assert late == []


def test_a_grammar_that_fails_while_its_mask_is_filled_is_an_error_and_no_stop(tiny, monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(grammar, "parser_limits", lambda: LLParserLimits(step_max_items=3, verbose_errors=False))
    costly = StructuredOutputsParams(grammar='start: "x" (a | b)+\na: "a" b? | "c"\nb: "b" a? | "d"')
    params = [SamplingParams(max_tokens=20, structured_outputs=costly), exactly(3)]
    failed, other = (result.outputs[0] for result in run(open_llm(tiny), [[9], [9]], params))
    assert (failed.finish_reason, other.finish_reason) == ("error", "length") and "constraint failed" in failed.error
