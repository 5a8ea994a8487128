"""Prefill and decode on different servers: the settings, in vLLM's JSON form, and the records that cross layers."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from everyflop.core.errors import InputError

HOST_VARIABLE, PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
Address = tuple[str, int]
_Seconds = Annotated[float, Meta(ge=0.1, le=86_400)]


class NixlSettings(Struct, frozen=True, forbid_unknown_fields=True):
    backends: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: ["UCX"])
    kv_lease_duration: _Seconds = 30.0
    kv_transfer_timeout: _Seconds = 10.0
    # vLLM's, which change nothing here. Servers are compared whatever the last one says.
    num_threads: int = 0
    engine_ttl: float = 0.0
    decoder_kv_blocks_ttl: float = 0.0
    kv_recompute_threshold: int = 0
    bidirectional_kv_xfer: bool = False
    enforce_handshake_compat: bool = True


class KVTransferConfig(Struct, frozen=True, forbid_unknown_fields=True):
    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    engine_id: Annotated[str, Meta(max_length=256)] | None = None
    kv_buffer_device: Literal["cuda", "cpu"] = "cuda"
    kv_buffer_size: Annotated[float, Meta(gt=0, le=1 << 40)] = 1 << 30
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    kv_connector_extra_config: NixlSettings = field(default_factory=NixlSettings)
    # For vLLM's other connectors.
    kv_rank: int | None = None
    kv_parallel_size: int = 1
    kv_ip: str = ""
    kv_port: int = 0
    enable_permute_local_kv: bool = False
    kv_connector_module_path: None = None

    @property
    def produces(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.kv_role != "kv_producer"

    @property
    def buffer_bytes(self) -> int:
        return int(self.kv_buffer_size) * (self.produces + self.consumes)

    @classmethod
    def parse(cls, given: Any) -> "KVTransferConfig":
        if isinstance(given, dict) and (name := given.get("kv_connector", "NixlConnector")) != "NixlConnector":
            raise InputError(
                f"kv_transfer_config: the connector must be NixlConnector, not {name!r:.80}. "
                "To keep pages in host memory or on a disk, use --kv-offload-gb."
            )
        try:
            config = msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"kv_transfer_config is not valid. {error}.") from error
        if config.kv_connector_extra_config.bidirectional_kv_xfer:
            raise InputError("kv_transfer_config: bidirectional_kv_xfer is not supported. Pages go to decode only.")
        return config


@dataclass(frozen=True, slots=True)
class Lease:
    """A prefill server keeps a request's prompt pages under `id`. `producer` is that server, unless it is this one."""

    id: str
    producer: Address | None = None


@dataclass(frozen=True, slots=True)
class TransferInfo:
    """`facts` name all that two engines must agree on. `side_channel` is None unless this one produces."""

    engine_id: str
    facts: dict[str, str]
    side_channel: Address | None
