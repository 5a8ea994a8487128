"""Runs a job in this process, or deals it out to several."""

import asyncio
import gc
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from everyflop.bench.load.client import Job, Trial, run_job
from everyflop.core.errors import EveryflopError

WORKER_START_TIMEOUT_S = 120


def _allow_many_sockets() -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _run_here(job: Job, on_done: Callable[[], None]) -> Trial:
    _allow_many_sockets()
    # A full collection over the caller's heap would stall every stream; frozen objects are not visited.
    gc.freeze()
    try:
        with asyncio.Runner(loop_factory=_new_event_loop) as runner:
            return runner.run(run_job(job, time.perf_counter, on_done))
    finally:
        gc.unfreeze()


def _serve_jobs(pipe: Connection, start_line: Any, done_counts: Any, number: int) -> None:
    def count() -> None:
        done_counts[number] += 1

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            job = pipe.recv()
            start_line.wait(WORKER_START_TIMEOUT_S)
            pipe.send(_run_here(job, count))


def _deal(job: Job, number: int, processes: int) -> Job:
    concurrency = job.concurrency and len(range(number, job.concurrency, processes))
    due = job.due and job.due[number::processes]
    return replace(job, bodies=job.bodies[number::processes], due=due, concurrency=concurrency)


class Generator:
    """Keeps its worker processes between jobs. `advance(n)` is told of each n requests that end."""

    def __init__(self, advance: Callable[[int], None] = lambda count: None) -> None:
        self._advance = advance
        self._workers: list[tuple[BaseProcess, Connection]] = []

    def run(self, job: Job, processes: int = 1) -> Trial:
        processes = min(processes, len(job.bodies), job.concurrency or processes)
        if processes == 1:
            return _run_here(job, lambda: self._advance(1))
        if processes != len(self._workers):
            self._start(processes)
        try:
            shares = self._run_workers(job)
        except (EOFError, ConnectionError) as error:
            raise EveryflopError("A process of the load generator died. Is the machine out of memory?") from error
        outcomes = [shares[index % processes].outcomes[index // processes] for index in range(len(job.bodies))]
        lags = [lag for share in shares for lag in share.lags]
        return Trial(outcomes, lags, max(share.cpu_share for share in shares), processes)

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _start(self, processes: int) -> None:
        self.close()
        context = multiprocessing.get_context("spawn")
        self._start_line, self._done_counts = context.Barrier(processes), context.RawArray("q", processes)
        for number in range(processes):
            ours, theirs = context.Pipe()
            arguments = (theirs, self._start_line, self._done_counts, number)
            process = context.Process(target=_serve_jobs, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _run_workers(self, job: Job) -> list[Trial]:
        pipes = [pipe for _, pipe in self._workers]
        reported = sum(self._done_counts)
        for number, pipe in enumerate(pipes):
            pipe.send(_deal(job, number, len(pipes)))
        shares: dict[Any, Trial] = {}
        while waiting := [pipe for pipe in pipes if pipe not in shares]:
            ready = wait(waiting, timeout=0.25)
            shares |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
            done = sum(self._done_counts)
            self._advance(done - reported)
            reported = done
        return [shares[pipe] for pipe in pipes]
