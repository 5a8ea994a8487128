"""The output head in FP8, for `--lm-head-dtype fp8`."""

from dataclasses import replace

import torch
from torch import Tensor

from everyflop.layers.weights import Weight
from everyflop.models.loading.quantized.matrix import join
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.quantized.formats import Format

# Rounding takes several float32 copies of what it is given.
VALUES_AT_ONCE = 1 << 24


def fp8_head(values: Tensor, repeatable: bool) -> Weight:
    """Each token's row has a scale. The inputs stay as they are, so a batch's size does not change the rounding."""
    parts = values.split(max(1, VALUES_AT_ONCE // values.shape[1]))
    matrix = join([round_to_nearest(part, Format("fp8"), torch.float32) for part in parts])
    return replace(matrix, weight_only=True).weight(repeatable)
