"""The library's Hopper GEMMs as layers of the engine, with SwiGLU or the residual add in their epilogue."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from everyflop.core.gates import SILU, UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm import persistent_gemm as persistent
from everyflop.kernels.gemm.cuda_gemm import BLOCK_SCALED, FP8, PERSISTENT, Step, write_step
from everyflop.kernels.gemm.epilogue import Epilogue

SCALE_BLOCK = 128
# How much sooner a full wave of tiles ends than in Triton.
FP8_GAIN, FP8_GATED_GAIN, BLOCK_GAIN = 1.02, 1.05, 2.5
MIN_FP8_FLOP, MIN_16_BIT_FLOP = 1.2e10, 2e11
# With fewer results than this for each SM, the tiled GEMM's smaller tiles fill the chip better.
MIN_FP8_RESULTS = 128 * 88
# What each result costs. A narrow tile reads its operands more often.
FP8_WIDTHS = {FP8: 1.0, replace(FP8, tile_n=192, stages=5): 1.04, replace(FP8, tile_n=128, stages=6): 1.12}
# The multiplications that an SM could do while one kernel drains and the next fills its ring.
LAUNCH_PRODUCTS = 2e7


class Band(NamedTuple):
    """Columns of a GEMM that one launch computes."""

    step: Step
    columns: int


def block_forms(weight: Tensor, scale: Tensor) -> tuple[bool, bool]:
    """Whether `scale` [groups, n] is one for each block of 128 x 128: of `weight`, and of its even and its odd rows."""
    grouped = len(scale) > 1 and weight.shape[1] == len(scale) * SCALE_BLOCK
    if weight.is_meta or weight.dtype != torch.float8_e4m3fn or not grouped:
        return False, False

    def in_runs(part: Tensor) -> bool:
        return torch.equal(part, part[:, ::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 1)[:, : part.shape[1]])

    return in_runs(scale), in_runs(scale[:, 0::2]) and in_runs(scale[:, 1::2])


def wins(chip: Chip, m: int, weight: Tensor, epilogue: Epilogue, in_blocks: bool = False) -> bool:
    """Whether these kernels can compute the layer, and sooner than the engine's others."""
    flop, is_fp8 = 2 * m * weight.numel(), weight.element_size() == 1
    fills_chip = m > FP8.tile_m and m * len(weight) >= MIN_FP8_RESULTS * chip.sm_count
    is_large = fills_chip and flop >= MIN_FP8_FLOP if is_fp8 else epilogue.gated and flop >= MIN_16_BIT_FLOP
    if not (in_blocks or is_large):
        return False
    plain = epilogue.bias is None and epilogue.gated in (UNGATED, SILU) and not (epilogue.gated and epilogue.accumulate)
    if not (plain and weight.is_floating_point() and persistent.fits(chip, weight, epilogue)):
        return False
    n, k = weight.shape
    if in_blocks:
        return _cost(chip, m, Band(FP8, n)) <= BLOCK_GAIN * m * n / chip.sm_count
    in_triton = persistent.tile_cost(chip, m, n, persistent.choose_tile(chip, m, n))
    if not is_fp8:
        return _cost(chip, m, Band(FP8, n)) <= in_triton
    gated = bool(epilogue.gated)
    cost = _bands_cost(chip, m, k, choose_bands(chip, m, n, k, gated))
    return cost <= (FP8_GATED_GAIN if gated else FP8_GAIN) * in_triton


@lru_cache(maxsize=1024)
def choose_bands(chip: Chip, m: int, n: int, k: int, gated: bool) -> tuple[Band, ...]:
    """One width of tile, or whole waves of the widest and then a narrower one, whichever leaves the fewest SMs idle."""
    # Results leave in pieces of 64 columns.
    steps = [step for step in FP8_WIDTHS if step.tile_n % (128 if gated else 64) == 0]
    if cdiv(m, FP8.tile_m) % FP8.cluster:
        # One block of a pair lies past the last row, and TMA makes zeros more slowly than a narrow tile takes them.
        steps = [step for step in steps if step.tile_n > 128]
    clusters, row_pairs = chip.sm_count // FP8.cluster, cdiv(m, FP8.tile_m * FP8.cluster)
    wide = n // FP8.tile_n * row_pairs // clusters * clusters // row_pairs * FP8.tile_n
    choices: list[tuple[Band, ...]] = [(Band(step, n),) for step in steps]
    choices += [(Band(FP8, wide), Band(step, n - wide)) for step in steps[1:] if 0 < wide < n]
    return min(choices, key=lambda bands: _bands_cost(chip, m, k, bands))


def _bands_cost(chip: Chip, m: int, k: int, bands: tuple[Band, ...]) -> float:
    return sum(_cost(chip, m, band) for band in bands) + (len(bands) - 1) * LAUNCH_PRODUCTS / k


def _cost(chip: Chip, m: int, band: Band) -> float:
    """As `persistent_gemm.tile_cost`."""
    step = band.step
    pairs = cdiv(m, step.tile_m * step.cluster) * cdiv(band.columns, step.tile_n)
    return cdiv(pairs, chip.sm_count // step.cluster) * step.tile_m * step.tile_n * FP8_WIDTHS[step]


def layer_gemm(
    chip: Chip,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    epilogue: Epilogue,
    bands: tuple[Band, ...] | None = None,
) -> None:
    """FP8 operands have scales [m, groups] and [groups, n]. Several groups must be blocks of 128 x 128."""
    out, gated = epilogue.out, bool(epilogue.gated)
    write = partial(write_step, gated=gated, accumulate=epilogue.accumulate, dependent=True)
    if x_scale is None or weight_scale is None:
        return write(PERSISTENT, chip, x, weight, (), out)
    rows = weight_scale.T
    if len(weight_scale) > 1:
        return write(BLOCK_SCALED, chip, x, weight, (x_scale, rows if gated else rows[::SCALE_BLOCK]), out)
    start = 0
    for step, columns in bands or choose_bands(chip, len(x), *weight.shape, gated):
        own, start = slice(start, start + columns), start + columns
        write(step, chip, x, weight[own], (x_scale, rows[own]), out[:, own.start >> gated : own.stop >> gated])
