"""Times collectives on the ranks that torchrun started: NCCL on GPUs, gloo on CPUs."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from everyflop.bench.collectives.sweep import Point, Sweep, analyse, bus_factor

ROUNDS = 3
TIMEOUT = timedelta(minutes=5)
ELEMENT_BYTES = 4
PERIOD = 251  # A prime, so that a piece in the wrong place does not hold the right values.


@dataclass
class _Call:
    """`result` must equal `expected()` after one `run()`."""

    run: Callable[[], object]
    result: Tensor
    expected: Callable[[], Tensor]


class CollectiveTimer:
    def __init__(self, iterations: int, link_gb_s: float | None, notify: Callable[[str], None]) -> None:
        self._iterations, self._link_gb_s, self._notify = iterations, link_gb_s, notify
        # The names that newer versions of torch prefer do not exist in 2.11.
        warnings.filterwarnings("ignore", ".*_tensor` is deprecated", FutureWarning)
        self.on_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self._device)
        dist.init_process_group("nccl" if self.on_gpu else "gloo", timeout=TIMEOUT)
        self.rank, self._ranks = dist.get_rank(), dist.get_world_size()

    def close(self) -> None:
        dist.destroy_process_group()

    def sweeps(self, collectives: Sequence[str], sizes: Sequence[int], algorithms: Sequence[str]) -> Iterator[Sweep]:
        """Each collective as NCCL chooses to run it, then all-reduce under each of `algorithms`."""
        modes = (False, True) if self.on_gpu else (False,)
        for collective in collectives:
            for graph in modes:
                yield self._sweep(collective, sizes, None, os.environ.get("NCCL_ALGO"), graph)
        if not self.on_gpu:
            self._notify("Graphs and the choice of algorithm need NCCL, so gloo ran eagerly with its own.")
            return
        for algorithm in algorithms if "all_reduce" in collectives else ():
            if group := self._group_using(algorithm):
                for graph in modes:
                    yield self._sweep("all_reduce", sizes, group, algorithm, graph)

    def _group_using(self, algorithm: str) -> dist.ProcessGroup | None:
        # NCCL reads the variable whenever it builds a communicator, which torch does at a group's first call.
        os.environ["NCCL_ALGO"] = algorithm
        group = dist.new_group(timeout=TIMEOUT)
        try:
            dist.all_reduce(torch.zeros(1024, device=self._device), group=group)
        except dist.DistBackendError as error:
            self._notify(f"{algorithm} is not available here: {str(error).strip().splitlines()[-1]}")
            return None
        return group

    def _sweep(
        self, collective: str, sizes: Sequence[int], group: dist.ProcessGroup | None, algorithm: str | None, graph: bool
    ) -> Sweep:
        sweep = Sweep(
            collective=collective,
            ranks=self._ranks,
            hosts=self._ranks // int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks)),
            device=torch.cuda.get_device_name() if self.on_gpu else "CPU (gloo)",
            algorithm=algorithm,
            graph=graph,
        )
        wrong = 0
        for piece in sorted({max(size // (ELEMENT_BYTES * self._ranks), 1) for size in sizes}):
            call = self._prepare(collective, piece, group)
            call.run()
            wrong += int((call.result != call.expected()).sum())
            time_us = self._time_us(call.run, graph)
            size = piece * self._ranks * ELEMENT_BYTES
            algbw = size / time_us / 1000
            busbw = algbw * bus_factor(collective, self._ranks)
            in_place = collective in ("all_reduce", "broadcast")
            sweep.points.append(
                Point(size_bytes=size, time_us=time_us, algbw_gb_s=algbw, busbw_gb_s=busbw, in_place=in_place)
            )
        sweep.wrong_values = int(self._over_ranks(wrong, dist.ReduceOp.SUM))
        return analyse(sweep, self._link_gb_s)

    def _prepare(self, collective: str, piece: int, group: dist.ProcessGroup | None) -> _Call:
        """The message is `piece` elements for each rank. Values are small whole numbers, so sums are exact."""
        rank, ranks = self.rank, range(self._ranks)
        base = (torch.arange(piece * len(ranks), device=self._device) % PERIOD).float()
        own = slice(rank * piece, (rank + 1) * piece)
        data = base + rank * PERIOD

        def total() -> Tensor:
            return base * len(ranks) + sum(ranks) * PERIOD

        if collective == "all_reduce":
            return _Call(lambda: dist.all_reduce(data, group=group), data, total)
        if collective == "broadcast":
            root = ranks[-1]  # Not 0, which would hide a root that is ignored.
            return _Call(lambda: dist.broadcast(data, root, group=group), data, lambda: base + root * PERIOD)
        out = torch.full_like(data, float("nan"))
        if collective == "reduce_scatter":
            part = out[:piece]
            return _Call(lambda: dist.reduce_scatter_tensor(part, data, group=group), part, lambda: total()[own])

        def from_each_rank(part: slice) -> Tensor:
            return torch.cat([base[part] + sender * PERIOD for sender in ranks])

        if collective == "all_gather":
            first = data[:piece]
            return _Call(
                lambda: dist.all_gather_into_tensor(out, first, group=group), out, lambda: from_each_rank(slice(piece))
            )
        return _Call(lambda: dist.all_to_all_single(out, data, group=group), out, lambda: from_each_rank(own))

    def _time_us(self, run: Callable[[], object], graph: bool) -> float:
        """The slowest rank's mean over back-to-back calls; the median of a few such rounds."""

        def calls() -> None:
            for _ in range(self._iterations):
                run()

        launch: Callable[[], None] = calls
        if graph:
            torch.cuda.synchronize()
            captured = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls CUDA events, which a global capture would forbid.
            with torch.cuda.graph(captured, capture_error_mode="thread_local"):
                calls()
            launch = captured.replay
        launch()
        rounds = []
        for _ in range(ROUNDS):
            self._over_ranks(0, dist.ReduceOp.MAX)  # Lines the ranks up, and drains the device.
            start = time.perf_counter()
            launch()
            if self.on_gpu:
                torch.cuda.synchronize()
            rounds.append(self._over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX))
        return median(rounds) / self._iterations * 1e6

    def _over_ranks(self, value: float, operation: "dist.ReduceOp.RedOpType") -> float:
        tensor = torch.tensor([value], dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
