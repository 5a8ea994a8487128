"""The library's Hopper products as layers of the engine, with SwiGLU or the residual add in their epilogue."""

from torch import Tensor

from everyflop.hardware.chip import Chip
from everyflop.kernels.cuda.products import BLOCK_SCALED, FP8, PERSISTENT, write_step
from everyflop.kernels.epilogue import Epilogue

SCALE_BLOCK = 128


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
