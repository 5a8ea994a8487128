"""NVFP4 attention: its reference, and its CUDA sources in the emulator, or on the card if that is sm_120 or sm_121.

Another library's kernel read a correction in the wrong layout, summed a neighbouring row, and never wrote the
log-sum-exp. Random inputs and cosines missed all three: github.com/flashinfer-ai/flashinfer/pull/3838.
"""

import math
from contextlib import nullcontext

import pytest
import torch

from everyflop.core.errors import InputError
from everyflop.hardware.chip import CHIPS, chip_of
from everyflop.kernels.attention import block_scaled
from everyflop.kernels.attention.contiguous import attention_reference
from everyflop.kernels.attention.problem import AttentionProblem, reach
from everyflop.kernels.ops import nvfp4_attention
from everyflop.kernels.validation.case import ROUNDING, Draw, PoisonedMemory, error
from everyflop.kernels.validation.check import compile_case
from everyflop.kernels.validation.nvfp4_attention_cases import nvfp4_attention_cases, with_block_means
from tests.kernels import devices
from tests.kernels.emulator import emulating

NATIVE = devices.ON_GPU and block_scaled.has_nvfp4_mma(chip_of(devices.DEVICE))
DEVICE = devices.DEVICE if NATIVE else torch.device("cpu")
BF16 = torch.bfloat16
CUDA = pytest.mark.gpu if NATIVE else pytest.mark.slow


def kernels():
    return nullcontext() if NATIVE else emulating(CHIPS["sm_121"])


@pytest.fixture(params=["reference", pytest.param("cuda", marks=CUDA)])
def attend(request):
    """The output and the log-sum-exp, in tensors that began as NaN."""
    is_cuda = request.param == "cuda"

    def run(q, k, v, causal=False):
        problem = AttentionProblem(
            *(x.to(DEVICE if is_cuda else "cpu") for x in (q, k, v)), None, None, *reach(causal, None), 128**-0.5
        )
        with kernels() if is_cuda else nullcontext(), PoisonedMemory():
            return tuple(part.cpu() for part in block_scaled.nvfp4_attention(problem))

    return run


def exact(q, k, v, causal=False):
    return attention_reference(AttentionProblem(q, k, v, None, None, *reach(causal, None), 128**-0.5), torch.float64)


def drawn(queries, keys, heads=(2, 1)):
    draw = Draw(torch.device("cpu"))
    shapes = ((queries, heads[0], 16), (keys, heads[1], 64), (keys, heads[1], 64))
    return [with_block_means(draw, (1, tokens, count, 128), run, BF16) for tokens, count, run in shapes]


@CUDA
@pytest.mark.parametrize("case", nvfp4_attention_cases(), ids=lambda case: case.name)
def test_kernel_matches_its_reference(case):
    with kernels():
        assert case.error(DEVICE) <= (case.tolerance if NATIVE else ROUNDING[BF16])


def test_equal_scores_over_ones_give_one_and_the_log_of_the_length(attend):
    q, k, v = drawn(200, 200)
    out, lse = attend(q * 0, k, torch.ones_like(v), causal=True)
    assert (out == 1).all()
    torch.testing.assert_close(lse[0], torch.arange(1.0, 201).log()[:, None].expand(-1, 2))


