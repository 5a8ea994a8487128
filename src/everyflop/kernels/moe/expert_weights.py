"""How the matrices of a layer's experts lie in device memory, and how a kernel reads a tile of 4-bit ones.

A run of 32 columns of a row makes four int32 words. Word t holds the four pairs of columns 8 j + 2 t and 8 j + 2 t + 1,
which are what lane t of four hands to a tensor core. The runs of all rows lie together, so a tile is a few long reads.
Within a word, the bits lie where few shifts and masks make two bfloat16 of a pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.gemm.gguf_layout import Layout, unpack_reference
from everyflop.kernels.gemm.packing import FP4_VALUES
from everyflop.kernels.gemm.unpacking import WEIGHT_ONLY_FP8, pair_scale, scale_pairs

RUN = 32
# For each pair, the places of its first code's bits from the lowest. The second's lie 16 on, round the word.
FP4_PLACES = ((6, 7, 8, 15), (0, 1, 2, 9), (10, 11, 12, 19), (4, 5, 14, 13))
INT4_PLACES = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))


class ExpertWeights(NamedTuple):
    """`values` is [experts, n, k], and `scale` of an 8-bit one float32 [experts, groups, n].

    With 4 bits, `values` is int32 [experts, k / 32, n, 4], and `scale` and `zeros` are [experts, groups, n], of the
    types in `Packed`. `row_scale` and `bias` are [experts, n].

    With a `layout`, `values` is uint8 [experts, bytes]: a GGUF matrix each, scales and all. Gate and up of different
    types are its two parts.

    The size of the batch may choose the kernel, and how it rounds, unless the matrices are `repeatable`.
    """

    values: Tensor
    scale: Tensor | None = None
    zeros: Tensor | None = None
    row_scale: Tensor | None = None
    bias: Tensor | None = None
    fp4: bool = False
    layout: Layout | None = None
    repeatable: bool = False

    @property
    def packed(self) -> bool:
        return self.values.dtype == torch.int32

    @property
    def rounds_inputs(self) -> bool:
        return self.values.dtype in (torch.float8_e4m3fn, torch.int8)

    @property
    def shape(self) -> tuple[int, int, int]:
        if self.layout:
            return len(self.values), self.layout.rows, self.layout.columns
        experts, first, second = self.values.shape[:3]
        return (experts, second, first * RUN) if self.packed else (experts, first, second)

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return self.shape[2] // (1 if self.scale is None else self.scale.shape[1])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, Tensor))

    def matrix(self, expert: int) -> Tensor:
        """[n, k], in float32 if it is quantised."""
        values = self.values[expert]
        if self.layout:
            parts = unpack_reference(values, self.layout).unflatten(0, (len(self.layout.parts), -1))
            return parts.transpose(0, 1).flatten(0, 1)
        if self.scale is None:
            return values
        scale = self.scale[expert]
        if scale.dtype == torch.uint8:
            scale = (scale.float() - 127).exp2()
        elif scale.dtype == torch.int8:
            scale = scale.view(torch.float8_e4m3fn)
        if values.dtype == WEIGHT_ONLY_FP8:
            values = values.view(torch.float8_e4m3fn)
        elif self.packed:
            codes = _unpack_codes(values, self.fp4)
            zeros = 8 if self.zeros is None else self.zeros[expert].T.repeat_interleave(self.group, 1)
            values = torch.tensor(FP4_VALUES, device=codes.device)[codes] if self.fp4 else codes - zeros
        matrix = values.float() * scale.float().T.repeat_interleave(self.group, 1)
        return matrix if self.row_scale is None else matrix * self.row_scale[expert, :, None]


def pack_codes(codes: Tensor, fp4: bool) -> Tensor:
    """uint8 [experts, n, k] to the words."""
    pairs = codes.unflatten(2, (-1, 4, 4, 2))
    halves = torch.zeros_like(pairs[..., 0, :, :], dtype=torch.int16)
    for pair, places in enumerate(FP4_PLACES if fp4 else INT4_PLACES):
        code = pairs[..., pair, :, :].short()
        for bit, place in enumerate(places):
            halves |= ((code if place < 16 else code.flip(-1)) >> bit & 1) << place % 16
    return halves.contiguous().view(torch.int32).squeeze(-1).transpose(1, 2).contiguous()


def _unpack_codes(words: Tensor, fp4: bool) -> Tensor:
    words, halves = words.transpose(0, 1)[..., None], torch.tensor([0, 16], dtype=torch.int32, device=words.device)
    layout = FP4_PLACES if fp4 else INT4_PLACES
    pairs = [sum((words >> (halves + at) % 32 & 1) << bit for bit, at in enumerate(places)) for places in layout]
    return torch.stack([torch.as_tensor(pair) for pair in pairs], 2).flatten(1)


@triton.jit
def pair_bits(words: tl.tensor, FP4: tl.constexpr) -> tl.tuple:
    """Each word's four pairs, as `scale_pairs` takes them."""
    if FP4:
        SIGNS: tl.constexpr = ~0x7FFF7FFF
        BITS: tl.constexpr = SIGNS | 0x01C001C0
        rotated = (words.to(tl.uint32, bitcast=True) >> 4).to(tl.int32, bitcast=True) | words << 28
        last = (words << 2) & (SIGNS | 0x00C000C0) | (words >> 6) & 0x01000100
        return words & BITS, (words << 6) & BITS, rotated & BITS, last
    else:
        CODES: tl.constexpr = 0x000F000F
        BASE: tl.constexpr = 0x43004300
        return words & CODES | BASE, words >> 4 & CODES | BASE, words >> 8 & CODES | BASE, words >> 12 & CODES | BASE


