"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the columns not yet rounded."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.models.loading.quantized.matrix import SYMMETRIC_ZERO, Matrix, code_values, group_scales
from everyflop.models.loading.quantized.rounding import nearest_codes, round_to_nearest
from everyflop.models.quantized.formats import Format, Kind

BLOCK_COLUMNS = 128
# Shares of the mean diagonal that are added to it, tried in turn until the moments can be factored.
DAMPINGS = (0.01, 0.1, 1.0)


def round_with_correction(
    matrices: Sequence[Tensor], moments: Sequence[Tensor], format_: Format, scale_dtype: torch.dtype
) -> list[Matrix]:
    """Matrices of one shape, each with the sum of x xᵀ over its inputs, [k, k]. They share the launches of a column.

    The columns with the largest inputs go first. The scales are fixed beforehand, so the result keeps its columns in
    place, and needs no reordering when it runs.
    """
    plain = [round_to_nearest(values, format_, scale_dtype) for values in matrices]
    orders = [each.diagonal().argsort(descending=True, stable=True) for each in moments]
    shares = torch.stack(
        [_error_shares(each[order[:, None], order]) for each, order in zip(moments, orders, strict=True)]
    )
    # [matrices, k, n], so that a column is contiguous.
    columns = torch.stack([values.float().T[order] for values, order in zip(matrices, orders, strict=True)])
    steps = torch.stack([_steps(matrix, order) for matrix, order in zip(plain, orders, strict=True)])
    rounded, count = torch.empty_like(columns), columns.shape[1]
    for start in range(0, count, BLOCK_COLUMNS):
        end = min(start + BLOCK_COLUMNS, count)
        for index in range(start, end):
            column, step, later = columns[:, index], steps[:, index], slice(index + 1, end)
            _round_in_place(out := torch.div(column, step, out=rounded[:, index]), format_.kind)
            # Each column becomes its own error.
            error = column.addcmul_(out, step, value=-1)
            columns[:, later].addcmul_(shares[:, index, later, None], error[:, None], value=-1)
        columns[:, end:].baddbmm_(shares[:, start:end, end:].mT, columns[:, start:end], alpha=-1)
    return [
        replace(matrix, codes=nearest_codes(values[order.argsort()].T.contiguous(), format_.kind))
        for matrix, values, order in zip(plain, rounded, orders, strict=True)
    ]


def _steps(matrix: Matrix, order: Tensor) -> Tensor:
    assert matrix.scale is not None
    return group_scales(matrix.scale, matrix.row_scale).T[order // (len(order) // matrix.scale.shape[1])]


def _round_in_place(scaled: Tensor, kind: Kind) -> None:
    # The loop is bound by launches, so the usual scheme takes the shortest way.
    if kind == "int4":
        scaled.round_().clamp_(-SYMMETRIC_ZERO, SYMMETRIC_ZERO - 1)
    else:
        scaled.copy_(code_values(nearest_codes(scaled, kind), kind))


def _error_shares(moments: Tensor) -> Tensor:
    """Entry [i, j], for j > i, is the share of column i's error that is taken from column j.

    It is the upper Cholesky factor of the inverse, over its diagonal. Factoring the reversed matrix gives that
    factor's inverse directly, so the ill-conditioned matrix itself is never inverted.
    """
    identity = torch.eye(len(moments), device=moments.device)
    relative = moments / moments.diagonal().mean().clamp(min=1e-30)
    for damping in DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex((relative + damping * identity).flip(0, 1))
        if not failed:
            upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
            return (upper / upper.diagonal()[:, None]).triu_(1).contiguous()
    raise ModelError("The calibration text drives the model's activations to NaN or infinity.")
