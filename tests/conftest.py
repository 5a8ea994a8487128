import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_runtest_setup(item):
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if item.get_closest_marker("gpu") or (item.get_closest_marker("kernel") and not interpreted):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device" + ("" if item.get_closest_marker("gpu") else ", or TRITON_INTERPRET=1"))


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets, which is not part of the repository."""
    if "EVERYFLOP_TEST_DATA" not in os.environ:
        pytest.skip("EVERYFLOP_TEST_DATA does not name a folder of test data")
    return Path(os.environ["EVERYFLOP_TEST_DATA"])


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, driven by Playwright."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=flags)
        yield chromium
        chromium.close()
