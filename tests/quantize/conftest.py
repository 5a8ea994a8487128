import random
import sys

import pytest

from everyflop.cli.main import main
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"), hidden_size=128, intermediate_size=192)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Two texts from one small vocabulary, so that calibrating on one says something of the other."""
    words = ["the", "café", "of", "a", "matrix", "is", "rounded", "to", "four", "bits", "and", "you", "scale", "it.\n"]
    folder = tmp_path_factory.mktemp("texts")
    for seed in range(2):
        (folder / f"{seed}.txt").write_text(" ".join(random.Random(seed).choices(words, k=500)), encoding="utf-8")
    return folder / "0.txt", folder / "1.txt"


@pytest.fixture
def everyflop(monkeypatch, capsys):
    """Run a command on the CPU. Return what it printed, to stdout if `status` is 0 and else to stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["everyflop", *map(str, arguments), "--device", "cpu"])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
