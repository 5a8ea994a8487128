"""The NVFP4 cache's format and kernels. The references are held to plain definitions, and the kernels to them."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch

from everyflop.kernels.attention.choice import tile_planner
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.nvfp4_append import nvfp4_append_reference, rotate_reference
from everyflop.kernels.attention.nvfp4_pages import (
    SHORTFALL,
    UNIT_SCALE,
    codes_and_scales,
    pack_reference,
    unpack_reference,
)
from everyflop.kernels.attention.paged import paged_attention, paged_attention_reference, plan_attention
from everyflop.kernels.attention.tiles import TILE_FIELDS, Sequences
from everyflop.kernels.runtime.launch import kernel_chip
from everyflop.kernels.validation.attention_cases import SHARING, with_sharing
from everyflop.kernels.validation.case import Draw, error
from everyflop.kernels.validation.nvfp4_cache_cases import append_case, attention_case, random_cache
from tests.kernels.devices import DEVICE, HALF, ints
from tests.kernels.library.test_kernels import CUDA, by_name, cuda_kernels

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FEW = ((1, 1), (33, 1), (70, 5), (50, 40))
SPLIT = ((1, 1), (700, 1), (70, 5))


def test_pages_of_version_1_keep_their_meaning():
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    values = unpack_reference(codes, torch.tensor([0x44], dtype=torch.uint8)) * UNIT_SCALE
    order = [0, 4, 1, 5, 2, 6, 3, 7]
    assert values.tolist() == [sign * E2M1[code] * 3 / 4 for sign in (1, -1) for code in order]
    for head_dim, width in (64, 64), (96, 32), (256, 128):
        turn = torch.block_diag(*[torch.tensor(scipy.linalg.hadamard(width)) / width**0.5] * (head_dim // width))
        assert torch.allclose(rotate_reference(torch.eye(head_dim)), turn)


def test_each_value_gets_its_nearest_code_and_no_block_is_worse_than_under_the_plain_scale():
    torch.manual_seed(0)
    x = torch.randn(500, 16) * torch.logspace(-3, 2.7, 500)[:, None]
    grid = torch.tensor([*E2M1, *(-value for value in E2M1)])

    def misses(scales):
        return (x[..., None] - grid * scales.float()[..., None]).abs().amin(-1)

    codes, scales = pack_reference(x)
    ours = (unpack_reference(codes, scales) * SHORTFALL - x).abs()
    assert torch.allclose(ours, misses(scales.view(torch.float8_e4m3fn)), atol=1e-6)
    plain = misses((x.abs().amax(1, keepdim=True) / 6).to(torch.float8_e4m3fn))
    assert (ours.norm(dim=1) <= plain.norm(dim=1) * 1.0001).all()
    assert (ours.norm(dim=1) / plain.norm(dim=1))[200:].mean() < 0.9


def test_zeros_stay_zeros_and_large_values_are_clipped():
    x = torch.tensor([[0.0] * 16, [1e9, -torch.inf] * 8])
    assert (unpack_reference(*pack_reference(x)) * SHORTFALL).tolist() == [[0] * 16, [2688, -2688] * 8]


def test_attention_over_stored_tokens_is_close_to_that_over_the_originals():
    draw = Draw(torch.device("cpu"))
    queries, keys, values = (draw.normal(40, heads, 64, dtype=torch.float32) for heads in (4, 2, 2))
    cache = random_cache(draw, 4, 2, 16, 64)._replace(smoothing=draw.scales(2, 64))
    table, positions = draw.integers([[3, 0, 2]]), torch.arange(40)
    turned = nvfp4_append_reference(queries, keys, values, cache, table[0, positions // 16] * 16 + positions % 16)
    plan = plan_attention(Sequences(*np.array([[0], [40], [0]], np.int32)), table, turned, cache)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(part.transpose(0, 1) for part in (queries, keys, values)), is_causal=True, enable_gqa=True
    ).transpose(0, 1)
    assert (paged_attention_reference(turned, cache, plan, 1 / 8) - exact).norm() < 0.13 * exact.norm()


@pytest.mark.kernel
@pytest.mark.parametrize(
    "case",
    by_name(
        [append_case(5, (4, 2), 128, HALF), append_case(9, (3, 3), 96, torch.float32)],
        [attention_case((4, 2), 64, FEW, 64, HALF), attention_case((2, 1), 80, FEW, 16, HALF, True, window=20)],
        [with_sharing(attention_case((2, 1), 64, SHARING, dtype=HALF, sinks=True), 64)],
    ),
)
def test_triton_kernels_match_their_references(case):
    assert case.error(DEVICE) <= case.tolerance


@CUDA
@pytest.mark.parametrize(
    "case",
    by_name(
        [attention_case((8, 2), 128, SPLIT, sinks=True)],
        [attention_case((9, 3), 64, SPLIT, 16, torch.float16, window=300, cap=1.5)],
        [attention_case((12, 1), 256, SPLIT, 64, window=66, chunked=True)],
    ),
)
def test_cuda_kernel_matches_its_reference(case):
    with cuda_kernels():
        queries, cache, plan, sinks = case.inputs(Draw(DEVICE))
        # The emulator runs no Triton kernel, and these steps have no long tiles.
        result = case.run(queries, cache, replace(plan, long_tiles=plan.long_tiles[:0]), sinks)
    assert error(result, case.reference(queries, cache, plan, sinks)) <= case.tolerance


@CUDA
def test_a_tile_after_a_shared_prefix_begins_at_its_first_key_and_reports_its_total():
    draw = Draw(DEVICE)
    cache, queries, table = random_cache(draw, 30, 2, 32, 128), draw.normal(2, 8, 128), ints([range(30)])
    plan = plan_attention(Sequences(*np.array([[0], [2], [900]], np.int32)), table, queries, cache)
    tiles, log_totals = ints([[0, 0, 2, 900, split, 2, 256, 0] for split in (0, 1)]), torch.zeros(2, 8, device=DEVICE)
    with cuda_kernels():
        plan = replace(plan, short_tiles=tiles, long_tiles=tiles[:0])
        result = paged_attention(queries, cache, plan, 0.1, log_totals=log_totals)
    keys, values = (
        unpack_reference(*codes_and_scales(pages)).transpose(1, 2).flatten(0, 1)[256:902].repeat_interleave(4, 1)
        * scale
        for pages, scale in zip(cache[:2], cache[2:4], strict=True)
    )
    scores = 0.1 * torch.einsum("qhd,khd->qhk", queries.float(), keys)
    scores[0, :, -1] = -torch.inf
    assert error(result, torch.einsum("qhk,khd->qhd", scores.softmax(-1), values)) < 1e-2
    assert torch.allclose(log_totals, scores.logsumexp(-1) / np.log(2), atol=1e-3)


@CUDA
def test_a_repeatable_token_has_the_same_bits_alone_and_in_a_tile_with_others():
    draw = Draw(DEVICE)
    cache, queries = random_cache(draw, 8, 2, 32, 128), draw.normal(7, 8, 128)

    def attend(first, count):
        sequences = Sequences(*np.array([[0], [count], [220 + first]], np.int32))
        plan = plan_attention(sequences, ints([range(8)]), queries, KVCache(*cache[:2]))
        tiles = np.zeros((count, TILE_FIELDS), np.int32)
        replace(tile_planner(kernel_chip(queries), 8, 2, queries.dtype), repeatable=True).plan(
            sequences, tiles, tiles[:0]
        )
        plan = replace(plan, short_tiles=ints(tiles), long_tiles=ints(tiles[:0]), repeatable=True)
        return paged_attention(queries[first : first + count], cache, plan, 0.1, 127)

    with cuda_kernels():
        assert torch.equal(attend(0, 7), torch.cat([attend(first, 1) for first in range(7)]))