def test_values_that_nvfp4_holds_give_float64s_answer(attend):
    """The means are not what is rounded, so they may be anything. Around them, each block has a 6 and a -6."""
    generator, codes = torch.Generator().manual_seed(0), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, -0.5, -1, -2, -3, -4])

    def held(tokens, heads, run, size):
        around = codes[torch.randint(len(codes), (1, tokens // 2, heads, 128), generator=generator)]
        around[..., ::16] = around[:, ::8] = 6
        means = torch.randint(-20, 20, (1, tokens // run, heads, 128), generator=generator).repeat_interleave(run, 1)
        return ((torch.stack([around, -around], 2).flatten(1, 2) + means) * size).to(BF16)

    q, k, v = held(48, 4, 16, 1 / 8), held(640, 2, 64, 1 / 8), held(640, 2, 64, 1)
    torch.testing.assert_close(attend(q, k, v)[1].double(), exact(q, k, v)[1], rtol=0, atol=2e-5)
    # Equal weights are held too. The mask makes each query's sum of values its own.
    assert error(attend(q * 0, k, v, causal=True)[0], exact(q * 0, k, v, causal=True)[0]) <= ROUNDING[BF16]


def test_a_mean_for_each_head_and_block_leaves_the_sizes_right(attend):
    q, k, v = drawn(100, 300, heads=(4, 2))
    v += 3 * torch.arange(1, 3)[:, None]
    (out, lse), (expected, expected_lse) = attend(q, k, v), exact(q, k, v)
    torch.testing.assert_close(out.double().norm(dim=3), expected.norm(dim=3), rtol=0.01, atol=0)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=0.1)
    centre = v.double().mean(1, keepdim=True).repeat_interleave(2, 2)
    assert (out - expected).norm() < 0.2 * (expected - centre).norm()


def test_many_faint_keys_beside_a_strong_one_keep_their_share(attend):
    """Each weighs a ten millionth of the first, which one scale for the whole row would round to nothing."""
    q, k, v = torch.zeros(1, 1, 1, 128), *torch.zeros(2, 1, 1024, 1, 128)
    q[..., 0], k[0, :64, 0, 0] = 128**0.5, 16
    k[0, 64::2, 0, 0], v[0, 64::2], v[0, 65::2] = math.log(2), 6e6, -6e6
    q, k, v = (x.to(BF16) for x in (q, k, v))
    torch.testing.assert_close(attend(q, k, v)[0].double(), exact(q, k, v)[0], rtol=0.02, atol=0)


def test_queries_that_see_no_key_get_zeros_and_nan_stays_in_its_head(attend):
    q, k, v = drawn(150, 10, heads=(2, 2))
    out, lse = attend(q, k, v, causal=True)
    assert not out[:, :140].any() and lse[:, :140].isneginf().all() and lse[:, 140:].isfinite().all()
    for spoiled in range(3):
        tensors = [x.clone() for x in (q, k, v)]
        tensors[spoiled][0, -1, 1, 5] = math.nan
        result = attend(*tensors, causal=True)[0]
        assert torch.equal(result[:, :, 0], out[:, :, 0]) and result[0, -1, 1, 5].isnan()


def test_the_reference_rounds_as_compressed_tensors_does():
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    x = torch.linspace(-6, 6, 49 * 15).view(49, 15)
    x = torch.cat([torch.cat([x, torch.arange(-22, 23).view(3, 15) / 4]), torch.full((52, 1), 6.0)], 1)
    torch.testing.assert_close(block_scaled.round_to_nvfp4(x, (0, 1)), FP4_E2M1_DATA.cast_to_fp4(x.clone()))


def test_the_operation_traces_takes_empty_tensors_and_refuses_what_it_cannot_do():
    q, k, v = (x.to(DEVICE) for x in drawn(5, 9))
    torch.library.opcheck(
        torch.ops.everyflop.nvfp4_attention, (q, k, v, True, None, None), test_utils="test_faketensor"
    )
    assert nvfp4_attention(q[:, :0], k, v).shape == (1, 0, 2, 128) and not nvfp4_attention(q, k[:, :0], v[:, :0]).any()
    with pytest.raises(InputError, match=r"q is torch\.float32"):
        nvfp4_attention(q.float(), k.float(), v.float())
    with pytest.raises(InputError, match="up to 128"):
        nvfp4_attention(*(x.repeat(1, 1, 1, 2) for x in (q, k, v)))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
def test_it_compiles_to_the_block_scaled_instruction_without_spills(arch):
    compiled = compile_case(CHIPS[arch], nvfp4_attention_cases()[0])
    assert compiled.failure is None and not any(kernel.spill_bytes for kernel in compiled.kernels)
    assert compiled.kernels[1].matrix_instructions == ("mma bf16", "mma e2m1")
