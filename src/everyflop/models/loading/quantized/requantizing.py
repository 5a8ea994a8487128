"""Rounds a trainer's matrix to the very form in which the served checkpoint stored it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from everyflop.models.loading.quantized.matrix import SYMMETRIC_ZERO, Matrix
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.quantized.formats import Format


class StoredForm(NamedTuple):
    """What the format leaves open, or a rank's cut has changed."""

    groups: int
    scale_dtype: torch.dtype
    zeros_dtype: torch.dtype | None
    column_order: Tensor | None
    nvfp4_inputs: bool

    @classmethod
    def of(cls, matrix: Matrix) -> "StoredForm":
        assert matrix.scale is not None
        zeros_dtype = None if matrix.zeros is None else matrix.zeros.dtype
        order = None if matrix.column_order is None else matrix.column_order.to("cpu", copy=True)
        return cls(matrix.scale.shape[1], matrix.scale.dtype, zeros_dtype, order, matrix.nvfp4_inputs)


def round_to_form(values: Tensor, format_: Format, form: StoredForm) -> Matrix:
    """To the nearest value, with no calibration. Zero points stay in the middle."""
    order = None if form.column_order is None else form.column_order.to(values.device, copy=True)
    values = values if order is None else values[:, order]
    microscaled = form.scale_dtype == torch.uint8
    format_ = replace(format_, group=values.shape[1] // form.groups, microscaled=microscaled)
    if (format_.block_rows or 1) > 1:
        matrix = _round_blocks(values, format_, form.scale_dtype)
    else:
        matrix = round_to_nearest(values, format_, form.scale_dtype)
    assert matrix.scale is not None
    zeros = None if form.zeros_dtype is None else torch.full_like(matrix.scale, SYMMETRIC_ZERO, dtype=form.zeros_dtype)
    return replace(matrix, zeros=zeros, column_order=order, nvfp4_inputs=form.nvfp4_inputs)


def _round_blocks(values: Tensor, format_: Format, scale_dtype: torch.dtype) -> Matrix:
    """Each block is laid out as one group of a row, rounded, and put back."""
    rows, height, width = len(values), format_.block_rows or 1, format_.group or 1
    blocks = pad(values, (0, 0, 0, -rows % height)).unflatten(0, (-1, height)).unflatten(2, (-1, width)).transpose(1, 2)
    rounded = round_to_nearest(blocks.flatten(1), replace(format_, group=height * width), scale_dtype)
    assert rounded.scale is not None
    codes = rounded.codes.view(blocks.shape).transpose(1, 2).flatten(2).flatten(0, 1)[:rows]
    return replace(rounded, codes=codes, scale=rounded.scale.repeat_interleave(height, 0)[:rows])
