"""The one record that every format decodes to, and its way into a form that the kernels take."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

import torch
from torch import Tensor

from everyflop.kernels.gemm.striping import stripe, striped_form
from everyflop.kernels.gemm.unpacking import WEIGHT_ONLY_FP8
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.layers.weights import DenseWeight, PackedWeight, ScaledWeight, StackedWeight, StripedWeight, Weight
from everyflop.models.quantized.formats import MX_GROUP, Kind

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SYMMETRIC_ZERO = 8
EXPONENT_BIAS = 127

_ROW_FIELDS = ("codes", "scale", "zeros", "row_scale")


@dataclass(frozen=True)
class Matrix:
    """Every tensor but `column_order` has the row on axis 0, so rows are joined or cut alike in all formats.

    `codes` is [n, k]: the values themselves, or for the 4-bit kinds a byte each that holds 0 to 15. `scale` and `zeros`
    are [n, groups], for equal runs of columns. Column i belongs to input `column_order[i]`.
    """

    kind: Kind | Literal["dense"]
    codes: Tensor
    scale: Tensor | None = None
    zeros: Tensor | None = None
    row_scale: Tensor | None = None
    column_order: Tensor | None = None
    nvfp4_inputs: bool = False
    fp8_inputs: bool = False
    # FP8 that multiplies inputs as they come.
    weight_only: bool = False
    # What was odd about the way it was stored.
    remark: str = ""
    # Of a `BlockMatrix`.
    block_type: str = ""

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """Apply a change of axis 0, such as a slice, to each tensor that has rows."""
        return _combine([self], lambda tensors: change(tensors[0]))

    def split(self, rows: Sequence[int]) -> list["Matrix"]:
        return [self.rows(start, end) for start, end in pairwise([0, *accumulate(rows)])]

    def rows(self, start: int, end: int) -> "Matrix":
        return self.map_rows(lambda tensor: tensor[start:end])

    def dequantized(self) -> Tensor:
        """float32 [n, k], with the columns in the order of the inputs."""
        if self.scale is None:
            return self.codes.float()
        values = code_values(self.codes, self.kind).unflatten(1, (self.scale.shape[1], -1))
        if self.zeros is not None:
            values = values + SYMMETRIC_ZERO - self.zeros[..., None]
        values = (values * group_scales(self.scale, self.row_scale)[..., None]).flatten(1)
        return values if self.column_order is None else values[:, self.column_order.argsort()]

    def held_codes(self) -> Tensor:
        """8-bit codes in the type that tells the kernels whether to round their inputs."""
        return self.codes.view(WEIGHT_ONLY_FP8) if self.weight_only else self.codes

    def weight(self, repeatable: bool = False, dtype: torch.dtype = torch.bfloat16) -> Weight:
        """`dtype` is that of the inputs."""
        if self.scale is None:
            return DenseWeight(self.codes, repeatable)
        if self.kind in ("int4", "fp4"):
            kind: Literal["int4", "fp4"] = "int4" if self.kind == "int4" else "fp4"
            scales = self.scale, self.zeros, self.row_scale
            chip = kernel_chip(self.codes, "gemm")
            if chip and chip.has_wgmma and (form := striped_form(self.codes, kind == "fp4", *scales[:2], dtype)):
                return StripedWeight(stripe(self.codes, form, *scales), self.column_order, self.fp8_inputs, repeatable)
            return PackedWeight.from_codes(self.codes, kind, *scales, self.column_order, self.nvfp4_inputs, repeatable)
        mxfp8 = self.scale.dtype == torch.uint8 and self.codes.shape[1] == self.scale.shape[1] * MX_GROUP
        return ScaledWeight(self.held_codes().contiguous(), scale_values(self.scale).T.contiguous(), mxfp8, repeatable)

    def stacked(self, others: Sequence["Matrix"], repeatable: bool) -> Weight | None:
        """One GEMM for this and the rows of other forms below it, where a kernel can do that."""
        return None


def code_values(codes: Tensor, kind: str) -> Tensor:
    """What the codes mean before scaling, in a symmetric format."""
    if kind == "fp4":
        return _fp4_table(codes.device)[codes.int()]
    return codes.float() - SYMMETRIC_ZERO if kind == "int4" else codes.float()


@cache
def _fp4_table(device: torch.device) -> Tensor:
    return torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in FP4_MAGNITUDES], device=device)


def group_scales(scale: Tensor, row_scale: Tensor | None) -> Tensor:
    return scale_values(scale) if row_scale is None else scale_values(scale) * row_scale[:, None]


def scale_values(scale: Tensor) -> Tensor:
    """A scale of bytes holds exponents."""
    return torch.exp2(scale.float() - EXPONENT_BIAS) if scale.dtype == torch.uint8 else scale.float()


def sort_pieces(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Rows that repeat pieces of these `sizes`, with all the first pieces together, then all the second."""
    return torch.cat([piece.flatten(0, 1) for piece in rows.unflatten(0, (-1, sum(sizes))).split(list(sizes), 1)])


def join_rows(parts: Iterable[Tensor], interleave: int) -> Tensor:
    """Stack the parts. With `interleave`, the rows of the first half alternate with those of the second."""
    joined = torch.cat(list(parts))
    return joined.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1).contiguous() if interleave else joined


def join(parts: Sequence[Matrix], interleave: int = False) -> Matrix:
    """The parts must share a form. Each row keeps its own scale, so nothing is rounded again."""
    return _combine(parts, lambda tensors: join_rows(tensors, interleave))


def fused_weight(
    parts: Sequence[Matrix], interleave: int, repeatable: bool = False, dtype: torch.dtype = torch.bfloat16
) -> Weight:
    """One GEMM for matrices that share an input, or one for each run of them where they cannot share a form."""
    if all(_same_form(parts[0], part) for part in parts[1:]):
        return join(parts, interleave).weight(repeatable, dtype)
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _same_form(runs[-1][0], part) and not interleave:
            runs[-1].append(part)
        else:
            runs.append([part])
    joined = [join(run) for run in runs]
    if not interleave and (weight := joined[0].stacked(joined[1:], repeatable)):
        return weight
    return StackedWeight(tuple(run.weight(repeatable, dtype) for run in joined), bool(interleave))


def _combine(parts: Sequence[Matrix], combine: Callable[[list[Tensor]], Tensor]) -> Matrix:
    present = [name for name in _ROW_FIELDS if getattr(parts[0], name) is not None]
    changes: dict = {name: combine([getattr(part, name) for part in parts]) for name in present}
    return replace(parts[0], **changes)


def form_of(matrix: Matrix) -> list[object]:
    """Equal for matrices whose rows can be joined, their column orders aside."""
    tensors = (getattr(matrix, name) for name in _ROW_FIELDS)
    layouts = [None if tensor is None else (tensor.dtype, tensor.shape[1:]) for tensor in tensors]
    return [matrix.kind, matrix.block_type, matrix.nvfp4_inputs, matrix.fp8_inputs, matrix.weight_only, *layouts]


def same_order(first: Matrix, second: Matrix) -> bool:
    if first.column_order is None or second.column_order is None:
        return first.column_order is second.column_order
    return torch.equal(first.column_order, second.column_order)


def _same_form(first: Matrix, second: Matrix) -> bool:
    return form_of(first) == form_of(second) and same_order(first, second)
