"""Reads a cut of a quantised matrix.

Values are packed into words and share scales, so a cut is first widened to a window of whole words and blocks. The
usual reader decodes that window as if it were a module of its own, and the result is trimmed.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.quantized.blocks import block_shape
from everyflop.models.loading.quantized.matrix import Matrix, join
from everyflop.models.loading.quantized.reading import NARROWEST_GROUP, read_matrix
from everyflop.models.quantized.formats import NVFP4_GROUP, Format
from everyflop.models.sharding.cuts import Cut

CODES_PER_WORD = 8


def select(tensor: Tensor, cut: Cut, axis: int) -> Tensor:
    parts = [tensor.narrow(axis, span.start, len(span)) for span in cut.spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def read_cut(checkpoint: Checkpoint, module: str, rows: int, columns: int, format_: Format, cut: Cut) -> Matrix:
    """`rows` and `columns` are those of the result."""
    if format_.kind != "blocks" and format_.bits == 4 and (rows % 4 or columns % 8):
        raise ModelError(
            f"A rank's share of {module} is {rows:,} by {columns:,}, and a 4-bit matrix needs multiples of 4 by 8. "
            "Lower --tensor-parallel-size."
        )
    whole = (rows, cut.whole) if cut.columns else (cut.whole, columns)
    if format_.layout == "gguf":
        return _gguf_cut(checkpoint, module, whole, format_, cut)
    if cut.columns:
        _refuse_act_order(checkpoint, module, format_)
        unit = math.lcm(CODES_PER_WORD, format_.group or 1)
    else:
        unit = CODES_PER_WORD * (format_.block_rows or 1) if format_.bits == 4 else format_.block_rows or 1
    parts = []
    for span in cut.spans:
        window = range(span.start // unit * unit, min(-(-span.stop // unit) * unit, cut.whole))
        shape = (rows, len(window)) if cut.columns else (len(window), columns)
        view = _Window(checkpoint, module, format_, whole, int(cut.columns), window)
        matrix, first = read_matrix(view, module, *shape, format_), span.start - window.start
        inside = range(first, first + len(span))
        parts.append(_columns(matrix, inside, cut, format_, module) if cut.columns else matrix.rows(first, inside.stop))
    return join(parts)


def _gguf_cut(checkpoint: Checkpoint, module: str, whole: tuple[int, int], format_: Format, cut: Cut) -> Matrix:
    matrix, block = read_matrix(checkpoint, module, *whole, format_), block_shape(format_)[0]
    if not cut.columns:
        return matrix.map_rows(lambda rows: select(rows, cut, 0))
    # Each of the file's columns, as the rank's input that it multiplies, or -1.
    inputs = torch.arange(cut.whole, device=matrix.codes.device)
    wanted = select(inputs, cut, 0)
    places = torch.full_like(inputs, -1).index_copy(0, wanted, inputs[: len(wanted)])
    by_block = (places if matrix.column_order is None else places[matrix.column_order]).view(-1, block)
    kept = (by_block >= 0).all(1)
    if len(order := by_block[kept].flatten()) < len(wanted):
        remark = f"expanded to 16 bits, since a rank's {len(wanted):,} columns are not whole blocks of {block}"
        return Matrix("dense", matrix.dequantized()[:, wanted], remark=remark)
    matrix = matrix.map_rows(lambda rows: rows.unflatten(1, (len(kept), -1))[:, kept].flatten(1))
    return replace(matrix, column_order=None if torch.equal(order, inputs[: len(order)]) else order.int())


def _columns(matrix: Matrix, span: range, cut: Cut, format_: Format, module: str) -> Matrix:
    """A cut through a group makes all groups narrower, by the same measure on every rank."""
    assert matrix.scale is not None
    codes, stored = matrix.codes[:, span.start : span.stop], matrix.codes.shape[1] // matrix.scale.shape[1]
    if format_.group is None or format_.group >= cut.whole:
        return replace(matrix, codes=codes)
    group = math.gcd(format_.group, cut.unit, 128 if format_.bits == 8 else 0)
    if group % NARROWEST_GROUP[format_.bits]:
        raise ModelError(
            f"{module} has scales for groups of {format_.group} columns, and a rank's share of {len(span):,} would "
            f"need groups of {group}. Lower --tensor-parallel-size."
        )
    groups = torch.arange(span.start, span.stop, group, device=codes.device) // stored
    return replace(
        matrix,
        codes=codes,
        scale=matrix.scale[:, groups],
        zeros=None if matrix.zeros is None else matrix.zeros[:, groups],
        nvfp4_inputs=matrix.nvfp4_inputs and group == NVFP4_GROUP,
    )


def _refuse_act_order(checkpoint: Checkpoint, module: str, format_: Format) -> None:
    for name in (f"{module}.g_idx", f"{module}.weight_g_idx"):
        if name in checkpoint:
            groups = checkpoint.view(name).flatten()
            plain = torch.arange(len(groups)) // (format_.group or len(groups))
            if not ((groups == plain).all() or (groups == -1).all()):
                raise ModelError(
                    f"{module} is stored in act-order (desc_act), which scatters each group over all ranks' columns. "
                    "Use --pipeline-parallel-size, or a checkpoint without act-order."
                )


class _Window(Checkpoint):
    """One module's tensors, as they would be stored if it had only a `span` of its rows (`side` 0) or columns (1)."""

    def __init__(
        self, inner: Checkpoint, module: str, format_: Format, shape: tuple[int, int], side: int, span: range
    ) -> None:
        self.device = inner.device
        self._inner, self._module, self._format = inner, module, format_
        self._shape, self._side, self._span = shape, side, span

    def __contains__(self, name: str) -> bool:
        return name in self._inner

    def unread(self) -> list[str]:
        return self._inner.unread()

    def view(self, name: str) -> Tensor:
        value, suffix, span = self._inner.view(name), name.removeprefix(self._module), self._span
        if suffix == ".weight_shape":
            if value.flatten().tolist() != list(self._shape):
                raise ModelError(f"{name} is {value.tolist()}, and config.json implies {list(self._shape)}.")
            return value.flatten().index_fill(0, torch.tensor(self._side), len(span))
        if suffix in (".g_idx", ".weight_g_idx") and self._side:
            # It is in plain order, or the cut would have been refused.
            return value.new_full((len(span),), -1)
        if (layout := self._layout(suffix, value.dtype)) is None:
            return value
        units, transposed = layout
        sides = [-(-length // unit) for length, unit in zip(self._shape, units, strict=True)]
        expected = [*(sides[::-1] if transposed else sides), *([16] if suffix == "_blocks" else [])]
        if [side for side in value.shape if side != 1] != [side for side in expected if side != 1]:
            raise ModelError(f"{name} has shape {list(value.shape)}, and config.json implies {expected}.")
        first, end = span.start // units[self._side], -(-span.stop // units[self._side])
        return value.reshape(expected).narrow(self._side ^ transposed, first, end - first)

    def _layout(self, suffix: str, dtype: torch.dtype) -> tuple[tuple[int, int], bool] | None:
        """The rows and columns that one stored entry covers, and whether columns come first. None: it covers all."""
        format_, (rows, columns) = self._format, self._shape
        block, group = format_.block_rows or rows, format_.group or columns
        packed = 1 if format_.bits == 8 else 2 if format_.kind == "fp4" else CODES_PER_WORD
        match suffix:
            case ".weight" | ".weight_packed":
                return (1, packed), False
            case ".weight_scale" | ".weight_scale_inv" | "_blocks" | "_scales":
                return (block, group), False
            case ".weight_zero_point" if not format_.symmetric:
                return (block * (1 if dtype == torch.int8 else CODES_PER_WORD), group), False
            case ".qweight":
                return (CODES_PER_WORD, 1) if format_.layout == "awq" else (1, CODES_PER_WORD), True
            case ".qzeros":
                return (CODES_PER_WORD, group), True
            case ".scales":
                return (1, group), True
        return None
