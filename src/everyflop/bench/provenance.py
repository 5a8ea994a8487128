"""What a result was measured on."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import everyflop


def provenance(hardware: str) -> dict[str, Any]:
    versions = {"everyflop": everyflop.__version__, "python": platform.python_version()}
    versions |= {name: found for name in ("torch", "triton") if (found := _installed(name))}
    measured_at = datetime.now(UTC).isoformat(timespec="seconds")
    return {"hardware": hardware, "versions": versions, "commit": _commit(), "measured_at": measured_at}


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Of this package's own checkout. A copy made without .git can say its commit in EVERYFLOP_COMMIT."""
    root = Path(everyflop.__file__).parents[2]
    if "EVERYFLOP_COMMIT" in os.environ or not (root / ".git").exists():
        return os.environ.get("EVERYFLOP_COMMIT")
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
