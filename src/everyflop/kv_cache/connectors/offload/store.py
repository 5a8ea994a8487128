"""All that one device has offloaded, and its restores under way. It knows keys and page numbers, but no requests."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

import torch
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.hardware.device import memory_bytes
from everyflop.kv_cache.connectors.connector import Pages
from everyflop.kv_cache.connectors.identity import identity_of
from everyflop.kv_cache.connectors.offload.disk import HEADER_BYTES, DiskTier
from everyflop.kv_cache.connectors.offload.mover import Mover
from everyflop.kv_cache.connectors.offload.tiers import Tiers
from everyflop.kv_cache.connectors.pools import page_bytes, pools_of
from everyflop.models.placement import GIB
from everyflop.runner.paged_model import PagedModel

# A restore from disk gets this long, and the time that its bytes take at this rate. Then the disk gets a rest.
READ_GRACE_S, SLOWEST_BYTES_PER_S, REST_S = 2.0, 250e6, 30.0
_DISK_PER_HOST_BYTE = 4
_SUFFIXES = b"", b"state"

log = logging.getLogger(__name__)


@dataclass
class _Restore:
    pages: Pages
    # Those whose copy to the device has not been queued.
    pending: Pages
    lost: list[list[bytes]]
    # How much longer the disk may take. Time between polls counts only if the disk was not done by then.
    patience_s: float
    polled_at: float = field(default_factory=time.monotonic)
    fetched: set[tuple[int, bytes]] = field(default_factory=set)


class Store:
    def __init__(
        self,
        config: EngineConfig,
        models: list[tuple[Path, PagedModel]],
        rank: int = 0,
        is_sound: Callable[[], bool] = lambda: True,
    ) -> None:
        """`models` holds the model and any draft model, whose pages go by the same numbers.

        Nothing is written to the disk once `is_sound` is false.
        """
        pools = pools_of([model for _, model in models])
        host_bytes = int(config.kv_offload_gb * GIB)
        self._shares = _shares(pools, host_bytes)
        movers = _pin(pools, [int(share * host_bytes) for share in self._shares])
        self.disk = None
        if config.kv_offload_dir is not None:
            disk_gb = config.kv_offload_disk_gb
            limit = int(GIB * (_DISK_PER_HOST_BYTE * config.kv_offload_gb if disk_gb is None else disk_gb))
            if limit < (least := HEADER_BYTES + max(mover.page_bytes for mover in movers)):
                raise InputError(f"--kv-offload-disk-gb must be at least {least / GIB:.3g}, which is one page.")
            self.disk = DiskTier(Path(config.kv_offload_dir).expanduser(), limit, identity_of(config, models, rank))
        self.tiers = [
            Tiers(mover, self.disk, suffix, is_sound) for mover, suffix in zip(movers, _SUFFIXES, strict=False)
        ]
        self.from_host = self.from_disk = 0
        self._restores: dict[int, _Restore] = {}
        self._disk_rests_until, self._flush_s = 0.0, config.flush_s

    def holds(self, pool: int, key: bytes) -> bool:
        tiers = self.tiers[pool]
        return key in tiers.slot_of or (tiers.on_disk(key) and time.monotonic() >= self._disk_rests_until)

    def wants(self, pool: int, key: bytes) -> bool:
        return key not in self.tiers[pool].slot_of

    def most_ahead(self, pool: int) -> int:
        return self.tiers[pool].mover.slots // 2

    def counts(self) -> dict[str, int]:
        disk = self.disk
        return {
            "offload_host_bytes": sum(len(tiers.slot_of) * tiers.mover.page_bytes for tiers in self.tiers),
            "offload_disk_bytes": disk.used_bytes if disk else 0,
            "offload_host_saves": sum(tiers.saved for tiers in self.tiers),
            "offload_disk_saves": sum(tiers.written for tiers in self.tiers),
            "offload_host_restores": self.from_host,
            "offload_disk_restores": self.from_disk,
            "offload_disk_skips": sum(tiers.dropped for tiers in self.tiers),
            "offload_disk_errors": disk.errors if disk else 0,
        }

    def save(self, pages: Pages) -> None:
        self._save(pages)

    def settle(self, pages: list[list[int]]) -> None:
        """Call it before a step writes to pages that may have been saved."""
        for tiers, own in zip(self.tiers, pages, strict=True):
            tiers.mover.settle(own)

    def begin_load(self, load_id: int, pages: Pages, evicted: Pages) -> None:
        """Start to fill `pages`, once what they hold has been saved."""
        size = sum(len(own) * tiers.mover.page_bytes for tiers, own in zip(self.tiers, pages, strict=True))
        patience_s = READ_GRACE_S + size / SLOWEST_BYTES_PER_S
        restore = _Restore(pages, [dict(own) for own in pages], [[] for _ in pages], patience_s)
        self._restores[load_id] = restore
        self._save(evicted)
        self._advance(restore)

    def poll_loads(self) -> dict[int, list[list[bytes]]]:
        """The restores that are over, each with the keys that did not come."""
        return {load_id: restore.lost for load_id, restore in self._restores.items() if self._advance(restore)}

    def end_load(self, load_id: int) -> None:
        """Over or not. Steps may then use its pages."""
        restore = self._restores.pop(load_id)
        for tiers, pages, pending in zip(self.tiers, restore.pages, restore.pending, strict=True):
            tiers.cancel_reads(pending)
            tiers.mover.settle(list(pages.values()))

    def clear(self, lasting: bool) -> None:
        """It may follow an interruption at any line, so it leaves no copy under way."""
        self._restores.clear()
        for tiers in self.tiers:
            tiers.clear_host()
            tiers.mover.synchronize()
        if lasting and self.disk:
            self.disk.clear()

    def close(self, cached: Pages) -> None:
        """Write out the host's pages, and as many of the last of `cached` as the disk has room and time for."""
        deadline, in_time = time.monotonic() + self._flush_s, True
        try:
            # Snapshots first: without one, a recurrent model has no use for its pages.
            for tiers, pages, share in reversed(list(zip(self.tiers, cached, self._shares, strict=True))):
                if self.disk:
                    room = int(share * self.disk.limit_bytes) // (HEADER_BYTES + tiers.mover.page_bytes)
                    in_time &= tiers.flush(dict(list(pages.items())[max(0, len(pages) - room) :]), deadline)
                tiers.mover.synchronize()
        finally:
            for tiers in self.tiers:
                tiers.close()
            if self.disk:
                self.disk.close()
        if not in_time:
            log.warning(f"The oldest cached pages were not on the disk after {self._flush_s:g} s, and are dropped.")

    def _save(self, pages: Pages) -> None:
        for pool, own in enumerate(pages):
            if own:
                self.tiers[pool].save(own, self._awaited(pool))

    def _awaited(self, pool: int) -> set[bytes]:
        return set().union(*(restore.pending[pool] for restore in self._restores.values()))

    def _advance(self, restore: _Restore) -> bool:
        """Pages stream from disk to host to device, so a prompt may be larger than the host's share. True when over."""
        reading = any(key in t.arriving for t, own in zip(self.tiers, restore.pending, strict=True) for key in own)
        moved = [self._advance_pool(restore, pool) for pool in range(len(self.tiers))]
        waited_s, restore.polled_at = time.monotonic() - restore.polled_at, time.monotonic()
        if reading or not any(moved):
            restore.patience_s -= waited_s
        if any(restore.pending):
            if restore.patience_s > 0:
                return False
            for pool, pending in enumerate(restore.pending):
                self._give_up(restore, pool, list(pending))
            self._disk_rests_until = time.monotonic() + REST_S
            if self.disk:
                self.disk.warn("slow", f"--kv-offload-dir is too slow to read from. It is not read for {REST_S:g} s.")
        return all(t.mover.is_nearly_done(list(own.values())) for t, own in zip(self.tiers, restore.pages, strict=True))

    def _advance_pool(self, restore: _Restore, pool: int) -> bool:
        tiers, pending = self.tiers[pool], restore.pending[pool]
        ready, unread = {}, []
        for key, page in list(pending.items()):
            # A read that ends is listed on the host before it leaves `arriving`, so the tests come in this order.
            if key in tiers.arriving:
                continue
            if key in tiers.slot_of:
                ready[key] = page
            elif tiers.on_disk(key):
                unread.append(key)
            else:
                # A prefix ends at its first missing page.
                self._give_up(restore, pool, list(dropwhile(key.__ne__, pending)))
                break
        if ready:
            tiers.load(ready)
            from_disk = sum((pool, key) in restore.fetched for key in ready)
            self.from_disk += from_disk
            self.from_host += len(ready) - from_disk
            for key in ready:
                del pending[key]
        if unread:
            tiers.fetch(unread, self._awaited(pool))
            restore.fetched.update((pool, key) for key in unread)
        return bool(ready)

    def _give_up(self, restore: _Restore, pool: int, keys: list[bytes]) -> None:
        self.tiers[pool].cancel_reads(keys)
        restore.lost[pool] += keys
        for key in keys:
            del restore.pending[pool][key]


