"""The server's settings, and the limits that have no flag."""

import os
from dataclasses import dataclass, field
from typing import Any

from everyflop.core.config import EngineConfig
from everyflop.core.request import EngineInfo
from everyflop.server.kv_events_config import KVEventsConfig

MAX_BODY_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 200_000
MAX_SEQUENCES_PER_REQUEST = 1024
MAX_ADAPTERS = 256
GRAMMAR_CPU_SECONDS = 1.0
MAX_REPLICAS = 64
HEALTHY_S_TO_FORGET_RESTARTS = 600
CORES_FOR_POLLING = 8
LOOPBACK = "127.0.0.1"
ROUTER_POLICIES = ("kv_aware", "round_robin")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def should_poll(asked: bool | None, info: EngineInfo) -> bool:
    """Unless asked, only where it takes no core from the model or from the other process."""
    return info.cuda_graphs and usable_cores() >= CORES_FOR_POLLING if asked is None else asked


@dataclass(frozen=True)
class ReplicaPlace:
    """A server's place in a fleet: the other replicas' URLs, and the key that they and the router share."""

    index: int
    siblings: tuple[str, ...]
    key: str | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    engine: EngineConfig
    host: str = LOOPBACK
    port: int = 8000
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    tokenizer: str | None = None
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    use_generation_config: bool = True
    sampling_overrides: dict[str, Any] = field(default_factory=dict)
    template_variables: dict[str, Any] = field(default_factory=dict)
    lora_modules: tuple[tuple[str, str], ...] = ()
    lora_dir: str | None = None
    max_queue: int = 4096
    client_timeout_s: float = 60
    stall_timeout_s: float = 10
    step_timeout_s: float | None = None
    shutdown_timeout_s: float = 30
    max_restarts: int = 3
    polling: bool | None = None
    log_requests: bool = False
    log_stats: bool = True
    kv_events: KVEventsConfig | None = None
    data_parallel_size: int = 1
    router_policy: str = ROUTER_POLICIES[0]
    router_metrics_port: int | None = None
    replica: ReplicaPlace | None = None
    # What the engine process builds. Tests and benchmarks put a stand-in here.
    engine_class: str = "everyflop.engine.engine:Engine"

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_names or (self.engine.model,)
