"""The activation of an MLP that has no gate. Plain integers, because Triton branches on no other kind."""

from everyflop.core.errors import ModelError

IDENTITY, GELU_ERF, GELU_TANH, QUICK_GELU, RELU, SWISH, RELU_SQUARED = range(7)

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), GELU_ERF),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), GELU_TANH),
    **dict.fromkeys(("silu", "swish"), SWISH),
    "quick_gelu": QUICK_GELU,
    "relu": RELU,
    "relu2": RELU_SQUARED,
}


def activation_named(name: str) -> int:
    """`name` is as config.json has it."""
    if name not in ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]
