"""One collective timed over message sizes, what follows from it, and how it is stored."""

from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from everyflop.hardware.datasheets import match_device
from everyflop.support.files import write_json

FORMAT = "everyflop-bench-collectives"
VERSION = 1
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
SMALL_MESSAGE_BYTES = 4096  # Up to here the time is all latency, on any link worth measuring.


def bus_factor(collective: str, ranks: int) -> float:
    """Bytes through the busiest link for each byte of the message, as nccl-tests defines bus bandwidth."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


class Point(Struct, kw_only=True):
    size_bytes: int
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    in_place: bool = False


class Sweep(Struct, kw_only=True):
    """The fields after `warnings` are filled in by `analyse`."""

    collective: str | None = None
    ranks: int | None = None
    hosts: int | None = None
    device: str | None = None
    algorithm: str | None = None
    graph: bool = False
    wrong_values: int | None = None  # None where the values were not checked.
    warnings: list[str] = field(default_factory=list)
    peak_busbw_gb_s: float = 0.0
    peak_algbw_gb_s: float = 0.0
    latency_floor_us: float | None = None
    fit_latency_us: float | None = None
    fit_algbw_gb_s: float | None = None
    link_gb_s: float | None = None
    share_of_link: float | None = None
    points: list[Point] = field(default_factory=list)

    def describe(self) -> str:
        parts = (self.collective or "collective", self.ranks and f"{self.ranks} ranks", self.algorithm)
        return ", ".join(str(part) for part in (*parts, self.graph and "graph") if part)

    def time_us(self, size_bytes: float) -> float:
        """Interpolated between the measured sizes, and at the last one's bandwidth beyond them."""
        sizes = sorted({point.size_bytes for point in self.points})
        times = [min(point.time_us for point in self.points if point.size_bytes == size) for size in sizes]
        return float(np.interp(size_bytes, sizes, times)) * max(size_bytes / sizes[-1], 1)


class Sweeps(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    provenance: dict[str, Any] = field(default_factory=dict)
    sweeps: list[Sweep] = field(default_factory=list)


def analyse(sweep: Sweep, link_gb_s: float | None = None) -> Sweep:
    sweep.peak_busbw_gb_s = max(point.busbw_gb_s for point in sweep.points)
    sweep.peak_algbw_gb_s = max(point.algbw_gb_s for point in sweep.points)
    if small := [point.time_us for point in sweep.points if point.size_bytes <= SMALL_MESSAGE_BYTES]:
        sweep.latency_floor_us = median(small)
    _fit(sweep)
    # Between hosts the network is the link, and a datasheet says nothing of that.
    sheet = match_device(sweep.device or "") if sweep.hosts == 1 else None
    sweep.link_gb_s = link_gb_s or (sheet.link_gb_s if sheet else None)
    if sweep.ranks == 1:
        sweep.warnings.append("With one rank nothing crosses a link, so only the cost of a call is measured.")
    elif sweep.link_gb_s:
        sweep.share_of_link = sweep.peak_busbw_gb_s / sweep.link_gb_s
        # NVLS reduces in the switch, so an all-reduce moves as little as half of what bus bandwidth assumes.
        if sweep.share_of_link > (2 if sweep.collective == "all_reduce" and sweep.algorithm != "Ring" else 1):
            sweep.warnings.append(f"The bus bandwidth is above the link's {sweep.link_gb_s:g} GB/s: one is wrong.")
    if sweep.wrong_values:
        sweep.warnings.append(f"{sweep.wrong_values:,} values came out wrong, so the times mean nothing.")
    return sweep


def _fit(sweep: Sweep) -> None:
    """time = latency + size / bandwidth, by relative error: plain least squares would fit only the largest sizes."""
    sizes_mb = np.array([point.size_bytes / 1e6 for point in sweep.points])
    times = np.array([point.time_us for point in sweep.points])
    if len(set(sizes_mb)) < 3:
        return
    us_per_mb, latency = np.polyfit(sizes_mb, times, 1, w=1 / times)
    if us_per_mb > 0 and latency > 0:
        sweep.fit_latency_us, sweep.fit_algbw_gb_s = float(latency), float(1000 / us_per_mb)


def write_sweeps(path: Path, stored: Sweeps) -> None:
    """The first sweep's figures also stand at the top level."""
    document = msgspec.to_builtins(stored)
    headline = {key: value for key, value in document["sweeps"][0].items() if key != "points"}
    write_json(path, {"format": FORMAT, "version": VERSION} | headline | document)
