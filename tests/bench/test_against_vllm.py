"""The comparison's driver, on the CPU: the real everyflop beside a stand-in for vLLM in an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import tiny_settings

STAND_IN = """
import os
from types import SimpleNamespace as SamplingParams

__version__ = "0.stand-in"


class LLM:
    def __init__(self, **settings):
        assert os.environ["VLLM_NO_USAGE_STATS"] and os.environ["DO_NOT_TRACK"]
        print("a log line")
        self.state = "dummy"

    def sleep(self, level):
        self.state = "asleep"

    def wake_up(self):
        self.state = "empty"

    def collective_rpc(self, name):
        self.state = "drawn" if (name, self.state) == ("redraw", "empty") else self.state
        return [{}]

    def generate(self, prompts, params, use_tqdm):
        assert self.state == "drawn"
        tokens = [0] * (params.max_tokens - bool(params.temperature))
        return [SamplingParams(outputs=[SamplingParams(token_ids=tokens)]) for _ in prompts]
"""


@pytest.mark.slow
def test_both_sides_are_timed_and_a_row_that_comes_short_is_reported(tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    (tmp_path / "config.json").write_text(json.dumps(tiny_settings("llama", model_type="llama", num_hidden_layers=1)))
    command = [sys.executable, "-m", "benchmarks.against_vllm", tmp_path, tmp_path, tmp_path / "out.json", "bf16:1x"]
    command += ["--vllm-python", f"env PYTHONPATH={tmp_path} {sys.executable}", "--rounds=1", "--together", "--pause"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], input=b"\n", check=False).returncode == 1
    record = json.loads((tmp_path / "out.json").read_text())
    greedy, sampled = record["rows"].values()
    assert greedy["everyflop"]["tokens_per_second"] == 256 / greedy["everyflop"]["rounds"][0]["seconds"]
    assert greedy["ratio"] == greedy["everyflop"]["tokens_per_second"] / greedy["vllm"]["tokens_per_second"]
    assert (
        "7 tokens came, not 8" in sampled["vllm"]["error"] and "ratio" not in sampled and sampled["everyflop"]["rounds"]
    )
    vllm = record["engines"]["bf16"]["vllm"]
    assert vllm["versions"]["vllm"] == "0.stand-in" and vllm["settings"]["enable_sleep_mode"]
