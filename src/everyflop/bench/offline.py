"""A file of `bench throughput`, as the results that reports and comparisons take. It needs no torch."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from everyflop.bench.physics import place_on_roofline
from everyflop.bench.results import Case, Load, Metrics, Results, Roofline, Run, Setup
from everyflop.hardware.datasheets import match_device
from everyflop.hardware.roofline import Ceilings, Work

FORMAT = "everyflop.throughput"
VERSION = 1


class Record(Struct, kw_only=True):
    hardware: str
    versions: dict[str, str]
    commit: str | None
    measured_at: str
    engine: dict[str, Any]
    workload: dict[str, int]
    ceilings: Ceilings
    work: Work | None = None
    duration: Annotated[float, Meta(gt=0)]
    total_output_tokens: int
    output_throughput: float
    roofline_throughput: float
    roofline_share: float


def as_results(record: Record, label: str) -> Results:
    engine, lengths = record.engine, record.workload
    requests = lengths.get("num_prompts", 1)
    users = min(engine.get("max_num_seqs") or requests, requests)
    load = Load(
        num_prompts=requests,
        input_len=lengths.get("input_len", 0),
        output_len=lengths.get("output_len", 0),
        max_concurrency=users,
    )
    metrics: Metrics = {
        "duration": record.duration,
        "completed": requests,
        "failed": 0,
        "total_input_tokens": requests * load.input_len,
        "total_output_tokens": record.total_output_tokens,
        "request_throughput": requests / record.duration,
        "output_throughput": record.output_throughput,
        "total_token_throughput": (requests * load.input_len + record.total_output_tokens) / record.duration,
        "max_concurrent_requests": users,
        "shareable_token_share": 0,
    }
    share = record.roofline_share
    place = place_on_roofline(record.work, record.ceilings, share) if record.work else None
    roofline = Roofline(ceiling_tokens_s=record.roofline_throughput, share=share, basis="measured", place=place)
    sheet = match_device(record.hardware)
    setup = Setup(
        model=engine.get("model"),
        backend="offline",
        prompt_format="tokens",
        gpu=sheet.key if sheet else record.hardware,
        quantization=engine.get("quantization"),
        kv_cache_dtype=engine.get("kv_cache_dtype"),
        provenance={
            name: getattr(record, name) for name in ("hardware", "versions", "commit", "measured_at", "engine")
        },
    )
    run = Run(load=load, metrics=metrics, repeats=[metrics], roofline=roofline)
    return Results(cases=[Case(label=label, setup=setup, runs=[run])])
