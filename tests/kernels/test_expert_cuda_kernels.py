"""The experts' CUDA kernels against their references: on the GPU, or in the emulator."""

import pytest
import torch

from everyflop.core.gates import GELU
from everyflop.hardware.chip import CHIPS, chip_of
from everyflop.kernels.elementwise.norm import quantize_rows_reference
from everyflop.kernels.moe import grouped_gemm, hopper_grouped
from everyflop.kernels.moe.gating import Gating
from everyflop.kernels.moe.routing import Rule, group_pairs_reference
from everyflop.kernels.runtime.launch import compiling_for, intercepting
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.moe_cases import (
    RULES,
    dense_case,
    draw_experts,
    gemv_case,
    hopper_gemm_case,
    mlp_case,
)
from tests.kernels.devices import DEVICE, ON_GPU
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels

HOPPER = pytest.mark.skipif(ON_GPU and not chip_of(DEVICE).has_wgmma, reason="needs Hopper")
GEMM_CASES = [
    mlp_case("plain", 60, 320, 128),
    mlp_case("mxfp4", 90, 256, 192),
    hopper_gemm_case("fp8 blocks", 60, Gating(), k=256),
    hopper_gemm_case("mxfp8", 30, Gating(), k=256),
    hopper_gemm_case("nvfp4", 30, Gating(GELU), adapted=True, k=128),
]
# Each takes seconds to build in the emulator.
GPU_GEMM_CASES = [
    mlp_case("plain", 900, 320, 128, torch.float16),
    mlp_case("weight-only", 900, 384, 256),
    *(hopper_gemm_case(kind, 900, None) for kind in ("int4", "nvfp4", "mxfp8")),
]


@pytest.fixture
def small_tiles(monkeypatch):
    """Few tokens then fill several tiles. The Triton kernel before the GEMM cannot run in the emulator."""
    if not ON_GPU:
        usual = hopper_grouped.choose_tile
        monkeypatch.setattr(hopper_grouped, "choose_tile", lambda *args: usual(*args)._replace(tokens=32))
        monkeypatch.setattr(hopper_grouped, "quantize_rows", lambda x, to, _, by: quantize_rows_reference(x, to, by))


@CUDA
@HOPPER
@pytest.mark.parametrize("case", by_name(GEMM_CASES, GPU_GEMM_CASES * ON_GPU))
def test_hoppers_grouped_gemm_matches_the_reference(case, small_tiles):
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance


@CUDA
@pytest.mark.parametrize("rule", [(128, Rule(8)), (50, Rule(3, renormalize=False, scale=2.0))], ids=str)
def test_one_token_goes_through_small_experts(rule, monkeypatch):
    monkeypatch.setitem(RULES, "softmax", rule)
    case = gemv_case("plain", "softmax", hidden=40, width=16)
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance


@CUDA
@pytest.mark.parametrize("router", [True, False])
def test_one_token_times_a_small_matrix_matches_float32(router):
    case = dense_case(1, 12 if router else 1024, 1200 if router else 40, router)
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance


@pytest.mark.gpu
@HOPPER
@pytest.mark.parametrize("kind", ["fp8", "fp8 blocks"])
def test_sorting_the_rows_between_the_gemms_changes_no_bit(kind):
    """No reference could say how these round: an error of one bit in the first GEMM may change an FP8 code."""
    unused, x, gate_up, gating, down, groups = mlp_case(kind, 900, 384, 256).inputs(Draw(DEVICE))
    by_pair = grouped_gemm.grouped_gemm(grouped_gemm.grouped_gemm(x, gate_up, groups, gating), down, groups)
    by_expert = grouped_gemm.grouped_mlp(x, gate_up, gating, down, groups)
    assert torch.equal(by_pair[~unused[:, 0]], by_expert[~unused[:, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "mxfp4", "fp8 blocks"])
def test_repeatable_experts_give_a_token_the_same_bits_in_any_batch(kind):
    draw = Draw(DEVICE)
    gate_up, down = (
        draw_experts(draw, kind, 6, *size)._replace(repeatable=True) for size in ((4096, 256), (256, 2048))
    )
    x, experts = draw.normal(700, 256), draw.normal(700, 6).argsort()[:, :2].int()

    def first_results(tokens):
        groups = group_pairs_reference(experts[:tokens], 6, 6)
        groups = groups._replace(pairs=groups.pairs.contiguous())
        return grouped_gemm.grouped_mlp(x[:tokens], gate_up, Gating(), down, groups)[:2]

    assert all(torch.equal(first_results(1), first_results(tokens)) for tokens in (40, 700))


@pytest.mark.parametrize("repeatable", [False, True])
def test_the_batch_chooses_the_kernel_only_where_it_may(repeatable):
    draw, kernels = Draw(torch.device("meta")), set()
    matrices = draw_experts(draw, "plain", 8, 256, 64)._replace(repeatable=repeatable)
    with intercepting(CHIPS["sm_90"], lambda kernel, *_: kernels.add(kernel)):
        for tokens in (1, 500):
            groups = group_pairs_reference(draw.integers([[0, 1]] * tokens), 8, 8)
            grouped_gemm.grouped_gemm(draw.normal(tokens, 64), matrices, groups)
    assert len(kernels) == (1 if repeatable else 2)


@pytest.mark.slow
def test_no_width_of_tile_makes_the_compiler_serialise_wgmma():
    case = mlp_case("mxfp4", 2000, 2880, 2880)
    with compiling_for(CHIPS["sm_90"]) as compiled:
        case.run(*case.inputs(Draw(torch.device("meta"))))
    logs = [kernel.binary().log.decode() for kernel in compiled if kernel.name == "hopper_grouped"]
    assert len(logs) == 2 and not any("serialized" in log for log in logs)
