"""The NIXL connector: it lends pages on a prefill server, and pulls them on a decode server."""

import ipaddress
import logging
import os
import socket
import threading
import time
import uuid
from collections import Counter
from pathlib import Path
from queue import SimpleQueue

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.core.kv_transfer import HOST_VARIABLE, PORT_VARIABLE, Address, KVTransferConfig, Lease, TransferInfo
from everyflop.kv_cache.connectors.connector import KVConnector, Pages
from everyflop.kv_cache.connectors.identity import named_facts
from everyflop.kv_cache.connectors.pools import pools_of
from everyflop.kv_cache.connectors.transfer.agent import Agent
from everyflop.kv_cache.connectors.transfer.consumer import Consumer, Means, Pull
from everyflop.kv_cache.connectors.transfer.key import transfer_key
from everyflop.kv_cache.connectors.transfer.leases import Leases
from everyflop.kv_cache.connectors.transfer.producer import Producer, listen
from everyflop.kv_cache.connectors.transfer.slots import SLOTS, Slot, mark_stream
from everyflop.kv_cache.connectors.transfer.wire import VERSION
from everyflop.runner.paged_model import PagedModel

_FORGET_PRODUCER_S = 600
_WARNING_INTERVAL_S = 10

log = logging.getLogger(__name__)


