import random

import pytest
import torch

from everyflop.core.gates import SILU
from everyflop.hardware.chip import CHIPS, chip_of
from everyflop.kernels.elementwise.norm import Norm, in_lane_order, quantize_rows
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.packing import pack, unpack_reference
from everyflop.kernels.gemm.striped_gemm import striped_linear
from everyflop.kernels.gemm.striped_loop import choose_gemm_tile
from everyflop.kernels.gemm.striping import Form, Striped, striped_form, unstripe_reference
from everyflop.kernels.runtime.launch import compiling_for, intercepting, kernel_chip
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.stream_gemm_cases import draw_codes
from everyflop.kernels.validation.striped_cases import striped_case, striped_cases, striped_parts
from tests.kernels.devices import DEVICE, ON_GPU
from tests.kernels.emulator import SMALL_HOPPER
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
HOPPER = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")


def random_parts(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind, dtype = chance.choice([("nvfp4", BF16), ("mxfp4", BF16), ("int4", BF16), ("int4", FP16)])
    group = {"nvfp4": 16, "mxfp4": 32}.get(kind) or chance.choice([16, 32, 48, 64, 128, 256, 576])
    rows, groups = 16 * chance.randint(1, 3), chance.randint(1, 11)

    def integers(low, high, columns=groups):
        return torch.randint(low, high, (rows, columns), generator=generator).to(torch.uint8)

    codes = integers(0, 16, groups * group)
    if kind == "nvfp4":
        # Every finite scale: subnormal, zero and negative ones too.
        scale = (integers(0, 127) | integers(0, 2) << 7).view(E4M3)
        return (codes, True, scale, None, torch.rand(rows, generator=generator)), dtype
    if kind == "mxfp4":
        return (codes, True, integers(0, 30) + integers(60, 160, 1), None, None), dtype
    scale = (torch.randn(rows, groups, generator=generator) * 10.0 ** chance.randint(-4, 2)).to(dtype)
    return (codes, False, scale, chance.choice([None, integers(0, 16)]), None), dtype


@pytest.mark.parametrize("seed", range(60))
def test_striping_changes_no_value(seed):
    parts, dtype = random_parts(seed)
    assert torch.equal(unstripe_reference(striped_parts(parts, dtype)), unpack_reference(pack(*parts)))


@pytest.mark.parametrize(
    ("rows", "groups", "fp4", "dtype"),
    [(20, 1, False, BF16), (16, 16, False, BF16), (16, 1, False, torch.float32), (16, 8, True, FP16)],
)
def test_what_the_kernels_cannot_take_is_not_striped(rows, groups, fp4, dtype):
    scale = torch.ones(rows, groups).to(E4M3 if fp4 else dtype)
    assert striped_form(torch.zeros(rows, 128, dtype=torch.uint8), fp4, scale, None, dtype) is None


def test_every_tile_fits_the_chip():
    chip, chance = CHIPS["sm_90"], random.Random(0)
    for _ in range(2000):
        form = Form(False, chance.choice([16, 128]), chance.random() < 0.5, BF16)
        tokens, rows, columns = (step * round(2 ** chance.uniform(0, 12)) for step in (1, 16, 16))
        tile = choose_gemm_tile(chip, tokens, rows, columns, form.unit_bytes, size := chance.choice([1, 2]))
        sharing = tile.blocks_per_sm if -(-rows // tile.rows) * tile.splits > chip.sm_count else 1
        assert 2 <= tile.stages <= chip.shared_memory_bytes // sharing // tile.stage_bytes(form.unit_bytes, size)
        assert tile.splits <= -(-columns // 128)


def test_every_gemv_fits_the_chip():
    chip, chance, sizes = CHIPS["sm_90"], random.Random(0), []
    with intercepting(chip, lambda kernel, *_: sizes.append(kernel.shared_bytes)):
        for _ in range(500):
            form = Form(False, 16, True, BF16)
            rows, columns = (16 * round(2 ** chance.uniform(0, top)) for top in (14, 11))
            units = torch.empty(rows // 16, -(-columns // 128), form.unit_bytes, device="meta")
            x = units.new_empty(chance.randint(1, 4), columns, dtype=BF16)
            striped_linear(
                x, Striped(units, x.new_empty(rows), columns, form), None, Epilogue(x.new_empty(len(x), rows))
            )
    assert len(sizes) == 500 and max(sizes) <= chip.shared_memory_bytes


@CUDA
@pytest.mark.parametrize("case", by_name(striped_cases(chip_of(DEVICE) if ON_GPU else SMALL_HOPPER)))
def test_each_format_matches_float64(case):
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tokens"), [("int4", 32), ("int4", 128), ("nvfp4", 128)])
def test_the_compiler_does_not_serialise_the_gemms_wgmma(kind, tokens):
    case = striped_case(kind, tokens, SILU, shape=(28672, 4096))
    with compiling_for(CHIPS["sm_90"]) as compiled:
        case.run(*case.inputs(Draw(torch.device("meta"))))
    (kernel,) = compiled
    assert b"serialized" not in kernel.binary().log


@pytest.mark.kernel
def test_rounded_inputs_take_the_order_of_the_codes():
    if not kernel_chip(x := torch.randn(3, 208, device=DEVICE)).has_fp8:
        pytest.skip("needs FP8")
    norm = Norm(torch.randn(208, device=DEVICE), 1e-5)
    (plain, scale), (ordered, same_scale) = (quantize_rows(x, E4M3, norm, by_lane=flag) for flag in (False, True))
    assert torch.equal(in_lane_order(plain.float()), ordered.float()) and torch.equal(scale, same_scale)


@pytest.mark.gpu
@HOPPER
@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
def test_a_repeatable_token_is_the_same_in_any_batch(kind):
    draw = Draw(DEVICE)
    weight, x = striped_parts(draw_codes(draw, kind, BF16, 1024, 4096), BF16), draw.normal(300, 4096)

    def first_token(tokens):
        epilogue = Epilogue(x.new_empty(tokens, 1024))
        striped_linear(x[:tokens], weight, Norm(x[0], 1e-5), epilogue, repeatable=True)
        return epilogue.out[0]

    assert all(torch.equal(first_token(1), first_token(tokens)) for tokens in (9, 40, 300))
