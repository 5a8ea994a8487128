import pytest
import torch

from everyflop.core.errors import ModelError
from everyflop.models.loading.quantized.matrix import group_scales
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.quantized.formats import scheme_format
from everyflop.quantize.gptq import round_with_correction

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
GRIDS = {
    "fp8": torch.cat([FP8, -FP8]),
    "int8": torch.arange(-127.0, 128),
    "w4a16": torch.arange(-8.0, 8),
    "nvfp4": torch.cat([FP4, -FP4]),
    "mxfp4": torch.cat([FP4, -FP4]),
}
# The most that a value may move, as a share of its row's largest: half the widest step, and some for a rounded scale.
WORST = {"fp8": 0.04, "int8": 0.008, "w4a16": 0.07, "nvfp4": 0.18, "mxfp4": 0.2}


def steps_of(matrix):
    steps = group_scales(matrix.scale, matrix.row_scale)
    return steps.repeat_interleave(matrix.codes.shape[1] // steps.shape[1], 1)


def problem(columns=160):
    """A matrix, and inputs whose columns are correlated and of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    values, mixing, inputs = (torch.randn(rows, columns, generator=generator) for rows in (16, columns, 1024))
    return values, inputs @ (mixing * torch.logspace(0, -2, columns)[:, None]) * torch.rand(
        columns, generator=generator
    )


@pytest.mark.parametrize("scheme", GRIDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_value_goes_to_the_nearest_of_its_grid(scheme, dtype):
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(12, 96, generator=generator) * torch.logspace(-1.5, 1.5, 12)[:, None]
    values[0], values[1, :32], values[2, 5] = 0, 0, 40
    matrix = round_to_nearest(values, scheme_format(scheme, {96}), dtype)
    error = (matrix.dequantized() - values).abs()
    least = (GRIDS[scheme] * steps_of(matrix)[..., None] - values[..., None]).abs().amin(2)
    peaks = values.abs().amax(1, keepdim=True)
    assert (error <= least + 1e-6 * peaks).all() and (error <= WORST[scheme] * peaks).all()


@pytest.mark.parametrize(("widths", "group"), [({4096, 14336}, 128), ({576, 1536}, 64), ({96, 256}, 32), ({24}, 8)])
def test_the_group_is_the_largest_that_divides_the_model(widths, group):
    assert scheme_format("w4a16", widths).group == group


def test_a_width_that_no_group_divides_is_refused():
    with pytest.raises(ModelError, match="mxfp4 needs groups of 32 columns, and the model has a matrix with 48"):
        scheme_format("mxfp4", {64, 48})


def test_gptq_matches_the_textbook_update():
    """Optimal brain surgery in float64: after each column, move the others, and take it out of the inverse."""
    values, inputs = problem()
    moments = inputs.T @ inputs
    (matrix,) = round_with_correction([values], [moments], scheme_format("w4a16", {160}), torch.float32)
    inverse = torch.linalg.inv(moments.double() + 0.01 * moments.diagonal().mean() * torch.eye(160))
    expected, steps = values.double(), steps_of(matrix).double()
    for column in moments.diagonal().argsort(descending=True).tolist():
        nearest = (expected[:, column] / steps[:, column]).round().clamp(-8, 7) * steps[:, column]
        expected -= torch.outer(expected[:, column] - nearest, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    torch.testing.assert_close(matrix.dequantized(), expected.float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("scheme", GRIDS)
def test_correction_lowers_the_error_of_the_gemm_on_other_inputs(scheme):
    values, inputs = problem()
    seen, unseen = inputs.chunk(2)
    format_ = scheme_format(scheme, {160})
    plain = round_to_nearest(values, format_, torch.float32)
    (corrected,) = round_with_correction([values], [seen.T @ seen], format_, torch.float32)
    errors = [(unseen @ (matrix.dequantized() - values).T).norm() for matrix in (plain, corrected)]
    assert errors[1] < 0.6 * errors[0]


def test_inputs_that_are_all_zero_leave_plain_rounding_and_nan_is_refused():
    values, format_ = problem()[0], scheme_format("w4a16", {160})
    (corrected,) = round_with_correction([values], [torch.zeros(160, 160)], format_, torch.float32)
    assert torch.equal(corrected.codes, round_to_nearest(values, format_, torch.float32).codes)
    with pytest.raises(ModelError, match="NaN"):
        round_with_correction([values], [torch.full((160, 160), float("nan"))], format_, torch.float32)
