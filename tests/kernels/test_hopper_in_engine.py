"""The library's CUDA kernels as the engine calls them: on Hopper, or in the emulator beside Triton's interpreter."""

import numpy as np
import pytest
import torch

from everyflop.core.gates import GELU, SILU
from everyflop.hardware.chip import CHIPS
from everyflop.kernels.attention import prefill as prompt_attention
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import paged_attention, plan_attention
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.hopper_gemm import block_forms, choose_bands, wins
from everyflop.kernels.runtime.launch import intercepting, kernel_chip
from everyflop.kernels.validation.attention_cases import step_case
from everyflop.kernels.validation.case import Draw, PoisonedMemory, error
from everyflop.kernels.validation.hopper_gemm_cases import layer_gemm_cases
from everyflop.kernels.validation.streamed_attention_cases import streamed_attention_cases
from everyflop.layers.weights import DenseWeight, ScaledWeight
from tests.kernels.devices import DEVICE, FP8, HALF, assert_rows_close, randn
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels

H100 = CHIPS["sm_90"]


@pytest.fixture
def hopper():
    with cuda_kernels():
        if not kernel_chip(torch.empty(0, device=DEVICE)).has_wgmma:
            pytest.skip("needs Hopper")
        yield


@CUDA
@pytest.mark.parametrize("case", by_name(layer_gemm_cases(H100)))
def test_gemm_with_an_epilogue_matches_float64(case, hopper):
    assert case.error(DEVICE) <= case.tolerance


@CUDA
@pytest.mark.parametrize("case", by_name(streamed_attention_cases(H100)))
def test_attention_on_a_share_of_the_sms_matches_the_reference(case, hopper):
    assert case.error(DEVICE) <= case.tolerance


@CUDA
@pytest.mark.kernel
@pytest.mark.parametrize("settings", [{"fp8": True}, {"window": 100, "sinks": True}])
def test_long_chunks_among_short_ones_match_the_reference_in_little_scratch(settings, hopper, monkeypatch):
    limits = {"MAX_GRAPH_TOKENS": 0, "MIN_READS_PER_KEY": 0, "MIN_FLOP": 0, "SCRATCH_BYTES": 1 << 20}
    for name, value in limits.items():
        monkeypatch.setattr(prompt_attention, name, value)
    # The interpreter cannot run a dependent launch.
    monkeypatch.setattr(type(H100), "has_dependent_launch", DEVICE.type == "cuda")
    shapes = ((40, 1), (330, 140), (70, 3), (9, 1), (17, 17), (150, 20), (90, 1))
    case = step_case("prompts", (6, 3), 64, shapes, dtype=HALF, **settings)
    inputs = case.inputs(Draw(DEVICE))
    with PoisonedMemory():
        result = case.run(*inputs)
    (prompts,) = inputs[2].prompts.values()
    assert prompts.kv_heads_at_once == 2
    assert error(result, case.reference(*inputs)) <= case.tolerance


