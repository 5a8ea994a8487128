import socket

import pytest

from tests.apps.security.scripted import running_servers


@pytest.fixture
def servers():
    with running_servers() as running:
        yield running


@pytest.fixture
def closed_url():
    """A port that this test holds and does not listen on, so that nothing else can answer there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"
