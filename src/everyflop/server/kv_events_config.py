"""vLLM's `--kv-events-config`."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from everyflop.core.errors import InputError

_Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
_ENDPOINT = re.compile(r"tcp://[^\s/]+:(\*|\d{1,5})|ipc://[^\0]+")


class KVEventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    # Accepted, and unused: events are sent as they arrive, with no queue before the socket's own.
    max_queue_size: _Count = 100_000
    topic: str = ""


def parse_kv_events_config(given: dict[str, Any]) -> KVEventsConfig | None:
    """None if it leaves events off."""
    try:
        config = msgspec.convert(given, KVEventsConfig)
        msgspec.json.encode(config)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"--kv-events-config is not valid. {error}.") from error
    for endpoint in (config.endpoint, config.replay_endpoint):
        if endpoint is None:
            continue
        if not (match := _ENDPOINT.fullmatch(endpoint)) or int((match[1] or "*").replace("*", "0")) > 65535:
            raise InputError(f"--kv-events-config takes tcp://HOST:PORT or ipc://PATH, not {endpoint!r:.80}.")
    return config if config.enable_kv_cache_events and config.publisher != "null" else None
