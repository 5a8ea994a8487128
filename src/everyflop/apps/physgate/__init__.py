"""Check a robot's plan in physics before it moves."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from everyflop.apps.physgate.verdict import Failure, Verdict
from everyflop.support.extras import require_extra

if TYPE_CHECKING:
    from everyflop.apps.physgate.audit import check
    from everyflop.apps.physgate.scene import load_scene

__all__ = ["Failure", "Verdict", "check", "load_scene"]

_NEED_MUJOCO = {"check": "audit", "load_scene": "scene"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_MUJOCO:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("physgate", "mujoco")
    return getattr(import_module(f"{__name__}.{_NEED_MUJOCO[name]}"), name)
