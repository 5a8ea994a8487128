"""Where kernel tests run: on the GPU, or on the CPU in Triton's interpreter, which has no bfloat16."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16
FP8 = torch.float8_e4m3fn
# Relative error of a row: a few roundings to the type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def assert_rows_close(actual, expected, tolerance):
    """Magnitudes count, every row counts, and NaN never passes."""
    assert actual.shape == expected.shape
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert (errors <= tolerance).all(), f"worst row is off by {errors.max():.3g}, against {tolerance:.3g}"
