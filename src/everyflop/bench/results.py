"""What `bench serve` and `bench study` store, and what `report` and `compare` read."""

import os
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from everyflop.core.errors import InputError
from everyflop.support.files import write_json

FORMAT = "everyflop-bench-serve"
VERSION = 1
MAX_RESULT_BYTES = 64 << 20
MAX_PROMPTS = 1_000_000
PERCENTILES = (10, 25, 50, 75, 90, 95, 99, 99.9)
LIMITED_LATENCIES = ("ttft", "tpot", "e2el")

Metrics = dict[str, int | float | None]
Stored = TypeVar("Stored")


class Load(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """One point of a load test. With neither a rate nor a concurrency, every request is sent at once."""

    num_prompts: int | None = None
    input_len: int = 1024
    output_len: int = 128
    prefix_len: int = 0  # The leading part of input_len that all requests share.
    range_ratio: float = 0.0
    max_concurrency: int | None = None
    request_rate: float | None = None
    duration: float | None = None
    trace: str | None = None
    trace_speed: float = 1.0
    max_model_len: int | None = None
    goodput: dict[str, float] = {}
    repeats: int = 1
    num_warmups: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        counts = ("num_prompts", "input_len", "output_len", "max_concurrency", "max_model_len", "repeats")
        positive = {name: getattr(self, name) for name in (*counts, "request_rate", "duration", "trace_speed")}
        for name, value in (positive | {f"the {name} limit": ms for name, ms in self.goodput.items()}).items():
            if value is not None and not (isfinite(value) and value > 0):
                raise InputError(f"{name} must be a number above 0, not {value}.")
        for name in ("prefix_len", "num_warmups", "seed"):
            if (getattr(self, name) or 0) < 0:
                raise InputError(f"{name} must be 0 or more, not {getattr(self, name)}.")
        if not 0 <= self.range_ratio < 1:
            raise InputError(f"range_ratio must be from 0 to below 1, not {self.range_ratio}.")
        if self.prefix_len >= self.input_len:
            raise InputError(f"prefix_len ({self.prefix_len}) is part of input_len ({self.input_len}): make it less.")
        if unknown := set(self.goodput) - set(LIMITED_LATENCIES):
            raise InputError(f"goodput takes limits on {', '.join(LIMITED_LATENCIES)}, not {min(unknown)!r}.")

    def describe_requests(self) -> str:
        if self.trace:
            return Path(self.trace).name + (f" at {self.trace_speed:g}x" if self.trace_speed != 1 else "")
        shared = f" ({self.prefix_len} shared)" if self.prefix_len else ""
        return f"{self.input_len} in{shared}, {self.output_len} out"

    def describe(self) -> str:
        parts = [self.describe_requests()]
        if self.request_rate:
            parts.append(f"{self.request_rate:.4g} requests/s")
        if self.max_concurrency:
            parts.append(f"{self.max_concurrency} concurrent")
        return ", ".join(parts)


class Setup(Struct, kw_only=True):
    """What was measured. A field is None where neither the user nor the server said."""

    model: str | None = None
    backend: str = "openai"
    prompt_format: str = "text"
    ignore_eos: bool = True
    extra_body: dict[str, Any] = field(default_factory=dict)
    model_config: str | None = None
    gpu: str | None = None
    tp: int = 1
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    speculative: bool = False
    base_url: str | None = None
    server_version: str | None = None
    command: str | None = None
    provenance: dict[str, Any] = field(default_factory=dict)  # Of the machine that ran the measuring tool.


class Finding(Struct, frozen=True):
    """A reason to doubt a figure."""

    code: str
    message: str


class RooflinePlace(Struct, kw_only=True):
    """A run's point on the chart, and the roof of all its GPUs together."""

    flops_per_byte: float
    achieved_tflops: float
    peak_tflops: float
    peak_tb_s: float


class Roofline(Struct, kw_only=True):
    """`basis` says where the device's limits came from: its datasheet, or measured."""

    ceiling_tokens_s: float
    share: float
    basis: str = "datasheet"
    place: RooflinePlace | None = None


class Run(Struct, kw_only=True):
    """One load on one server. `metrics` holds the means of `repeats`, and `intervals` their 95% bounds."""

    load: Load
    metrics: Metrics
    repeats: list[Metrics]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    percentiles_ms: dict[str, list[float]] = field(default_factory=dict)  # At PERCENTILES, over all repeats.
    warnings: list[Finding] = field(default_factory=list)
    roofline: Roofline | None = None


class Case(Struct, kw_only=True):
    label: str
    setup: Setup
    runs: list[Run] = field(default_factory=list)
    error: str | None = None
    fingerprint: str | None = None  # Of the study's definition of the case, so that a resume matches like with like.


class Published(Struct, kw_only=True, forbid_unknown_fields=True):
    """Someone else's figure. It is shown apart from the measured ones."""

    label: str
    input_len: int
    output_len: int
    output_throughput: float
    source: str


class Results(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    title: str = ""
    waterfall: bool = False
    max_rate_within_limits: float | None = None
    published: list[Published] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)


def check_writable(path: Path) -> None:
    """Fail before a long run, not after it."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"Cannot write a file at {path}.")


def write_results(path: Path, results: Results, headline: Run | None = None) -> None:
    """The `headline` run's figures also stand at the top level, where scripts written for vLLM look."""
    top = headline.metrics | {"intervals": headline.intervals, "warnings": headline.warnings} if headline else {}
    write_json(path, msgspec.to_builtins({"format": FORMAT, "version": VERSION} | top | msgspec.to_builtins(results)))


def convert_stored(document: dict[str, Any], kind: type[Stored], newest: int, path: Path) -> Stored:
    """Check a stored document's version, then its shape."""
    version = document.get("version", document.get("format_version"))
    if version not in range(1, newest + 1):
        raise InputError(f"{path} has format version {version!r}; this release reads up to {newest}.")
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
