"""The output head in FP8, for `--lm-head-dtype fp8`."""

import torch
from torch import Tensor

from everyflop.models.loading.quantized.matrix import Matrix, join
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.quantized.formats import Format

# Rounding takes several float32 copies of what it is given.
VALUES_AT_ONCE = 1 << 24


def round_head(values: Tensor) -> Matrix:
    """Each token's row has a scale."""
    parts = values.split(max(1, VALUES_AT_ONCE // values.shape[1]))
    return join([round_to_nearest(part, Format("fp8"), torch.float32) for part in parts])
