"""How 4-bit matrices lie in Hopper's memory: in the very order in which the tensor cores take them.

A strip is 16 rows, and lies in one piece. It is a row of units, each of 128 columns with their scales. Lane 4g + t of a
warp has rows 2g and 2g + 1. For each slice of 16 columns it has one word, with columns 2t, 2t + 1, 2t + 8 and 2t + 9.
`striped_unit.cuh` reads it.
"""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from everyflop.kernels.gemm.packing import FP4_VALUES

STRIP_ROWS, UNIT_COLUMNS, SLICE_COLUMNS = 16, 128, 16
CODE_BYTES = STRIP_ROWS * UNIT_COLUMNS // 2
# A masked code is read as a subnormal number. So a row's largest scale is stored as about this power of two,
_PEAK_EXPONENT = {torch.bfloat16: 90, torch.float16: 14}
# and the smallest subnormal is this one.
_SUBNORMAL_EXPONENT = {torch.bfloat16: -133, torch.float16: -24}
_FP4_EXPONENT = -126
# FP4's scales are bytes of 5 exponent and 3 mantissa bits. The least exponent, as a bfloat16 holds it:
_BYTE_SCALE_BASE = 127 + _PEAK_EXPONENT[torch.bfloat16] - 31


class Form(NamedTuple):
    """`dtype` is that of the inputs."""

    fp4: bool
    group: int
    has_zeros: bool
    dtype: torch.dtype

    @property
    def scale_bytes(self) -> int:
        return STRIP_ROWS * (UNIT_COLUMNS // self.group) * (1 if self.fp4 else 2)

    @property
    def unit_bytes(self) -> int:
        return CODE_BYTES + self.scale_bytes + self.has_zeros * self.scale_bytes // 2

    @property
    def defines(self) -> dict[str, int]:
        defines = {"FP4": int(self.fp4), "GROUP": self.group, "ZEROS": int(self.has_zeros)}
        return defines | ({"FLOAT16": 1} if self.dtype == torch.float16 else {})


class Striped(NamedTuple):
    """`units` is uint8 [strips, units, bytes]. What they unpack to is multiplied by float32 `row_scale`."""

    units: Tensor
    row_scale: Tensor
    columns: int
    form: Form

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_scale), self.columns


