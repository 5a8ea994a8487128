"""NIXL's agent, safe to call from several threads."""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from everyflop.core.errors import EveryflopError, InputError
from everyflop.kv_cache.connectors.transfer.slots import Slot
from everyflop.kv_cache.connectors.transfer.wire import Place, TransferError

# Between two looks at a read under way. Over TCP each round of a look moves one segment.
POLL_S, _ROUNDS = 0.00005, 32


class Agent:
    """It has no progress thread, which would spin on a core for ever. Whoever waits for a read calls `progress`."""

    def __init__(self, backends: list[str], slots: list[Slot], loopback_only: bool) -> None:
        if loopback_only:
            # UCX otherwise listens on every interface, and lets whoever connects read the slots.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if slots[0].data.is_cuda:
            # Unless it finds NVLink, UCX would read another process's device memory over TCP, 100 times slower.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        try:
            import nixl
        except ImportError as error:
            raise EveryflopError(f"NIXL cannot be loaded ({error}). Run: pip install '.[disaggregation]'") from error
        self._lock = threading.Lock()
        # The memory must outlive the agent.
        self._slots = slots
        self._users: Counter[Any] = Counter()
        try:
            with self._calling():
                config = nixl.nixl_agent_config(enable_prog_thread=False, backends=backends)
                self._agent = agent = nixl.nixl_agent(f"everyflop-{secrets.token_hex(8)}", config)
                if unknown := set(backends).difference(agent.backends):
                    raise TransferError(f"it has no backend {min(unknown)!r:.80}")
                regions = [(slot.place.address, slot.data.nbytes, slot.place.device, "") for slot in slots]
                agent.register_memory(regions, slots[0].place.memory_type)
                self.metadata: bytes = agent.get_agent_metadata()
        except TransferError as error:
            raise InputError(f"NIXL cannot start: {error}. Check backends, UCX_NET_DEVICES and UCX_TLS.") from error

    def meet(self, metadata: bytes) -> Any:
        """Returns the other agent's name, for `read` and `leave`."""
        with self._calling():
            self._users[peer := self._agent.add_remote_agent(metadata)] += 1
        return peer

    def leave(self, peer: Any) -> None:
        # NIXL itself drops an agent that it has lost.
        with suppress(TransferError), self._calling():
            self._users[peer] -= 1
            if not self._users[peer]:
                del self._users[peer]
                self._agent.remove_remote_agent(peer)

    def read(self, peer: Any, source: Place, target: Place, size: int) -> Any:
        """Start a read, and return its handle."""
        with self._calling():
            local, remote = (
                self._agent.get_xfer_descs([(place.address, size, place.device)], place.memory_type)
                for place in (target, source)
            )
            handle = self._agent.initialize_xfer("READ", local, remote, peer)
            try:
                self._agent.transfer(handle)
            except BaseException:
                handle.release()
                raise
            return handle

    def has_ended(self, handle: Any) -> bool:
        """It raises if the read has failed. Either way, a read that has ended is released."""
        with self._calling():
            state = "ERR"
            try:
                looks = (self._agent.check_xfer_state(handle) for _ in range(_ROUNDS))
                state = next((look for look in looks if look != "PROC"), "PROC")
            finally:
                if state != "PROC":
                    handle.release()
            if state == "ERR":
                raise TransferError("the read failed")
            return bool(state == "DONE")

    def progress(self) -> None:
        with self._calling():
            for _ in range(_ROUNDS):
                self._agent.get_new_notifs()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:  # NIXL's errors have no base class of their own.
            raise TransferError(str(error)) from error
