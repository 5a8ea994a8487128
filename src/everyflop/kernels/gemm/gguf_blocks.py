"""The blocks of a GGUF file as codes and scales, and the weights that those mean. Only bits are moved."""

from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.core.ggml_types import BLOCK_TYPES, GROUP

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Where a block holds its float16 scales.
FLOAT16_PLACES = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}


class Codes(NamedTuple):
    """All uint8: `codes` [n, k], `inner` [n, k / 32, bytes] and `outer` [n, blocks, bytes], as `BlockType` has them.

    `inner` is a float16, a scale and a minimum (Q4_K, Q5_K), or a signed scale for 16 codes (Q6_K) or 32 (IQ4_XS).
    """

    codes: Tensor
    inner: Tensor
    outer: Tensor


def split_bits(octets: Tensor, width: int, axis: int) -> Tensor:
    """Each byte's fields, lowest first, along a new `axis`."""
    return torch.stack([octets >> shift & (1 << width) - 1 for shift in range(0, 8, width)], axis)


def join_bits(fields: Tensor, width: int, axis: int) -> Tensor:
    octets = torch.zeros_like(fields.select(axis, 0))
    for index, field in enumerate(fields.unbind(axis)):
        octets |= field << width * index
    return octets


def read_blocks(rows: Tensor, kind: str) -> Codes:
    """`rows` is uint8 [n, bytes], as in the file."""
    blocks = rows.unflatten(1, (-1, BLOCK_TYPES[kind].block_bytes))
    inner, outer = blocks[..., :2], blocks[..., :0]
    match kind:
        case "Q4_0":
            codes = _fields(blocks[..., 2:], 4, run=16)
        case "Q5_0":
            codes = _fields(blocks[..., 6:], 4, run=16) | _fields(blocks[..., 2:6], 1, run=1) << 4
        case "Q8_0":
            codes = blocks[..., 2:] ^ 0x80
        case "Q4_K" | "Q5_K":
            codes, inner, outer = _fields(blocks[..., -128:], 4, run=32), _six_bit_pairs(blocks), blocks[..., :4]
            if kind == "Q5_K":
                codes |= _fields(blocks[..., 16:48], 1, run=32) << 4
        case "Q6_K":
            codes = _fields(blocks[..., :128], 4, run=64) | _fields(blocks[..., 128:192], 2, run=32) << 4
            inner, outer = blocks[..., 192:208], blocks[..., 208:]
        case _:
            codes, outer = _fields(blocks[..., 8:], 4, run=16), blocks[..., :2]
            inner = (_fields(blocks[..., 4:8], 4, run=1) | _fields(blocks[..., 2:4], 2, run=1) << 4) - 32
    return Codes(codes.flatten(1), inner.reshape(len(rows), -1, BLOCK_TYPES[kind].inner_bytes), outer)


def weights_of(parts: Codes, kind: str) -> Tensor:
    """The float32 matrix."""
    (n, k), inner = parts.codes.shape, parts.inner.contiguous()
    if kind == "IQ4_XS":
        values = torch.tensor(IQ4_VALUES, dtype=torch.float32, device=inner.device)[parts.codes.int()]
    else:
        values = parts.codes.float() - (0 if kind in ("Q4_K", "Q5_K") else 1 << BLOCK_TYPES[kind].bits - 1)
    if BLOCK_TYPES[kind].block == GROUP:
        return (values.view(n, -1, GROUP) * inner.view(torch.float16)).view(n, k)
    outer = parts.outer.contiguous().view(torch.float16).float()
    if kind in ("Q4_K", "Q5_K"):
        scale, minimum = (inner.view(n, -1, 8, 2) * outer[:, :, None]).view(n, -1, 2).split(1, -1)
        return (values.view(n, -1, GROUP) * scale - minimum).view(n, k)
    scale = (inner.view(torch.int8).view(n, outer.shape[1], -1) * outer).view(n, -1, 1)
    return (values.view(n, scale.shape[1], -1) * scale).view(n, k)


def random_blocks(kind: str, n: int, k: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Rows as a file has them, of weights near k ** -0.5 in size and 0 on average."""
    form = BLOCK_TYPES[kind]
    shape = n, k // form.block, form.block_bytes
    blocks = torch.randint(256, shape, dtype=torch.uint8, device=device, generator=generator)
    spread = {"Q4_K": 260, "Q5_K": 530, "Q6_K": 1370, "IQ4_XS": 1250}.get(kind, 2**form.bits * 0.29)
    scale = (torch.rand((*shape[:2], 1), device=device, generator=generator) + 0.5) * k**-0.5 / spread
    scale *= 1 - 2 * (torch.rand(scale.shape, device=device, generator=generator) < 0.5)
    if form.outer_bytes == 4:
        scale = torch.cat([scale, scale * (2**form.bits - 1) / 2], -1)
    blocks[..., FLOAT16_PLACES.get(kind, slice(0, 2))] = scale.half().view(torch.uint8)
    return blocks.flatten(1)


def _fields(octets: Tensor, width: int, run: int) -> Tensor:
    """A run of bytes holds that many values in its lowest fields, as many in the next, and so on."""
    return split_bits(octets.unflatten(-1, (-1, run)), width, -2).flatten(-3)


def _six_bit_pairs(blocks: Tensor) -> Tensor:
    """The first four groups have a byte for each number. The last four share one, and those bytes' spare bits."""
    whole = torch.stack([blocks[..., 4:8], blocks[..., 8:12]], -1)
    return torch.cat([whole & 63, split_bits(blocks[..., 12:16], 4, -1) | whole >> 6 << 4], -2)