def test_only_scales_of_whole_blocks_count_as_such():
    weight, blocks = torch.empty(592, 256, dtype=torch.float8_e4m3fn), torch.rand(2, 6)
    rows = torch.arange(592)
    plain, interleaved = blocks[:, rows // 128], blocks[:, rows // 256 * 2 + rows % 2]
    assert block_forms(weight, plain) == (True, False)
    assert block_forms(weight, interleaved) == (False, True)
    assert block_forms(weight[:, :128], plain) == block_forms(weight.view(torch.int8), plain) == (False, False)
    plain[1, -1] += 1
    assert block_forms(weight, plain) == (False, False)


def test_gemms_take_the_cuda_kernel_only_for_what_it_computes_and_where_it_is_faster():
    def chosen(tokens, dtype=FP8, chip=H100, in_blocks=False, **epilogue):
        weight, out = torch.empty(28672, 4096, dtype=dtype, device="meta"), torch.empty(0, 8, dtype=torch.bfloat16)
        return wins(chip, tokens, weight, Epilogue(out, **epilogue), in_blocks)

    assert chosen(2048, gated=SILU) and chosen(2048, torch.bfloat16, gated=SILU) and chosen(256, in_blocks=True)
    assert chosen(2048, accumulate=True) and not chosen(4096, torch.bfloat16)
    assert not (chosen(1408) or chosen(128, gated=SILU) or chosen(1408, gated=SILU) or chosen(64, in_blocks=True))
    assert not (chosen(2048, gated=GELU) or chosen(2048, gated=SILU, bias=torch.ones(1)))
    assert not (chosen(2048, torch.int8, gated=SILU) or chosen(2048, chip=CHIPS["sm_120"], gated=SILU))


def test_fp8_bands_cover_the_columns_and_leave_no_wave_half_empty():
    def bands(m, n, gated=False):
        return [(band.step.tile_n, band.columns) for band in choose_bands(H100, m, n, 4096, gated)]

    assert bands(512, 6144) == [(192, 6144)] and bands(512, 28672, True) == [(256, 25344), (128, 3328)]
    for m in range(129, 4096, 97):
        for n in 1000, 4096, 28672, 37888:
            assert sum(columns for _, columns in bands(m, n)) == sum(columns for _, columns in bands(m, n, True)) == n
            assert all(width != 192 for width, _ in bands(m, n, True))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["16-bit", "fp8", "blocks", "gated blocks"])
def test_layer_of_an_8b_model_gives_in_one_large_step_what_it_gives_in_small_ones(kind):
    rows, gated = torch.arange(28672, device=DEVICE), SILU if kind != "blocks" else 0
    values, x = randn(28672, 4096, dtype=HALF), randn(2048, 4096, dtype=HALF)
    scale = (torch.rand(1 if kind == "fp8" else 32, 28672, device=DEVICE) + 0.5) / 64
    scale = scale if kind == "fp8" else scale[:, rows // 256 * 2 + rows % 2 if gated else rows // 128].contiguous()
    weight = DenseWeight(values / 64) if kind == "16-bit" else ScaledWeight(values.to(FP8), scale)
    whole, pieces = x.new_ones(2, 2048, 14336 if gated else 28672)
    weight.multiply(x, None, Epilogue(whole, None, gated, not gated))
    for inputs, out in zip(x.split(64), pieces.split(64), strict=True):
        weight.multiply(inputs, None, Epilogue(out, None, gated, not gated))
    assert_rows_close(whole, pieces, 1e-2)


def launched(shapes, repeatable=False, tokens=4096):
    """What one layer of an 8B model launches for sequences of (keys, queries)."""
    names, meta = [], {"device": "meta", "dtype": torch.bfloat16}
    queries, cache = torch.empty(tokens, 32, 128, **meta), KVCache(*torch.empty(2, 9, 8, 32, 128, **meta))
    contexts, counts = np.array(shapes, np.int32).reshape(-1, 2).T
    sequences = Sequences(np.zeros_like(counts), counts, contexts - counts)
    with intercepting(H100, lambda kernel, args, _: names.append(getattr(kernel, "source", None) or kernel.__name__)):
        plan = plan_attention(sequences, torch.empty(1, 9, dtype=torch.int32, device="meta"), queries, cache)
        if repeatable:
            plan = type(plan)(sequences, plan.page_table, plan.short_tiles, plan.long_tiles[:0], True)
        paged_attention(queries, cache, plan, 1.0)
    return names


def test_only_long_chunks_of_large_steps_are_copied_and_warm_up_reaches_both_ways():
    copied, paged = ["_copy_pages_kernel", "attention/hopper.cu"], ["_paged_attention_kernel"]
    short = ["attention/decode.cu"]
    assert launched([(2048, 2048)] * 2) == copied + short
    assert launched([(100_000, 4096)]) == copied * 4 + short
    assert launched([]) == copied + paged + short
    assert launched([(2048, 2048)] * 2, repeatable=True) == paged
    assert launched([(2048, 2048)], tokens=2048) == paged + short
    for shapes in ([(128, 128)] * 32, [(30_000, 20)], [(300_000, 4096)], [(500, 1)] * 3000):
        assert launched(shapes) == paged + short
