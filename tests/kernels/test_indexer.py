"""The choice of keys for sparse attention, and attention over them, against float64."""

import pytest
import torch

from everyflop.kernels.attention import indexer
from everyflop.kernels.attention.indexer import select_keys, select_keys_reference
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged_batch import paged_batch
from tests.kernels.devices import DEVICE, FP8, HALF, TOLERANCE, assert_rows_close, ints, randn
from tests.kernels.test_paged_attention import Case

KEPT = 40


@pytest.mark.parametrize("select", [pytest.param(select_keys, marks=pytest.mark.kernel), select_keys_reference])
@pytest.mark.parametrize(("heads", "size", "kv_dtype"), [(3, 24, HALF), (64, 128, FP8)])
def test_the_best_keys_are_kept_and_the_earlier_of_equals(select, heads, size, kv_dtype, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(indexer, "MAX_SCORES", 8 * 1100)
    shapes = [(1, 1), (1100, 1), (42, 4 if heads > 3 else 18)]
    case = Case(shapes, heads, kv_heads=1, dim=size, gap=16, kv_dtype=kv_dtype)
    # Whole numbers make the sums exact, and many of them equal.
    keys = case.cache.keys.copy_(case.cache.keys.float().round())
    queries = torch.cat([case.queries.round(), torch.full_like(case.queries[:1], torch.nan)])
    weights = randn(len(queries), heads).round()
    found = select(queries, weights, keys, case.plan(), KEPT)

    places = [(row, length + 1) for row, (end, count) in enumerate(shapes) for length in range(end - count, end)]
    assert found.counts.tolist() == [*(min(length, KEPT) for _, length in places), 0]
    for token, (row, length) in enumerate(places):
        slots = (case.table[row, :, None] * 16 + ints(range(16))).flatten()[:length]
        scores = weights[token].double() @ (queries[token].double() @ keys.double().flatten(0, 2)[slots].T).relu()
        ranked = sorted(zip((-scores).tolist(), range(length), strict=True))
        assert torch.equal(found.kv_slots[token, : min(length, KEPT)], slots[sorted(at for _, at in ranked[:KEPT])])


@pytest.mark.kernel
def test_latent_attention_over_scattered_entries():
    torch.manual_seed(0)
    entries, queries = randn(700, 1, 1, 576, dtype=HALF), randn(3, 1, 16, 576, dtype=HALF)
    slots, counts = torch.rand(3, 700, device=DEVICE).argsort(1)[:, :520].int(), [520, 7, 0]
    found = paged_batch(queries, KVCache(entries, entries[..., :512]), slots, ints(counts), 0.05, None)
    for query, chosen, count, result in zip(queries.double(), slots, counts, found, strict=True):
        keys = entries[chosen[:count], 0, 0].double()
        assert_rows_close(result[0], (query[0] @ keys.T * 0.05).softmax(1) @ keys[:, :512], TOLERANCE[HALF])
