import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from everyflop.core import device_state as words
from everyflop.core.device_state import StateLayout
from everyflop.core.request import EngineInfo, Request
from everyflop.core.request_table import Sequence
from everyflop.core.sampling import SamplingParams
from everyflop.core.step import NO_TOKEN, REJECTED
from everyflop.kernels.sampling.commit import Results, commit, commit_reference
from everyflop.kernels.sampling.drafts import MatchSizes, copy_drafts, copy_drafts_reference
from everyflop.kernels.sampling.draw import draw
from everyflop.kernels.sampling.draw_reference import draw_reference, kept_floor
from everyflop.kernels.sampling.logit_edits import edit_logits, edit_logits_reference
from everyflop.kernels.sampling.request_state import RequestState, Rows
from everyflop.kernels.sampling.watermark import Secret, watermark_keys, watermark_keys_reference
from everyflop.kernels.validation.sampling_cases import SAMPLING_CASES
from everyflop.sampling.sampler import Sampler
from everyflop.sampling.settings import SettingsWriter
from tests.kernels.devices import DEVICE, ON_GPU, ints, randn

VOCABULARY = 128_256 if ON_GPU else 9000
# Temperature, top-k, top-p and min-p.
TRUNCATIONS = [(1, 1, 1, 0), (0.7, 50, 1, 0), (1, 4500, 1, 0), (1, 0, 0.6, 0), (0.5, 0, 0.95, 0), (1, 0, 1e-9, 0)]
TRUNCATIONS += [(1.3, 40, 0.8, 0), (1, 0, 1, 0.05), (0.8, 20, 0.9, 0.02), (1, 0, 0.7, 0.01), (1, 0, 1, 0)]
TRUNCATIONS += [(9, 0, 0.01, 0), (2, 300, 0.3, 0), (1, 9, 0.9, 0)]


def both(kernel, reference):
    return pytest.mark.parametrize("run", [pytest.param(kernel, marks=pytest.mark.kernel), reference])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def state_of(settings, prompts=None, vocabulary=VOCABULARY):
    """As the engine admits them. Token 0 is the end token."""
    layout = StateLayout.of(5000, 5000, vocabulary)
    writer = SettingsWriter(EngineInfo("", "", "", vocabulary, 5000, 1, 1, 1, (0,), False), layout, 5000, seed=0)
    prompts = prompts or [[1]] * len(settings)
    requests = [Request(0, prompt, SamplingParams(**own)) for prompt, own in zip(prompts, settings, strict=True)]
    sampler = Sampler(RequestState.zeros(len(settings), layout, DEVICE), vocabulary, len(settings), None)
    sampler.admit(writer.state_writes([Sequence(request, index) for index, request in enumerate(requests)]))
    return sampler.state


def rows_of(counts, masks=None):
    counts = np.array(counts)
    offsets = np.concatenate([np.arange(count) for count in counts])
    masks = [-1] * len(offsets) if masks is None else masks
    return Rows(ints(np.arange(len(counts)).repeat(counts)), ints(offsets), ints(counts.repeat(counts)), ints(masks))


def results_of(rows):
    return Results(ints([-9] * rows), ints([-9] * rows), ints([0]))


def append(state, request, tokens):
    """As drafts."""
    length = state.length(request)
    state.words[request, state.ring_columns(length, length + len(tokens))] = ints(tokens)


def truncating(truncations):
    return [dict(zip(("temperature", "top_k", "top_p", "min_p"), own, strict=True)) for own in truncations]


@pytest.mark.kernel
@pytest.mark.parametrize("case", SAMPLING_CASES, ids=lambda case: case.name)
def test_kernel_matches_its_reference(case):
    assert case.error(DEVICE) <= case.tolerance


def test_draws_follow_the_softmax():
    logits, draws = randn(12), 3000
    state, rows = state_of([{"temperature": 0.7}], vocabulary=12), rows_of([draws])
    tokens = draw_reference(logits.repeat(draws, 1), state, rows, ints([[0]]), None)
    expected = (logits.double() / 0.7).softmax(0) * draws
    assert chisquare(tokens.bincount(minlength=12).cpu(), expected.cpu()).pvalue > 0.001


def test_the_reference_keeps_what_transformers_keeps():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = randn(len(TRUNCATIONS), VOCABULARY, scale=4) - 20
    logits[-1, 4:] = -torch.inf
    for row, (temperature, k, p, least) in zip(logits, TRUNCATIONS, strict=True):
        scores = MinPLogitsWarper(least)(None, row[None].double() / temperature)
        scores = TopPLogitsWarper(p)(None, TopKLogitsWarper(k or VOCABULARY)(None, scores))
        assert torch.equal((row >= kept_floor(row, temperature, k, p, least)) & row.isfinite(), scores[0].isfinite())


