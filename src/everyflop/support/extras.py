"""One line of advice, in place of an ImportError, when an app's dependencies are not installed."""

from importlib.util import find_spec

from everyflop.core.errors import EveryflopError


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless each of the top-level `modules`, which the extra provides, can be imported."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise EveryflopError(f"This needs {', '.join(missing)}. In the checkout, run: pip install '.[{extra}]'")
