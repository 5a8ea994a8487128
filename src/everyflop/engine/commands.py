"""What a client and its engine process say to each other.

The client sends `Launch`, which is answered with `Ready` or a `Failure`, and then any `Command`. The engine sends one
`Report` a step, and None as a heartbeat. Each `Call` is answered, in order, with `Done` or a `Failure`.
"""

from msgspec import Struct

from everyflop.core.config import EngineConfig
from everyflop.core.pooling import PoolRequest
from everyflop.core.request import EngineInfo, EngineStats, Request, StepOutput
from everyflop.engine.control_commands import AnyControl
from everyflop.support.channel import Failure

HEARTBEAT_S = 0.25


class _Message(Struct, tag=True):
    pass


class Launch(_Message):
    engine_class: str
    config: EngineConfig
    step_timeout_s: float | None
    polling: bool | None
    cache_events: bool


class Add(_Message):
    requests: list[Request]


class Pool(_Message):
    request: PoolRequest


class Abort(_Message):
    request_ids: list[int]


class ResetPrefixCache(_Message):
    pass


class UnloadAdapter(_Message):
    key: str


class LoadAdapter(_Message):
    path: str


class StartProfile(_Message):
    pass


class StopProfile(_Message):
    pass


Call = LoadAdapter | StartProfile | StopProfile | AnyControl
Command = Add | Pool | Abort | ResetPrefixCache | UnloadAdapter | Call


class Ready(_Message):
    info: EngineInfo


class Done(_Message):
    value: str = ""


class PagesStored(_Message):
    """Consecutive pages of one sequence. `parent_key` is None if they begin it."""

    keys: list[bytes]
    parent_key: bytes | None
    token_ids: list[int]
    adapter: str | None
    # For each page, the digest of each image in it, and where that starts.
    images: list[list[tuple[str, int]]] | None = None


class PagesRemoved(_Message):
    keys: list[bytes]


class CacheCleared(_Message):
    pass


CacheEvent = PagesStored | PagesRemoved | CacheCleared


class Report(_Message):
    output: StepOutput
    stats: EngineStats
    cache_events: list[CacheEvent]


EngineMessage = Ready | Report | Done | Failure | None
