"""The experts' kernels against their references, which tests/models/test_experts.py holds to independent oracles."""

import pytest
import torch

from everyflop.kernels.gemm.gemv import GemvTile
from everyflop.kernels.moe import expert_gemv
from everyflop.kernels.moe.grouped_gemm import GroupedTile, grouped_gemm
from everyflop.kernels.moe.routing import Routing, Rule, choose_experts, group_pairs_reference
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.moe_cases import (
    RULES,
    cache_case,
    draw_experts,
    gemm_case,
    gemv_case,
    routing_case,
)
from tests.kernels.devices import DEVICE, HALF, ON_GPU, ints

# The interpreter's NumPy warns of the padding's NaN.
pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def assert_passes(case):
    assert case.error(DEVICE) <= case.tolerance


@pytest.mark.parametrize("rule", RULES)
def test_routing_matches_the_reference(rule, monkeypatch):
    count, settings = RULES[rule]
    monkeypatch.setitem(RULES, rule, (count if ON_GPU else count // 4, settings))
    assert_passes(routing_case(rule, 5))


@pytest.mark.parametrize(("experts", "places"), [(6, 6), (12, 17), *[(128, 200), (512, 5000)] * ON_GPU])
def test_the_cache_evicts_and_fetches_as_the_reference_does(experts, places):
    assert_passes(cache_case(experts, places, 2 + places // experts))


def test_equal_logits_go_to_the_first_experts_and_nan_to_distinct_ones():
    logits = torch.tensor([[0.0] * 6, [-1.0, 2, -1, 2, -1, -3], [torch.nan] * 6], device=DEVICE)
    experts = choose_experts(logits, Routing(Rule(3), range(6)), ints([0, 1, 2])).experts.tolist()
    assert experts[:2] == [[0, 1, 2], [1, 3, 0]]
    assert len(set(experts[2]) & set(range(6))) == 3


@pytest.mark.parametrize(
    "kind", ["plain", "fp8", "fp8 blocks", "int8", "int4", "mxfp4", "nvfp4", "weight-only", "weight-only blocks"]
)
def test_a_gated_gemm_matches_the_reference_in_each_format(kind):
    assert_passes(gemm_case(kind, 5, True, HALF, n=48, k=256 if "blocks" in kind else 192))


def test_the_second_gemm_is_weighed_and_summed():
    assert_passes(gemm_case("plain", 9, False, torch.float32, n=72, k=40))


@pytest.mark.parametrize(
    ("kind", "rule"), [("plain", "softmax"), ("int8", "softmax in groups"), ("weight-only", "softmax")]
)
def test_one_token_streams_through_its_experts(kind, rule):
    assert_passes(gemv_case(kind, rule, HALF, hidden=10, width=3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4", "fp8 blocks", "weight-only blocks"])
def test_one_token_streams_through_experts_with_groups_of_scales(kind, monkeypatch):
    monkeypatch.setitem(RULES, "softmax", (40, Rule(2)))
    # Wide tiles, since the interpreter pays by the block.
    monkeypatch.setattr(expert_gemv, "choose_tiles", lambda *_: (GemvTile(128, 128, 4), GemvTile(64, 64, 4)))
    assert_passes(gemv_case(kind, "softmax", HALF, hidden=256 if "blocks" in kind else 192, width=128))


def test_a_pair_gets_the_same_bits_in_a_tile_of_any_size():
    draw = Draw(DEVICE)
    x, matrices = draw.normal(135, 64, dtype=HALF), draw_experts(draw, "mxfp4", 4, 64, 64, HALF)
    # The interpreter adds in an order that depends on the tile, so there the sums are made exact.
    x = x if ON_GPU else x.round()
    # A full tile and a quarter, a half, and no tile at all.
    groups = group_pairs_reference(ints([0] * 70 + [3] * 32 + [1] * 33)[:, None], 4, 4)
    tiles = GroupedTile(64, 64, 64, halvings=2), GroupedTile(16, 64, 32)
    assert torch.equal(*(grouped_gemm(x, matrices, groups, tile=tile) for tile in tiles))
