"""`everyflop bench collectives`: measure collectives, or read an nccl-tests log."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from everyflop.core.errors import EveryflopError, InputError

app = typer.Typer(add_completion=False)

MAX_MESSAGE_BYTES = 16 << 30


@app.command()
def collectives(
    from_log: Annotated[list[Path] | None, Option(help="Read this output of nccl-tests, and measure nothing.")] = None,
    json_path: Annotated[Path | None, Option("--json", help="Save the results, after each sweep.")] = None,
    link_gb_s: Annotated[float | None, Option(help="One direction. Default: the GPU's datasheet.", min=0.001)] = None,
    ranks: Annotated[int | None, Option(help="Default: every GPU, or 2 on the CPU.", min=1, max=256)] = None,
    names: Annotated[
        str, Option("--collectives", help="Which to measure, between commas.")
    ] = "all_reduce,all_gather,reduce_scatter,broadcast,all_to_all",
    algorithms: Annotated[str, Option(help="Values of NCCL_ALGO to compare for all-reduce.")] = "Ring,Tree,NVLS",
    min_bytes: Annotated[str, Option(help="The smallest message.")] = "8",
    max_bytes: Annotated[str | None, Option(help="The largest. Default: 1G, or 4M on the CPU.")] = None,
    iterations: Annotated[int, Option(help="Calls in each timed round.", min=1)] = 20,
) -> None:
    """Bandwidth and latency of collectives. It starts torchrun itself; for several hosts, start it under torchrun."""
    from everyflop.bench.collectives.nccl_log import read_log
    from everyflop.bench.collectives.sweep import COLLECTIVES, Sweeps, write_sweeps
    from everyflop.bench.results import check_writable
    from everyflop.bench.tables import sweeps_table

    def notify(message: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(message, file=sys.stderr)

    if json_path and os.environ.get("RANK", "0") == "0":
        check_writable(json_path)
    stored = Sweeps()
    if from_log:
        stored.sweeps = [sweep for path in from_log for sweep in read_log(path, link_gb_s)]
    else:
        chosen = [name.strip().replace("-", "_") for name in names.split(",")]
        if unknown := set(chosen) - set(COLLECTIVES):
            raise InputError(f"--collectives takes {', '.join(COLLECTIVES)}, not {min(unknown)!r}.")
        smallest, largest = _bytes(min_bytes), max_bytes and _bytes(max_bytes)
        if largest and largest < smallest:
            raise InputError(f"--max-bytes ({max_bytes}) is below --min-bytes ({min_bytes}).")
        if "LOCAL_RANK" not in os.environ:
            _restart_under_torchrun(ranks)

        from everyflop.bench.collectives.measure import CollectiveTimer
        from everyflop.bench.saved import describe_machine

        timer = CollectiveTimer(iterations, link_gb_s, notify)
        largest = largest or max(smallest, 1 << 30 if timer.on_gpu else 4 << 20)
        sizes = [smallest << doublings for doublings in range((largest // smallest).bit_length())]
        stored.provenance = describe_machine() if timer.rank == 0 else {}
        for sweep in timer.sweeps(chosen, sizes, algorithms.replace(",", " ").split()):
            notify(f"Measured {sweep.describe()}.")
            stored.sweeps.append(sweep)
            if json_path and timer.rank == 0:
                write_sweeps(json_path, stored)
        timer.close()
        if timer.rank:
            return
    sweeps_table(stored.sweeps).print()
    if json_path and from_log:
        write_sweeps(json_path, stored)
    for sweep in stored.sweeps:
        for warning in sweep.warnings:
            notify(f"warning: {sweep.describe()}: {warning}")
    if any(sweep.wrong_values for sweep in stored.sweeps):
        raise EveryflopError("A collective gave wrong values.")


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12})\s*(?:([KMG])I?)?B?", text.strip().upper())
    size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
    if not 0 < size <= MAX_MESSAGE_BYTES:
        raise InputError(f"A size is from 1 to 16G, written like 4096, 64K or 1G, not {text!r}.")
    return size


def _restart_under_torchrun(ranks: int | None) -> None:
    import torch

    from everyflop.bench.study.launch import free_port

    gpus = torch.cuda.device_count()
    if gpus and (ranks or 0) > gpus:
        raise InputError(f"--ranks is {ranks}, and there are {gpus} GPUs.")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks or gpus or 2}"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    os.execv(sys.executable, [sys.executable, *launcher, *meeting, "-m", "--", "everyflop", *sys.argv[1:]])
