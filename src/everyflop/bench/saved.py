"""Opens any file of results, whichever command wrote it."""

import os
import platform
from pathlib import Path
from typing import Any

from everyflop.bench import offline, results
from everyflop.bench.collectives import sweep
from everyflop.bench.collectives.nccl_log import MAX_LOG_BYTES, read_log
from everyflop.bench.collectives.sweep import Sweep, Sweeps
from everyflop.bench.provenance import provenance
from everyflop.bench.results import MAX_RESULT_BYTES, Results, convert_stored
from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import local_device_name
from everyflop.support.files import read_json, read_text


def describe_machine() -> dict[str, Any]:
    return provenance(local_device_name() or f"{platform.machine()} CPU, {os.cpu_count()} cores")


def read_saved(path: Path) -> Results | Sweeps:
    document = read_json(path, MAX_RESULT_BYTES)
    kind = document.get("format") if isinstance(document, dict) else None
    if kind == results.FORMAT:
        return convert_stored(document, Results, results.VERSION, path)
    if kind == offline.FORMAT:
        return offline.as_results(convert_stored(document, offline.Record, offline.VERSION, path), path.stem)
    if kind == sweep.FORMAT:
        return convert_stored(document, Sweeps, sweep.VERSION, path)
    raise InputError(f"{path} is not a result of `everyflop bench` serve, study, throughput or collectives.")


def read_results(path: Path) -> Results:
    saved = read_saved(path)
    if not isinstance(saved, Results):
        raise InputError(f"{path} holds collectives, where results of serve, study or throughput are needed.")
    return saved


def read_all_reduce(path: Path, ranks: int) -> Sweep:
    """The file's all-reduce that is nearest to `ranks`, and of those the quickest for a small message."""
    if read_text(path, MAX_LOG_BYTES).lstrip().startswith("{"):
        saved = read_saved(path)
        sweeps = saved.sweeps if isinstance(saved, Sweeps) else []
    else:
        sweeps = read_log(path)
    usable = [s for s in sweeps if s.collective == "all_reduce" and s.latency_floor_us and s.ranks != 1 and s.points]
    if not usable:
        raise InputError(
            f"{path} has no all-reduce among two or more ranks with messages of {sweep.SMALL_MESSAGE_BYTES:,} bytes "
            "or less. Decoding sends small ones: start the sweep at 8 bytes."
        )
    return min(usable, key=lambda s: (abs((s.ranks or ranks) - ranks), s.latency_floor_us))
