"""Entries of recurrent state: one for each running sequence, and snapshots in the rest.

A snapshot is the state at a page boundary, under that page's key. The kernel stores it as it passes, so it costs no
step. Rows of one step run side by side, so none may read an entry that another writes: a snapshot becomes findable
only in the next step, and one that is read stays held until then.
"""

import numpy as np

from everyflop.core.request_table import RequestTable, Sequence
from everyflop.core.step import (
    EMPTY_STATE_ROW,
    NO_STATE,
    STATE_COUNT,
    STATE_FIRST_TOKEN,
    STATE_SOURCE,
    STATE_STORES,
    Ints,
)
from everyflop.kv_cache.page_tables import PageTables, Prefix
from everyflop.kv_cache.pool import PagePool

# Where each of a row's three (END, DESTINATION) pairs starts.
_JUNCTION, _BOUNDARY, _LAST = range(STATE_STORES, STATE_STORES + 6, 2)


class RecurrentStates:
    def __init__(self, table: RequestTable, pages: PageTables, entries: int) -> None:
        self.pool = PagePool(entries)
        self._table, self._pages = table, pages
        requests = len(table.lengths)
        self._own = np.full(requests, NO_STATE, np.int32)
        # The position where a request's prompt leaves an earlier one's. Others are likely to leave there too.
        self._junctions = np.zeros(requests, np.int32)
        # Each request's row for its next step, as far as it is known.
        self._rows = np.tile(np.array(EMPTY_STATE_ROW, np.int32), (requests, 1))
        # The snapshots that the last step planned writes, and all those that it writes or reads.
        self._written: dict[bytes, int] = {}
        self._in_use: list[int] = []

    def settle(self) -> None:
        """Call it before each step is planned."""
        if self._in_use:
            self.pool.publish(list(self._written.values()), list(self._written))
            self.pool.release(self._in_use[::-1])
            self._written, self._in_use = {}, []

    def find_prefix(self, keys: list[bytes], worth_a_wait: int) -> Prefix | None:
        """None if no entry is free, or if a snapshot that this step writes would save `worth_a_wait` tokens more."""
        junction = coming = 0
        for end in self._pages.cached_ends(keys):
            junction = junction or end
            if end == 0 or keys[end - 1] in self.pool:
                break
            if not coming and keys[end - 1] in self._written:
                coming = end
        snapshot = self.pool.find(keys[end - 1 : end]) if end else []
        if self.pool.available <= self.pool.count_unheld(snapshot):
            return None
        if coming and (coming - end) * self._pages.page_size >= worth_a_wait:
            return None
        return self._pages.prefix_at(keys, end)._replace(snapshot=snapshot[0] if end else NO_STATE, junction=junction)

    def attach(self, sequence: Sequence, prefix: Prefix, count: int) -> None:
        request_index, page_size = sequence.request_index, self._pages.page_size
        if prefix.snapshot != NO_STATE:
            self.pool.share([prefix.snapshot])
            self._in_use.append(prefix.snapshot)
        (self._own[request_index],) = self.pool.allocate(1)
        self._rows[request_index, STATE_SOURCE] = prefix.snapshot
        self._junctions[request_index] = prefix.junction * page_size
        self._plan_snapshots(sequence, prefix.end * page_size, prefix.end * page_size + count)

    def detach(self, request_index: int) -> None:
        self.pool.release([self._own.item(request_index)])

    def plan_snapshots(self, request_indices: Ints, counts: Ints) -> None:
        """For sequences about to compute `counts` tokens. The host must know all tokens before a snapshot."""
        table, page_size = self._table, self._pages.page_size
        firsts = table.computed[request_indices]
        ends = np.minimum(firsts + counts, table.lengths[request_indices] + (table.pending[request_indices] > 0))
        for index in ((ends - 1) // page_size * page_size >= firsts).nonzero()[0].tolist():
            self._plan_snapshots(table.sequences[request_indices.item(index)], firsts.item(index), ends.item(index))

    def take_rows(self, request_indices: Ints, counts: Ints, known_counts: Ints) -> Ints:
        """A sequence's own entry gets the state after `known_counts` of its tokens."""
        rows, own = self._rows[request_indices], self._own[request_indices]
        rows[:, STATE_FIRST_TOKEN], rows[:, STATE_COUNT] = counts.cumsum() - counts, counts
        rows[:, _BOUNDARY] = np.maximum(rows[:, _BOUNDARY], rows[:, _JUNCTION])
        rows[:, _LAST], rows[:, _LAST + 1] = known_counts, own
        self._rows[request_indices] = EMPTY_STATE_ROW
        self._rows[request_indices, STATE_SOURCE] = own
        return rows

    def snapshot_of(self, key: bytes) -> dict[bytes, int]:
        """Its entry, if it has one or the step just planned writes one."""
        found = [self._written[key]] if key in self._written else self.pool.find([key])
        return dict(zip([key], found, strict=False))

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        self._written.clear()

    def audit(self, running: Ints, restoring: list[int]) -> None:
        self.pool.audit(self._own[running].tolist() + self._in_use + restoring)

    def _plan_snapshots(self, sequence: Sequence, first: int, end: int) -> None:
        """The boundary lies before the chunk's last token: a repeat of the prompt must compute that one for logits."""
        if not self._pages.prefix_caching:
            return
        request_index, page_size = sequence.request_index, self._pages.page_size
        for pair, position in (
            (_JUNCTION, self._junctions.item(request_index)),
            (_BOUNDARY, (end - 1) // page_size * page_size),
        ):
            if max(first, 1) <= position < end:
                (key,) = self._pages.keys(sequence, position // page_size - 1, position // page_size)
                rolling = pair == _BOUNDARY and position >= self._table.prompt_lengths.item(request_index)
                if key not in self.pool and key not in self._written and self._make_room(sequence, key, rolling):
                    (entry,) = self.pool.allocate(1)
                    self._written[key] = entry
                    self._in_use.append(entry)
                    self._rows[request_index, pair : pair + 2] = position - first, entry

    def _make_room(self, sequence: Sequence, key: bytes, rolling: bool) -> bool:
        """An answer evicts one snapshot at most, however long it is. From then on it reuses that entry."""
        if not rolling:
            return self.pool.available > 0
        previous, sequence.rolling_key = sequence.rolling_key, key
        if previous is None:
            return self.pool.available > 0
        self.pool.discard(previous)
        return self.pool.free_count > 0
