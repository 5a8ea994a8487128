"""Finds the prefixes that running sequences have in common, so that attention can read each of them once.

Two sequences that hold the same page have the same tokens up to its end. So the page table alone gives the tree of
prefixes, a level at a time. It is searched only after a prefix hit, and until then a step pays one test of a flag.
"""

import numpy as np

from everyflop.core.request_table import RequestTable
from everyflop.core.step import (
    MAX_SHARED_LEVELS,
    MAX_SHARED_MEMBERS,
    MAX_SHORT_QUERY,
    MIN_SAVED_KEYS,
    SHARED_GRAIN,
    Ints,
    SharedPrefixes,
    StepPlan,
)

MIN_SHARED_KEYS = 256
# What a sequence pays for its result over a node, in reads of a key.
MEMBER_COST_KEYS = 256
NO_NODE = -1


class PrefixTree:
    """A node is a run of prompt that two or more sequences share, after the run of its parent."""

    def __init__(self, table: RequestTable, page_size: int) -> None:
        self.may_share = self._is_stale = False
        self._table, self._page_size = table, page_size
        # By level and request index. Nodes are numbered level after level.
        self._nodes = np.full((MAX_SHARED_LEVELS, len(table.lengths)), NO_NODE)
        self._begins = self._ends = np.empty(0, np.int64)
        self._levels = 0

    def admit(self, request_index: int, cached_tokens: int) -> None:
        if self.may_share:
            self._nodes[:, request_index] = NO_NODE
        if cached_tokens >= MIN_SHARED_KEYS:
            self.may_share = self._is_stale = True

    def in_step(self, running: Ints, plan: StepPlan) -> SharedPrefixes | None:
        """The nodes that several of the step's short chunks lie beyond, if they save enough."""
        if self._is_stale:
            self._search(running)
        if not self.may_share:
            return None
        nodes = self._nodes[: self._levels, plan.request_indices]
        levels, members = ((nodes != NO_NODE) & (plan.counts <= MAX_SHORT_QUERY)).nonzero()
        nodes = nodes[levels, members]
        beyond = self._ends[nodes] <= plan.first_positions[members]
        # A sequence may use a node only if it uses every one before it, since it skips all their keys.
        used = np.zeros((self._levels, len(plan.counts)), bool)
        used[levels, members] = beyond & (np.bincount(nodes, beyond)[nodes] > 1)
        used = np.logical_and.accumulate(used)
        used &= ((used @ plan.counts).cumsum() <= MAX_SHARED_MEMBERS)[:, None]
        kept = used[levels, members]
        nodes, members = nodes[kept], members[kept]

        sizes = np.bincount(nodes)
        present = sizes.nonzero()[0]
        sizes, begins, ends = sizes[present], self._begins[present], self._ends[present]
        if _saved_keys(sizes, ends - begins) < MIN_SAVED_KEYS:
            # If sequences have left, the next search ends this work until the next hit.
            self._is_stale = True
            return None
        skips = np.zeros(len(plan.counts), np.int64)
        np.maximum.at(skips, members, self._ends[nodes])
        return SharedPrefixes(members[nodes.argsort(kind="stable")], sizes, begins, ends, skips)

    def _search(self, running: Ints) -> None:
        """Lengths count grains here. Only prompts are searched, since a rejected draft moves no position below one."""
        self._nodes[:] = NO_NODE
        members, starts = running, np.zeros(len(running), np.int64)
        runs, saved_keys, self._levels = np.empty((2, 0), np.int64), 0, 0
        while self._levels < MAX_SHARED_LEVELS:
            reach = starts + MIN_SHARED_KEYS // SHARED_GRAIN
            long_enough = reach <= self._grains(members)
            members, starts, reach = members[long_enough], starts[long_enough], reach[long_enough]
            pages = self._last_pages(members, reach)
            _, groups, sizes = np.unique(pages, return_inverse=True, return_counts=True)
            if not (shares := sizes[groups] > 1).any():
                break
            members, starts, reach = members[shares], starts[shares], reach[shares]
            _, firsts, groups = np.unique(pages[shares], return_index=True, return_inverse=True)
            common = self._common_grains(members, members[firsts][groups], reach)
            ends = common[firsts]
            np.minimum.at(ends, groups, common)

            self._nodes[self._levels, members] = runs.shape[1] + groups
            runs = np.concatenate([runs, [starts[firsts] * SHARED_GRAIN, ends * SHARED_GRAIN]], 1)
            saved_keys += _saved_keys(sizes[sizes > 1], (ends - starts[firsts]) * SHARED_GRAIN)
            starts, self._levels = ends[groups], self._levels + 1
        self._begins, self._ends = runs
        self.may_share, self._is_stale = saved_keys >= MIN_SAVED_KEYS, False

    def _common_grains(self, members: Ints, leaders: Ints, known: Ints) -> Ints:
        """A binary search for how far each member runs with its leader."""
        low, high = known, np.minimum(self._grains(members), self._grains(leaders))
        while (low < high).any():
            middle = (low + high + 1) // 2
            same = self._last_pages(members, middle) == self._last_pages(leaders, middle)
            low, high = np.where(same, middle, low), np.where(same, high, middle - 1)
        return low

    def _grains(self, request_indices: Ints) -> Ints:
        return self._table.prompt_lengths[request_indices] // SHARED_GRAIN

    def _last_pages(self, request_indices: Ints, grains: Ints) -> Ints:
        return self._table.pages[0, request_indices, (grains * SHARED_GRAIN - 1) // self._page_size]


def _saved_keys(sizes: Ints, lengths: Ints) -> int:
    return int((sizes - 1) @ lengths - MEMBER_COST_KEYS * sizes.sum())
