"""How layers share the pool of pages. Each group of layers has a page table of its own, and all pages are equal."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerGroups:
    """`full` is 1 if the first group keeps every token, else 0. The `windowed` others keep the last `window`."""

    full: int = 1
    windowed: int = 0
    window: int = 0

    @property
    def count(self) -> int:
        return self.full + self.windowed

    def window_pages(self, step_tokens: int, page_size: int) -> int:
        """The most that a window group holds for a sequence that computes `step_tokens` at once."""
        return -(-(self.window + step_tokens - 2) // page_size) + 1

    def most_pages(self, length: int, step_tokens: int, page_size: int) -> int:
        """What a sequence needs, over all groups, to be sure of reaching `length`."""
        pages = -(-length // page_size)
        return self.full * pages + self.windowed * min(pages, self.window_pages(step_tokens, page_size))

    def longest_sequence(self, max_length: int, pages: int, step_tokens: int, page_size: int) -> int:
        """The inverse of `most_pages`, up to `max_length`."""
        return bisect_right(range(1, max_length + 1), pages, key=lambda n: self.most_pages(n, step_tokens, page_size))
