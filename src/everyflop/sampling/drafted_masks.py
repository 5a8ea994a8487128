"""Masks for the rows that follow drafts. Each is the one that plain decoding would have, were those drafts accepted."""

import numpy as np

from everyflop.core.step import Ints
from everyflop.sampling.filters import TokenMasks


class DraftedMasks:
    """The drafts are followed on a branch of each request's rules, a depth at a time for the whole batch.

    A request's rows are consecutive, and `offsets` says how many drafts come before each.
    """

    def __init__(self, masks: TokenMasks) -> None:
        self._masks = masks
        # By request id and offset, why a row has no right token. It counts only if the row is reached.
        self._dead_ends: dict[tuple[int, int], str] = {}

    def fill(self, request_ids: Ints, offsets: Ints, drafts: Ints, masks: np.ndarray) -> None:
        """`drafts` has the token before each row. A row after a draft that its mask forbids is never reached."""
        rules, rows = self._masks, (offsets == 0).nonzero()[0]
        self._dead_ends = {}
        branches: dict[int, int] = {}
        masks[:] = -1
        masks[rows] = self._filled(request_ids[rows].tolist(), masks)
        is_followed = np.append(offsets[1:] > 0, False) & np.isin(request_ids, list(rules.request_ids))
        while len(rows := rows[is_followed[rows]] + 1):
            rows = rows[masks[rows - 1, drafts[rows] // 32] >> drafts[rows] % 32 & 1 == 1]
            if not len(rows):
                break
            owners = request_ids[rows].tolist()
            branches = branches or {owner: rules.branch(owner) for owner in owners}
            own = [branches[owner] for owner in owners]
            rules.accept(own, drafts[rows].tolist())
            masks[rows] = self._filled(own, masks)
            for owner, branch in zip(owners, own, strict=True):
                if reason := rules.failure(branch):
                    self._dead_ends[owner, offsets.item(rows[0])] = reason
        for branch in branches.values():
            rules.release(branch)

    def accept(self, request_ids: Ints, offsets: Ints, tokens: Ints) -> dict[int, tuple[int, str]]:
        """Returns, for each request that has failed, at which offset and why."""
        failures: dict[int, tuple[int, str]] = {}
        for offset in range(offsets.max(initial=-1) + 1):
            rows = ((offsets == offset) & ~np.isin(request_ids, list(failures))).nonzero()[0]
            owners = request_ids[rows].tolist()
            refused = self._masks.accept(owners, tokens[rows].tolist())
            for owner in owners if refused or self._dead_ends else ():
                if reason := self._dead_ends.get((owner, offset)) or refused.get(owner):
                    failures[owner] = offset, reason
        return failures

    def _filled(self, request_ids: list[int], like: np.ndarray) -> np.ndarray:
        masks = np.empty((len(request_ids), like.shape[1]), np.int32)
        self._masks.fill(request_ids, masks)
        return masks
