"""Which rows or columns of a module a rank holds. No torch."""

import math
from typing import NamedTuple

# Kernels and scales like a share of a width to be a multiple of the first. No 8-bit group is narrower than the last.
WIDTH_UNITS = (128, 64, 32)
# A coarse unit is given up if it makes the largest share exceed the mean by more than this.
MAX_IMBALANCE = 1.05


class Cut(NamedTuple):
    """The `spans`, laid end to end, of a side of `whole` rows or columns. Every rank's ends are multiples of `unit`."""

    whole: int
    spans: tuple[range, ...]
    columns: bool = False
    unit: int = 1

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def across(self) -> "Cut":
        return self._replace(columns=True)

    def times(self, factor: int) -> "Cut":
        spans = tuple(range(span.start * factor, span.stop * factor) for span in self.spans)
        return Cut(self.whole * factor, spans, self.columns, self.unit * factor)

    def then(self, other: "Cut") -> "Cut":
        """For a module that stores `other`'s rows below these."""
        moved = tuple(range(self.whole + span.start, self.whole + span.stop) for span in other.spans)
        return Cut(self.whole + other.whole, self.spans + moved)


def even_share(count: int, rank: int, size: int) -> range:
    """The first ranks take what is left over."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def head_cut(heads: int, rank: int, size: int) -> Cut:
    """Where there are fewer heads than ranks, neighbouring ranks hold the same one."""
    first, count = rank * heads // size, max(heads // size, 1)
    return Cut(heads, (range(first, first + count),), unit=count)


def width_cut(width: int, rank: int, size: int) -> Cut:
    """`size` need not divide `width`: shares may differ by a unit."""
    units = [unit for unit in (*WIDTH_UNITS, 16, 8, 1) if width % unit == 0 and width // unit >= size]
    usual = [unit for unit in units if unit in WIDTH_UNITS] or units[:1]
    unit = next((unit for unit in usual if -(-width // unit // size) * unit <= MAX_IMBALANCE * width / size), usual[-1])
    shares = [even_share(width // unit, each, size) for each in range(size)]
    return Cut(width // unit, (shares[rank],), unit=math.gcd(*map(len, shares))).times(unit)


def vocabulary_cut(vocab_size: int, rank: int, size: int) -> Cut:
    """Ranks gather equal shares, of an aligned length. So the last may repeat some rows of the one before."""
    share = min(-(-vocab_size // (size * 8)) * 8, vocab_size)
    first = min(rank * share, vocab_size - share)
    return Cut(vocab_size, (range(first, first + share),))
