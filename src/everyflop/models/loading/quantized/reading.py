"""Each stored format to a Matrix. A tensor that is missing, misshapen or not finite is refused by name."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.gemm.unpacking import LARGEST_FP4_SCALE
from everyflop.models.loading.checkpoint import Checkpoint, check_finite
from everyflop.models.loading.quantized.blocks import read_gguf_matrix
from everyflop.models.loading.quantized.matrix import SYMMETRIC_ZERO, Matrix, scale_values
from everyflop.models.quantized.formats import NVFP4_GROUP, Format

# Nibble i of an AWQ word holds column (0, 2, 4, 6, 1, 3, 5, 7)[i]. This is the nibble of each column.
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
WIDEST_8_BIT_GROUP = 128
NARROWEST_GROUP = {8: 32, 4: 8}

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_blocks")
_CACHE_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale")


def is_quantized(checkpoint: Checkpoint, module: str) -> bool:
    """The tensors decide, since writers disagree on what their lists of skipped modules mean."""
    if any(module + suffix in checkpoint for suffix in _PACKED_SUFFIXES):
        return True
    return f"{module}.weight" not in checkpoint or checkpoint.stored_dtype(f"{module}.weight") not in _FLOATS


def read_matrix(checkpoint: Checkpoint, module: str, rows: int, columns: int, format_: Format) -> Matrix:
    if format_.layout == "gguf":
        return read_gguf_matrix(checkpoint, module, rows, columns, format_)
    if format_.bits == 4 and (rows % 4 or columns % 8):
        raise ModelError(f"{module} is {rows:,} by {columns:,}, and a 4-bit matrix needs multiples of 4 by 8.")
    stored = _Module(checkpoint, module, rows, columns, format_)
    stored.check_unused()
    if format_.bits == 8:
        return _eight_bit(stored)
    if format_.layout == "mxfp4":
        return _mxfp4_blocks(stored)
    if format_.kind == "fp4":
        return _fp4(stored)
    return _packed_int4(stored) if format_.layout == "compressed-tensors" else _gptq_or_awq(stored)


def read_cache_scales(checkpoint: Checkpoint, attention: str) -> tuple[float, float]:
    """The scales of an FP8 cache's keys and values. Of a scale for each head, the largest clips none of them."""

    def largest(*suffixes: str) -> float | None:
        names = [name for suffix in suffixes if (name := f"{attention}.{suffix}") in checkpoint]
        return max((float(_positive(name, checkpoint.stored(name)).max()) for name in names), default=None)

    # Queries and probabilities stay 16-bit, so their scales are only checked.
    largest("q_scale", "q_proj.q_scale", "attn.q_scale", "prob_scale", "attn.prob_scale")
    for part in "qkv":
        _check_zero(checkpoint, f"{attention}.{part}_zero_point")
    shared = largest("kv_scale", "attn.kv_scale") or 1.0
    keys, values = (
        largest(f"{part}_proj.output_scale", *(name.format(part) for name in _CACHE_SCALE_NAMES)) for part in "kv"
    )
    return keys or shared, values or shared


def unpack_nibbles(words: Tensor) -> Tensor:
    """Along the last axis, the lowest nibble first."""
    # A last axis of one word counts as contiguous with any stride, and then cannot be viewed as bytes.
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


