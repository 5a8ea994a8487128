"""Gives pages to sequences, from the prefix cache where it can, and records how the page table changes."""

import numpy as np

from everyflop.core.step import Ints
from everyflop.scheduler.pages import PagePool, chain_hash
from everyflop.scheduler.table import NO_SLOT, Sequence, SlotTable


class PagedMemory:
    def __init__(self, table: SlotTable, pages: int, page_size: int, prefix_caching: bool) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self._table = table
        self._prefix_caching = prefix_caching
        self._changed: list[np.ndarray] = []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def shortfall(self, slots: Ints, counts: Ints) -> Ints:
        """The pages that each slot lacks for `counts` more tokens."""
        table = self._table
        return np.maximum(-(-(table.computed[slots] + counts) // self.page_size) - table.page_counts[slots], 0)

    def grow(self, slots: Ints, extra: Ints) -> None:
        table = self._table
        while len(slots := slots[extra > 0]):
            indices = slots * table.pages.shape[1] + table.page_counts[slots]
            table.pages.reshape(-1)[indices] = self.pool.allocate(len(slots))
            table.page_counts[slots] += 1
            self._changed.append(indices)
            extra = extra[extra > 0] - 1

    def find_prefix(self, sequence: Sequence, length: int, rotation_offset: int) -> list[int]:
        """Cached pages for the sequence's start. The last token is always computed, since it gives the logits."""
        salt = repr((rotation_offset, sequence.request.adapter, sequence.request.cache_salt)).encode(
            errors="surrogatepass"
        )
        if sequence.page_keys[:1] != [root := chain_hash(b"", salt)]:
            sequence.page_keys = [root]
        if not self._prefix_caching:
            return []
        return self.pool.find(self._keys(sequence, 0, (length - 1) // self.page_size))

    def attach(self, sequence: Sequence, found: list[int], length: int) -> None:
        """Take pages for all known tokens at once: a prompt that has started can always finish."""
        table, slot = self._table, sequence.slot
        self.pool.share(found)
        pages = found + self.pool.allocate(self.pages_for(length) - len(found))
        table.pages[slot, : len(pages)] = pages
        table.page_counts[slot] = len(pages)
        table.computed[slot] = len(found) * self.page_size
        sequence.published = len(found)
        self._changed.append(slot * table.pages.shape[1] + np.arange(len(pages)))

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Make the pages within the first `tokens` findable.

        They need only be planned, not yet computed: each layer writes all of a step's keys before any is read.
        """
        first, end = sequence.published, tokens // self.page_size
        if self._prefix_caching and end > first:
            self.pool.publish(self._table.pages[sequence.slot, first:end].tolist(), self._keys(sequence, first, end))
            sequence.published = end

    def detach(self, sequence: Sequence) -> None:
        """Safe with a step in flight: the device runs steps in order, so it writes before the next owner does."""
        table, slot = self._table, sequence.slot
        self.publish(sequence, int(min(table.computed[slot], table.lengths[slot])))
        self.pool.release(table.held_pages(slot))
        table.page_counts[slot] = table.computed[slot] = 0

    def take_updates(self) -> Ints:
        if not self._changed:
            return np.empty((2, 0), np.int32)
        indices = np.concatenate(self._changed)
        self._changed.clear()
        return np.stack([indices, self._table.pages.reshape(-1)[indices]], dtype=np.int32)

    def _keys(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        keys, size = sequence.page_keys, self.page_size
        if len(keys) <= end:
            waiting = sequence.slot == NO_SLOT
            tokens = sequence.request.prompt_token_ids if waiting else self._table.tokens[sequence.slot]
            for page in np.asarray(tokens[(len(keys) - 1) * size : end * size], np.int32).reshape(-1, size):
                keys.append(chain_hash(keys[-1], page.tobytes()))
        return keys[first + 1 : end + 1]
