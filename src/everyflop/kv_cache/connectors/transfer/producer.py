"""A prefill server's end of the side channel. Its threads hand out leased pages while the engine steps."""

import socket
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from everyflop.core.errors import InputError
from everyflop.core.kv_transfer import Address
from everyflop.kv_cache.connectors.transfer.agent import POLL_S, Agent
from everyflop.kv_cache.connectors.transfer.leases import Leases
from everyflop.kv_cache.connectors.transfer.slots import Slot
from everyflop.kv_cache.connectors.transfer.wire import Call, Keep, Link, Stage, Staged, TransferError, Unstage, Welcome

_TICK_S = 0.1


def listen(address: Address) -> socket.socket:
    try:
        return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"The side channel cannot listen on {address[0]}:{address[1]}: {error.strerror}. Each prefill server on "
            "a machine needs its own VLLM_NIXL_SIDE_CHANNEL_PORT; 0 takes a free one."
        ) from error


class Producer:
    def __init__(
        self, listener: socket.socket, key: bytes, agent: Agent, slots: list[Slot], leases: Leases, timeout_s: float
    ) -> None:
        self._listener, self._key, self._agent, self._leases, self._timeout_s = listener, key, agent, leases, timeout_s
        self._slots = slots
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for slot in slots:
            self._free.put(slot)
        self._connections: set[socket.socket] = set()
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        for connection in (self._listener, *self._connections.copy()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        self._slots[0].enter_thread()
        self._listener.settimeout(_TICK_S)
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            except TimeoutError:
                # A read that stalled holds a slot of the consumer's until this side helps it to its end.
                with suppress(TransferError):
                    self._agent.progress()
            except (OSError, RuntimeError):  # Closed, or out of files or threads for now.
                time.sleep(_TICK_S)

    def _serve(self, connection: socket.socket) -> None:
        """Any fault ends the connection. The consumer reports it, since it is the consumer's request that suffers."""
        self._connections.add(connection)
        with connection, suppress(OSError, TransferError, Empty):
            connection.settimeout(self._timeout_s)
            link = Link(connection)
            link.greet(self._key)
            self._slots[0].enter_thread()
            link.send(Welcome(self._agent.metadata, self._slots[0].most_pages, self._leases.duration_s))
            while link.has_news(wait=True):
                match link.receive(Call):
                    case Keep(renewed, released):
                        self._leases.renew(renewed)
                        self._leases.release(released)
                    case Stage() as stage:
                        slot = self._free.get(timeout=self._timeout_s)
                        try:
                            link.send(Staged(self._pack(slot, stage), slot.place))
                            self._serve_read(link)
                        finally:
                            self._free.put(slot)
                link.send(None)
        self._connections.discard(connection)

    def _pack(self, slot: Slot, stage: Stage) -> list[bytes]:
        if not 0 <= stage.pool < len(slot.most_pages):
            raise TransferError("no such pool")
        held, pages = self._leases.find(stage.lease, stage.pool, stage.keys[: slot.most_pages[stage.pool]])
        if held is None or not pages:
            return []
        slot.pack(stage.pool, list(pages.values()), held.written)
        # If the lease ended meanwhile, a step may have written to its pages.
        return list(pages) if self._leases.is_live(stage.lease, held) else []

    def _serve_read(self, link: Link) -> None:
        deadline = time.monotonic() + self._timeout_s
        while not link.has_news():
            if time.monotonic() > deadline:
                raise TransferError("the consumer has stalled")
            # Over TCP, and while two agents first meet, a read needs this side's help.
            self._agent.progress()
            time.sleep(POLL_S)
        link.receive(Unstage)
