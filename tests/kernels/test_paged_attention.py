import numpy as np
import pytest
import torch

from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import paged_attention, paged_attention_reference, plan_attention
from everyflop.kernels.attention.rope import rope_append, rope_append_reference
from everyflop.kernels.attention.tiles import Sequences
from everyflop.kernels.elementwise.norm import Norm
from tests.kernels.devices import DEVICE, FP8, HALF, TOLERANCE, assert_rows_close, ints, randn

ATTENTION = [pytest.param(paged_attention, marks=pytest.mark.kernel), paged_attention_reference]
APPEND = [pytest.param(rope_append, marks=pytest.mark.kernel), rope_append_reference]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Case:
    """Sequences of (context, query count) in shuffled pages. Every slot that none of them owns holds NaN."""

    def __init__(
        self,
        shapes,
        heads=4,
        kv_heads=2,
        dim=32,
        dtype=HALF,
        kv_dtype=None,
        page=16,
        scales=(1.0, 1.0),
        gap=0,
        sinks=False,
    ):
        widest = max(-(-context // page) for context, _ in shapes)
        self.page, self.shapes = page, shapes
        self.table = ints(torch.randperm(len(shapes) * widest).view(len(shapes), widest))
        pool = torch.full((2, self.table.numel(), kv_heads, page, dim), torch.nan, device=DEVICE)
        for row, (context, _) in enumerate(shapes):
            positions = torch.arange(context, device=DEVICE)
            # A mean that differs by head and by block shows up any mix of rows.
            means = torch.arange(kv_heads, device=DEVICE)[:, None] * 0.3 + (positions // 64 % 3)[:, None, None] * 0.2
            for part in pool:
                part[self.table[row, positions // page], :, positions % page] = randn(context, kv_heads, dim) + means
        spaced = torch.nn.functional.pad(pool.flatten(2), (gap, 0), value=torch.nan).to(kv_dtype or dtype)
        self.cache = KVCache(*spaced[..., gap:].view(pool.shape), *scales)
        self.sinks = torch.linspace(-2, 8, heads, device=DEVICE) if sinks else None
        self.queries = randn(sum(count for _, count in shapes), heads, dim, dtype=dtype)

    def plan(self):
        contexts, counts = np.array(self.shapes, np.int32).T
        sequences = Sequences(np.arange(len(counts), dtype=np.int32), counts, contexts - counts)
        return plan_attention(sequences, self.table, self.queries, self.cache)

    def run(self, attend, window=None, **options):
        scale = self.queries.shape[2] ** -0.5
        return attend(self.queries, self.cache, self.plan(), scale, window, sinks=self.sinks, **options)

    def expected(self, window=None, cap=None, chunked=False):
        results, (_, heads, dim) = [], self.queries.shape
        for row, queries in enumerate(self.queries.double().split([count for _, count in self.shapes])):
            positions = torch.arange(self.shapes[row][0], device=DEVICE)
            keys, values = (
                part.double()[self.table[row, positions // self.page], :, positions % self.page] * scale
                for part, scale in zip(self.cache[:2], self.cache[2:4], strict=True)
            )
            keys, values = (part.repeat_interleave(heads // part.shape[1], 1) for part in (keys, values))
            distance = positions[len(positions) - len(queries) :, None] - positions
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * dim**-0.5
            scores = cap * (scores / cap).tanh() if cap else scores
            if chunked:
                scores.masked_fill_((positions + distance) // window != positions // window, -torch.inf)
            scores.masked_fill_((distance < 0) | (distance >= (window or 1 << 30)), -torch.inf)
            weights = scores.softmax(-1)
            if self.sinks is not None:
                weights *= (scores.logsumexp(-1, keepdim=True) - self.sinks[:, None, None]).sigmoid()
            results.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(results)


MIXED = [(1, 1), (15, 1), (17, 1), (33, 1), (0, 0), (70, 5), (150, 90), (40, 40), (33, 16), (20, 17)]


@pytest.mark.parametrize("attend", ATTENTION)
@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({}, None),
        ({"sinks": True, "gap": 48}, 20),
        ({"heads": 8, "kv_heads": 1, "dim": 512, "gap": 1024}, None),
        ({"heads": 9, "kv_heads": 3, "dim": 64, "page": 64}, None),
        ({"heads": 2, "kv_heads": 2, "dim": 96}, None),
        ({"heads": 7, "kv_heads": 1, "dim": 256}, None),
        ({"dtype": torch.float32}, 50),
        ({"kv_dtype": FP8, "scales": (0.5, 3.0)}, None),
    ],
)
def test_mixed_batch_matches_float64_with_nan_in_every_unused_slot(attend, settings, window):
    case = Case(MIXED, **settings)
    assert_rows_close(case.run(attend, window), case.expected(window), TOLERANCE[case.queries.dtype])


@pytest.mark.slow
@pytest.mark.parametrize("attend", ATTENTION)
@pytest.mark.parametrize(
    ("settings", "window", "options"),
    [({"kv_dtype": FP8, "scales": (0.5, 3.0)}, None, {"cap": 1.5}), ({"dim": 128}, 450, {"chunked": True})],
)
def test_capped_scores_and_chunks_match_float64(attend, settings, window, options):
    case = Case([(1, 1), (450, 1), (451, 1), (899, 1), (902, 5), (500, 90)], **settings)
    assert_rows_close(case.run(attend, window, **options), case.expected(window, **options), TOLERANCE[HALF])


@pytest.mark.kernel
@pytest.mark.parametrize("window", [None, 3, 400])
def test_split_context_merges_even_when_most_splits_are_empty(window):
    case = Case([(1500, 1), (9, 1), (700, 3)], sinks=window != 400)
    assert case.plan().short_tiles[0, 5] > 1
    for _ in range(2):
        assert_rows_close(case.run(paged_attention, window), case.expected(window), TOLERANCE[HALF])


@pytest.mark.parametrize("attend", ATTENTION)
def test_scores_far_below_zero_are_not_mistaken_for_masked_ones(attend):
    case = Case([(700, 1), (40, 30)], dtype=torch.float32, dim=16)
    case.cache.keys.copy_(case.cache.keys * 0 + 100)
    case.queries.fill_(-250)
    # At 1e5 a float32 score moves in steps of 1/128, which a fused multiply-add then shows.
    assert_rows_close(case.run(attend), case.expected(), 2**-7)


@pytest.mark.parametrize("attend", ATTENTION)
def test_values_of_one_give_one(attend):
    case = Case([(900, 1), (100, 60)])
    case.cache.values.copy_(case.cache.values * 0 + 1)
    case.queries.zero_()
    assert (case.run(attend) == 1).all()


def test_reference_copies_only_the_pages_that_it_reads():
    case = Case([(9, 1)], dtype=torch.float32)
    # Too large to copy: every page is the same memory.
    case.cache = KVCache(*(part.expand(1 << 40, -1, -1, -1) for part in case.cache[:2]))
    result = case.run(paged_attention_reference)
    case.cache = KVCache(*(part[:1] for part in case.cache[:2]))
    assert_rows_close(result, case.expected(), TOLERANCE[torch.float32])


def small_cache(dtype=HALF, dim=32, scales=(1.0, 1.0)):
    return KVCache(*torch.full((2, 3, 2, 16, dim), 7.0, device=DEVICE).to(dtype), *scales)


@pytest.mark.parametrize("append", APPEND)
def test_padding_writes_no_slot(append):
    cache, slots = small_cache(), [5, 16, 17, 30, 46]
    append(randn(8, 8 * 32, dtype=HALF), cache, ints([*slots, -1, -1, -1]), None, ints([0] * 8))
    for part in cache[:2]:
        assert (part != 7).any(3).any(1).flatten().nonzero().flatten().tolist() == slots


@pytest.mark.parametrize("append", APPEND)
@pytest.mark.parametrize(("dim", "turned", "normed"), [(32, 32, False), (96, 96, True), (64, 48, True)])
def test_rotation_is_a_complex_product(append, dim, turned, normed):
    cache, qkv, angles = small_cache(dim=dim, scales=(0.5, 2.0)), randn(5, 21 * dim, dtype=HALF), randn(9, turned // 2)
    norms = Norm(randn(2, dim, dtype=HALF, scale=0.3) + 1, 1e-6) if normed else None
    rows, slots = ints([8, 0, 3, 3, 1]), ints([47, 0, 20, 21, 15])
    queries = append(qkv, cache, slots, torch.cat([angles.cos(), angles.sin()], 1), rows, norms)

    *expected, values = qkv.double().view(5, 21, dim).split([17, 2, 2], 1)
    for index, heads in enumerate(expected):
        if norms:
            heads *= norms.weight[index] / (heads.square().mean(2, keepdim=True) + 1e-6).sqrt()
        pairs = torch.complex(*heads[..., :turned].chunk(2, 2)) * torch.exp(1j * angles[rows, None].double())
        heads[..., :turned] = torch.cat([pairs.real, pairs.imag], 2)
    assert_rows_close(queries, expected[0], TOLERANCE[HALF])
    assert_rows_close(cache.keys[slots // 16, :, slots % 16] * 0.5, expected[1], TOLERANCE[HALF])
    assert_rows_close(cache.values[slots // 16, :, slots % 16] * 2, values, TOLERANCE[HALF])


@pytest.mark.gpu
def test_fp8_cache_saturates_and_stays_accurate_at_64k_tokens():
    cache = small_cache(FP8)
    rope_append(torch.full((1, 8 * 32), 1e4, dtype=HALF, device=DEVICE), cache, ints([0]), None, ints([0]))
    assert (cache.keys[0, :, 0].float() == 448).all()
    case = Case([(65_536, 1), (65_536, 64)], heads=8, dim=128, kv_dtype=FP8)
    assert_rows_close(case.run(paged_attention), case.expected(), TOLERANCE[HALF])


@pytest.mark.gpu
def test_pages_past_2_to_the_31_elements_give_the_same_result():
    pages = 2**31 // (8 * 16 * 128) + 64
    cache = KVCache(*torch.empty(2, pages, 8, 16, 128, dtype=HALF, device=DEVICE))
    qkv, table = randn(48, 48 * 128, dtype=HALF), ints([[0, 1, 2], [pages - 3, pages - 2, pages - 1]])
    results = []
    for row in range(2):
        queries = rope_append(qkv, cache, table[row, 0] * 16 + ints(range(48)), None, ints([0] * 48))
        sequences = Sequences(*np.array([[row, row], [47, 1], [0, 47]], np.int32))
        results.append(paged_attention(queries, cache, plan_attention(sequences, table, queries, cache), 0.1))
    assert torch.equal(cache.keys[:3], cache.keys[-3:])
    assert torch.equal(*results)
    assert results[0].isfinite().all()


@pytest.mark.gpu
def test_token_offsets_past_2_to_the_31_elements_give_the_right_result():
    case = Case([(40, 40)], heads=64, kv_heads=8, dim=128)
    count = 263_000 // 40
    sequences = Sequences(np.zeros(count, np.int32), np.full(count, 40, np.int32), np.zeros(count, np.int32))
    queries = case.queries.repeat(count, 1, 1)
    out = paged_attention(queries, case.cache, plan_attention(sequences, case.table, queries, case.cache), 128**-0.5)
    assert_rows_close(out[-40:], case.expected(), TOLERANCE[HALF])


@pytest.mark.gpu
def test_20000_unsynchronised_split_launches_all_finish_with_one_result():
    case = Case([(4000, 1)])
    plan = case.plan()
    outs = torch.stack([paged_attention(case.queries, case.cache, plan, 32**-0.5) for _ in range(20_000)])
    assert (outs == outs[0]).all()
    assert_rows_close(outs[0], case.expected(), TOLERANCE[HALF])
