"""Gives pages to sequences, from the prefix cache where it can, and records how the page tables change."""

import os
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple, Protocol

import numpy as np

from everyflop.core.groups import LayerGroups
from everyflop.core.images import images_begun
from everyflop.core.request import Request
from everyflop.core.request_table import NO_INDEX, RequestTable, Sequence
from everyflop.core.step import NO_STATE, Ints
from everyflop.kv_cache.pool import KEY_BYTES, PagePool, chain_hash

# A prompt often leaves an earlier one near its end: at another question, or where a chat template rewrites a turn.
PROMPT_TAIL_TOKENS = 512


class CacheListener(Protocol):
    """Hears which of the first group's pages can be found."""

    def stored(
        self, keys: list[bytes], parent_key: bytes | None, token_ids: list[int], request: Request, first: int
    ) -> None:
        """Consecutive pages from the position `first` on, none known before. A sequence's first has no parent."""

    def removed(self, keys: list[bytes]) -> None: ...

    def cleared(self) -> None: ...


class Prefix(NamedTuple):
    """A sequence's first `end` pages are cached. `pages` has, for each group, those that it still needs of them."""

    end: int
    pages: list[list[int]]
    # For recurrent layers: the entry with the state at `end`, and how many pages attention alone could have skipped.
    snapshot: int = NO_STATE
    junction: int = 0


def group_keys(keys: list[bytes], group: int) -> list[bytes]:
    suffix = bytes([group])
    return [key + suffix for key in keys] if group else keys


