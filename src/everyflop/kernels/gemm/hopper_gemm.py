"""The library's Hopper GEMMs as layers of the engine, with SwiGLU or the residual add in their epilogue."""

import torch
from torch import Tensor

from everyflop.core.gates import SILU, UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.gemm import persistent_gemm as persistent
from everyflop.kernels.gemm.cuda_gemm import BLOCK_SCALED, FP8, PERSISTENT, write_step
from everyflop.kernels.gemm.epilogue import Epilogue

SCALE_BLOCK = 128
# How much sooner a full wave of tiles ends than in Triton.
FP8_GAIN, FP8_GATED_GAIN, BLOCK_GAIN = 1.02, 1.05, 2.5
MIN_FP8_FLOP, MIN_16_BIT_FLOP = 2e10, 2e11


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
    is_large = m > FP8.tile_m and flop >= MIN_FP8_FLOP if is_fp8 else epilogue.gated and flop >= MIN_16_BIT_FLOP
    if not (in_blocks or is_large):
        return False
    plain = epilogue.bias is None and epilogue.gated in (UNGATED, SILU) and not (epilogue.gated and epilogue.accumulate)
    if not (plain and weight.is_floating_point() and persistent.fits(chip, weight, epilogue)):
        return False
    n, tile = len(weight), FP8.tile_m * FP8.tile_n
    pairs = -(-m // (FP8.tile_m * FP8.cluster)) * -(-n // FP8.tile_n)
    cost = -(-pairs // (chip.sm_count // FP8.cluster)) * tile
    if in_blocks:
        return cost <= BLOCK_GAIN * m * n / chip.sm_count
    gain = (FP8_GATED_GAIN if epilogue.gated else FP8_GAIN) if is_fp8 else 1
    return cost <= gain * persistent.tile_cost(chip, m, n, persistent.choose_tile(chip, m, n))


def layer_gemm(
    chip: Chip, x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, epilogue: Epilogue
) -> None:
    """FP8 operands have scales [m, groups] and [groups, n]. Several groups must be blocks of 128 x 128."""
    out, gated = epilogue.out, bool(epilogue.gated)
    if x_scale is None or weight_scale is None:
        return write_step(PERSISTENT, chip, x, weight, (), out, gated, epilogue.accumulate, dependent=True)
    step = FP8 if len(weight_scale) == 1 else BLOCK_SCALED
    rows = weight_scale.T if step is FP8 or gated else weight_scale.T[::SCALE_BLOCK]
    write_step(step, chip, x, weight, (x_scale, rows), out, gated, epilogue.accumulate, dependent=True)
