"""Looks ahead at page use, so that a request is not admitted only to be preempted later."""

import numpy as np

from everyflop.core.groups import LayerGroups
from everyflop.core.request_table import RequestTable
from everyflop.core.step import Ints

# A request may reserve at most this share of the pool for tokens that it has yet to write.
LARGEST_RESERVATION = 1 / 512


class Forecast:
    def __init__(self, pool_pages: int, page_size: int, groups: LayerGroups) -> None:
        self._page_size, self._groups = page_size, groups
        self._decoding_window = groups.window_pages(1, page_size)
        self._longest = int(pool_pages // groups.count * page_size * LARGEST_RESERVATION)
        self._typical_output = float(self._longest)

    @property
    def horizon(self) -> int:
        """`max_tokens` is often far above what is written, so look no further than twice the usual answer."""
        return min(self._longest, int(2 * self._typical_output))

    def observe(self, output_tokens: int, reached_limit: bool) -> None:
        """An answer cut off by its limit shows only that answers are at least that long."""
        if not reached_limit or output_tokens > self._typical_output:
            self._typical_output += (output_tokens - self._typical_output) / 64

    def likely_output(self, most_tokens: int) -> int:
        return max(1, min(most_tokens, int(self._typical_output)))

    def pages_to_come(self, length: int, limit: int) -> int:
        pages = -(-min(limit - length, self.horizon) // self._page_size)
        window_room = max(0, self._decoding_window - length // self._page_size)
        return self._groups.full * pages + self._groups.windowed * min(pages, window_room)

    def peak_growth(self, table: RequestTable, request_indices: Ints) -> int:
        """How far page use will rise if all decode in step. Each peak comes just before some sequence ends."""
        if len(request_indices) == 0:
            return 0
        remaining = table.limits[request_indices] - table.lengths[request_indices]
        order, groups = np.argsort(remaining), self._groups
        request_indices, to_come = (
            request_indices[order],
            -(-np.minimum(remaining[order], self.horizon) // self._page_size),
        )
        growth, held = to_come * np.arange(len(request_indices), 0, -1), table.page_counts[request_indices]
        # Spare slots in its last page may save a sequence one page. That lowers every peak with as many to come.
        final_lengths = table.lengths[request_indices] + np.minimum(remaining[order], self.horizon)
        saves = (final_lengths <= (held + to_come - 1) * self._page_size) & (to_come > 0)
        saved = np.cumsum(saves)
        growth -= saved[np.searchsorted(to_come, to_come, "right") - 1] - saved + saves
        if groups.windowed:
            in_window = table.window_ends[request_indices] - table.window_firsts[request_indices]
            room = np.clip(self._decoding_window - in_window, 0, to_come)
            growth = groups.full * growth + groups.windowed * np.minimum(growth, room[::-1].cumsum()[::-1])
            held = groups.full * held + groups.windowed * in_window
        return int((growth - (np.cumsum(held) - held)).max())
