import pytest

from tests.oracle import load_oracle
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def old(checkpoints):
    return save_tiny_model(checkpoints / "old")


@pytest.fixture(scope="session")
def new(checkpoints):
    return save_tiny_model(checkpoints / "new", seed=1)


@pytest.fixture(scope="session")
def old_oracle(old):
    return load_oracle(old)


@pytest.fixture(scope="session")
def new_oracle(new):
    return load_oracle(new)
