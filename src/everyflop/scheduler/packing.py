"""Packs the sequences of waiting requests into passes, with no padding. Requests share each pass equally."""

from collections import deque
from typing import NamedTuple

import numpy as np

from everyflop.core.pooling import PoolRequest


class PoolJob:
    """A request's sequences before `launched` are in passes, whose rows gather in `rows`."""

    def __init__(self, request: PoolRequest) -> None:
        self.id, self.launched = request.id, 0
        self.token_ids = np.frombuffer(request.token_ids, np.int32)
        self.lengths = np.array(request.lengths, np.int32)
        self.second_starts = np.array(request.second_starts or request.lengths, np.int32)
        self.starts = np.concatenate([[0], self.lengths.cumsum()])
        self.rows: list[bytes] = []

    @property
    def sequences_left(self) -> int:
        return len(self.lengths) - self.launched

    @property
    def tokens_left(self) -> int:
        return int(self.starts[-1] - self.starts[self.launched])


class Share(NamedTuple):
    job: PoolJob
    first: int
    end: int


class Packer:
    """A sequence that is longer than `max_tokens` gets a pass of its own."""

    def __init__(self, max_tokens: int, max_sequences: int) -> None:
        self.max_tokens, self.max_sequences = max_tokens, max_sequences
        self.waiting: deque[PoolJob] = deque()

    def next_pass(self) -> list[Share]:
        """A request that is not finished goes to the back, so a large one keeps no small one waiting."""
        shares: list[Share] = []
        tokens, sequences = self.max_tokens, self.max_sequences
        while self.waiting and sequences:
            job, rivals = self.waiting[0], len(self.waiting)
            first, offset = job.launched, job.starts[job.launched]
            if shares and job.lengths[first] > tokens:
                break
            fitting = int(job.starts.searchsorted(offset + tokens // rivals, "right")) - 1 - first
            job.launched += max(1, min(fitting, sequences // rivals))
            shares.append(Share(self.waiting.popleft(), first, job.launched))
            tokens -= int(job.starts[job.launched] - offset)
            sequences -= job.launched - first
            if job.sequences_left:
                self.waiting.append(job)
        return shares
