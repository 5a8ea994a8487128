"""What `everyflop bench kernels` stores, and its table."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from everyflop.bench.results import convert_stored
from everyflop.bench.tables import Table, figure
from everyflop.core.errors import InputError
from everyflop.support.files import read_json, write_json

FORMAT = "everyflop-kernel-bench"
VERSION = 1
MAX_BYTES = 16 << 20

# A peer is the best that a library offers. A baseline is the plain way that the cookbook improves on.
Role = Literal["ours", "peer", "baseline"]


class KernelUse(Struct):
    kernel: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instructions: tuple[str, ...]


class Entry(Struct):
    """One contender. Without `seconds`, `note` says why."""

    name: str
    role: Role
    seconds: float | None = None
    share_of_peer: float | None = None
    share_of_roofline: float | None = None
    error: float | None = None
    wrong: bool = False
    peak_bytes: int | None = None
    kernels: list[KernelUse] = field(default_factory=list)
    note: str | None = None


class ContestResult(Struct):
    name: str
    workload: str
    size: int
    flops: float
    bytes_moved: float
    memory_bound: bool
    tolerance: float
    peer: str | None
    entries: list[Entry]

    def rate(self, entry: Entry) -> str:
        if not entry.seconds:
            return "-"
        amount, unit = (self.bytes_moved, "TB/s") if self.memory_bound else (self.flops, "TFLOP/s")
        return f"{figure(amount / entry.seconds / 1e12)} {unit}"


class KernelResults(Struct, kw_only=True):
    """`roofline` says where the ceilings behind `share_of_roofline` come from, and what they are."""

    format: str = FORMAT
    version: int = VERSION
    provenance: dict[str, Any] = field(default_factory=dict)
    roofline: dict[str, Any] = field(default_factory=dict)
    contests: list[ContestResult] = field(default_factory=list)


def write_kernel_results(path: Path, results: KernelResults) -> None:
    write_json(path, msgspec.to_builtins(results))


def read_kernel_results(path: Path) -> KernelResults:
    document = read_json(path, MAX_BYTES)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a result of `everyflop bench kernels`.")
    return convert_stored(document, KernelResults, VERSION, path)


def contest_table(contest: ContestResult) -> Table:
    """For a call of several kernels, the resources are the largest of each."""

    def share(value: float | None) -> str:
        return "-" if value is None else f"{figure(100 * value)}%"

    def row(entry: Entry) -> list[str]:
        resources = [
            f"{max(getattr(kernel, name) for kernel in entry.kernels):,}" if entry.kernels else "-"
            for name in ("registers", "spill_bytes", "shared_bytes")
        ]
        return [
            entry.name + (f" ({entry.note})" if entry.note else ""),
            figure(entry.seconds * 1e6) if entry.seconds else "-",
            *(contest.rate(entry), share(entry.share_of_peer), share(entry.share_of_roofline)),
            "-" if entry.error is None else f"{entry.error:.1e}",
            "-" if entry.peak_bytes is None else figure(entry.peak_bytes / 2**20),
            *resources,
        ]

    header = "us", "rate", "of peer", "of roofline", "error", "peak MiB", "registers", "spill B", "shared B"
    return Table((f"{contest.name}: {contest.workload}", *header), [row(entry) for entry in contest.entries])
