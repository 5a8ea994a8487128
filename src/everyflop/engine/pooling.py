"""The engine of a model that gives one vector for each text. It answers the same process as `Engine` does."""

from collections import deque

import numpy as np
import torch

from everyflop.core.config import EngineConfig
from everyflop.core.pooling import PoolRequest
from everyflop.core.request import EngineStats, StepOutput
from everyflop.engine.pooling_startup import start_pooling
from everyflop.engine.profiler import Profiler
from everyflop.hardware.ceilings import measure_ceilings
from everyflop.runner.pooling import Launched
from everyflop.scheduler.packing import Packer, PoolJob, Share


class PoolingEngine:
    """Not safe to call from two threads at once. Its callers check lengths and token ids."""

    def __init__(self, config: EngineConfig) -> None:
        self.runner, self.info, pass_tokens = start_pooling(config)
        self.profiler = Profiler(config.profiler_config)
        self._ceilings = measure_ceilings(self.runner.device, getattr(torch, self.info.dtype))
        self._packer = Packer(pass_tokens, self.info.max_num_seqs)
        self._jobs: dict[int, PoolJob] = {}
        self._in_flight: deque[tuple[list[Share], Launched]] = deque()
        self._steps, self._roofline_seconds = 0, 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._packer.waiting or self._in_flight)

    @property
    def has_a_full_pass(self) -> bool:
        return sum(job.tokens_left for job in self._packer.waiting) >= self._packer.max_tokens

    def pool(self, request: PoolRequest) -> None:
        self._jobs[request.id] = job = PoolJob(request)
        self._packer.waiting.append(job)

    def abort(self, request_id: int) -> None:
        if (job := self._jobs.pop(request_id, None)) and job in self._packer.waiting:
            self._packer.waiting.remove(job)

    def step(self) -> StepOutput:
        """Launches one pass and, on a GPU, reads the one before."""
        if shares := self._packer.next_pass():
            self._in_flight.append((shares, self._launch(shares)))
        pooled: dict[int, bytes] = {}
        if len(self._in_flight) > (bool(shares) and self.runner.device.type == "cuda"):
            shares, launched = self._in_flight.popleft()
            rows = launched.rows()
            for job, first, end in shares:
                job.rows.append(rows[: end - first].tobytes())
                rows = rows[end - first :]
                if end == len(job.lengths) and job.id in self._jobs:
                    del self._jobs[job.id]
                    pooled[job.id] = b"".join(job.rows)
        return StepOutput(pooled=pooled)

    def stats(self) -> EngineStats:
        return EngineStats(
            running=sum(share.end - share.first for shares, _ in self._in_flight for share in shares),
            waiting=sum(job.sequences_left for job in self._packer.waiting),
            steps=self._steps,
            roofline_seconds=self._roofline_seconds,
        )

    def listen(self, listener: object) -> None:
        """There is no cache to tell of."""

    def reset_prefix_cache(self) -> None:
        """Nor one to forget."""

    def audit(self) -> None:
        assert all(job.id in self._jobs for job in self._packer.waiting)

    def close(self) -> None:
        self._in_flight.clear()

    def _launch(self, shares: list[Share]) -> Launched:
        token_ids = np.concatenate([job.token_ids[job.starts[first] : job.starts[end]] for job, first, end in shares])
        lengths = np.concatenate([job.lengths[first:end] for job, first, end in shares])
        second_starts = np.concatenate([job.second_starts[first:end] for job, first, end in shares])
        self._steps += 1
        self._roofline_seconds += self.runner.backbone.work(lengths).seconds(self._ceilings)
        return self.runner.launch(token_ids, lengths, second_starts)