class NixlConnector:
    """A `PeerConnector`. What does not concern another server goes to `store`, the offload tiers, if any."""

    def __init__(
        self,
        config: EngineConfig,
        settings: KVTransferConfig,
        models: list[tuple[Path, PagedModel]],
        store: KVConnector | None,
    ) -> None:
        self.store, self._device = store, models[0][1].device
        extra, address, key = settings.kv_connector_extra_config, _side_channel_address(), transfer_key()
        listener = listen(address) if settings.produces else None
        pools = pools_of([model for _, model in models])
        # A server with both roles has a set for each, or two such servers could wait for each other.
        outgoing, incoming = (
            [Slot(pools, int(settings.kv_buffer_size), settings.kv_buffer_device == "cpu") for _ in range(SLOTS * used)]
            for used in (settings.produces, settings.consumes)
        )
        for slot in outgoing + incoming:
            slot.warm_up()
        self._is_local = ipaddress.ip_address(address[0]).is_loopback
        agent = Agent(extra.backends, outgoing + incoming, self._is_local)
        self.info = TransferInfo(
            settings.engine_id or str(uuid.uuid4()),
            named_facts(config, models) | {"transfer protocol": str(VERSION)},
            listener.getsockname()[:2] if listener else None,
        )
        self._leases = Leases(extra.kv_lease_duration)
        self._producer = listener and Producer(listener, key, agent, outgoing, self._leases, extra.kv_transfer_timeout)
        self._means = Means(key, agent, incoming, SimpleQueue(), extra.kv_transfer_timeout)
        for slot in incoming:
            self._means.free.put(slot)
        self._consumers: dict[Address, Consumer] = {}
        # The leases of the requests that wait, and how many of those requests each has.
        self._expected: dict[int, Lease] = {}
        self._users: Counter[Lease] = Counter()
        self._pulls: dict[int, tuple[Address, Pull]] = {}
        self._failed: dict[int, str] = {}
        self.refused = self._failed if settings.kv_load_failure_policy == "fail" else {}
        self._news = threading.Event()
        self._totals: Counter[str] = Counter()
        self._warned_at = -float("inf")

    def expect(self, load_id: int, lease: Lease) -> None:
        self._expected[load_id] = lease
        self._users[lease] += 1
        if lease.producer is not None and self._users[lease] == 1:
            self._consumer(lease.producer).keep(lease.id, True)

    def offers(self, load_id: int) -> bool:
        lease = self._expected.get(load_id)
        return lease is not None and lease.producer is not None and load_id not in self._failed

    def forget(self, load_id: int) -> None:
        self._failed.pop(load_id, None)
        if (lease := self._expected.pop(load_id, None)) is not None:
            self._users[lease] -= 1
            if not self._users[lease]:
                del self._users[lease]
                if lease.producer is not None:
                    self._consumer(lease.producer).keep(lease.id, False)

    def pause(self, seconds: float) -> None:
        if self._news.wait(seconds):
            self._news.clear()

    @property
    def is_lending(self) -> bool:
        return len(self._leases) > 0

    def lend(self, lease: str, pages: Pages) -> Pages:
        return self._leases.add(lease, pages)

    def seal(self) -> None:
        if self._leases.unsealed:
            self._leases.seal(mark_stream(self._device))

    def lent(self) -> list[Pages]:
        return self._leases.pages()

    def take_back(self, stuck: bool = False, everything: bool = False) -> list[Pages]:
        if stuck or everything:
            names = self._leases.names()
            if everything or all(Lease(name) in self._users for name in names):
                self._leases.release(names)
        return self._leases.collect()

    def holds(self, pool: int, key: bytes) -> bool:
        return self.store is not None and self.store.holds(pool, key)

    def begin_load(self, load_id: int, pages: Pages, evicted: Pages) -> None:
        if not self.offers(load_id):
            assert self.store is not None
            return self.store.begin_load(load_id, pages, evicted)
        self.save(evicted)
        self.settle([list(own.values()) for own in pages])
        lease = self._expected[load_id]
        assert lease.producer is not None
        pull = Pull(lease.id, [dict(own) for own in pages], mark_stream(self._device), self._news.set)
        self._pulls[load_id] = lease.producer, pull
        self._consumer(lease.producer).pull(pull)

    def poll_loads(self) -> dict[int, list[list[bytes]]]:
        over, timeout_s = self.store.poll_loads() if self.store else {}, self._means.timeout_s
        for load_id, (address, pull) in self._pulls.items():
            if time.monotonic() - max(pull.began_at, self._consumers[address].moved_at) > timeout_s:
                pull.end(f"nothing arrived for {timeout_s:g} s")
            if pull.is_over:
                over[load_id] = [list(own) for own in pull.missing]
        return over

    def end_load(self, load_id: int) -> None:
        if load_id not in self._pulls:
            assert self.store is not None
            return self.store.end_load(load_id)
        address, pull = self._pulls.pop(load_id)
        pull.end()
        micros = round(1e6 * (pull.ended_at - pull.began_at))
        self._totals.update(transfer_pages=pull.pages, transfer_bytes=pull.bytes, transfer_microseconds=micros)
        if pull.failure is not None and any(pull.missing):
            self._fail(load_id, address, pull.failure)

    def wants(self, pool: int, key: bytes) -> bool:
        return self.store is not None and self.store.wants(pool, key)

    def most_ahead(self, pool: int) -> int:
        return self.store.most_ahead(pool) if self.store else 0

    def save(self, pages: Pages) -> None:
        if self.store:
            self.store.save(pages)

    def settle(self, pages: list[list[int]]) -> None:
        if self.store:
            self.store.settle(pages)

    def clear(self, lasting: bool) -> None:
        for load_id in list(self._pulls):
            self.end_load(load_id)
        self.take_back(everything=True)
        if not lasting:
            # The requests are gone too.
            for load_id in list(self._expected):
                self.forget(load_id)
        if self.store:
            self.store.clear(lasting)

    def close(self, cached: Pages) -> None:
        if self._producer:
            self._producer.close()
        for consumer in self._consumers.values():
            consumer.close()
        if self.store:
            self.store.close(cached)

    def counts(self) -> dict[str, int]:
        own = {"transfer_leases": len(self._leases), "transfer_expired_leases": self._leases.expired}
        return (self.store.counts() if self.store else {}) | self._totals | own

    def _consumer(self, address: Address) -> Consumer:
        if address not in self._consumers:
            # Prefill servers come and go, each with an address of its own.
            in_use = {lease.producer for lease in self._users} | {address for address, _ in self._pulls.values()}
            for other in self._consumers.keys() - in_use:
                if time.monotonic() - self._consumers[other].used_at > _FORGET_PRODUCER_S:
                    self._consumers.pop(other).close()
            self._consumers[address] = Consumer(address, self._means)
        return self._consumers[address]

    def _fail(self, load_id: int, address: Address, cause: str) -> None:
        message = f"The prompt's pages did not come from the prefill server at {address[0]}:{address[1]}: {cause}."
        if self._is_local and not ipaddress.ip_address(address[0]).is_loopback:
            message += f" If that is another machine, set {HOST_VARIABLE} here too."
        self._failed[load_id] = message
        self._totals["transfer_failures"] += 1
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s %s", message, "The request fails." if self.refused else "They are computed here.")


def _side_channel_address() -> Address:
    host, port = os.environ.get(HOST_VARIABLE, "").strip() or "127.0.0.1", os.environ.get(PORT_VARIABLE, "").strip()
    if port and not (port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise InputError(f"{PORT_VARIABLE} must be a port number, not {port!r:.80}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{HOST_VARIABLE} is {host!r:.80}, which is no known host: {error}.") from error
    address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if ipaddress.ip_address(address).is_unspecified:
        raise InputError(f"{HOST_VARIABLE} must be an address at which other servers reach this one, not {host}.")
    return address, int(port or 5600)
