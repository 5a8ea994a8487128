"""The server's settings, and the limits that have no flag."""

from dataclasses import dataclass, field

from everyflop.core.config import EngineConfig
from everyflop.engine.client import ProcessConfig
from everyflop.frontend.config import FrontendConfig
from everyflop.server.kv_events_config import KVEventsConfig
from everyflop.server.tls import TlsConfig

MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
# The resized pixels of all open requests, counted once for each sequence.
MAX_OPEN_IMAGE_BYTES = 4 << 30
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 200_000
MAX_SEQUENCES_PER_REQUEST = 1024
MAX_ADAPTERS = 256
DEFAULT_RESTARTS = 3
MAX_REPLICAS = 64
LOOPBACK = "127.0.0.1"
ROUTER_POLICIES = ("kv_aware", "round_robin")


@dataclass(frozen=True)
class ReplicaPlace:
    """A server's place in a fleet: the other replicas' URLs, and the key that they and the router share."""

    index: int
    siblings: tuple[str, ...]
    key: str | None = field(repr=False)
    behind_gateway: bool


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    engine: EngineConfig
    frontend: FrontendConfig = field(default_factory=FrontendConfig)
    process: ProcessConfig = field(default_factory=lambda: ProcessConfig(max_restarts=DEFAULT_RESTARTS))
    host: str = LOOPBACK
    port: int = 8000
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    tls: TlsConfig | None = None
    # Empty, or a path with a slash before it and none after.
    root_path: str = ""
    request_id_headers: bool = False
    otlp_traces_endpoint: str | None = None
    lora_modules: tuple[tuple[str, str], ...] = ()
    lora_dir: str | None = None
    # Turns on the routes that pause the engine and describe it.
    dev_mode: bool = False
    return_sampling_mask: bool = False
    max_queue: int = 4096
    # Of a completion, or of a batch of chats.
    max_prompts: int = MAX_SEQUENCES_PER_REQUEST
    client_timeout_s: float = 60
    shutdown_timeout_s: float = 30
    log_requests: bool = False
    log_stats: bool = True
    kv_events: KVEventsConfig | None = None
    data_parallel_size: int = 1
    # How many of those replicas only prefill, while the others decode. With 0, all do both.
    prefill_replicas: int = 0
    router_policy: str = ROUTER_POLICIES[0]
    router_metrics_port: int | None = None
    replica: ReplicaPlace | None = None

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_names or (self.engine.model,)
