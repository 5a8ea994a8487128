import sys

import pytest

from everyflop.apps.physgate.examples import write_examples
from everyflop.cli.main import main


@pytest.fixture(autouse=True)
def log_path(tmp_path, monkeypatch):
    """No test writes to the user's own audit log."""
    path = tmp_path / "audit.jsonl"
    monkeypatch.setenv("EVERYFLOP_PHYSGATE_LOG", str(path))
    monkeypatch.delenv("ROS_DOMAIN_ID", raising=False)
    return path


@pytest.fixture
def examples(tmp_path):
    write_examples(tmp_path / "examples")
    return tmp_path / "examples"


@pytest.fixture
def physgate(monkeypatch, capsys):
    """Run the command in this process. Returns its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["everyflop", "physgate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
