"""Cuts the prefixes that a step's sequences share into tiles, on the host.

A shared tile packs the tokens of several sequences as rows, against one run of the keys that they share. Each token
leaves one part for each run. What remains of its context, its suffix, goes in short tiles that skip the shared keys.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from everyflop.core.step import MAX_SHARED_LEVELS, MAX_SHARED_MEMBERS, SHARED_GRAIN, Ints, SharedPrefixes
from everyflop.kernels.attention.tiles import (
    FIRST_KEY,
    FIRST_POSITION,
    FIRST_TOKEN,
    MIN_SPLIT_CONTEXT,
    TILE_FIELDS,
    Sequences,
    TilePlanner,
    repeat_rows,
)

# A shared tile's int32 fields are its row of the page table, its first member, its count of them, its first key, the
# end of its keys, and its split. A member is one token under one prefix: the token, and the part of its first split.
SHARED_FIELDS, MEMBER_FIELDS = 8, 2
# Tiles that already fill half of the chip are split into this many waves, so that the last one matters little.
WAVES = 4

Words = TypeVar("Words", Ints, Tensor)


class SharedTiles(NamedTuple, Generic[Words]):
    """Token t has the parts from `part_starts[t]` up to the next token's. `tile_count` is one word."""

    tile_count: Words
    tiles: Words
    members: Words
    part_starts: Words
    suffix_tiles: Words


def shared_shapes(planner: TilePlanner, tokens: int) -> list[tuple[int, ...]]:
    """Of each field of `SharedTiles`, for any step of `tokens`."""
    members = _most_members(tokens)
    tiles = members + WAVES * planner.shared_tiles
    suffix_tiles = planner.capacity(tokens)[0]
    return [(1,), (tiles, SHARED_FIELDS), (members, MEMBER_FIELDS), (tokens + 1,), (suffix_tiles, TILE_FIELDS)]


def most_parts(planner: TilePlanner, tokens: int) -> int:
    return _most_members(tokens) + WAVES * planner.shared_tiles * min(tokens, planner.shared_rows // planner.group)


def _most_members(tokens: int) -> int:
    return min(MAX_SHARED_LEVELS * tokens, MAX_SHARED_MEMBERS)


def plan_shared(planner: TilePlanner, sequences: Sequences, prefixes: SharedPrefixes, out: SharedTiles[Ints]) -> None:
    """Fill `out`. The step's long tiles stay as they are."""
    first_members, counts = prefixes.sizes.cumsum() - prefixes.sizes, sequences.counts[prefixes.members]
    tokens, later = repeat_rows((sequences.counts.cumsum() - sequences.counts)[prefixes.members], counts)
    tokens += later
    token_counts, tile_tokens = np.add.reduceat(counts, first_members), planner.shared_rows // planner.group
    pieces, grains = -(-token_counts // tile_tokens), (prefixes.ends - prefixes.begins) // SHARED_GRAIN
    wanted = planner.shared_tiles * (1 if 2 * pieces.sum() <= planner.shared_tiles else WAVES)
    splits = np.minimum(grains * wanted // (grains * pieces).sum(), grains * SHARED_GRAIN // MIN_SPLIT_CONTEXT).clip(1)

    # A token's parts lie together, shallowest prefix first.
    order, parts = tokens.argsort(kind="stable"), splits.repeat(token_counts)
    out.members[: len(tokens), 0], out.members[order, 1] = tokens, parts[order].cumsum() - parts[order]
    out.part_starts[0], out.part_starts[1:] = 0, np.bincount(tokens, parts, len(out.part_starts) - 1).cumsum()

    longest_first = (-grains / splits).argsort(kind="stable")
    owner, index = repeat_rows(longest_first, (pieces * splits)[longest_first])
    split, piece = np.divmod(index, pieces[owner])
    fields = (
        sequences.table_rows[prefixes.members[first_members]][owner],
        (token_counts.cumsum() - token_counts)[owner] + piece * tile_tokens,
        np.minimum(token_counts[owner] - piece * tile_tokens, tile_tokens),
        *(prefixes.begins[owner] + grains[owner] * at // splits[owner] * SHARED_GRAIN for at in (split, split + 1)),
        split,
    )
    out.tile_count[0], out.tiles[: len(owner), : len(fields)] = len(owner), np.stack(fields, 1)
    _plan_suffixes(planner, sequences, prefixes.skips, out.suffix_tiles)


def _plan_suffixes(planner: TilePlanner, sequences: Sequences, skips: Ints, table: Ints) -> None:
    """They are cut and split as sequences of their own would be, and then moved to their true positions."""
    suffixes = sequences._replace(first_positions=sequences.first_positions - skips)
    long_tiles = np.empty((planner.capacity(int(sequences.counts.sum()))[1], TILE_FIELDS), np.int32)
    used, _ = planner.plan(suffixes, table, long_tiles)
    table[:used, FIRST_KEY] = skips.repeat(sequences.counts)[table[:used, FIRST_TOKEN]]
    table[:used, FIRST_POSITION] += table[:used, FIRST_KEY]
