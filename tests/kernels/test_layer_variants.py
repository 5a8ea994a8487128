"""The small kernels that some families add to a layer."""

import pytest
import torch

from everyflop.core.activations import RELU_SQUARED
from everyflop.core.gates import GELU
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.rope import HeadLayout, rope_append
from everyflop.kernels.elementwise.activation import activate, gate_heads
from everyflop.kernels.elementwise.embedding import embed
from everyflop.kernels.elementwise.norm import Norm, add_norm
from everyflop.kernels.elementwise.pointwise import pointwise
from tests.kernels.devices import DEVICE, HALF, TOLERANCE, assert_rows_close, randn

pytestmark = pytest.mark.kernel


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def normed(x, weight):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight.double(), 1e-6)


@pytest.mark.parametrize("layout", [HeadLayout(gated=True), HeadLayout(kv_parts=1), HeadLayout(kv_parts=0)])
def test_heads_are_found_in_each_layout_and_stored_in_strided_pages(layout):
    storage = torch.full((3, 3, 2, 16, 32), 7.0, dtype=HALF, device=DEVICE)
    cache, slots, weights = KVCache(storage[:, 0], storage[:, 2]), ints([47, 0, 20]), randn(3, 32, scale=0.3) + 1
    queries, gates, keys, values = (randn(3, heads, 32, dtype=HALF) for heads in (18, 18, 2, 2))
    first = torch.stack([queries, gates], 2).flatten(1, 2) if layout.gated else queries
    qkv = torch.cat([first, keys, values][: 1 + layout.kv_parts], 1).flatten(1)

    found = rope_append(qkv, cache, slots, None, slots, Norm(weights, 1e-6), layout)
    assert_rows_close(found, normed(queries, weights[0]), TOLERANCE[HALF])
    assert (storage != 7).any(4).sum() == (12 if layout.kv_parts else 0)
    if layout.kv_parts:
        for stored, source, weight in zip(
            cache, (keys, values if layout.kv_parts == 2 else keys), weights[1:], strict=False
        ):
            assert_rows_close(stored[slots // 16, :, slots % 16], normed(source, weight), TOLERANCE[HALF])
    if layout.gated:
        expected = found.double() * gates.double().sigmoid()
        gate_heads(found, qkv)
        assert_rows_close(found, expected, TOLERANCE[HALF])


@pytest.mark.parametrize("rotated", [32, 16])
def test_neighbours_turn_as_complex_numbers_and_only_queries_gain(rotated):
    cache, slots = KVCache(*torch.zeros(2, 3, 2, 16, 32, dtype=HALF, device=DEVICE)), ints([47, 0, 20])
    qkv, weights, angles, gains = randn(3, 8, 32, dtype=HALF), randn(2, 32), randn(48, rotated // 2), randn(48) + 3
    table, layout = torch.cat([angles.cos(), angles.sin()], 1), HeadLayout(interleaved=True)
    queries = rope_append(qkv.flatten(1), cache, slots, table, slots, Norm(weights, 1e-6), layout, gains)

    expected = torch.cat([normed(qkv[:, :4], weights[0]), normed(qkv[:, 4:6], weights[1]), qkv[:, 6:]], 1)
    torch.view_as_complex(expected[:, :6, :rotated].unflatten(2, (-1, 2))).mul_((1j * angles[slots, None]).exp())
    expected[:, :4] *= gains[slots, None, None]
    found = torch.cat([queries, *(stored[slots // 16, :, slots % 16] for stored in cache[:2])], 1)
    assert_rows_close(found.flatten(0, 1), expected.flatten(0, 1), TOLERANCE[HALF])


def test_squared_relu():
    x = randn(3, 700, scale=3)
    assert_rows_close(pointwise(x.clone(), RELU_SQUARED), x.double().clamp(min=0) ** 2, TOLERANCE[torch.float32])


def test_gelu_is_the_tanh_form():
    x, out = randn(3, 2 * 2100, scale=3), randn(3, 2100)
    activate(x, out, GELU)
    expected = torch.nn.functional.gelu(x[:, 0::2].double(), approximate="tanh") * x[:, 1::2]
    assert_rows_close(out, expected, TOLERANCE[torch.float32])


def test_output_is_normalised_then_added_then_scaled():
    residual, x, weight = randn(3, 200, dtype=HALF), randn(3, 200, dtype=HALF, scale=9), randn(200)
    expected = (residual + normed(x, weight)) * 0.3
    add_norm(residual, x, Norm(weight, 1e-6), 0.3)
    assert_rows_close(residual, expected, TOLERANCE[HALF])


def test_embedding_is_scaled():
    table, out = randn(8, 72, dtype=HALF), randn(2, 72, dtype=HALF)
    embed(ints([3, 7]), table, out, 8.5)
    assert torch.equal(out, table[[3, 7]] * 8.5)