def _shares(pools: list[list[Tensor]], host_bytes: int) -> list[float]:
    """Each pool gets room for two of its pages, and of the rest the share that it has on the device."""
    floors = [2 * page_bytes(pool) for pool in pools]
    if host_bytes < sum(floors):
        raise InputError(f"--kv-offload-gb must be at least {1.01 * sum(floors) / GIB:.3g} for this model's pages.")
    sizes = [sum(tensor.nbytes for tensor in pool) for pool in pools]
    spare = host_bytes - sum(floors)
    return [(floor + spare * size / sum(sizes)) / host_bytes for floor, size in zip(floors, sizes, strict=True)]


def _pin(pools: list[list[Tensor]], sizes: list[int]) -> list[Mover]:
    free = memory_bytes(torch.device("cpu"))[0]
    refusal = f"--kv-offload-gb asks for {sum(sizes) / GIB:,.1f} GiB of host memory"
    if sum(sizes) > free:
        raise InputError(f"{refusal}, and {free / GIB:,.1f} GiB is free.")
    try:
        movers = [Mover(pool, size) for pool, size in zip(pools, sizes, strict=True)]
    except RuntimeError as error:
        raise InputError(f"{refusal}, which cannot be pinned ({str(error).splitlines()[0]}). Lower it.") from error
    for mover in movers:
        mover.warm_up()
    return movers
