"""Runs commands in this process, and the load generator under a clock that no other program can disturb."""

import asyncio
import selectors
import socket
from importlib import import_module

from aiohttp import web
from typer.testing import CliRunner

from everyflop.bench.load.client import Job, run_job
from everyflop.bench.load.metrics import combine, summarise
from everyflop.bench.load.protocols import request_body, route
from everyflop.bench.load.workload import PromptWriter, plan_requests
from everyflop.bench.results import Case, Load, Results, Setup

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def command(module, *arguments):
    """Errors that the command line would print are raised."""
    app = import_module(f"everyflop.cli.{module}").app
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(0)
        if not events:
            assert timeout is not None, "nothing left to wait for"
            self.now += timeout or 1e-5
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time moves only when no socket is ready. Socket pairs deliver at once, so every run is the same."""

    def __init__(self):
        self.clock = _SkippingSelector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now

    async def create_connection(self, protocol_factory, host, port, ssl):
        ours, theirs = socket.socketpair()
        await self.connect_accepted_socket(self.server, theirs)
        return await self.connect_accepted_socket(protocol_factory, ours)


def virtual_trial(mock, load, backend="openai", stall=None, timeout_s=60):
    """`stall=(at, seconds)` freezes the client, as a busy machine would. Returns the trial and its figures."""
    setup, shapes = Setup(model="mock", backend=backend), plan_requests(load)
    prompts = PromptWriter().write(shapes, 0)
    job = Job(
        "http://mock.invalid" + route(setup),
        [request_body(setup, prompt, shape.output_len) for prompt, shape in zip(prompts, shapes, strict=True)],
        None if shapes[0].due is None else [shape.due for shape in shapes],
        load.max_concurrency,
        has_end_marker=backend != "triton",
        timeout_s=timeout_s,
    )

    async def run():
        loop = asyncio.get_running_loop()
        runner = web.AppRunner(mock.app(), access_log=None, handler_cancellation=True)
        await runner.setup()
        loop.server = runner.server
        if stall:
            loop.call_later(stall[0], lambda: setattr(loop.clock, "now", loop.clock.now + stall[1]))
        try:
            return await run_job(job, loop.time, lambda: None)
        finally:
            await runner.cleanup()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        trial = runner.run(run())
    return trial, summarise(trial, shapes, load.goodput)[0]


def results_of(repeats, load=None, **setup):
    run = combine(load or Load(max_concurrency=8), repeats)
    return Results(cases=[Case(label="server", setup=Setup(model="m", **setup), runs=[run])])


NCCL_COLUMNS = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"


def made_up_log(wrong=0):
    """All-reduce on 4 ranks that takes 10 us plus a byte at 200 GB/s."""
    rows = []
    for size in (8**power for power in range(1, 11)):
        time = 10 + size / 200_000
        half = f"{time:.2f} {size / time / 1000:.2f} {1.5 * size / time / 1000:.2f} {wrong}"
        rows.append(f"  {size} {size // 4} float sum -1 {half} {half}\n")
    return NCCL_COLUMNS + "".join(rows) + "# Out of bounds values : 0 OK\n"
