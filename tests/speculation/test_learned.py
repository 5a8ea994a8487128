"""EAGLE-3, prediction heads, DFlash and Gemma's assistant: right logits, and never another output."""

import random
from functools import cache
from unittest.mock import ANY

import pytest

from everyflop import EveryflopError, LoRARequest, SamplingParams, StructuredOutputsParams
from tests.adapters import save_adapter
from tests.engine.common import exactly, open_llm, random_ids, tokens
from tests.speculation.heads import HEADS
from tests.speculation.spy import Spy, check_logits
from tests.tiny import save_tiny_model

THREE = {"num_speculative_tokens": 3, "adaptive": False}
COMMONEST = ("eagle3", "dflash", "qwen3.5", "assistant")
KINDS = [pytest.param(kind, marks=() if kind in COMMONEST else pytest.mark.slow) for kind in HEADS]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cache(lambda kind: HEADS[kind](tmp_path_factory.mktemp("head")))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_another_implementation(made, kind):
    head = made(kind)
    llm = open_llm(head.model, speculative_config=head.settings | THREE, max_num_batched_tokens=24, enforce_eager=True)
    check_logits(llm, head.drafts, random_ids(53))


def often_right(llm, answers, rng):
    """Random heads are always wrong, so most of their drafts are swapped for the plain run's tokens."""
    sequences = llm.engine.loop.scheduler.sequences

    def steer(request, known, offset, logits):
        for own in (each.request for each in sequences.values() if each.request_index == request):
            rest = answers[tuple(own.prompt_token_ids)][known + offset - len(own.prompt_token_ids) :]
            if rest and rng.random() < 0.75:
                logits[rest[0]] = 1e4

    Spy(llm, steer)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_stay_right_after_accepted_drafts(made, kind):
    head, prompt, seen = made(kind), random_ids(30), []
    (answer,) = tokens(open_llm(head.model), [prompt], exactly(24))
    llm = open_llm(head.model, speculative_config=head.settings | THREE, enforce_eager=True, async_scheduling=True)

    def steer(request, known, offset, logits):
        if offset == 0:
            seen.append((known, logits.cpu().clone()))
        if offset < known % 4 and known + offset < len(prompt + answer):
            logits[(prompt + answer)[known + offset]] = 1e4

    Spy(llm, steer)
    assert tokens(llm, [prompt], exactly(24)) == [answer]
    assert llm.engine.stats().accepted_by_position[2] > 0
    for known, logits in seen[:-3]:
        assert logits.tolist() == pytest.approx(
            head.drafts((prompt + answer)[:known], 3)[0].tolist(), abs=1e-3, rel=1e-4
        )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_of_features_gives_the_plain_runs_output(made, kind, seed, tmp_path):
    head, rng = made(kind), random.Random(f"{kind} {seed}")
    shared = {"enable_lora": True, "max_model_len": 96}
    shared |= {"load_format": "dummy", "quantization": "w4a16"} if seed == 2 else {}
    features = {
        "speculative_config": head.settings | THREE | {"num_speculative_tokens": rng.choice([1, 3, 5])},
        "async_scheduling": rng.random() < 0.6,
        "enable_prefix_caching": rng.random() < 0.7,
        "num_gpu_blocks_override": rng.choice([20, 200]),
        "max_num_batched_tokens": rng.choice([16, 40, 256]),
    }
    start = random_ids(rng.choice([1, 35]), seed)
    prompts = [start + random_ids(rng.randint(1, 30), index) for index in range(5)] + [random_ids(88), [5]]
    options = [
        *({}, {}, {"logprobs": 1}, {"temperature": 1, "seed": 3}, {"presence_penalty": 1.0}),
        {"repetition_penalty": 1.1, "logit_bias": {41: 3}, "temperature": 0.8, "top_p": 0.8, "seed": 1},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|cd)+")},
    ]
    params = [exactly(rng.randint(1, 25), **rng.choice(options)) for _ in prompts[:5]] + [exactly(None), exactly(20)]
    adapter = LoRARequest("a", 1, str(save_adapter(head.model, tmp_path)))
    loras = [rng.choice([None, adapter]) for _ in prompts]

    plain = open_llm(head.model, enable_prefix_caching=False, speculative_config={"method": "none"}, **shared)
    expected = tokens(plain, prompts, params, lora_request=loras)
    llm = open_llm(head.model, enforce_eager=True, **shared, **features)
    often_right(llm, dict(zip(map(tuple, prompts), expected, strict=True)), rng)
    assert tokens(llm, prompts, params, lora_request=loras) == expected
    assert 0 < llm.engine.stats().accepted_tokens < llm.engine.stats().draft_tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["eagle3", "dflash", "qwen3.5"])
