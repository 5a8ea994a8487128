"""Cuts a step's attention into tiles, on the host.

The kernel reads its tiles from device memory and its grid depends only on the padded token count, so one CUDA graph
serves any mix of sequences. A tile is a run of one sequence's query tokens, with all the query heads of one KV head
packed as rows. Short tiles serve decoding, and a long context is split among several. Long tiles serve prefill.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everyflop.core.step import MAX_SHORT_QUERY, Ints

# A tile's int32 fields, in order. The first key is 0 but in the suffixes of shared prefixes.
TABLE_ROW, FIRST_TOKEN, TOKEN_COUNT, FIRST_POSITION, SPLIT, SPLITS, FIRST_KEY = range(7)
TILE_FIELDS = 8

# Past this, a step runs longer than the host needs to launch its kernels one by one, and gets no CUDA graph.
MAX_GRAPH_TOKENS = 2048
MIN_SPLIT_CONTEXT = 256
MAX_SPLITS = 64
# What a prefix hit leaves of a long prompt makes too few long tiles to fill the chip, and only short ones split.
MAX_TAIL_TOKENS, MIN_TAIL_CONTEXT = 64, 2048
# Enough blocks to keep memory busy on every SM.
BLOCKS_PER_SM = 3
MAX_SPARE_FACTOR = 20
# Up to here, plain Python is quicker than NumPy's calls.
FEW_SEQUENCES = 4


class Sequences(NamedTuple):
    """Each sequence's row of the page table, its count of query tokens, and the position of the first of them."""

    table_rows: Ints
    counts: Ints
    first_positions: Ints


class DecodeTile(NamedTuple):
    """In decode.cu, a `cluster` of blocks shares a short tile. Each warp keeps `stages` steps of `keys` in flight."""

    cluster: int
    warps: int
    keys: int
    stages: int
    # Whether its first keys are sent for before the kernel that precedes it has ended.
    prefetches: bool = False


