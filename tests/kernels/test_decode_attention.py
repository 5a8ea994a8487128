"""Hopper's decode kernel against the reference: on the card, or in the emulator."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from everyflop.hardware.chip import CHIPS, chip_of
from everyflop.kernels.attention.paged import paged_attention
from everyflop.kernels.validation.attention_cases import decode_case, step_case
from everyflop.kernels.validation.case import Draw, error
from tests.kernels.devices import DEVICE, ON_GPU
from tests.kernels.emulator import emulating
from tests.kernels.library.test_kernels import CUDA, by_name

pytestmark = CUDA
UNEVEN = ((1, 1), (33, 1), (1300, 1), (70, 5), (300, 8))


@pytest.fixture(autouse=True)
def hopper():
    if ON_GPU and not chip_of(DEVICE).has_wgmma:
        pytest.skip("needs Hopper")
    with nullcontext() if ON_GPU else emulating(replace(CHIPS["sm_90"], sm_count=16)):
        yield


CASES = [
    step_case("splits in one block each", (6, 2), 64, UNEVEN, sinks=True),
    step_case("splits in clusters", (8, 1), 128, ((3500, 2),), fp8=True),
    decode_case((4, 1), 128, ((3100, 1),), norms=True),
    decode_case((8, 1), 64, UNEVEN, fp8=True, window=40, sinks=True),
    decode_case((14, 2), 64, ((33, 3), (64, 1)), norms=True, dtype=torch.float16),
]


@pytest.mark.parametrize("case", by_name(CASES))
def test_matches_the_reference(case):
    assert case.error(DEVICE) <= case.tolerance


def test_a_sequence_sees_the_keys_that_another_appends_to_a_page_they_share():
    case = CASES[-1]

    def inputs():
        qkv, cache, plan, append, sinks = case.inputs(Draw(DEVICE))
        plan.page_table[1, 0] = plan.page_table[0, 0]
        return qkv, cache, plan, append, sinks

    assert error(case.run(*inputs()), case.reference(*inputs())) <= case.tolerance


def test_log_totals_are_those_of_the_keys_from_each_tiles_first():
    queries, cache, plan, _ = CASES[1].inputs(Draw(DEVICE))
    plan.short_tiles[:, 6] = 128
    log_totals = queries.new_empty(2, 8, dtype=torch.float32)
    paged_attention(queries, cache, plan, 0.1, log_totals=log_totals)
    keys = cache.keys.double()[plan.page_table[0].long(), 0].flatten(0, 1) * cache.key_scale
    for token in range(2):
        expected = (0.1 * queries[token].double() @ keys[128 : 3499 + token].T).logsumexp(1)
        assert torch.allclose(log_totals[token].double() * torch.tensor(2.0).log(), expected, atol=1e-4, rtol=0)
