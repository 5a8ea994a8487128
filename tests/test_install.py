"""The package as users get it: built, installed away from the checkout, and run from there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import save_tiny_model

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=500, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_generates(source, tmp_path):
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        package = f"git+{ROOT.as_uri()}"
    else:
        copy = shutil.copytree(
            ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "*.egg-info", "tests", "docs")
        )
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    # The dependencies come from this environment: they are gigabytes, and `make` has just installed them.
    call(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, package)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import everyflop; print(everyflop.__file__)", **outside).startswith(str(site))
    for pattern in ("*.cu", "*.html"):
        assert any((site / "everyflop").rglob(pattern))
    model = save_tiny_model(tmp_path / "model")
    answer = call(
        sys.executable,
        site / "bin" / "everyflop",
        "generate",
        "Hi",
        "--model",
        model,
        "--max-tokens",
        "4",
        "--json",
        **outside,
    )
    assert len(json.loads(answer)["token_ids"]) == 4