@dataclass(frozen=True)
class TilePlanner:
    """`group` query heads share a KV head. Splitting may add `spare_tiles` to even the smallest step.

    A `repeatable` plan has only short tiles and no splits, so each token's sums run in one order in any batch.
    """

    group: int
    short_rows: int
    long_rows: int
    spare_tiles: int
    repeatable: bool = False
    # In a large batch, 1 splits only contexts well above the mean, and 2 halves the usual one to shorten the last wave.
    spare_per_tile: int = 1
    # Each split needs memory for its result, so wide heads get fewer.
    spare_factor: int = MAX_SPARE_FACTOR
    least_share: int = MIN_SPLIT_CONTEXT
    window: int | None = None
    # The rows of a tile over a shared prefix, and how many such tiles fill the chip. 0 where none is shared.
    shared_rows: int = 0
    shared_tiles: int = 0
    # Set where the short tiles are cut for decode.cu.
    decode: DecodeTile | None = None
    # Planners that take this one's place in steps of up to so many tokens, smallest first.
    by_size: tuple[tuple[int, "TilePlanner"], ...] = field(default=(), hash=False)

    def for_tokens(self, tokens: int) -> "TilePlanner":
        return next((planner for most, planner in self.by_size if tokens <= most), self)

    @property
    def split_tiles(self) -> int:
        """Split tiles come first in the table and are no more than this: splitting at most doubles the spare tiles."""
        return 2 * self.spare_factor * self.spare_tiles

    def capacity(self, tokens: int) -> tuple[int, int]:
        """The most short and long tiles that a step of `tokens` can have."""
        if self.repeatable:
            return tokens, 0
        long_sequences = tokens // (MAX_SHORT_QUERY + 1)
        long_tiles = long_sequences + tokens // (self.long_rows // self.group) if long_sequences else 0
        # Each tile gets less than one split more than its part of the spare ones.
        return tokens + min(self._spare(tokens) - 1, tokens * (MAX_SPLITS - 1)), long_tiles

    def plan(self, sequences: Sequences, short_tiles: Ints, long_tiles: Ints) -> tuple[int, int]:
        """Fill both tables, longest context first so that the last blocks to run are brief. Returns the rows used."""
        if len(sequences.counts) <= FEW_SEQUENCES and sequences.counts.sum() <= MAX_SHORT_QUERY:
            return _fill(short_tiles, self._plan_few(sequences)), _fill(long_tiles, long_tiles[:0])
        if not np.count_nonzero(sequences.counts != 1):
            return _fill(short_tiles, self._split(_decode_tiles(sequences))), _fill(long_tiles, long_tiles[:0])
        tiles = np.zeros((len(sequences.counts), TILE_FIELDS), np.int32)
        tiles[:, TABLE_ROW] = sequences.table_rows
        tiles[:, FIRST_TOKEN] = np.cumsum(sequences.counts) - sequences.counts
        tiles[:, TOKEN_COUNT] = sequences.counts
        tiles[:, FIRST_POSITION] = sequences.first_positions
        tiles[:, SPLITS] = 1
        is_long = (sequences.counts > MAX_SHORT_QUERY) & (not self.repeatable)
        if 0 < sequences.counts[is_long].sum() <= MAX_TAIL_TOKENS:
            context = sequences.first_positions[is_long].max()
            is_long &= min(context, self.window or context) < MIN_TAIL_CONTEXT
        short = self._split(_cut(tiles[~is_long], self.short_rows // self.group))
        return _fill(short_tiles, short), _fill(long_tiles, _cut(tiles[is_long], self.long_rows // self.group))

    def _spare(self, tiles: int) -> int:
        return min(max(self.spare_tiles, self.spare_per_tile * tiles), self.spare_factor * self.spare_tiles)

    def _share(self, tiles: int, total_context: int) -> int:
        """The keys that one split should take. A context gets as many splits as it has shares, rounded."""
        return max(self.least_share, -(-total_context // self._spare(tiles)))

    def _plan_few(self, sequences: Sequences) -> Ints:
        """The same tiles as the general path gives."""
        whole, token, size = [], 0, self.short_rows // self.group
        for row, count, first in zip(*(column.tolist() for column in sequences), strict=True):
            whole += [(row, token + at, min(size, count - at), first + at) for at in range(0, count, size)]
            token += count
        whole.sort(key=lambda tile: -tile[TOKEN_COUNT] - tile[FIRST_POSITION])
        contexts = [tile[TOKEN_COUNT] + tile[FIRST_POSITION] for tile in whole]
        if self.window:
            contexts = [min(context, self.window) for context in contexts]
        share, tiles = self._share(len(whole), sum(contexts)), []
        for tile, context in zip(whole, contexts, strict=True):
            splits = 1 if self.repeatable else min(max((context + share // 2) // share, 1), MAX_SPLITS)
            tiles += [(*tile, split, splits, 0, 0) for split in range(splits)]
        return np.array(tiles, np.int32).reshape(-1, TILE_FIELDS)

    def _split(self, tiles: Ints) -> Ints:
        if len(tiles) == 0 or self.repeatable:
            return tiles
        contexts = tiles[:, FIRST_POSITION] + tiles[:, TOKEN_COUNT]
        if self.window:
            contexts = np.minimum(contexts, self.window)
        # The last context is the shortest, which often settles it with no sum.
        share = self._share(len(tiles), len(tiles) * contexts.item(-1))
        if contexts.item(0) + share // 2 >= 2 * share:
            share = self._share(len(tiles), int(contexts.sum()))
        if contexts.item(0) + share // 2 < 2 * share:
            return tiles
        tiles[:, SPLITS] = np.clip((contexts + share // 2) // share, 1, MAX_SPLITS)
        tiles, split = repeat_rows(tiles, tiles[:, SPLITS])
        tiles[:, SPLIT] = split
        return tiles


def _decode_tiles(sequences: Sequences) -> Ints:
    """What `_cut` gives for sequences of one token each."""
    order = (-sequences.first_positions).argsort(kind="stable")
    tiles = np.zeros((len(order), TILE_FIELDS), np.int32)
    tiles[:, TABLE_ROW], tiles[:, FIRST_TOKEN] = sequences.table_rows[order], order
    tiles[:, FIRST_POSITION], tiles[:, TOKEN_COUNT], tiles[:, SPLITS] = sequences.first_positions[order], 1, 1
    return tiles


def repeat_rows(tiles: Ints, times: Ints) -> tuple[Ints, NDArray[np.int64]]:
    """Repeat each row, and number its copies."""
    copies = np.repeat(tiles, times, axis=0)
    return copies, np.arange(len(copies)) - np.repeat(np.cumsum(times) - times, times)


def _cut(tiles: Ints, tokens: int) -> Ints:
    if len(tiles) and tiles[:, TOKEN_COUNT].max() > tokens:
        tiles, piece = repeat_rows(tiles, -(-tiles[:, TOKEN_COUNT] // tokens))
        tiles[:, FIRST_TOKEN] += piece * tokens
        tiles[:, FIRST_POSITION] += piece * tokens
        tiles[:, TOKEN_COUNT] = np.minimum(tiles[:, TOKEN_COUNT] - piece * tokens, tokens)
    return tiles[np.argsort(-(tiles[:, FIRST_POSITION] + tiles[:, TOKEN_COUNT]), kind="stable")]


def _fill(table: Ints, tiles: Ints) -> int:
    table[: len(tiles)] = tiles
    table[len(tiles) :] = 0
    return len(tiles)
