"""Tiles that `kernels check` does not reach: float32, large decode batches, repeatable GEMMs, high ranks."""

import numpy as np
import pytest
import torch

from everyflop.hardware.chip import CHIPS
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import paged_attention, plan_attention
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.gemm import packed_gemm as packed_gemm
from everyflop.kernels.gemm import tiled_gemm as tiled_gemm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.gemm.lora import ADAPTER_TILE_FIELDS, AdapterBank, add_adapters
from everyflop.kernels.runtime.launch import compiling_for
from everyflop.kernels.validation.resources import resources_of
from everyflop.layers.weights import DenseWeight


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_every_batch_size_gets_a_pipelined_tile_whose_operands_fit(chip):
    for tokens in range(1, 4097, 3):
        for n, k in ((576, 576), (6144, 4096), (4096, 14336)):
            for size in (1, 2, 4):
                tile = tiled_gemm.choose_tile(chip, tokens, n, k, size)
                assert tile.stages >= 2
                assert tile.stages * (tile.tokens + tile.rows) * tile.depth * size <= chip.shared_memory_bytes
            tile = packed_gemm.choose_tile(chip, tokens, n, k, 2)
            assert tile.stages * (tile.tokens + tile.rows) * tile.depth * 2 <= chip.shared_memory_bytes


# Of the chips that share a set of instructions, the one with the least shared memory.
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_100", "sm_120"])
def test_compiled_kernels_fit_the_chips_shared_memory(arch):
    chip = CHIPS[arch]
    with compiling_for(chip) as compiled:
        for tokens, head_dim, dtype in ((256, 128, torch.bfloat16), (32, 64, torch.float32)):
            queries, cache = meta(tokens, 32, head_dim, dtype=dtype), KVCache(*meta(2, 4, 8, 32, head_dim, dtype=dtype))
            sequences = Sequences(*np.array([[0], [tokens], [0]]))
            paged_attention(
                queries, cache, plan_attention(sequences, meta(1, 8, dtype=torch.int32), queries, cache), 1.0
            )
        x = meta(512, 4096)
        DenseWeight(meta(4096, 4096), repeatable=True).multiply(x, None, Epilogue(x, accumulate=True))
        bank = AdapterBank(meta(1, 1, 256, 4096), meta(1, 4096, 256), meta(4096, dtype=torch.int32))
        add_adapters(x, x, bank, meta(1, ADAPTER_TILE_FIELDS, dtype=torch.int32))
    assert len(compiled) == 7
    assert max(resources_of(kernel, chip.capability).shared_bytes for kernel in compiled) <= chip.shared_memory_bytes
