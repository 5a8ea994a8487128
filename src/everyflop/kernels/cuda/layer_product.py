"""The library's Hopper products as layers of the engine, with SwiGLU or the residual add in their epilogue."""

import torch
from torch import Tensor
from triton import cdiv

from everyflop.core.gates import SILU, UNGATED
from everyflop.hardware.chip import Chip
from everyflop.kernels.cuda.products import BLOCK_SCALED, FP8, PERSISTENT, write_step
from everyflop.kernels.epilogue import Epilogue
from everyflop.kernels.persistent_product import fits

SCALE_BLOCK = 128


def block_forms(weight: Tensor, scale: Tensor) -> tuple[bool, bool]:
    """Whether `scale` [groups, n] is one for each block of 128 x 128: of `weight`, and of its even and its odd rows."""
    if weight.is_meta or weight.dtype != torch.float8_e4m3fn or weight.shape[1] != len(scale) * SCALE_BLOCK:
        return False, False

    def in_runs(part: Tensor) -> bool:
        return torch.equal(part, part[:, ::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 1)[:, : part.shape[1]])

    return in_runs(scale), in_runs(scale[:, 0::2]) and in_runs(scale[:, 1::2])


def usefulness(chip: Chip, m: int, weight: Tensor, epilogue: Epilogue) -> float:
    """The share of the chip's time that goes to real tiles, or 0 for a layer that the kernels cannot compute."""
    if not fits(chip, weight, epilogue) or epilogue.bias is not None or epilogue.gated not in (UNGATED, SILU):
        return 0.0
    if epilogue.gated and epilogue.accumulate:
        return 0.0
    height, width, clusters = FP8.tile_m * FP8.cluster, FP8.tile_n, chip.sm_count // FP8.cluster
    waves = cdiv(cdiv(m, height) * cdiv(len(weight), width), clusters)
    return m * len(weight) / max(1, waves * clusters * height * width)


def layer_product(
    chip: Chip, x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, epilogue: Epilogue
) -> None:
    """FP8 operands have scales [m, groups] and [groups, n]. Several groups must be blocks of 128 x 128."""
    out, gated = epilogue.out, bool(epilogue.gated)
    if x_scale is None or weight_scale is None:
        return write_step(PERSISTENT, chip, x, weight, (), out, gated, epilogue.accumulate)
    step = FP8 if len(weight_scale) == 1 else BLOCK_SCALED
    rows = weight_scale.T if step is FP8 or gated else weight_scale.T[::SCALE_BLOCK]
    write_step(step, chip, x, weight, (x_scale, rows), out, gated, epilogue.accumulate)
