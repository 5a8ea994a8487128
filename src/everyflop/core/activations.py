"""The activation of an MLP that has no gate. Plain integers, because Triton branches on no other kind."""

from everyflop.core.errors import ModelError

IDENTITY, GELU_ERF, GELU_TANH, QUICK_GELU, RELU, SWISH = range(6)

_BY_NAME = {
    **dict.fromkeys(("gelu", "gelu_python"), GELU_ERF),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), GELU_TANH),
    **dict.fromkeys(("silu", "swish"), SWISH),
    "quick_gelu": QUICK_GELU,
    "relu": RELU,
}


def activation_named(name: str) -> int:
    """`name` is as config.json has it."""
    if name not in _BY_NAME:
        raise ModelError(f"The activation {name!r} is not supported. These are: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