@pytest.mark.kernel
@pytest.mark.parametrize(("spread", "ties"), [(0.3, False), (4, False), (2, True)])
def test_checking_after_the_draw_gives_the_token_that_truncating_first_does(spread, ties):
    each = 16 if ON_GPU else 1
    state, rows = state_of(truncating(TRUNCATIONS)), rows_of([each] * len(TRUNCATIONS))
    logits = randn(each * len(TRUNCATIONS), VOCABULARY, scale=spread) - 20
    logits = (logits * 4).round() / 4 if ties else logits
    logits[-1, 4:] = -torch.inf
    tokens = draw(logits, state, rows, ints([[0]]))
    assert tokens.tolist() == draw_reference(logits, state, rows, ints([[0]]), None).tolist()
    if ON_GPU:
        # Fewer rows take fewer passes before one block finishes alone.
        alone = [
            draw(logits[at : at + 4], state, rows.part(at, at + 4), ints([[0]])) for at in range(0, len(logits), 4)
        ]
        assert torch.equal(torch.cat(alone), tokens)


@both(draw, draw_reference)
def test_ties_go_to_the_lowest_token_and_a_row_that_is_not_finite_gives_none(run):
    settings = truncating([(0, 0, 1, 0), (0, 0, 1, 0), (1, 0, 0.5, 0), (1, 5, 1, 0), (1, 0, 1, 0), (1, 7, 0.5, 0.1)])
    logits = randn(6, VOCABULARY)
    logits[0, [9, 4500]] = 30
    logits[1, 4700], logits[2, 5], logits[3], logits[4, 1], logits[5] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        *[torch.nan] * 2,
    )
    assert run(logits, state_of(settings), rows_of([1] * 6), ints([[0]]), None).tolist() == [9, *[NO_TOKEN] * 5]


@both(draw, draw_reference)
def test_a_mask_keeps_the_tokens_whose_bit_is_set(run):
    allowed = np.random.default_rng(0).random((2, 1120)) < 0.5
    logits, masks = randn(3, 1100), ints(np.packbits(allowed, 1, "little").view(np.int32))
    state = state_of([{"temperature": 0}] * 3, vocabulary=1100)
    tokens = run(logits, state, rows_of([1] * 3, [1, -1, 0]), masks, None)
    assert logits.isfinite().tolist() == [allowed[1, :1100].tolist(), [True] * 1100, allowed[0, :1100].tolist()]
    assert tokens.tolist() == logits.argmax(1).tolist()


@both((edit_logits, commit), (edit_logits_reference, commit_reference))
def test_edits_count_the_prompt_the_answer_and_earlier_drafts(run):
    edit, finish = run
    settings = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25, "min_tokens": 4}
    state = state_of([settings | {"logit_bias": {1: -12}}], [[1, 2, 2]], vocabulary=6)
    append(state, 0, [2, 3])
    results = results_of(3)
    finish(ints([2, 4, 5]), state, rows_of([3]), results)
    assert (results.tokens.tolist(), state.tokens(0, 0, state.length(0))) == ([2, 4, REJECTED], [1, 2, 2, 2, 4])

    append(state, 0, [3, 3, 4])
    logits = torch.full((4, 6), 8.0, device=DEVICE)
    edit(logits, state, rows_of([4]))
    banned = -float("inf")
    assert logits.tolist() == [
        [banned, -8, 3.25, 8, 3.25, 8],
        [banned, -8, 3.25, 3.25, 3.25, 8],
        [8, -8, 3.25, 3, 3.25, 8],
        [8, -8, 3.25, 3, 3, 8],
    ]


@pytest.mark.kernel
@pytest.mark.parametrize("size", [1, 116, 117, 300])
def test_the_watermarks_key_is_blake2b_for_a_secret_of_any_size(size):
    state, rows, secret = state_of([{}]), rows_of([8]), Secret.of("é" * (size // 2) + "k" * (size % 2), DEVICE)
    append(state, 0, [5, 6, 8999, 5, 6, 8999, 7])
    rows = Rows(*(column[[2, 3, 6, 7]] for column in rows))
    marks = watermark_keys(state, rows, secret)
    assert torch.equal(marks, watermark_keys_reference(state, rows, secret))
    assert marks[:, 0].tolist() == [0, 1, 0, 1]


@both(copy_drafts, copy_drafts_reference)
def test_copied_drafts_agree_with_a_plain_search(run):
    rng = np.random.default_rng(0)
    texts = [rng.integers(4, size=size).tolist() for size in (*rng.integers(1, 30, 40), 4500)]
    state, results = state_of([{}] * len(texts), texts), results_of(len(texts))
    run(state, rows_of([1] * len(texts)), MatchSizes(2, 5), results)
    for index, known in enumerate(texts):
        ends = {
            size: [end for end in range(size, len(known)) if known[end - size : end] == known[-size:]]
            for size in range(2, 6)
        }
        longest = max((size for size in ends if ends[size]), default=0)
        assert min(results.evidence[index].item(), 5) == longest
        assert state.words[index, words.LENGTH] == len(known)
        if longest:
            assert state.tokens(index, len(known), len(known) + 3) == (known[ends[longest][-1] :] * 3)[:3]
