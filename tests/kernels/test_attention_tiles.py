from dataclasses import replace

import numpy as np

from everyflop.core.step import SharedPrefixes
from everyflop.kernels.attention import shared_tiles, tiles


def planned(planner, sequences):
    short, long = (
        np.full((size, tiles.TILE_FIELDS), 99, np.int32) for size in planner.capacity(int(sequences.counts.sum()))
    )
    planner.plan(sequences, short, long)
    return np.concatenate([short, long])


def test_tiles_fit_their_tables_and_cover_each_token_once_on_both_paths(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(300):
        planner = tiles.TilePlanner(rng.choice([1, 3, 4, 16]), 16, 64, rng.choice([3, 50]), rng.random() < 0.2)
        planner = replace(planner, spare_factor=rng.choice([1, 20]), window=rng.choice([None, 128, 4096]))
        counts = rng.choice([1, 1, 1, 5, 16, 17, 200], rng.choice([1, 2, 3, 60]))
        sequences = tiles.Sequences(np.arange(len(counts)), counts, rng.choice([0, 300, 5000, 100_000], len(counts)))
        table = planned(planner, sequences)
        assert (table[planner.split_tiles :, tiles.SPLITS] <= 1).all()
        coverage = np.zeros(counts.sum())
        for _, first, count, _, _, splits, *_ in table[table[:, tiles.TOKEN_COUNT] > 0]:
            coverage[first : first + count] += 1 / splits
        np.testing.assert_allclose(coverage, 1)
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "FEW_SEQUENCES", 0)
            assert (planned(planner, sequences) == table).all()


def test_the_tail_of_a_long_cached_prompt_is_split_and_a_new_short_prompt_is_not():
    def most_splits(count, first, window=None):
        sequences = tiles.Sequences(np.arange(1), np.array([count]), np.array([first]))
        return planned(tiles.TilePlanner(4, 16, 64, 50, window=window), sequences)[:, tiles.SPLITS].max()

    assert most_splits(32, 8160) > 1
    assert most_splits(32, 1000) == most_splits(65, 8160) == most_splits(32, 8160, window=1024) == 1


def test_shared_tiles_fit_their_tables_and_give_each_token_every_key_once():
    rng = np.random.default_rng(0)
    for _ in range(100):
        planner = tiles.TilePlanner(
            rng.choice([1, 4, 7]), 16, 64, 50, shared_rows=128, shared_tiles=rng.choice([1, 16])
        )
        counts = rng.choice([1, 1, 3, 16], rng.choice([2, 5, 70]))
        runs, skips, groups = [], np.zeros_like(counts), [np.arange(len(counts))]
        for _ in range(rng.integers(1, 4)):
            groups = [part for group in groups for part in np.array_split(group, rng.integers(1, 4)) if len(part)]
            for group in groups:
                runs.append((group, skips[group[0]], skips[group[0]] + 128 * rng.choice([2, 3, 130])))
                skips[group] = runs[-1][2]
        members, begins, ends = zip(*runs, strict=True)
        prefixes = SharedPrefixes(
            np.concatenate(members), *map(np.array, (list(map(len, members)), begins, ends)), skips
        )
        tokens = int(counts.sum())
        out = shared_tiles.SharedTiles(*(np.full(shape, -9) for shape in shared_tiles.shared_shapes(planner, tokens)))
        shared_tiles.plan_shared(planner, tiles.Sequences(np.arange(len(counts)), counts, skips + 40), prefixes, out)

        spans = {}
        for _, first, count, begin, end, split, *_ in out.tiles[: out.tile_count[0]].tolist():
            for token, part in out.members[first : first + count].tolist():
                assert spans.setdefault(part + split, (token, begin, end)) == (token, begin, end)
        assert len(spans) == out.part_starts[-1] <= shared_tiles.most_parts(planner, tokens)
        for token, skip in enumerate(skips.repeat(counts)):
            owners, begins, ends = zip(
                *(spans[part] for part in range(*out.part_starts[token : token + 2])), strict=True
            )
            assert set(owners) == {token} and (0, *ends) == (*begins, skip)
        suffixes = out.suffix_tiles[out.suffix_tiles[:, tiles.TOKEN_COUNT] > 0]
        assert (suffixes[:, tiles.FIRST_KEY] == skips[suffixes[:, tiles.TABLE_ROW]]).all()
