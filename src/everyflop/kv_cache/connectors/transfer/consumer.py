"""A decode server's threads for one prefill server: they pull pages, and keep the leases of requests that wait."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from everyflop.core.kv_transfer import Address
from everyflop.kv_cache.connectors.connector import Pages
from everyflop.kv_cache.connectors.transfer.agent import POLL_S, Agent
from everyflop.kv_cache.connectors.transfer.slots import SLOTS, Slot
from everyflop.kv_cache.connectors.transfer.wire import Keep, Link, Stage, Staged, TransferError, Unstage, Welcome

# One packs or unpacks while the other reads. A producer that hangs takes only half of the slots with it.
_LANES = SLOTS // 2
_RENEWALS_A_LEASE = 4
_STALLED_POLL_S = 0.01


@dataclass(eq=False)
class Pull:
    """`missing` shrinks as pages arrive. They are written after the event `free`, and never once it `is_over`."""

    lease: str
    missing: Pages
    free: Any
    on_end: Callable[[], None]
    began_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0.0
    is_over: bool = False
    failure: str | None = None
    pages: int = 0
    bytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def end(self, failure: str | None = None) -> None:
        """It waits for any write under way."""
        with self.lock:
            if not self.is_over:
                self.ended_at, self.failure, self.is_over = time.monotonic(), failure, True
        self.on_end()


@dataclass(frozen=True)
class Means:
    """What all of an engine's consumers share."""

    key: bytes
    agent: Agent
    slots: list[Slot]
    free: SimpleQueue[Slot]
    timeout_s: float


class _Connection:
    """One thread's link to the producer, opened when needed."""

    welcome: Welcome

    def __init__(self, address: Address, means: Means) -> None:
        self._address, self._means = address, means
        self._link: Link | None = None
        self._peer: Any = None

    def open(self) -> Link:
        # The producer never speaks unasked, so news on an idle link is its end, as after a restart.
        if self._link is not None and self._link.has_news():
            self.close()
        if self._link is None:
            self._link = Link(socket.create_connection(self._address, self._means.timeout_s))
            self._link.answer_greeting(self._means.key)
            self.welcome = self._link.receive(Welcome)
        return self._link

    def peer(self) -> Any:
        if self._peer is None:
            self._peer = self._means.agent.meet(self.welcome.agent)
        return self._peer

    def close(self) -> None:
        if self._link is not None:
            self._link.socket.close()
        if self._peer is not None:
            self._means.agent.leave(self._peer)
        self._link = self._peer = None


class Consumer:
    def __init__(self, address: Address, means: Means) -> None:
        self._address, self._means = address, means
        # When the producer last delivered, and when a request last named it.
        self.moved_at = self.used_at = time.monotonic()
        self._chunks: SimpleQueue[tuple[Pull, int, list[bytes]] | None] = SimpleQueue()
        # Leases to keep (True) or to release (False).
        self._orders: SimpleQueue[tuple[str, bool] | None] = SimpleQueue()
        self._closed = False
        for work in [self._keep_leases] + [self._pull_chunks] * _LANES:
            threading.Thread(target=work, daemon=True).start()

    def keep(self, lease: str, kept: bool) -> None:
        self.used_at = time.monotonic()
        self._orders.put((lease, kept))

    def pull(self, pull: Pull) -> None:
        for pool, keys in enumerate([list(own) for own in pull.missing]):
            most = self._means.slots[0].most_pages[pool]
            for first in range(0, len(keys), most):
                self._chunks.put((pull, pool, keys[first : first + most]))

    def close(self) -> None:
        self._closed = True
        self._orders.put(None)
        for _ in range(_LANES):
            self._chunks.put(None)

    def _keep_leases(self) -> None:
        """A call that fails is not repeated: the leases then end by their deadline."""
        connection, kept, interval_s = _Connection(self._address, self._means), set[str](), self._means.timeout_s
        while not self._closed:
            orders = []
            with suppress(Empty):
                orders.append(self._orders.get(timeout=interval_s if kept else None))
                while True:
                    orders.append(self._orders.get_nowait())
            changes = dict(filter(None, orders))
            released = [lease for lease, is_kept in changes.items() if not is_kept]
            kept = kept.union(changes).difference(released)
            try:
                if kept or released:
                    connection.open().call(Keep(list(kept), released))
                    interval_s = connection.welcome.lease_s / _RENEWALS_A_LEASE
            except (OSError, TransferError):
                connection.close()
        connection.close()

    def _pull_chunks(self) -> None:
        connection = _Connection(self._address, self._means)
        self._means.slots[0].enter_thread()
        while (chunk := self._chunks.get()) is not None:
            pull, pool, keys = chunk
            try:
                while keys and not pull.is_over:
                    link = connection.open()
                    most = connection.welcome.slot_pages[pool]
                    self._pull_part(link, connection.peer(), pull, pool, keys[:most])
                    keys = keys[most:]
            except Exception as error:  # Whatever it is, the request can still be computed here.
                pull.end(str(error) or "no buffer came free")
                connection.close()
        connection.close()

    def _pull_part(self, link: Link, peer: Any, pull: Pull, pool: int, keys: list[bytes]) -> None:
        slot = self._means.free.get(timeout=self._means.timeout_s)
        try:
            staged = link.call(Stage(pull.lease, pool, keys), Staged)
            if size := len(staged.keys) * slot.page_bytes[pool]:
                self._await_read(self._means.agent.read(peer, staged.place, slot.place, size))
            link.call(Unstage())
            self.moved_at = time.monotonic()
            with pull.lock:
                if size and not pull.is_over:
                    slot.unpack(pool, [pull.missing[pool][key] for key in staged.keys], pull.free)
                    for key in staged.keys:
                        del pull.missing[pool][key]
                    pull.pages, pull.bytes = pull.pages + len(staged.keys), pull.bytes + size
        finally:
            self._means.free.put(slot)
        if len(staged.keys) < len(keys):
            pull.end("it does not hold them: the lease has ended, or was for another prompt")
        elif not any(pull.missing):
            pull.end()

    def _await_read(self, handle: Any) -> None:
        """UCX cannot cancel a read. So a stalled one keeps its slot, where late bytes do no harm, until it ends."""
        stalled_at = time.monotonic() + self._means.timeout_s
        while not self._means.agent.has_ended(handle):
            time.sleep(POLL_S if time.monotonic() < stalled_at else _STALLED_POLL_S)
