"""LayerNorm and the ungated activations, against float64."""

import pytest
import torch

from everyflop.core.activations import activation_named
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.kernels.elementwise.pointwise import pointwise
from tests.kernels.devices import assert_rows_close, randn

pytestmark = pytest.mark.kernel
functional = torch.nn.functional


@pytest.mark.parametrize("keep_sum", [False, True])
def test_layer_norm_normalises_the_sum_and_keeps_it_if_asked(keep_sum):
    x, update, weight, bias = randn(3, 72) + 100, randn(3, 72), randn(72), randn(72)
    before, total = x.clone(), x.double() + update
    found = layer_norm(x, LayerNorm(weight, bias, 1e-6), update, keep_sum)
    assert_rows_close(found, functional.layer_norm(total, (72,), weight.double(), bias.double(), 1e-6), 5e-5)
    assert_rows_close(x, total if keep_sum else before, 1e-6)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", functional.gelu),
        ("gelu_pytorch_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("quick_gelu", lambda x: x * (1.702 * x).sigmoid()),
        ("relu", torch.relu),
        ("silu", functional.silu),
    ],
)
def test_each_activation_is_the_one_that_its_name_means(name, function):
    x = randn(3, 900, scale=3)
    assert_rows_close(pointwise(x.clone(), activation_named(name)), function(x.double()), 2e-6)
