"""Decides which pages leave the device and which come back. A connector moves them."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from everyflop.core.request_table import Sequence
from everyflop.kv_cache.connectors.connector import KVConnector, Pages, PeerConnector
from everyflop.kv_cache.page_tables import PageTables
from everyflop.kv_cache.pool import PagePool

# Under memory pressure restored pages can be evicted again before their sequence starts. It then stops trying.
_MOST_ATTEMPTS = 2
_SNAPSHOTS_AHEAD = 8
_IDLE_PAUSE_S = 0.0002
_PEER_PAUSE_S = 0.001


@dataclass
class _Restore:
    """It holds the pages that it fills, and those of the same prefix that were on the device already."""

    sequence: Sequence
    filling: Pages
    held: list[list[int]]
    pages_owed: int


class Transfers:
    """A restore only refills the device's prefix cache. Its sequence is then admitted like any other, with a hit.

    `pools` are attention's pages, then any entries of recurrent state.
    """

    def __init__(self, connector: KVConnector, pages: PageTables, pools: list[PagePool], step_tokens: int) -> None:
        self._connector, self._pages, self._pools = connector, pages, pools
        self._peers = connector if isinstance(connector, PeerConnector) else None
        for pool in pools:
            pool.reused = []
        # What two full steps can evict is copied out early, so that no step waits for its pages to be saved.
        ahead = 2 * pages.groups.count * pages.pages_for(step_tokens), _SNAPSHOTS_AHEAD
        self._ahead = [min(ahead[pool], connector.most_ahead(pool)) for pool in range(len(pools))]
        self._restores: dict[int, _Restore] = {}
        # Requests that wait for pages which another request's restore brings, and that request.
        self._sharers: dict[int, int] = {}
        self._attempts: Counter[int] = Counter()

    @property
    def is_restoring(self) -> bool:
        return bool(self._restores)

    def pages_owed(self, request_id: int) -> int | None:
        """None unless the request waits for a restore. Then, how many more pages it will need."""
        if request_id in self._restores:
            return self._restores[request_id].pages_owed
        if self._peers and request_id in self._peers.refused:
            return 0
        return 0 if self._sharers.get(request_id) in self._restores else None

    def restore(self, sequence: Sequence, keys: list[bytes], cached_end: int, pages_needed: int) -> bool:
        """For a sequence that could start now. True if it should wait for a longer prefix."""
        request_id = sequence.request.id
        wanted = self._wanted(request_id, keys, cached_end) if self._attempts[request_id] < _MOST_ATTEMPTS else None
        if wanted is None:
            return False
        for other_id, other in self._restores.items():
            if any(not filling.keys().isdisjoint(own) for filling, own in zip(other.filling, wanted, strict=True)):
                self._sharers[request_id] = other_id
                return True
        taken = 0
        for pool, own in zip(self._pools[::-1], wanted[::-1], strict=True):
            found = pool.find(key for key in own if key in pool)
            if (taken := len(own) - len(found) + pool.count_unheld(found)) > pool.available:
                return False
        restore = _Restore(sequence, [], [], max(0, pages_needed - taken))
        evicted = []
        for pool, own in zip(self._pools, wanted, strict=True):
            present = {key: pool.find([key])[0] for key in own if key in pool}
            pool.share(list(present.values()))
            missing, earlier = [key for key in own if key not in present], len(pool.reused or ())
            restore.filling.append(dict(zip(missing, pool.allocate(len(missing)), strict=True)))
            restore.held.append([present.get(key, restore.filling[-1].get(key, -1)) for key in own])
            evicted.append(_keyed(pool.take_reused(earlier)))
        self._restores[request_id] = restore
        self._attempts[request_id] += 1
        self._connector.begin_load(request_id, restore.filling, evicted)
        return True

    def collect(self) -> None:
        if self._restores:
            for request_id, lost in self._connector.poll_loads().items():
                restore = self._restores[request_id]
                arrived = [_without(own, set(keys)) for own, keys in zip(restore.filling, lost, strict=True)]
                self._pages.adopt(restore.sequence, arrived[0])
                for pool, snapshots in zip(self._pools[1:], arrived[1:], strict=True):
                    pool.publish(list(snapshots.values()), list(snapshots))
                self._end(request_id)

    def forget(self, request_id: int) -> None:
        self._sharers.pop(request_id, None)
        self._attempts.pop(request_id, None)
        if request_id in self._restores:
            self._end(request_id)
        if self._peers:
            self._peers.forget(request_id)

    def held_pages(self, pool: int) -> list[int]:
        return [page for restore in self._restores.values() for page in restore.held[pool]]

    def before_step(self, idle: bool) -> None:
        """Between a plan and its launch: save what the step will overwrite, and what the next ones are likely to."""
        reused = [pool.take_reused() for pool in self._pools]
        if any(reused):
            self._connector.save([_keyed(own) for own in reused])
            self._connector.settle([[page for page, _ in own] for own in reused])
        if idle and self._peers:
            self._peers.pause(_PEER_PAUSE_S)
        elif idle and self._restores:
            # Nothing is taking pages, so the restore gets the bus to itself.
            time.sleep(_IDLE_PAUSE_S)
        elif any(soon := [self._soon_evicted(pool) for pool in range(len(self._pools))]):
            self._connector.save(soon)

    def clear(self) -> None:
        for request_id in list(self._restores):
            self._end(request_id)
        self._connector.clear(lasting=True)

    def close(self) -> None:
        """Hand the device's cached pages to the connector, and stop."""
        for request_id in list(self._restores):
            self._end(request_id)
        for pool in self._pools:
            pool.reused = None
        self._connector.close([pool.oldest_cached(pool.size) for pool in self._pools])

    def _wanted(self, request_id: int, keys: list[bytes], cached_end: int) -> list[list[bytes]] | None:
        """For each pool, the keys of the longest prefix to be had. None if the device has as much."""
        has: list[Callable[[bytes], bool]] = [partial(self._is_anywhere, pool) for pool in range(len(self._pools))]
        if self._peers and self._peers.offers(request_id):
            has = [lambda key: True] * len(has)
        for end in self._pages.cached_ends(keys, has[0]):
            if end <= cached_end:
                break
            if all(has_snapshot(keys[end - 1]) for has_snapshot in has[1:]):
                wanted = [self._pages.keys_needed(keys, end), [keys[end - 1]]][: len(self._pools)]
                lacking = any(key not in pool for pool, own in zip(self._pools, wanted, strict=True) for key in own)
                return wanted if lacking else None
        return None

    def _is_anywhere(self, pool: int, key: bytes) -> bool:
        return key in self._pools[pool] or self._connector.holds(pool, key)

    def _soon_evicted(self, index: int) -> dict[bytes, int]:
        """Nothing until an unsaved page is halfway to eviction, so that copies go in batches."""
        pool, ahead, wants = self._pools[index], self._ahead[index], self._connector.wants
        if not any(wants(index, key) for key in pool.oldest_cached(-(-ahead // 2) - pool.free_count)):
            return {}
        return pool.oldest_cached(ahead - pool.free_count)

    def _end(self, request_id: int) -> None:
        self._connector.end_load(request_id)
        for pool, pages in zip(self._pools, self._restores.pop(request_id).held, strict=True):
            pool.release(pages)


def _keyed(reused: list[tuple[int, bytes | None]]) -> dict[bytes, int]:
    return {key: page for page, key in reused if key is not None}


def _without(pages: dict[bytes, int], keys: set[bytes]) -> dict[bytes, int]:
    return {key: page for key, page in pages.items() if key not in keys}
