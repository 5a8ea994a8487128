import gc
from types import SimpleNamespace

import pytest

from everyflop.apps.security.guard import schemas

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}


def stall_once(monkeypatch, during):
    """The clock jumps by a second between its first two readings."""
    readings = []

    def thread_time():
        readings.append(min(len(readings), 1))
        if len(readings) == 2:
            during()
        return readings[-1]

    monkeypatch.setattr(schemas, "time", SimpleNamespace(thread_time=thread_time))


@pytest.mark.parametrize(("arguments", "expected"), [({"to": "a"}, True), ({"to": 3}, False)])
def test_a_full_collection_does_not_count_against_a_schema(monkeypatch, arguments, expected):
    stall_once(monkeypatch, gc.collect)
    assert schemas.conforms(arguments, SCHEMA) is expected


def test_any_other_delay_does(monkeypatch):
    stall_once(monkeypatch, lambda: None)
    gc.collect()
    with pytest.raises(TimeoutError):
        schemas.conforms({"to": "a"}, SCHEMA)
