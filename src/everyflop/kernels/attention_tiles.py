"""Cuts a step's attention into tiles, on the host.

The kernel reads its tiles from device memory and its grid depends only on the padded token count, so one CUDA graph
serves any mix of sequences. A tile is a run of one sequence's query tokens, with all the query heads of one KV head
packed as rows. Short tiles serve decoding, and a long context is split among several. Long tiles serve prefill.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A tile's int32 fields, in order.
TABLE_ROW, FIRST_TOKEN, TOKEN_COUNT, FIRST_POSITION, SPLIT, SPLITS = range(6)
TILE_FIELDS = 8

MAX_SHORT_QUERY = 16
MIN_SPLIT_CONTEXT = 256
MAX_SPLITS = 64
# Enough blocks to keep memory busy on every SM.
BLOCKS_PER_SM = 3

Ints = NDArray[np.int32]


class Sequences(NamedTuple):
    """Each sequence's row of the page table, its count of query tokens, and the position of the first of them."""

    table_rows: Ints
    counts: Ints
    first_positions: Ints


@dataclass(frozen=True)
class TilePlanner:
    """`group` query heads share a KV head. `spare_tiles` is how many short tiles splitting may add.

    A `repeatable` plan has only short tiles and no splits, so each token's sums run in one order in any batch.
    """

    group: int
    short_rows: int
    long_rows: int
    spare_tiles: int
    repeatable: bool = False

    def capacity(self, tokens: int) -> tuple[int, int]:
        """The most short and long tiles that a step of `tokens` can have."""
        if self.repeatable:
            return tokens, 0
        long_sequences = tokens // (MAX_SHORT_QUERY + 1)
        long_tiles = long_sequences + tokens // (self.long_rows // self.group) if long_sequences else 0
        return tokens + min(self.spare_tiles, tokens * (MAX_SPLITS - 1)), long_tiles

    def plan(self, sequences: Sequences, short_tiles: Ints, long_tiles: Ints) -> tuple[int, int]:
        """Fill both tables, longest context first so that the last blocks to run are brief. Returns the rows used."""
        tiles = np.zeros((len(sequences.counts), TILE_FIELDS), np.int32)
        tiles[:, TABLE_ROW] = sequences.table_rows
        tiles[:, FIRST_TOKEN] = np.cumsum(sequences.counts) - sequences.counts
        tiles[:, TOKEN_COUNT] = sequences.counts
        tiles[:, FIRST_POSITION] = sequences.first_positions
        tiles[:, SPLITS] = 1
        is_long = (sequences.counts > MAX_SHORT_QUERY) & (not self.repeatable)
        short = self._split(_cut(tiles[~is_long], self.short_rows // self.group))
        return _fill(short_tiles, short), _fill(long_tiles, _cut(tiles[is_long], self.long_rows // self.group))

    def _split(self, tiles: Ints) -> Ints:
        if len(tiles) == 0 or self.repeatable:
            return tiles
        contexts = tiles[:, FIRST_POSITION] + tiles[:, TOKEN_COUNT]
        share = max(MIN_SPLIT_CONTEXT, -(-int(contexts.sum()) // self.spare_tiles))
        if contexts[0] <= share:
            return tiles
        tiles[:, SPLITS] = np.clip((contexts + share // 2) // share, 1, MAX_SPLITS)
        tiles, split = _repeat(tiles, tiles[:, SPLITS])
        tiles[:, SPLIT] = split
        return tiles


def _repeat(tiles: Ints, times: Ints) -> tuple[Ints, NDArray[np.int64]]:
    """Repeat each row, and number its copies."""
    copies = np.repeat(tiles, times, axis=0)
    return copies, np.arange(len(copies)) - np.repeat(np.cumsum(times) - times, times)


def _cut(tiles: Ints, tokens: int) -> Ints:
    if len(tiles) and tiles[:, TOKEN_COUNT].max() > tokens:
        tiles, piece = _repeat(tiles, -(-tiles[:, TOKEN_COUNT] // tokens))
        tiles[:, FIRST_TOKEN] += piece * tokens
        tiles[:, FIRST_POSITION] += piece * tokens
        tiles[:, TOKEN_COUNT] = np.minimum(tiles[:, TOKEN_COUNT] - piece * tokens, tokens)
    return tiles[np.argsort(-(tiles[:, FIRST_POSITION] + tiles[:, TOKEN_COUNT]), kind="stable")]


def _fill(table: Ints, tiles: Ints) -> int:
    table[: len(tiles)] = tiles
    table[len(tiles) :] = 0
    return len(tiles)