def test_masked_requests_accept_drafts_and_end_as_in_a_plain_run(made, kind, overlap):
    head, plain = made(kind), open_llm(made(kind).model, speculative_config={"method": "none"})
    letters = [plain.get_tokenizer().convert_tokens_to_ids(letter) for letter in "abc"]
    schema = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 3, "maxItems": 4}
    rules = [
        {"structured_outputs": StructuredOutputsParams(json=schema)},
        {"structured_outputs": StructuredOutputsParams(regex="([a-f]{2}[0-9])+"), "temperature": 2, "seed": 5},
        {"allowed_token_ids": letters, "bad_words": ["aa", "bb", "cc"]},
        # No token is left after the sixth, which falls among a step's drafts.
        {"structured_outputs": StructuredOutputsParams(regex="[abc]{6}z"), "allowed_token_ids": letters},
        {"structured_outputs": StructuredOutputsParams(regex="[abc]{7}z"), "allowed_token_ids": letters},
    ]
    params = [SamplingParams(**{"max_tokens": 24, "temperature": 0, "logprobs": 0} | rule) for rule in rules]
    prompts = [random_ids(9, seed) for seed in range(len(rules))]

    def outcomes(llm, count=None):
        results = llm.generate([{"prompt_token_ids": each} for each in prompts[:count]], params[:count], use_tqdm=False)
        return [(list(own.token_ids), own.finish_reason, len(own.logprobs)) for (own,) in (r.outputs for r in results)]

    expected = outcomes(plain)
    assert [reason for _, reason, _ in expected] == ["stop", ANY, "length", "error", "error"]
    llm = open_llm(head.model, speculative_config=head.settings | THREE, enforce_eager=True, async_scheduling=overlap)
    # After a dead end, the drafts are the token that stands in for none.
    answers = {tuple(prompt): [*ids, 0, 0, 0] for prompt, (ids, _, _) in zip(prompts, expected, strict=True)}
    often_right(llm, answers, random.Random(kind))
    assert outcomes(llm, 1) == expected[:1]
    assert llm.engine.stats().accepted_by_position[1] > 0
    assert outcomes(llm) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", COMMONEST)
def test_graphs_accept_what_eager_steps_do(made, kind):
    head, prompts = made(kind), [random_ids(20 + 9 * index, index) for index in range(5)]
    # The noise decides most draws, and the drafter shares it.
    params, accepted = exactly(40, temperature=20, seed=1), []
    for eager in (True, False):
        llm = open_llm(head.model, speculative_config=head.settings | THREE, enforce_eager=eager)
        accepted.append((tokens(llm, prompts, params), llm.engine.stats().accepted_by_position))
    assert accepted[0] == accepted[1]
    assert accepted[0][1][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "qwen3.5"])
def test_tensor_parallel_drafts_as_one_device_does(made, kind):
    head = made(kind)
    llm = open_llm(head.model, speculative_config=head.settings | THREE, tensor_parallel_size=2, device="cpu")
    check_logits(llm, head.drafts, random_ids(40))
    params = exactly(20, temperature=20, seed=1)
    assert tokens(llm, [random_ids(9)], params) == tokens(open_llm(head.model, device="cpu"), [random_ids(9)], params)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("eagle3", {"hidden_size": 96}, "hidden size of 64, and .*other has 96"),
        ("eagle3", {"vocab_size": 352}, "vocabulary of 320, and .*other has 352"),
        ("dflash", {"num_hidden_layers": 6}, "count of layers of 4, and .*other has 6"),
        ("assistant", {}, "Gemma 4, and the model is llama"),
        ("qwen3.5", {}, "other is llama"),
    ],
)
def test_drafter_for_another_model_is_refused(made, kind, change, named, tmp_path):
    other = save_tiny_model(tmp_path / "other", **{"num_hidden_layers": 4} | change)
    with pytest.raises(EveryflopError, match=named):
        open_llm(other, speculative_config=made(kind).settings)


def test_method_that_is_not_the_folders_is_refused(made):
    head = made("dflash")
    with pytest.raises(EveryflopError, match=r"method is eagle3, and .* of the kind dflash"):
        open_llm(head.model, speculative_config=head.settings | {"method": "eagle3"})
