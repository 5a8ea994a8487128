"""Looks ahead at page use, so that a request is not admitted only to be preempted later."""

import numpy as np

from everyflop.core.step import Ints

# A request may reserve at most this share of the pool for tokens that it has yet to write.
LARGEST_RESERVATION = 1 / 512


class Forecast:
    def __init__(self, pool_pages: int, page_size: int) -> None:
        self._page_size = page_size
        self._longest = int(pool_pages * page_size * LARGEST_RESERVATION)
        self._typical_output = float(self._longest)

    @property
    def horizon(self) -> int:
        """`max_tokens` is often far above what is written, so look no further than twice the usual answer."""
        return min(self._longest, int(2 * self._typical_output))

    def observe(self, output_tokens: int, reached_limit: bool) -> None:
        """An answer cut off by its limit shows only that answers are at least that long."""
        if not reached_limit or output_tokens > self._typical_output:
            self._typical_output += (output_tokens - self._typical_output) / 64

    def pages_to_come(self, remaining_tokens: int) -> int:
        return -(-min(remaining_tokens, self.horizon) // self._page_size)

    def peak_growth(self, remaining_tokens: Ints, page_counts: Ints) -> int:
        """How far page use will rise if all decode in step. Each peak comes just before some sequence ends."""
        if len(remaining_tokens) == 0:
            return 0
        order = np.argsort(remaining_tokens)
        steps, pages = np.minimum(remaining_tokens[order], self.horizon), page_counts[order]
        growth = -(-steps // self._page_size) * np.arange(len(steps), 0, -1)
        return int((growth - (np.cumsum(pages) - pages)).max())
