"""Mamba-2's kernels against its recurrence in float64."""

import pytest
import torch
from torch.nn.functional import conv1d, rms_norm, silu, softplus

from everyflop.core.step import STATE_FIELDS
from everyflop.hardware.chip import CHIPS
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.recurrent.convolution import convolve
from everyflop.kernels.recurrent.group_norm import gate_and_norm
from everyflop.kernels.recurrent.state_rows import make_rows
from everyflop.kernels.recurrent.state_space import ScanHeads, scan, scan_reference
from everyflop.kernels.runtime.launch import compiling_for
from tests.kernels.devices import DEVICE, HALF, TOLERANCE, assert_rows_close, randn

HEADS, GROUPS = 4, 2
SCANS = [pytest.param(scan, marks=pytest.mark.kernel), scan_reference]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def problem(tokens, state_size, head_size, dtype):
    xbc = randn(tokens, HEADS * head_size + 2 * GROUPS * state_size, dtype=dtype)
    heads = ScanHeads(torch.tensor([0.01, 0.3, 2, 40], device=DEVICE), randn(HEADS) - 1, randn(HEADS))
    return xbc, randn(tokens, 3 * HEADS, dtype=dtype)[:, -HEADS:], heads, randn(5, HEADS, state_size, head_size)


def recurrence(xbc, steps, heads, state):
    """Each token's output, and the state after it."""
    _, state_size, head_size = state.shape
    outputs, states = [], [state.double()]
    for row, step in zip(xbc.double(), softplus(steps.double() + heads.step_bias)[..., None, None], strict=True):
        x = row[: HEADS * head_size].view(HEADS, 1, -1)
        b, c = row[HEADS * head_size :].view(2, GROUPS, 1, state_size).repeat_interleave(HEADS // GROUPS, 1)
        states.append(states[-1] * (-heads.rates[:, None, None] * step).exp() + step * b.mT * x)
        outputs.append((c @ states[-1] + heads.skips[:, None, None] * x).flatten())
    return torch.stack(outputs), states[1:]


@pytest.mark.parametrize("run", SCANS)
@pytest.mark.parametrize(
    ("state_size", "head_size", "dtype"), [(24, 12, torch.float32), (128, 80, HALF), (128, 64, HALF)]
)
def test_decode_drafts_and_a_prompt_with_a_saved_state_in_one_step(run, state_size, head_size, dtype):
    xbc, steps, heads, matrices = problem(150, state_size, head_size, dtype)
    rows = [[0, 1, 0, 0, 1, 1, -1, 1, 0], [1, 3, -1, 1, -1, 2, -1, 3, 2], [4, 140, 3, 0, -1, 70, 4, 140, 3]]
    starts = matrices[0].clone(), torch.zeros_like(matrices[0]), matrices[3].clone()
    xbc[144:] = torch.nan
    found = run(xbc, steps, heads, matrices, make_rows(rows, DEVICE))

    tolerance = 2 * TOLERANCE[dtype]
    for (first, count, _, *stores), start in zip(rows, starts, strict=True):
        own = slice(first, first + count)
        outputs, states = recurrence(xbc[own], steps[own], heads, start)
        assert_rows_close(found[own], outputs, tolerance)
        for end, destination in zip(stores[::2], stores[1::2], strict=True):
            if destination >= 0:
                assert_rows_close(matrices[destination], ([start, *states])[end], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("run", SCANS)
def test_repeatable_results_do_not_depend_on_the_steps(run):
    xbc, steps, heads, matrices = problem(40, 16, 16, HALF)

    def advance(first, end):
        rows = make_rows([[0, end - first, 0 if first else -1, 0, -1, 0, -1, end - first, 0]], DEVICE)
        return run(xbc[first:end], steps[first:end], heads, matrices, rows, repeatable=True)

    assert torch.equal(advance(0, 40), torch.cat([advance(0, 7), advance(7, 40)]))


@pytest.mark.kernel
@pytest.mark.parametrize("tokens", [5, 40])
def test_convolution_adds_its_bias(tokens):
    x, taps, bias, tails = (randn(*shape, 72, dtype=HALF) for shape in ((tokens,), (4,), (), (1, 3)))
    inputs = torch.cat([tails[0], x]).double().T
    expected = silu(conv1d(inputs, taps.double().T[:, None], bias.double(), groups=72)).T
    found = convolve(x, taps, tails, make_rows([[0, tokens, 0, 0, -1, 0, -1, tokens, 0]], DEVICE), bias)
    assert_rows_close(found, expected, TOLERANCE[HALF])


@pytest.mark.kernel
def test_gate_comes_before_the_norm_of_each_group():
    x, gate, weight = randn(3, 240, dtype=HALF), randn(3, 300, dtype=HALF)[:, :240], randn(240)
    expected = rms_norm((x.double() * silu(gate.double())).view(3, 2, 120), (120,), eps=1e-5).flatten(1) * weight
    assert_rows_close(gate_and_norm(x, gate, Norm(weight, 1e-5), 2), expected, TOLERANCE[HALF])


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "dtype"), [("sm_90", torch.bfloat16), ("sm_120", torch.float16)])
def test_largest_heads_compile_within_shared_memory(chip, dtype):
    xbc, steps, heads, matrices = problem(64, 256, 128, dtype)
    with compiling_for(CHIPS[chip]) as compiled:
        scan(xbc, steps, heads, matrices, torch.zeros(4, STATE_FIELDS, dtype=torch.int32, device=DEVICE))
    assert len(compiled) == 2
    assert max(kernel.metadata.shared for kernel in compiled) <= CHIPS[chip].shared_memory_bytes
