import numpy as np
import pytest
import torch

from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.kernels.gemm import gguf_layout
from everyflop.kernels.gemm.gguf_blocks import random_blocks
from everyflop.kernels.gemm.gguf_layout import Layout, pack_rows, unpack_reference
from everyflop.kernels.validation.gguf_cases import gguf_cases
from tests.kernels.devices import DEVICE
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels

gguf = pytest.importorskip("gguf")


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
@pytest.mark.parametrize("case", by_name(gguf_cases()))
def test_each_type_and_tile_matches_float64(case):
    with cuda_kernels():
        assert case.error(DEVICE) <= case.tolerance
