"""A matrix in one of GGUF's block types, on its way from the file to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from everyflop.core.errors import ModelError
from everyflop.core.ggml_types import BLOCK_TYPES, STRIP_ROWS
from everyflop.kernels.gemm.gguf_blocks import FLOAT16_PLACES, read_blocks, split_bits, weights_of
from everyflop.kernels.gemm.gguf_layout import MAX_PARTS, PACKED_AT_ONCE, Layout, pack_rows
from everyflop.kernels.gemm.unpacking import LARGEST_FP4_SCALE
from everyflop.layers.weights import GgufWeight, Weight
from everyflop.models.loading.checkpoint import Checkpoint, check_finite
from everyflop.models.loading.quantized.matrix import Matrix, scale_values
from everyflop.models.quantized.formats import MX_GROUP, Format

MXFP4_BLOCK_BYTES = 17


@dataclass(frozen=True)
class BlockMatrix(Matrix):
    """`codes` is uint8 [n, bytes]: each row's blocks as the file has them, scales and all."""

    @property
    def layout(self) -> Layout:
        form = BLOCK_TYPES[self.block_type]
        return Layout(((self.block_type, len(self.codes)),), self.codes.shape[1] // form.block_bytes * form.block)

    def dequantized(self) -> Tensor:
        values = self.codes.new_empty(len(self.codes), self.layout.columns, dtype=torch.float32)
        step = max(PACKED_AT_ONCE // (4 * values.shape[1]), 1)
        for rows, out in zip(self.codes.split(step), values.split(step), strict=True):
            out.copy_(weights_of(read_blocks(rows, self.block_type), self.block_type))
        return values if self.column_order is None else values[:, self.column_order.argsort()]

    def weight(self, repeatable: bool = False, dtype: torch.dtype = torch.bfloat16) -> Weight:
        return GgufWeight(pack_rows(self.codes, self.block_type), self.layout, self.column_order, repeatable)

    def stacked(self, others: Sequence[Matrix], repeatable: bool) -> Weight | None:
        runs = [run for run in (self, *others) if isinstance(run, BlockMatrix) and run.column_order is None]
        if len(runs) <= len(others) or len(runs) > MAX_PARTS:
            return None
        packed = torch.cat([pack_rows(run.codes, run.block_type) for run in runs])
        return GgufWeight(packed, _layout_of(runs), None, repeatable)


def pack_experts(experts: Sequence[Sequence[Matrix]]) -> tuple[Tensor, Layout]:
    """[experts, bytes], from the same runs of rows of each."""
    runs = [run for run in experts[0] if isinstance(run, BlockMatrix)]
    stacks = [torch.stack([each.codes for each in same]) for same in zip(*experts, strict=True)]
    padded = [pad(stack, (0, 0, 0, -stack.shape[1] % STRIP_ROWS)).flatten(0, 1) for stack in stacks]
    packed = [pack_rows(rows, run.block_type).view(len(experts), -1) for rows, run in zip(padded, runs, strict=True)]
    return torch.cat(packed, 1), _layout_of(runs)


def _layout_of(runs: Sequence[BlockMatrix]) -> Layout:
    return Layout(tuple(run.layout.parts[0] for run in runs), runs[0].layout.columns)


def block_shape(format_: Format) -> tuple[int, int]:
    """The columns of a block, and its bytes."""
    return BLOCK_TYPES[format_.block_type][1:3] if format_.block_type else (MX_GROUP, MXFP4_BLOCK_BYTES)


def read_gguf_matrix(checkpoint: Checkpoint, module: str, rows: int, columns: int, format_: Format) -> Matrix:
    """The checkpoint has the blocks as `qweight`, and a `column_order` if the file's columns are not the model's."""
    blocks, (block, block_bytes) = checkpoint.view(f"{module}.qweight").to(checkpoint.device), block_shape(format_)
    if (shape := [len(blocks), blocks.shape[1] // block_bytes * block]) != [rows, columns]:
        raise ModelError(f"{module} has shape {shape}, and the file's sizes imply {[rows, columns]}.")
    order = checkpoint.stored(name) if (name := f"{module}.column_order") in checkpoint else None
    return replace(matrix_of_blocks(module, blocks, format_), column_order=order)


def matrix_of_blocks(module: str, blocks: Tensor, format_: Format) -> Matrix:
    by_block = blocks.unflatten(1, (-1, block_shape(format_)[1]))
    if kind := format_.block_type:
        check_finite(module, by_block[..., FLOAT16_PLACES.get(kind, slice(0, 2))].contiguous().view(torch.float16))
        return BlockMatrix("blocks", blocks, block_type=kind)
    # These are the codes and the exponents of any other MXFP4 checkpoint.
    exponents = by_block[..., 0].contiguous()
    if scale_values(exponents.max()) > LARGEST_FP4_SCALE:
        raise ModelError(f"{module} holds a scale above {LARGEST_FP4_SCALE:,.0f}.")
    return Matrix("fp4", split_bits(by_block[..., 1:], 4, -2).flatten(1), exponents)
