"""How vLLM lays a list of tensors out in broadcasts. No torch.

unpacked  One broadcast a tensor.
whole     Tensors lie end to end, and a broadcast closes after the one that takes it past the limit.
split     Tensors start on 16 bytes in one stream, which is cut at each multiple of the limit.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from everyflop.core.weight_transfer import Packing

ALIGNMENT = 16


class Piece(NamedTuple):
    """`size` bytes of a tensor from its byte `start`, which lie at `offset` in their broadcast."""

    tensor: int
    start: int
    size: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def broadcasts(sizes: Sequence[int], packing: Packing, limit: int) -> Iterator[list[Piece]]:
    """`sizes` has each tensor's bytes. A broadcast ends with its last piece."""
    numbered = _split(sizes, limit) if packing == "split" else _whole(sizes, limit if packing == "whole" else 0)
    for _, members in groupby(numbered, lambda pair: pair[0]):
        yield [piece for _, piece in members]


def _whole(sizes: Sequence[int], limit: int) -> Iterator[tuple[int, Piece]]:
    number = offset = 0
    for tensor, size in enumerate(sizes):
        if size:
            yield number, Piece(tensor, 0, size, offset)
        if (offset := offset + size) > limit:
            number, offset = number + 1, 0


def _split(sizes: Sequence[int], limit: int) -> Iterator[tuple[int, Piece]]:
    limit, position = limit - limit % ALIGNMENT, 0
    for tensor, size in enumerate(sizes):
        start = 0
        while start < size:
            number, offset = divmod(position + start, limit)
            yield number, (piece := Piece(tensor, start, min(size - start, limit - offset), offset))
            start += piece.size
        position += size + -size % ALIGNMENT
