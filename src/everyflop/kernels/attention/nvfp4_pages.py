"""Keys and values as NVFP4: an E2M1 code each, and an E4M3 scale for each 16 of a token's head.

One head's share of a page holds its tokens' codes, and then their scales. A word of codes has 8 channels, the even ones
in its low half, so that one mask makes a pair of neighbours for the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Part of every stored page's identity. Raise it if the layout, the rotation, the smoothing or the scales change.
VERSION = 1
BLOCK, BLOCK_BYTES = 16, 9
# Bit operations and one exact float16 multiplication give a code times its scale over this. A cache's scales undo it.
SHORTFALL = 128.0
# As a cache's scale, this holds values up to 672, and gives a block its full precision down to a peak of 0.023.
UNIT_SCALE = SHORTFALL / 4
# The scales tried for a block, as steps of E4M3 from the one that puts its largest value at 6. Those near 4 avoid the
# gap between the codes 4 and 6. On normal data, trying every scale leaves only 3% less squared error.
SCALE_STEPS = (0, -1, 4, 5)
LARGEST_SCALE = 0x7E
_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def row_bytes(head_dim: int) -> int:
    return head_dim // BLOCK * BLOCK_BYTES


def codes_and_scales(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of uint8 [pages, kv_heads, page_size, row_bytes], each with those first three dimensions."""
    page_size, blocks = pages.shape[2], pages.shape[3] // BLOCK_BYTES
    codes, scales = pages.flatten(2).split([page_size * blocks * BLOCK // 2, page_size * blocks], 2)
    return codes.unflatten(2, (page_size, -1)), scales.unflatten(2, (page_size, -1))


def pack_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of float32 rows. What is larger than 6 x 448 is clipped."""
    blocks = x.unflatten(-1, (-1, 1, BLOCK))
    sizes = blocks.abs().nan_to_num(0.0)
    # E4M3 is the upper bits of the float16 of a 256th of the value.
    nearest = ((sizes.amax(-1, keepdim=True) * (1 / (6 * 256))).half().view(torch.int16) + 64) >> 7
    tried = (nearest + nearest.new_tensor(SCALE_STEPS)[:, None]).clamp(1, LARGEST_SCALE).to(torch.uint8)
    scales = tried.view(torch.float8_e4m3fn).float()
    ratios = sizes / scales
    codes = torch.where(ratios < 2, 2 * ratios + 0.5, (ratios + 2.5).clamp(max=6)).int() + (ratios > 5)
    errors = (x.new_tensor(_VALUES)[codes] * scales - sizes).square().sum(-1, keepdim=True)
    best = errors.argmin(-2, keepdim=True)
    codes = codes.take_along_dim(best, -2) | (blocks < 0).int() << 3
    words = (codes.flatten(-3).unflatten(-1, (-1, 8)) << codes.new_tensor(_SHIFTS)).sum(-1, dtype=torch.int32)
    return words.view(torch.uint8), tried.take_along_dim(best, -2).flatten(-3)


def unpack_reference(codes: Tensor, scales: Tensor) -> Tensor:
    """Float32 rows, divided by SHORTFALL as the kernels' are."""
    words = codes.contiguous().view(torch.int32)
    nibbles = words[..., None] >> words.new_tensor(_SHIFTS) & 15
    values = torch.tensor([*_VALUES, *(-value for value in _VALUES)], device=codes.device)[nibbles]
    steps = scales.view(torch.float8_e4m3fn).float() / SHORTFALL
    return (values.view(*scales.shape, BLOCK) * steps[..., None]).flatten(-2)


def gather_rows(pages: Tensor, offsets: Tensor) -> Tensor:
    """The unpacked rows whose indices give these `offsets` under the strides of `pages`."""
    page_stride, head_stride, token_stride, _ = pages.stride()
    within = offsets % page_stride
    place = offsets // page_stride, within // head_stride, within % head_stride // token_stride
    return unpack_reference(*(part[place] for part in codes_and_scales(pages)))


@triton.jit
def load_rows(
    heads: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Float16 [rows, DIMS], zero where not `live`. For each row, `heads` is its head's share of a page.

    `tokens` are the places within the pages. Both are columns, and so is `live` unless it is None.
    """
    columns = tl.arange(0, DIMS // 8)[None, :]
    words = heads.to(tl.pointer_type(tl.int32))
    code_words = words + tokens * (HEAD_DIM // 8) + columns
    if live is None and DIMS == HEAD_DIM:
        codes = tl.load(code_words)
    else:
        inside = columns < HEAD_DIM // 8
        codes = tl.load(code_words, mask=inside if live is None else inside & live, other=0)
    # Only loads of whole words are pipelined, and only those of one word a row leave the codes' layout alone.
    first_byte = PAGE_SIZE * HEAD_DIM // 2 + tokens * (HEAD_DIM // 16)
    places = columns // 2 + (first_byte % 4 if HEAD_DIM % 64 else 0)
    scales = tl.zeros(codes.shape, tl.int32)
    for word in tl.static_range(HEAD_DIM // 64 + (2 if HEAD_DIM % 64 else 0)):
        index = tl.minimum(first_byte // 4 + word, (first_byte + HEAD_DIM // 16 - 1) // 4)
        scales = tl.where(places // 4 == word, tl.load(words + index, mask=live), scales)
    scale = ((scales >> places % 4 * 8 & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 32768.0
    # Each byte gets one code's sign on top, and its other bits where a float16's upper byte means 2^-14 of them.
    SIGNS: tl.constexpr = -0x7F7F7F80
    UPPER: tl.constexpr = -0x71FF7200
    low, high = codes << 4 & SIGNS | codes << 1 & ~SIGNS, codes & SIGNS | codes >> 3 & ~SIGNS
    pairs = tl.interleave(tl.interleave(low << 8, low), tl.interleave(high << 8, high)) & UPPER
    tiny = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    # Scaled last, because Triton 3.6 fails on a dot whose operand comes straight from a reshape.
    for _ in tl.static_range(3):
        scale = tl.interleave(scale, scale)
    return tiny * scale
