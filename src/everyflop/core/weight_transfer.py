"""What a trainer says about its weights, under vLLM's names, and the settings for taking them."""

import math
import re
from dataclasses import dataclass, field
from importlib import metadata
from os import PathLike, fspath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from everyflop.core.errors import InputError

Packing = Literal["unpacked", "whole", "split"]
Record = TypeVar("Record")

# From this release on, vLLM cuts tensors where a packed buffer ends. Nothing that a trainer sends says so.
SPLITS_FROM = (0, 35)
MAX_RANKS = 4096

_Count = Annotated[int, Meta(ge=0, lt=1 << 48)]
_BufferBytes = Annotated[int, Meta(ge=16, lt=1 << 48)]


def read_record(name: str, given: Any, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(given, kind, from_attributes=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not valid. {str(error)[:200]}.") from error


class WeightTransferConfig(Struct, frozen=True, forbid_unknown_fields=True):
    backend: Literal["nccl", "gloo", "ipc", "folder", "inproc"] = "nccl"
    # Under which a server's clients may name checkpoints.
    folder: str | None = None
    trainer_vllm_version: str | None = None
    # The longest wait for a trainer that is alive: to meet it, and for each broadcast.
    timeout_s: float = 120.0

    @classmethod
    def plain(cls, given: Any) -> dict[str, Any]:
        """Checked, and in a form that can cross to another process."""
        if isinstance(given, dict) and isinstance(given.get("folder"), PathLike):
            given = given | {"folder": fspath(given["folder"])}
        config = read_record("weight_transfer_config", given, cls)
        if not 0 < config.timeout_s < math.inf:
            raise InputError(f"weight_transfer_config.timeout_s must be above 0, not {config.timeout_s}.")
        if config.trainer_vllm_version is not None:
            _release(config.trainer_vllm_version)
        return msgspec.to_builtins(config)

    def trainer_release(self) -> tuple[int, int] | None:
        """As set, or that of the vLLM installed here: trainer and server usually share their environment."""
        try:
            return _release(self.trainer_vllm_version or metadata.version("vllm"))
        except metadata.PackageNotFoundError:
            return None


class InitInfo(Struct):
    """Ranks below `rank_offset` are the trainer's. They are met at a store, or by NCCL's own id."""

    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: str | None = None
    rank_offset: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    world_size: Annotated[int, Meta(ge=2, le=MAX_RANKS)] = 2
    packed: bool = False
    packed_buffer_size_bytes: _BufferBytes = 1 << 30

    def packing(self, config: WeightTransferConfig) -> Packing:
        """A wrong guess would scramble the weights, so there is none."""
        if not self.packed:
            return "unpacked"
        if (release := config.trainer_release()) is None:
            raise InputError(
                "vLLM packs weights in one way up to 0.34 and in another from 0.35, and the trainer does not say "
                'which it has. Add it to --weight-transfer-config, as in "trainer_vllm_version": "0.35".'
            )
        return "split" if release >= SPLITS_FROM else "whole"


class IpcHandle(Struct):
    """`handle` is the base64 of what cuIpcGetMemHandle gives. The tensor starts `offset` bytes into that allocation."""

    handle: str
    offset: _Count = 0


class UpdateInfo(Struct):
    """Tensors that follow by broadcast or have `ipc_handles`, each by its GPU's UUID. Or a checkpoint's `path`."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[_Count]] = []
    src: _Count = 0
    ipc_handles: list[dict[str, IpcHandle]] | None = None
    path: str | None = None
    # Before 0.28, vLLM said these here.
    packed: bool | None = None
    packed_buffer_size_bytes: _BufferBytes | None = None
    # Listed so that it is refused, not ignored.
    ipc_handles_pickled: str | None = None

    def check(self) -> None:
        if self.ipc_handles_pickled is not None:
            raise InputError("Pickles are never read, as they can run code. Send what everyflop.ipc_update_info gives.")
        for name in ("dtype_names", "shapes", "ipc_handles"):
            if (listed := getattr(self, name)) is not None and len(listed) != len(self.names):
                raise InputError(f"update_info has {len(self.names):,} names and {len(listed):,} {name}.")
        if self.path is not None and (self.names or not self.path or "\0" in self.path):
            raise InputError("update_info.path must name a folder, and comes without names.")


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


def _release(version: str) -> tuple[int, int]:
    if not (found := re.match(r"v?(\d{1,4})\.(\d{1,4})", version)):
        raise InputError(f'trainer_vllm_version must read like "0.35", not {version!r:.80}.')
    return int(found[1]), int(found[2])