@dataclass(frozen=True)
class _Module:
    checkpoint: Checkpoint
    name: str
    rows: int
    columns: int
    format: Format

    @property
    def grid(self) -> tuple[int, int]:
        """The number of scales down and across."""
        rows, columns = self.rows, self.columns
        return -(-rows // (self.format.block_rows or rows)), -(-columns // (self.format.group or columns))

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self.checkpoint

    def tensor(self, suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """Writers differ in the axes of size 1 that they keep, so those are not compared."""
        name = self.name + suffix
        value = self.checkpoint.stored(name)
        if [side for side in value.shape if side != 1] != [side for side in shape if side != 1]:
            raise ModelError(f"{name} has shape {list(value.shape)}, and config.json implies {list(shape)}.")
        if value.dtype == torch.float8_e8m0fnu:
            value = value.view(torch.uint8)
        if value.dtype not in dtypes:
            raise ModelError(f"{name} is stored as {value.dtype}, and config.json implies {dtypes[0]}.")
        return value.reshape(shape)

    def scale(self, suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        value = self.tensor(suffix, shape, *dtypes)
        scales = check_finite(self.name + suffix, scale_values(value))
        if self.format.kind == "fp4" and self.format.microscaled and scales.max() > LARGEST_FP4_SCALE:
            raise ModelError(f"{self.name}{suffix} holds a scale above {LARGEST_FP4_SCALE:,.0f}.")
        return value

    def global_scale(self, suffix: str) -> Tensor:
        return _positive(self.name + suffix, self.tensor(suffix, (1,), *_FLOATS))

    def spread(self, grid: Tensor) -> Tensor:
        """From one entry a block to [rows, groups]. A short last group makes all of them narrower, not unequal."""
        format_, columns = self.format, self.columns
        if format_.block_rows != 1:
            grid = grid.repeat_interleave(min(format_.block_rows or self.rows, self.rows), 0)[: self.rows]
        if format_.group is None or format_.group >= columns:
            return grid.contiguous()
        group = math.gcd(format_.group, columns, WIDEST_8_BIT_GROUP if format_.bits == 8 else 0)
        if group % NARROWEST_GROUP[format_.bits]:
            raise ModelError(
                f"{self.name} has {columns:,} columns in groups of {format_.group:,}. "
                f"Both must be multiples of {NARROWEST_GROUP[format_.bits]}."
            )
        return grid.repeat_interleave(format_.group // group, 1)[:, : columns // group].contiguous()

    def in_group_order(self, codes: Tensor, suffix: str) -> tuple[Tensor, Tensor | None]:
        """Act-order scatters each group's columns. Sorting them by group makes the groups runs again."""
        if suffix not in self:
            return codes, None
        groups = self.tensor(suffix, (self.columns,), torch.int32, torch.int64)
        plain = torch.arange(self.columns, device=groups.device) // (self.format.group or self.columns)
        if (groups == plain).all() or (groups == -1).all():
            return codes, None
        ordered, order = groups.sort(stable=True)
        if (ordered != plain).any():
            raise ModelError(f"{self.name}{suffix} does not put the columns into groups of the size in config.json.")
        return codes[:, order], order.int()

    def check_unused(self) -> None:
        """Activations are scaled from their own values at each step, so their stored scales play no part.

        Those of an expert that calibration never reached are infinite.
        """
        for suffix in (".input_scale", ".activation_scale", ".input_global_scale", ".input_zero_point"):
            if suffix in self:
                self.checkpoint.view(self.name + suffix)
        if self.format.symmetric:
            _check_zero(self.checkpoint, f"{self.name}.weight_zero_point")
        if ".weight_shape" in self:
            shape = self.tensor(".weight_shape", (2,), torch.int64, torch.int32).tolist()
            if shape != [self.rows, self.columns]:
                raise ModelError(
                    f"{self.name}.weight_shape is {shape}, and config.json implies {[self.rows, self.columns]}."
                )


def _eight_bit(stored: _Module) -> Matrix:
    format_ = stored.format
    codes = stored.tensor(
        ".weight", (stored.rows, stored.columns), torch.float8_e4m3fn if format_.kind == "fp8" else torch.int8
    )
    # The only NaNs of e4m3 are the two bytes with all seven low bits set.
    if format_.kind == "fp8" and (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
        raise ModelError(f"{stored.name}.weight holds values that are NaN.")
    # Despite its name, the "inverse" scale multiplies too.
    inverse = ".weight_scale_inv" in stored or (
        format_.layout == "fp8" and format_.group is not None and ".weight_scale" not in stored
    )
    dtypes: tuple[torch.dtype, ...] = (torch.uint8,) if format_.microscaled else _FLOATS
    if format_.layout == "fp8" and format_.group is not None:
        dtypes = (*dtypes, torch.uint8)
    scale = stored.scale(".weight_scale_inv" if inverse else ".weight_scale", stored.grid, *dtypes)
    return Matrix(format_.kind, codes, stored.spread(scale))


def _fp4(stored: _Module) -> Matrix:
    from_modelopt = stored.format.layout == "modelopt"
    packed = stored.tensor(
        ".weight" if from_modelopt else ".weight_packed", (stored.rows, stored.columns // 2), torch.uint8
    )
    dtype = torch.uint8 if stored.format.microscaled else torch.float8_e4m3fn
    scale = stored.spread(stored.scale(".weight_scale", stored.grid, dtype))
    if stored.format.microscaled:
        return Matrix("fp4", unpack_nibbles(packed), scale)
    overall = (
        stored.global_scale(".weight_scale_2") if from_modelopt else 1 / stored.global_scale(".weight_global_scale")
    )
    # A short last group has made the groups narrower than the block-scaled instructions take.
    nvfp4_inputs = stored.format.nvfp4_inputs and stored.columns % NVFP4_GROUP == 0
    return Matrix("fp4", unpack_nibbles(packed), scale, None, overall.repeat(stored.rows), nvfp4_inputs=nvfp4_inputs)


def _mxfp4_blocks(stored: _Module) -> Matrix:
    blocks = stored.tensor("_blocks", (*stored.grid, 16), torch.uint8)
    codes = unpack_nibbles(blocks.flatten(1))[:, : stored.columns]
    return Matrix("fp4", codes, stored.spread(stored.scale("_scales", stored.grid, torch.uint8)))


def _int4_codes(stored: _Module) -> Tensor:
    """compressed-tensors keeps a code in each byte where the activations are quantised too."""
    if ".weight_packed" in stored or ".weight" not in stored:
        return unpack_nibbles(stored.tensor(".weight_packed", (stored.rows, stored.columns // 8), torch.int32))
    codes = (stored.tensor(".weight", (stored.rows, stored.columns), torch.int8) + SYMMETRIC_ZERO).view(torch.uint8)
    if codes.max() > 15:
        raise ModelError(f"{stored.name}.weight holds values that do not fit 4 bits.")
    return codes


def _packed_int4(stored: _Module) -> Matrix:
    codes, order = stored.in_group_order(_int4_codes(stored), ".weight_g_idx")
    scale = stored.spread(stored.scale(".weight_scale", stored.grid, *_FLOATS))
    if stored.format.symmetric:
        return Matrix("int4", codes, scale, column_order=order, fp8_inputs=stored.format.fp8_inputs)
    (down, across), name = stored.grid, f"{stored.name}.weight_zero_point"
    if name in stored.checkpoint and stored.checkpoint.stored_dtype(name) == torch.int8:
        zeros = (stored.tensor(".weight_zero_point", stored.grid, torch.int8) + SYMMETRIC_ZERO).view(torch.uint8)
        if zeros.max() > 15:
            raise ModelError(f"{name} holds values that do not fit 4 bits.")
    else:
        zeros = unpack_nibbles(stored.tensor(".weight_zero_point", (-(-down // 8), across), torch.int32).T).T[:down]
    return Matrix("int4", codes, scale, stored.spread(zeros), column_order=order)


def _gptq_or_awq(stored: _Module) -> Matrix:
    """Both store the transpose: inputs down, outputs across."""
    rows, columns, groups, layout = stored.rows, stored.columns, stored.grid[1], stored.format.layout
    scale = stored.spread(stored.scale(".scales", (groups, rows), *_FLOATS).T)
    zeros = unpack_nibbles(stored.tensor(".qzeros", (groups, -(-rows // 8)), torch.int32))
    if layout == "awq":
        codes = unpack_nibbles(stored.tensor(".qweight", (columns, -(-rows // 8)), torch.int32))
        codes, zeros = (part.unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1).T[:rows] for part in (codes, zeros))
        return Matrix("int4", codes.contiguous(), scale, stored.spread(zeros))

    codes = unpack_nibbles(stored.tensor(".qweight", (columns // 8, rows), torch.int32).T)
    codes, order = stored.in_group_order(codes, ".g_idx")
    # The first version of the format stores each zero less one.
    zeros = (zeros.T[:rows] + int(layout == "gptq")) & 15
    if not stored.format.symmetric:
        return Matrix("int4", codes, scale, stored.spread(zeros), column_order=order)
    if (zeros == SYMMETRIC_ZERO).all():
        return Matrix("int4", codes, scale, column_order=order)
    # Writers mislabel the version, and a symmetric checkpoint's zero is known whichever it is.
    if (zeros == SYMMETRIC_ZERO + (1 if layout == "gptq" else -1)).all():
        remark = f"qzeros are not stored as checkpoint_format {layout} has them, and are read as symmetric"
        return Matrix("int4", codes, scale, column_order=order, remark=remark)
    raise ModelError(
        f"{stored.name}.qzeros gives a zero point of {int(zeros[zeros != SYMMETRIC_ZERO][0])}, and symmetric weights "
        f"have {SYMMETRIC_ZERO}. Correct sym in the model's config."
    )


def _positive(name: str, scale: Tensor) -> Tensor:
    scale = scale.float()
    if not (scale.numel() and (scale > 0).all() and scale.isfinite().all() and (1 / scale).isfinite().all()):
        raise ModelError(f"{name} must hold positive, finite scales; it has one that is NaN, infinite, zero or below.")
    return scale


def _check_zero(checkpoint: Checkpoint, name: str) -> None:
    if name in checkpoint and checkpoint.stored(name).float().any():
        raise ModelError(f"{name} is not zero, and config.json says that the scheme is symmetric.")