@triton.jit
def _by_word(copies: tl.tensor) -> tl.tensor:
    """[runs, rows / 16, 4, 16] to [runs, rows, 4]."""
    return tl.reshape(tl.permute(copies, (0, 1, 3, 2)), (copies.shape[0], copies.shape[1] * 16, 4))


@triton.jit
def unpack_tile(
    words: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    first_run: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    FP4: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """[ROWS, 32 RUNS] of one expert, from `scale_pairs`, without the row scales. Past an edge, the matrix repeats."""
    runs = first_run + tl.arange(0, RUNS)
    if K // 32 % RUNS:
        runs = tl.minimum(runs, K // 32 - 1)
    # A tile lies in shared memory as it is shaped here, and in these shapes a warp's reads meet in no bank.
    places = 4 * first_row + tl.arange(0, 4 * ROWS)
    places = places % (4 * N) if N % ROWS else places
    tile = tl.load(words + runs[:, None] * (4 * N) + places[None, :])
    pairs = pair_bits(tl.reshape(tile, (RUNS, ROWS, 4)), FP4)
    rows = first_row + 16 * tl.arange(0, ROWS // 16)[None, :, None, None] + tl.arange(0, 16)[None, None, None, :]
    rows = rows % N if N % ROWS else rows
    values: tl.tuple = ()
    for pair in tl.static_range(4):
        if pair * 8 % GROUP == 0 or (GROUP % 32 and 32 % GROUP):
            # A copy for each word: the compiler loads ahead only what gives every thread 4 bytes.
            groups = (runs[:, None, None, None] * 32 + pair * 8) // GROUP * N + rows
            groups = tl.broadcast_to(groups, (RUNS, ROWS // 16, 4, 16))
            factor = pair_scale(_by_word(tl.load(scale + groups)), FAST)
            zero = 8 if zeros is None else _by_word(tl.load(zeros + groups)).to(tl.int32)
        values += (scale_pairs(pairs[pair], zero, factor, FP4, FAST),)
    tile = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    return tl.reshape(tl.permute(tile, (1, 0, 4, 5, 2, 3)), (ROWS, RUNS * 32))