def striped_form(codes: Tensor, fp4: bool, scale: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Form | None:
    """None for a matrix that cannot be striped. No value matters, so new weights always fit the old ones' place."""
    (rows, columns), groups = codes.shape, scale.shape[1]
    group = UNIT_COLUMNS if groups == 1 and not fp4 else gcd(columns // groups, UNIT_COLUMNS)
    if rows % STRIP_ROWS or columns % SLICE_COLUMNS or group < SLICE_COLUMNS or dtype not in _PEAK_EXPONENT:
        return None
    if fp4 and (dtype != torch.bfloat16 or scale.element_size() > 1 or group > 2 * SLICE_COLUMNS):
        return None
    return None if zeros is not None and zeros.is_floating_point() else Form(fp4, group, zeros is not None, dtype)


def stripe(codes: Tensor, form: Form, scale: Tensor, zeros: Tensor | None, row_scale: Tensor | None) -> Striped:
    """The arguments are those of `pack`."""
    rows, columns = codes.shape
    padded = columns + -columns % UNIT_COLUMNS
    sources = torch.arange(0, padded, form.group, device=codes.device).clamp(max=columns - 1)
    sources //= columns // scale.shape[1]
    scale = (_two_to(scale.int() - 127) if scale.dtype == torch.uint8 else scale.float())[:, sources]
    peak = (scale.abs().amax(1).view(torch.int32) >> 23).clamp(27, 227) - 127
    scale = scale * _two_to(-peak)[:, None] * 2.0 ** _PEAK_EXPONENT[form.dtype]
    codes = pad(codes, (0, padded - columns))
    if form.fp4:
        codes, scale = _with_byte_scales(codes, scale)
        # A word has two groups of the first row, and then of the second.
        parts = [_by_lane(_fp4_words(codes)), _by_unit(scale.view(rows, -1, 2), form.group * 2)]
    else:
        parts = [_by_lane(_int_words(codes)), _by_unit(scale.to(form.dtype)[..., None], form.group)]
    if zeros is not None:
        parts.append(_by_unit(zeros[:, sources, None].to(torch.uint8), form.group))
    gain = _two_to(peak) * _row_gains(form, rows, codes.device)
    return Striped(torch.cat(parts, 2), gain if row_scale is None else gain * row_scale, columns, form)


def unstripe_reference(striped: Striped) -> Tensor:
    """The float32 matrix."""
    form, (rows, columns), (strips, units, _) = striped.form, striped.shape, striped.units.shape
    stored, scale, zeros = striped.units.tensor_split((CODE_BYTES, CODE_BYTES + form.scale_bytes), 2)
    words = stored.contiguous().view(torch.int32).view(strips, units, 2, 8, 4, 4).permute(0, 3, 1, 2, 5, 4)
    pairs = _fp4_pairs(words) if form.fp4 else [words >> 4 * index for index in range(4)]
    codes = torch.stack([torch.stack([pair & 15, pair >> 16 & 15], -1) for pair in pairs], -3).unflatten(-3, (2, 2))
    codes = codes.permute(0, 1, 6, 2, 3, 4, 5, 7, 8).reshape(rows, -1, form.group)

    def by_row(values: Tensor, run: int = 1) -> Tensor:
        return values.reshape(strips, units, 8, -1, 2, run).permute(0, 2, 4, 1, 3, 5).reshape(rows, -1, 1)

    if form.fp4:
        scale = (by_row(scale, 2).int() + (_BYTE_SCALE_BASE << 3) << 20).view(torch.float32)
        values = torch.tensor(FP4_VALUES, device=codes.device)[codes]
    else:
        scale = by_row(scale.contiguous().view(form.dtype)).float()
        values = codes.float() - (by_row(zeros) if form.has_zeros else 8)
    peak = 2.0 ** _PEAK_EXPONENT[form.dtype]
    row_scale = striped.row_scale / _row_gains(form, rows, codes.device)
    return (values * (scale / peak)).flatten(1)[:, :columns] * row_scale[:, None]


def _two_to(exponents: Tensor) -> Tensor:
    return (exponents + 127 << 23).view(torch.float32)


def _row_gains(form: Form, rows: int, device: torch.device) -> Tensor:
    """Undoes the kernel's powers of two. An odd row's integer codes are masked in place, and count 16 times."""
    shortfall = -_PEAK_EXPONENT[form.dtype] - (_FP4_EXPONENT if form.fp4 else _SUBNORMAL_EXPONENT[form.dtype])
    return _two_to(shortfall - torch.arange(rows, dtype=torch.int32, device=device) % 2 * (0 if form.fp4 else 4))


def _with_byte_scales(codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes have no sign and no zero, so the codes take those. A group under 2**-31 of its row's peak is zero."""
    octets = (scale.abs().view(torch.int32) >> 20) - (_BYTE_SCALE_BASE << 3)
    signs, kept = ((scale < 0) * 8).to(torch.uint8), (octets >= 0).to(torch.uint8)
    codes = (codes.view(*scale.shape, -1) ^ signs[..., None]) * kept[..., None]
    return codes.flatten(1), octets.clamp(0, 255).to(torch.uint8)


def _operand_pairs(codes: Tensor) -> list[Tensor]:
    """Each of a slice's four registers, as int32 [pairs of rows, slices, t] with a code in either half."""
    lanes = codes.view(len(codes) // 2, 2, -1, 2, 4, 2)
    registers = (lanes[:, index % 2, :, index // 2] for index in range(4))
    return [each[..., 0].int() | each[..., 1].int() << 16 for each in registers]


def _int_words(codes: Tensor) -> Tensor:
    first, second, third, fourth = _operand_pairs(codes)
    return first | second << 4 | third << 8 | fourth << 12


def _fp4_words(codes: Tensor) -> Tensor:
    """The first pair lies where bfloat16 has its sign and its bits 6 to 8. The others fill the gaps."""
    first, second, third, fourth = (_spread(pair, 7, 6) | _spread(pair, 8, 12) for pair in _operand_pairs(codes))
    third = third << 4 | third >> 28 & 15
    return first | _spread(second, 0x81C0, -6) | third | _spread(fourth, 0x80C0, -2) | _spread(fourth, 0x100, 6)


def _fp4_pairs(words: Tensor) -> list[Tensor]:
    fourth = _spread(words, 0x2030, 2) | _spread(words, 0x4000, -6)
    placed = words, words << 6, words >> 4 & 0x0FFFFFFF | words << 28, fourth
    return [_spread(pair, 0x1C0, -6) | _spread(pair, 0x8000, -12) for pair in placed]


def _spread(pairs: Tensor, mask: int, left: int) -> Tensor:
    """The `mask` bits of each half, moved `left` within it."""
    moved = mask << left if left > 0 else mask >> -left
    both = moved * 0x10001
    return (pairs << left if left > 0 else pairs >> -left) & (both - 2**32 if both >= 2**31 else both)


def _by_lane(words: Tensor) -> Tensor:
    """A lane's four slices make 16 bytes, and the lanes' lie side by side."""
    ordered = words.view(len(words) // 8, 8, -1, 2, 4, 4).permute(0, 2, 3, 1, 5, 4)
    return ordered.flatten(2).view(torch.uint8)


def _by_unit(values: Tensor, span: int) -> Tensor:
    """`values` is [rows, spans of columns, run]. The two rows of a lane lie side by side."""
    shape = len(values) // STRIP_ROWS, 8, 2, -1, UNIT_COLUMNS // span, values.shape[2]
    return values.reshape(shape).permute(0, 3, 1, 4, 2, 5).flatten(2).contiguous().view(torch.uint8)