class PageTables:
    def __init__(
        self, table: RequestTable, groups: LayerGroups, pages: int, page_size: int, prefix_caching: bool
    ) -> None:
        self.pool = PagePool(pages)
        self.pool.on_evict = self._evicted
        self.groups, self.page_size, self.prefix_caching = groups, page_size, prefix_caching
        self.listener: CacheListener | None = None
        self._table, self._weights = table, b""
        self._width = table.pages.shape[2]
        self._flat, self._by_group = table.pages.reshape(-1), table.pages.reshape(groups.count, -1)
        self._window_groups = range(groups.full, groups.count)
        self._changed: list[np.ndarray] = []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def held_pages(self, request_index: int) -> list[int]:
        """Window pages come last, to be evicted first: without them the rest can still serve a shorter prefix."""
        table, full = self._table, self.groups.full
        pages = table.pages[0, request_index, : full * table.page_counts.item(request_index)].tolist()
        if self.groups.windowed:
            pages += (
                table.pages[full:, request_index, table.window_firsts[request_index] : table.window_ends[request_index]]
                .T.ravel()
                .tolist()
            )
        return pages

    def shortfall(self, request_indices: Ints, counts: Ints) -> Ints:
        """The pages that each request lacks, over all groups, for `counts` more tokens."""
        table, groups = self._table, self.groups
        ends = (table.computed[request_indices] + counts + (self.page_size - 1)) // self.page_size
        extra = np.maximum(ends - table.page_counts[request_indices], 0)
        if groups.windowed:
            return groups.full * extra + groups.windowed * np.maximum(ends - table.window_ends[request_indices], 0)
        return extra

    def grow(self, request_indices: Ints, counts: Ints) -> None:
        table = self._table
        ends = (table.computed[request_indices] + counts + (self.page_size - 1)) // self.page_size
        self._extend(range(self.groups.full), table.page_counts, request_indices, ends)
        if self.groups.windowed:
            self._extend(self._window_groups, table.window_ends, request_indices, ends)

    def slide_windows(self, request_indices: Ints) -> None:
        """Release what no token to come can see. A step in flight still reads it before the next owner writes."""
        table = self._table
        done = np.minimum(table.computed[request_indices], table.lengths[request_indices])
        firsts = (done - (self.groups.window - 1)) // self.page_size
        for index in (firsts > table.window_firsts[request_indices]).nonzero()[0].tolist():
            request_index, first = request_indices.item(index), firsts.item(index)
            sequence, behind = table.sequences[request_index], range(table.window_firsts.item(request_index), first)
            if sequence.published < first:
                self.publish(sequence, done.item(index))
            self.pool.release(table.pages[self.groups.full :, request_index, behind.start : first].T.ravel().tolist())
            if self.groups.full and self.prefix_caching and 2 * self.pool.free_count < self.pool.size:
                self._thin_out(sequence, behind)
            table.window_firsts[request_index] = first

    def prefix_keys(self, sequence: Sequence, tokens: int, rotation_offset: int) -> list[bytes]:
        """The keys to look for, of the full pages within the sequence's first `tokens`."""
        salt = repr((rotation_offset, sequence.request.adapter, sequence.request.cache_salt)).encode(
            errors="surrogatepass"
        )
        if sequence.page_keys[:1] != [root := chain_hash(self._weights, salt)]:
            sequence.page_keys = [root]
        return self.keys(sequence, 0, tokens // self.page_size) if self.prefix_caching else []

    def find_prefix(self, keys: list[bytes]) -> Prefix:
        if not self.groups.windowed:
            return Prefix(len(pages := self.pool.find(keys)), [pages])
        return self.prefix_at(keys, next(self.cached_ends(keys)))

    def cached_ends(self, keys: list[bytes], has: Callable[[bytes], bool] | None = None) -> Iterator[int]:
        """Each count of pages after which every group has what the next token sees, from the largest down to 0.

        `has` says whether a key counts as cached, in place of the pool.
        """
        has = has or self.pool.__contains__
        # The window groups are known to have the pages from `checked` up to `end`.
        checked = end = len(list(takewhile(has, keys))) if self.groups.full else len(keys)
        suffixes = [group_keys([b""], group)[0] for group in self._window_groups]
        while end > 0:
            if not suffixes or checked <= self._window_start(end):
                yield end
                end -= 1
                checked = min(checked, end)
            else:
                checked -= 1
                if not all(has(keys[checked] + suffix) for suffix in suffixes):
                    end = checked
        yield 0

    def prefix_at(self, keys: list[bytes], end: int) -> Prefix:
        """`end` is one of `cached_ends`."""
        pages = [self.pool.find(keys[:end])] if self.groups.full else []
        seen = keys[self._window_start(end) : end]
        return Prefix(end, pages + [self.pool.find(group_keys(seen, group)) for group in self._window_groups])

    def keys_needed(self, keys: list[bytes], end: int) -> list[bytes]:
        """Those of the pages in `prefix_at`, over all groups."""
        seen = keys[self._window_start(end) : end]
        return keys[: self.groups.full * end] + [key for g in self._window_groups for key in group_keys(seen, g)]

    def adopt(self, sequence: Sequence, pages: dict[bytes, int]) -> None:
        """Make pages of a waiting sequence's prefix findable, after they were filled from outside."""
        if self.listener:
            first = 0
            for filled, members in groupby(sequence.page_keys[1:], pages.__contains__):
                run = list(members)
                if filled:
                    self._announce(self.listener, sequence, first, run)
                first += len(run)
        self.pool.publish(list(pages.values()), list(pages))

    def pages_needed(self, prefix: Prefix, length: int, step_tokens: int) -> int:
        """How many of the available pages a sequence takes, at most, on its way from `prefix` to `length`."""
        groups, pages = self.groups, self.pages_for(length)
        needed = groups.full * pages + sum(self.pool.count_unheld(found) - len(found) for found in prefix.pages)
        if groups.windowed:
            span = pages - self._window_start(prefix.end)
            needed += groups.windowed * min(span, groups.window_pages(step_tokens, self.page_size))
        return needed

    def attach(self, sequence: Sequence, prefix: Prefix, length: int, count: int) -> None:
        """Start with a chunk of `count` tokens. The full group takes pages for all `length` known tokens at once."""
        table, request_index, computed = self._table, sequence.request_index, prefix.end * self.page_size
        for found in prefix.pages:
            self.pool.share(found)
        all_pages, chunk_end = self.pages_for(length), self.pages_for(computed + count)
        for group, found in enumerate(prefix.pages):
            first, end = prefix.end - len(found), all_pages if group < self.groups.full else chunk_end
            table.pages[group, request_index, first:end] = found + self.pool.allocate(end - prefix.end)
            row = group * self._by_group.shape[1] + request_index * self._width
            self._changed.append(np.arange(row + first, row + end))
        if self.groups.windowed:
            sequence.shared_ends = prefix.end, len(self.pool.find(sequence.page_keys[1:]))
            table.window_firsts[request_index], table.window_ends[request_index] = (
                self._window_start(prefix.end),
                chunk_end,
            )
        table.page_counts[request_index], table.computed[request_index] = all_pages, computed
        sequence.published = prefix.end
        self.publish(sequence, computed + count)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Make the pages within the first `tokens` findable.

        They need only be planned, not yet computed: each layer writes all of a step's keys before any is read.
        """
        first, end = sequence.published, tokens // self.page_size
        if self.prefix_caching and end > first:
            keys = self.keys(sequence, first, end)
            if self.listener:
                self._announce(self.listener, sequence, first, keys)
            for group, pages in enumerate(self._table.pages[:, sequence.request_index, first:end].tolist()):
                self.pool.publish(pages, group_keys(keys, group))
            sequence.published = end

    def detach(self, sequence: Sequence) -> None:
        """Safe with a step in flight: the device runs steps in order, so it writes before the next owner does."""
        table, request_index = self._table, sequence.request_index
        self.publish(sequence, min(table.computed.item(request_index), table.lengths.item(request_index)))
        self.pool.release(self.held_pages(request_index))
        table.page_counts[request_index] = table.window_firsts[request_index] = table.window_ends[
            request_index
        ] = table.computed[request_index] = 0

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        if self.listener:
            self.listener.cleared()

    def follow_weights(self, fingerprint: bytes) -> None:
        """Keys from now on name these weights, so that no page of others is found: on a disk, or in a later engine."""
        self._weights, stray = fingerprint, os.urandom(KEY_BYTES)
        # What a sequence under way goes on to write rests on pages of both, and is for nobody else.
        for sequence in self._table.sequences.values():
            sequence.page_keys = [chain_hash(stray, key) for key in sequence.page_keys]

    def take_updates(self) -> Ints:
        if not self._changed:
            return np.empty((2, 0), np.int32)
        indices = np.concatenate(self._changed)
        self._changed.clear()
        return np.array([indices, self._flat[indices]], np.int32)

    def keys(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        keys, size = sequence.page_keys, self.page_size
        if len(keys) <= end:
            for page in self._tokens(sequence, len(keys) - 1, end).reshape(-1, size):
                content = page.tobytes()
                if images := sequence.request.images:
                    content += images_begun(images, (len(keys) - 1) * size, size)
                keys.append(chain_hash(keys[-1], content))
        return keys[first + 1 : end + 1]

    def _tokens(self, sequence: Sequence, first_page: int, end_page: int) -> Ints:
        waiting = sequence.request_index == NO_INDEX
        tokens = sequence.request.prompt_token_ids if waiting else self._table.tokens[sequence.request_index]
        return np.asarray(tokens[first_page * self.page_size : end_page * self.page_size], np.int32)

    def _window_start(self, page: int) -> int:
        """The first page that the first token of `page` can see."""
        return max(0, page * self.page_size - self.groups.window + 1) // self.page_size

    def _thin_out(self, sequence: Sequence, behind: range) -> None:
        """Free window pages unless a prompt is likely to start from them. They would crowd out the full group's."""
        prompt_length = self._table.prompt_lengths.item(sequence.request_index)
        tail = self._window_start((prompt_length - PROMPT_TAIL_TOKENS) // self.page_size)
        kept = [range(tail, prompt_length // self.page_size)]
        kept += [range(self._window_start(end), end) for end in sequence.shared_ends]
        keys = [sequence.page_keys[page + 1] for page in behind if not any(page in span for span in kept)]
        for group in self._window_groups:
            for key in group_keys(keys, group):
                self.pool.discard(key)

    def _extend(self, groups: range, held_ends: Ints, request_indices: Ints, ends: Ints) -> None:
        firsts = held_ends[request_indices]
        counts = np.maximum(ends - firsts, 0)
        held_ends[request_indices] = firsts + counts
        indices = (request_indices * self._width + ends - counts.cumsum()).repeat(counts)
        indices += np.arange(len(indices))
        for group in groups:
            self._by_group[group][indices] = self.pool.allocate(len(indices))
            self._changed.append(indices + group * self._by_group.shape[1] if group else indices)

    def _announce(self, listener: CacheListener, sequence: Sequence, first: int, keys: list[bytes]) -> None:
        for known, members in groupby(keys, self.pool.__contains__):
            run = list(members)
            if not known:
                tokens = self._tokens(sequence, first, first + len(run))
                parent_key = sequence.page_keys[first] if first else None
                listener.stored(run, parent_key, tokens.tolist(), sequence.request, first * self.page_size)
            first += len(run)

    def _evicted(self, pages: list[int], keys: list[bytes]) -> None:
        if self.listener and (own := [key for key in keys if len(key) == KEY_BYTES]):
            self.listener.removed(own)
