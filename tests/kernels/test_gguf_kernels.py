from itertools import product

import gguf
import numpy as np
import pytest
import torch

from everyflop.core.gates import SILU, UNGATED
from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.hardware.chip import CHIPS, chip_of
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm import gguf_layout
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.gguf_blocks import random_blocks
from everyflop.kernels.gemm.gguf_gemm import choose_tile
from everyflop.kernels.gemm.gguf_layout import Layout, pack_rows, unpack_reference
from everyflop.kernels.gemm.gguf_linear import gguf_linear
from everyflop.kernels.gemm.gguf_wgmma import choose_wgmma_tile
from everyflop.kernels.gemm.linear import dense_linear_reference
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.gguf_cases import draw_matrix, gguf_cases
from tests.kernels.devices import DEVICE, ON_GPU
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_repacking_keeps_every_bit_of_the_librarys_weights(kind, monkeypatch):
    monkeypatch.setattr(gguf_layout, "PACKED_AT_ONCE", 1)
    form, ggml_type = BLOCK_TYPES[kind], gguf.GGMLQuantizationType[kind]
    assert (ggml_type.value, *gguf.GGML_QUANT_SIZES[ggml_type]) == form[:3]
    layout = Layout(((kind, 37),), 5 * form.block)
    blocks = random_blocks(kind, 37, layout.columns, torch.device("cpu"), torch.Generator().manual_seed(0))
    expected = gguf.dequantize(blocks.numpy(), ggml_type)
    assert 0.7 < expected.std() * layout.columns**0.5 < 1.4
    np.testing.assert_array_equal(unpack_reference(pack_rows(blocks.to(DEVICE), kind), layout).cpu(), expected)


@CUDA
@pytest.mark.parametrize("case", by_name(gguf_cases(chip_of(DEVICE) if ON_GPU else CHIPS["sm_90"])))
def test_each_type_and_tile_matches_float64(case):
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance


LLAMA_8B = {
    "qkv": Layout((("Q4_K", 5120), ("Q6_K", 1024)), 4096),
    "output": Layout((("Q4_K", 4096),), 4096),
    "gate_up": Layout((("Q4_K", 28672),), 4096),
    "down": Layout((("Q6_K", 4096),), 14336),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LLAMA_8B)
def test_the_chosen_tiles_at_full_size_and_a_tokens_bits_in_any_batch(name):
    draw, layout, gate = Draw(DEVICE), LLAMA_8B[name], SILU if name == "gate_up" else UNGATED
    packed, x = draw_matrix(draw, layout), draw.normal(1600, layout.columns)
    norm = Norm(draw.scales(layout.columns).bfloat16(), 1e-5) if name in ("qkv", "gate_up") else None
    expected = torch.zeros(len(x), layout.rows // (2 if gate else 1), device=DEVICE)
    dense_linear_reference(x.float(), unpack_reference(packed, layout), norm, Epilogue(expected, None, gate))

    def result(tokens, repeatable=False):
        out = x.new_zeros(tokens, expected.shape[1])
        gguf_linear(x[:tokens], packed, layout, norm, Epilogue(out, None, gate, not norm), repeatable)
        return out

    for tokens in (1, 5, 16, 30, 64, 100, 200, 1100, 1600):
        assert (result(tokens) - expected[:tokens]).norm() < 0.01 * expected[:tokens].norm(), tokens
    assert torch.equal(result(3, repeatable=True), result(200, repeatable=True)[:3])


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_every_chosen_tile_fits_its_chip(chip):
    for kind, rows, columns, tokens, experts in product(
        ("Q4_K", "Q8_0"), (64, 4096, 28672), (256, 4096, 53248), (1, 2, 16, 32, 64, 1000), (1, 8)
    ):
        tile = choose_tile(chip, tokens, layout := Layout(((kind, rows),), columns), experts)
        assert tile.shared_bytes(layout) <= chip.shared_memory_bytes and tile.threads % tile.rows == 0
        if tile := choose_wgmma_tile(chip, tokens, layout):
            assert 2 <= tile.stages <= chip.shared_memory_bytes // tile.stage_bytes(layout.slot_bytes, 2)
            assert tile.splits <= columns // 128
