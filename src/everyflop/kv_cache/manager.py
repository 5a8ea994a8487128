"""All that a sequence keeps on the device, behind one face: its pages, its recurrent state, and their transfers."""

import secrets
from dataclasses import replace

import numpy as np

from everyflop.core.limits import Limits
from everyflop.core.request import Request
from everyflop.core.request_table import RequestTable, Sequence
from everyflop.core.step import Ints
from everyflop.kv_cache.connectors.connector import KVConnector, PeerConnector
from everyflop.kv_cache.lending import Lender
from everyflop.kv_cache.page_tables import PageTables, Prefix
from everyflop.kv_cache.recurrent import RecurrentStates
from everyflop.kv_cache.transfers import Transfers


class KVCacheManager:
    def __init__(self, table: RequestTable, limits: Limits, connector: KVConnector | None) -> None:
        self._table, self._limits = table, limits
        self.pages = PageTables(table, limits.groups, limits.pages, limits.page_size, limits.prefix_caching)
        self.pool = self.pages.pool
        self.states = RecurrentStates(table, self.pages, limits.states) if limits.states else None
        pools = [self.pool, self.states.pool] if self.states else [self.pool]
        self._transfers = Transfers(connector, self.pages, pools, limits.step_tokens) if connector else None
        self.lender = (
            Lender(connector, table, self.pages, self.states) if isinstance(connector, PeerConnector) else None
        )
        # The waiting requests that must fail for want of another engine's pages, and why.
        self.refused = self.lender.connector.refused if self.lender else {}

    @property
    def transfers_hold_pages(self) -> bool:
        return bool(self._transfers and (self._transfers.is_restoring or (self.lender and self.lender.holds_pages)))

    def receive(self, request: Request) -> Request:
        """A request begins to wait. Returns it as its pages will be keyed."""
        if self.lender and request.lease:
            self.lender.connector.expect(request.id, request.lease)
        if self._limits.private_prefixes:
            return replace(request, cache_salt=request.lease.id if request.lease else secrets.token_hex())
        return request

    def begin_step(self, running: Ints) -> None:
        if self.states:
            self.states.settle()
        if self._limits.groups.windowed:
            self.pages.slide_windows(running)

    def plan_running(self, request_indices: Ints, counts: Ints) -> None:
        """The running sequences have their pages for `counts` more tokens. Admissions come next."""
        if self.states:
            self.states.plan_snapshots(request_indices, counts)
        if self._transfers:
            self._transfers.collect()

    def mark_computed(self, request_indices: Ints, firsts: Ints, counts: Ints, known_ends: Ints) -> Ints | None:
        """Count a planned step's tokens as computed. Returns its rows for recurrent layers."""
        table, ends = self._table, firsts + counts
        lengths = table.lengths[request_indices]
        for place in (firsts + 1 < lengths).nonzero()[0].tolist():
            self.pages.publish(table.sequences[request_indices.item(place)], min(ends.item(place), lengths.item(place)))
        if self.states is None:
            table.computed[request_indices] = ends
            return None
        # State cannot be rolled back, so it stops short of the drafts. Those accepted are computed again.
        table.computed[request_indices] = ends = np.minimum(ends, known_ends)
        return self.states.take_rows(request_indices, counts, ends - firsts)

    def end_step(self, idle: bool) -> None:
        """Between a plan and its launch."""
        if self._transfers:
            if self.lender:
                self.lender.before_step(stuck=idle and not self._transfers.is_restoring)
            self._transfers.before_step(idle)

    def roll_back(self, request_indices: Ints, rejected: Ints) -> None:
        """Each sequence's length is `rejected` short of what was planned for. A preempted one has nothing computed."""
        table = self._table
        computed = table.computed[request_indices]
        if self.states:
            table.computed[request_indices] = np.minimum(computed, table.lengths[request_indices])
        else:
            table.computed[request_indices] = np.maximum(computed - rejected, 0)

    def find_prefix(self, keys: list[bytes]) -> Prefix | None:
        """Where a sequence can start. None if it should wait a step for recurrent state."""
        if self.states:
            if self.lender and self.lender.lacks_states:
                return None
            return self.states.find_prefix(keys, worth_a_wait=self._limits.step_tokens // 8)
        return self.pages.find_prefix(keys)

    def pages_owed(self, request_id: int) -> int | None:
        """None unless the request waits for a connector. Then, how many more pages it will need."""
        return self._transfers.pages_owed(request_id) if self._transfers else None

    def restore(self, sequence: Sequence, keys: list[bytes], prefix: Prefix, pages_needed: int) -> bool:
        """True if the sequence should wait, because a connector is bringing a longer prefix."""
        return self._transfers is not None and self._transfers.restore(sequence, keys, prefix.end, pages_needed)

    def stop_waiting(self, request_id: int) -> None:
        if self._transfers:
            self._transfers.forget(request_id)

    def attach(self, sequence: Sequence, prefix: Prefix, length: int, count: int) -> None:
        self.pages.attach(sequence, prefix, length, count)
        if self.states:
            self.states.attach(sequence, prefix, count)
        if self.lender:
            self.lender.watch(sequence)

    def detach(self, sequence: Sequence) -> None:
        if self.lender:
            self.lender.unwatch(sequence)
        self.pages.detach(sequence)
        if self.states:
            self.states.detach(sequence.request_index)

    def forget_prefixes(self) -> None:
        """The connector's too."""
        if self.lender:
            self.lender.take_back(everything=True)
        if self._transfers:
            self._transfers.clear()
        self.pages.forget_prefixes()
        if self.states:
            self.states.forget_prefixes()

    def close(self) -> None:
        if self.lender:
            self.lender.take_back(everything=True)
            self.lender = None
        if self._transfers:
            if self.states:
                self.states.settle()
            transfers, self._transfers = self._transfers, None
            transfers.close()

    def audit(self, running: Ints) -> None:
        held = [page for request_index in self._table.sequences for page in self.pages.held_pages(request_index)]
        self.pool.audit(held + self._held_by_transfers(0))
        if self.states:
            self.states.audit(running, self._held_by_transfers(1))

    def _held_by_transfers(self, pool: int) -> list[int]:
        return [page for holder in (self._transfers, self.lender) if holder for page in holder.held_pages(pool)]
