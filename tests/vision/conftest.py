from functools import cache

import pytest

from tests.vision.families import FAMILIES, TinyModel


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return cache(lambda name: TinyModel(FAMILIES[name], tmp_path_factory.mktemp(name)))
