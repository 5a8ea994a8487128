"""A quantised checkpoint takes a trainer's plain weights, and stays in its own format."""

from dataclasses import replace

import pytest
import torch

from everyflop.models.config import read_spec
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.in_place import Reloader
from everyflop.models.loading.loader import Loader, load_checked
from everyflop.models.loading.modules import LayerOptions
from tests.models.quantized.stored import PLAIN_FORMATS, save_checkpoint, unquantized

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", PLAIN_FORMATS)
def test_plain_weights_are_rounded_to_the_stored_format(name, tmp_path):
    served, plain = tmp_path / "served", tmp_path / "plain"
    save_checkpoint(served, *PLAIN_FORMATS[name])
    meant = save_checkpoint(plain, None, lambda matrix: unquantized(-3 * matrix))
    spec, options = read_spec(served), LayerOptions(reloadable=True)
    loader = Loader(spec, SafetensorsCheckpoint(served, CPU), torch.float32, 128, options=options)
    decoder = load_checked(loader)
    Reloader(loader, decoder, range(1)).load(SafetensorsCheckpoint(plain, CPU), write=True)
    expected = [
        torch.cat([meant["q_proj"], meant["k_proj"], meant["v_proj"]]),
        meant["o_proj"],
        torch.stack([meant["gate_proj"], meant["up_proj"]], 1).flatten(0, 1),
        meant["down_proj"],
    ]
    # Rounding normal values loses about 2.7% in FP8, and 12% in four bits with one scale a row.
    most = 0.035 if all(format_.bits == 8 for _, format_ in spec.quantization.rules) else 0.15
    for linear, matrix in zip(decoder.layers[0].linears, expected, strict=True):
        result = replace(linear, gated=False)(torch.eye(matrix.shape[1])).T
        assert 0 < (result - matrix).norm() / matrix.norm() < most
