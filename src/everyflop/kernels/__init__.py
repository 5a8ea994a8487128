"""GPU kernels, each beside the torch reference that defines it. The public operations are those in `__all__`."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

__all__ = ["attention", "matmul", "nvfp4_attention", "paged_attention", "scaled_matmul", "top_k"]


class _Package(ModuleType):
    """Importing a submodule binds its name here, which must not hide the operation of the same name."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = operation = getattr(import_module(f"{__name__}.ops"), name)
    return operation


sys.modules[__name__].__class__ = _Package
