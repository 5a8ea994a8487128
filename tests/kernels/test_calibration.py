"""Calibration builds its own step, so it must keep up with the kernels' plans."""

import pytest
import torch

from tests.kernels.devices import DEVICE
from tests.quantize.moments import calibration_errors
from tests.tiny import save_tiny_model


@pytest.mark.kernel
def test_calibration_runs_on_the_kernels(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=1)
    errors = calibration_errors(folder, [list(range(20, 40))], DEVICE, torch.float16)
    assert len(errors) == 4 and max(errors) < 0.01
