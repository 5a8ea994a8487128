"""A linear layer or an embedding on a GGUF matrix, and the choice of the kernel that computes it."""

import torch
from torch import Tensor
from triton import next_power_of_2

from everyflop.hardware.chip import Chip
from everyflop.kernels.elementwise.norm import Norm, rms_norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_gemm import choose_tile, expand, gguf_gemm
from everyflop.kernels.gemm.gguf_layout import Layout, look_up_reference, unpack_reference
from everyflop.kernels.gemm.gguf_wgmma import choose_wgmma_tile, gguf_wgmma
from everyflop.kernels.gemm.linear import dense_linear, dense_linear_reference
from everyflop.kernels.gemm.repeatable import TYPICAL_TOKENS
from everyflop.kernels.runtime.launch import INTERPRETER, kernel_chip

# Past these, the matrix is expanded for a 16-bit GEMM. Hopper's is so much the faster that it pays sooner,
# unless gguf_wgmma.py takes the matrix.
MAX_UNPACKED_TOKENS, MAX_UNPACKED_TOKENS_ON_HOPPER, MAX_WGMMA_TOKENS = 1024, 384, 1536


def gguf_chip(x: Tensor, folder: str) -> Chip | None:
    """The kernels are CUDA C++, which Triton's interpreter cannot run, and take only 16-bit inputs."""
    chip = kernel_chip(x, folder)
    return None if chip is INTERPRETER or x.element_size() != 2 else chip


def gguf_embed(tokens: Tensor, packed: Tensor, layout: Layout, out: Tensor, scale: float = 1.0) -> None:
    """Write each token's row of the matrix, scaled, to `out`."""
    if (chip := gguf_chip(out, "gemm")) is None:
        out.copy_(look_up_reference(packed, layout, tokens) * scale)
    else:
        expand(chip, packed, layout, out, tokens.int(), scale)


def gguf_linear(
    x: Tensor, packed: Tensor, layout: Layout, norm: Norm | None, epilogue: Epilogue, repeatable: bool = False
) -> None:
    """`epilogue(norm(x) @ matrix.T)`. If `repeatable`, the order of a token's sum follows from the matrix alone."""
    if (chip := gguf_chip(x, "gemm")) is None:
        return dense_linear_reference(x, unpack_reference(packed, layout).to(x.dtype), norm, epilogue)
    wgmma_tile = None if repeatable else choose_wgmma_tile(chip, len(x), layout)
    most = MAX_WGMMA_TOKENS if wgmma_tile else MAX_UNPACKED_TOKENS_ON_HOPPER if chip.has_wgmma else MAX_UNPACKED_TOKENS
    # The head, whose result is float32, is too large to expand.
    if len(x) > most and epilogue.out.dtype == x.dtype and not repeatable:
        matrix = x.new_empty(layout.rows, layout.columns)
        expand(chip, packed, layout, matrix)
        return dense_linear(x, matrix, norm, epilogue)
    if wgmma_tile:
        return gguf_wgmma(chip, rms_norm(x, norm) if norm else x.contiguous(), packed, layout, epilogue, wgmma_tile)
    tile = choose_tile(chip, TYPICAL_TOKENS if repeatable else len(x), layout)
    if repeatable:
        tile = tile._replace(tokens=min(tile.tokens, max(next_power_of_2(len(x)), 8)))
    # Before the norm divides it, the weighted input could overflow float16.
    fuses = tile.tokens == 1 and x.dtype == torch.bfloat16
    if norm and not (fuses and tile.shared_bytes(layout, 4) <= chip.shared_memory_bytes):
        x, norm = rms_norm(x, norm), None
    gguf_gemm(chip, x.contiguous(), packed, layout, norm, epilogue, tile)
