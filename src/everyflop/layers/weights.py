"""The forms that a matrix takes in device memory. A `repeatable` one gives a token the same bits in any batch."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from everyflop.kernels.elementwise.embedding import embed
from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.gemm import repeatable
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_layout import Layout
from everyflop.kernels.gemm.gguf_linear import gguf_embed, gguf_linear
from everyflop.kernels.gemm.hopper_gemm import block_forms
from everyflop.kernels.gemm.linear import dense_linear, packed_linear, scaled_linear, write_reference
from everyflop.kernels.gemm.packing import Packed, pack
from everyflop.kernels.gemm.striped_gemm import striped_linear
from everyflop.kernels.gemm.striping import Striped


class Weight(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None: ...


@dataclass(frozen=True)
class DenseWeight:
    values: Tensor
    repeatable: bool = False

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        linear = repeatable.dense_linear if self.repeatable else dense_linear
        linear(x, self.values, norm, epilogue)


@dataclass(frozen=True)
class ScaledWeight:
    """FP8 or INT8 `values` [n, k] times float32 `scale` [groups, n]. A group is all of k, or 32, 64 or 128 columns.

    Inputs are rounded to the same type, unless it is `WEIGHT_ONLY_FP8`.
    """

    values: Tensor
    scale: Tensor
    # The groups are of 32 FP8 values, and every scale is a power of two.
    mxfp8: bool = False
    repeatable: bool = False
    # Whether the scales are those of 128 x 128 blocks: of the matrix itself, and of its interleaved gate and up rows.
    in_blocks: tuple[bool, bool] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "in_blocks", block_forms(self.values, self.scale))

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scale.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        if self.repeatable:
            return repeatable.scaled_linear(x, self.values, self.scale, norm, epilogue)
        scaled_linear(x, self.values, self.scale, norm, epilogue, self.mxfp8, self.in_blocks[bool(epilogue.gated)])


@dataclass(frozen=True)
class PackedWeight:
    """A 4-bit matrix. With `column_order`, its column i multiplies input column `column_order[i]`."""

    packed: Packed
    column_order: Tensor | None = None
    # The matrix is NVFP4, and was made for inputs in that format too.
    nvfp4_inputs: bool = False
    repeatable: bool = False

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        kind: Literal["int4", "fp4"],
        scale: Tensor,
        zeros: Tensor | None = None,
        row_scale: Tensor | None = None,
        column_order: Tensor | None = None,
        nvfp4_inputs: bool = False,
        repeatable: bool = False,
    ) -> "PackedWeight":
        """`codes` is uint8 [n, k], with n a multiple of 4. Each of the [n, groups] scales covers 8 columns or more."""
        return cls(pack(codes, kind == "fp4", scale, zeros, row_scale), column_order, nvfp4_inputs, repeatable)

    @property
    def rows(self) -> int:
        return self.packed.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.packed if isinstance(part, Tensor))

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        x, norm = _reordered(x, norm, self.column_order)
        if self.repeatable:
            return repeatable.packed_linear(x, self.packed, norm, epilogue)
        packed_linear(x, self.packed, norm, epilogue, self.nvfp4_inputs)


@dataclass(frozen=True)
class StripedWeight:
    """A 4-bit matrix as Hopper's kernels take it. `column_order` is as in a `PackedWeight`."""

    striped: Striped
    column_order: Tensor | None = None
    # The matrix was made for FP8 inputs.
    fp8_inputs: bool = False
    repeatable: bool = False

    @property
    def rows(self) -> int:
        return self.striped.shape[0]

    @property
    def nbytes(self) -> int:
        return self.striped.units.nbytes + self.striped.row_scale.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        x, norm = _reordered(x, norm, self.column_order)
        striped_linear(x, self.striped, norm, epilogue, self.fp8_inputs, self.repeatable)


def _reordered(x: Tensor, norm: Norm | None, column_order: Tensor | None) -> tuple[Tensor, Norm | None]:
    if column_order is None:
        return x, norm
    return (rms_norm(x, norm) if norm else x).index_select(1, column_order), None


@dataclass(frozen=True)
class GgufWeight:
    """Runs of rows in GGUF's block types, as `gguf_layout.py` packs them."""

    packed: Tensor
    layout: Layout
    column_order: Tensor | None = None
    repeatable: bool = False

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        x, norm = _reordered(x, norm, self.column_order)
        gguf_linear(x, self.packed, self.layout, norm, epilogue, self.repeatable)


def look_up(tokens: Tensor, table: Tensor | GgufWeight, out: Tensor, scale: float = 1.0) -> None:
    if isinstance(table, GgufWeight):
        return gguf_embed(tokens, table.packed, table.layout, out, scale)
    embed(tokens, table, out, scale)


@dataclass(frozen=True)
class StackedWeight:
    """Parts of one layer that cannot share a form. Each is a GEMM of its own, and the epilogue is not fused."""

    parts: tuple[Weight, ...]
    interleave: bool

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        results = [x.new_empty(len(x), part.rows) for part in self.parts]
        for part, result in zip(self.parts, results, strict=True):
            part.multiply(x, norm, Epilogue(result))
        write_reference(torch.stack(results, 2).flatten(1) if self.interleave else torch.cat(results, 1), epilogue)
