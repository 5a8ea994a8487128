"""How a GGUF matrix lies in device memory. runtime/include/gguf_unit.cuh reads it.

A matrix is strips of 16 rows, and a strip is units of 128 columns, then its outer scales. In a unit, each load of a
warp is one contiguous read, and gives every lane its own 32 columns of two rows. Zeros fill out both edges.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from everyflop.core.ggml_types import BLOCK_TYPES, GROUP, STRIP_ROWS, UNIT_COLUMNS
from everyflop.kernels.gemm.gguf_blocks import Codes, join_bits, read_blocks, split_bits, weights_of

MAX_PARTS = 4
# Repacking takes a few bytes for each weight, so it goes through this many at a time.
PACKED_AT_ONCE = 1 << 26


class Layout(NamedTuple):
    """Runs of rows, each of one type, lie one after another. Q4_K_M mixes types within Q, K and V."""

    parts: tuple[tuple[str, int], ...]
    columns: int

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    @property
    def part_bytes(self) -> list[int]:
        return [BLOCK_TYPES[kind].loaded_bytes(rows, self.columns) for kind, rows in self.parts]

    @property
    def slot_bytes(self) -> int:
        return max(BLOCK_TYPES[kind].slot_bytes() for kind, _ in self.parts)

    def row_tiles(self, tile_rows: int) -> int:
        return sum(-(-rows // tile_rows) for _, rows in self.parts)


def pack_rows(rows: Tensor, kind: str) -> Tensor:
    """uint8 [n, bytes], as in the file, to one part of a matrix, which is flat."""
    columns = rows.shape[1] // BLOCK_TYPES[kind].block_bytes * BLOCK_TYPES[kind].block
    packed = rows.new_empty(-(-len(rows) // STRIP_ROWS), BLOCK_TYPES[kind].strip_bytes(columns))
    step = max(PACKED_AT_ONCE // (STRIP_ROWS * columns), 1)
    for some, out in zip(rows.split(step * STRIP_ROWS), packed.split(step), strict=True):
        strips = _strips(read_blocks(pad(some, (0, 0, 0, -len(some) % STRIP_ROWS)), kind), kind)
        out.copy_(pad(strips, (0, out.shape[1] - strips.shape[1])))
    return packed.flatten()


def unpack_reference(packed: Tensor, layout: Layout) -> Tensor:
    """The float32 matrix."""
    parts = zip(packed.split(layout.part_bytes), layout.parts, strict=True)
    return torch.cat([weights_of(_codes(data, kind, layout.columns), kind)[:rows] for data, (kind, rows) in parts])


def look_up_reference(packed: Tensor, layout: Layout, tokens: Tensor) -> Tensor:
    """Some rows of a matrix of one part, in float32."""
    ((kind, _),), places = layout.parts, torch.arange(len(tokens), device=tokens.device) * STRIP_ROWS
    strips = packed.view(-1, BLOCK_TYPES[kind].strip_bytes(layout.columns))[tokens // STRIP_ROWS]
    parts = _codes(strips, kind, layout.columns)
    return weights_of(Codes(*(part[places + tokens % STRIP_ROWS] for part in parts)), kind)


def _strips(parts: Codes, kind: str) -> Tensor:
    bits, spare = BLOCK_TYPES[kind].bits, -parts.codes.shape[1] % UNIT_COLUMNS
    # The tensor cores take columns 2 t and 2 t + 1 of every 8 from a row's lane t.
    by_slice = pad(parts.codes, (0, spare)).unflatten(1, (-1, 8, 2, 4, 2))
    codes = _by_lane(by_slice.permute(0, 1, 4, 2, 5, 3).reshape(len(by_slice), -1, GROUP))
    if bits == 8:
        planes = [codes.unflatten(-1, (2, 16)).permute(0, 1, 3, 4, 2, 5)]
    else:
        # The table's lookup takes neighbouring nibbles. A mask takes one of each byte.
        nibbles = (codes & 15).unflatten(-1, (-1, 2, 1 if kind == "IQ4_XS" else 4))
        planes = [join_bits(nibbles, 4, -2).transpose(2, 3)]
        if bits > 4:
            planes.append(join_bits((codes >> 4).unflatten(-1, (bits - 4, -1, 4)), bits - 4, -2))
    planes.append(_by_lane(pad(parts.inner, (0, 0, 0, spare // GROUP))))
    units = torch.cat([plane.flatten(2) for plane in planes], 2)
    outer = parts.outer.unflatten(0, (-1, STRIP_ROWS)).transpose(1, 2)
    return torch.cat([units.flatten(1), outer.flatten(1)], 1)


def _codes(packed: Tensor, kind: str, columns: int) -> Codes:
    form, count = BLOCK_TYPES[kind], -(-columns // UNIT_COLUMNS)
    strips, blocks = packed.view(-1, form.strip_bytes(columns)), columns // form.block
    units = strips[:, : count * form.unit_bytes()].unflatten(1, (count, -1))
    if form.bits == 8:
        codes = units[..., :2048].unflatten(2, (2, 2, 32, 16)).permute(0, 1, 4, 2, 3, 5).flatten(4)
    else:
        nibbles = units[..., :1024].unflatten(2, (2, 32, -1, 1 if kind == "IQ4_XS" else 4)).transpose(2, 3)
        codes = split_bits(nibbles, 4, -2).flatten(4)
        if form.bits > 4:
            tops = units[..., 1024 : 256 * form.bits].unflatten(2, (32, 2, -1, 4))
            codes |= split_bits(tops, form.bits - 4, -2).flatten(4) << 4
    inner = _by_row(units[..., 256 * form.bits :].unflatten(2, (32, 2, -1)))
    outer = strips[:, count * form.unit_bytes() :][:, : STRIP_ROWS * blocks * form.outer_bytes]
    outer = outer.unflatten(1, (blocks, STRIP_ROWS, form.outer_bytes)).transpose(1, 2).flatten(0, 1)
    by_slice = _by_row(codes).flatten(1).unflatten(1, (-1, 4, 8, 2, 2)).permute(0, 1, 3, 5, 2, 4)
    return Codes(by_slice.flatten(1)[:, :columns], inner[:, : columns // GROUP], outer)


def _by_lane(groups: Tensor) -> Tensor:
    """[n, groups, bytes] to [strips, units, 32 lanes, 2 rows, bytes]."""
    return groups.unflatten(1, (-1, 4)).unflatten(0, (-1, 8, 2)).permute(0, 3, 1, 4, 2, 5).flatten(2, 3)


def _by_row(lanes: Tensor) -> Tensor:
    return lanes.unflatten(2, (8, 4)).permute(0, 2, 4, 1, 3, 5).flatten(3, 4).flatten(0, 2)
