"""`everyflop plan`: predict memory and speed from a config.json."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer
from typer import Argument, Option

from everyflop.cli.goodput import limits_ms
from everyflop.core.errors import InputError
from everyflop.hardware.datasheets import DATASHEETS, find_datasheet
from everyflop.support.files import write_json

app = typer.Typer(add_completion=False)

FORMAT = "everyflop-plan"
VERSION = 1


def _splitting(text: str) -> Any:
    return Option(help=text, rich_help_panel="Prefill and decode")


def _offloading(text: str) -> Any:
    return Option(help=text, min=0, rich_help_panel="Larger than the card")


@app.command()
def plan(
    model: Annotated[
        str, Argument(help="A config.json, its folder, a GGUF model, or a Hub id. No weights are fetched.")
    ],
    gpu: Annotated[str, Option(help=f"One of {', '.join(DATASHEETS)}.")],
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", help="How many GPUs.", min=1, max=1024)] = 1,
    quantization: Annotated[
        str | None, Option(help="bf16, fp8, int8, w4a16, w4a8, nvfp4 or mxfp4. Default: the checkpoint's.")
    ] = None,
    kv_cache_dtype: Annotated[str, Option(help="auto, bf16, fp8 or nvfp4.")] = "auto",
    collectives: Annotated[
        Path | None, Option(help="All-reduce times: an nccl-tests log, or results of `bench collectives`.")
    ] = None,
    input_len: Annotated[int | None, Option(help="Prompt tokens. Default: 1,024.", min=1)] = None,
    output_len: Annotated[int | None, Option(help="Output tokens. Default: 128.", min=1)] = None,
    concurrency: Annotated[list[int] | None, Option(help="Give the ceilings for this many users.", min=1)] = None,
    gpu_memory_utilization: Annotated[float, Option(help="The share of memory that the engine takes.")] = 0.92,
    cpu_offload_gb: Annotated[float, _offloading("GiB of weights to take off the card.")] = 0,
    host_memory_gb: Annotated[float | None, _offloading("GiB free on the host. Default: this machine's.")] = None,
    host_link_gb_s: Annotated[float | None, _offloading("GB/s from the host. Default: 25 on PCIe 4, 50 on 5.")] = None,
    trace: Annotated[Path | None, _splitting("An Azure, Mooncake or ShareGPT file: should its fleet be split?")] = None,
    goodput: Annotated[list[str] | None, _splitting("Limits in ms: ttft:1000,tpot:30,itl:100,e2el:20000.")] = None,
    gpus: Annotated[int | None, _splitting("GPUs in the fleet. Default: 8 replicas.")] = None,
    attainment: Annotated[float, _splitting("The share of requests that must meet the limits.")] = 0.9,
    efficiency: Annotated[float, _splitting("The share of the datasheet's rates that steps reach.")] = 0.7,
    kv_link_gb_s: Annotated[float | None, _splitting("GB/s of KV into each GPU. Default: half its link's.")] = None,
    sources: Annotated[bool, Option("--sources", help="List the datasheet's figures and their sources.")] = False,
    json_path: Annotated[Path | None, Option("--json", help="Save the plan.")] = None,
) -> None:
    """Say whether a model fits, for how many users, and the most that the GPUs could deliver."""
    from everyflop.bench.disaggregation.advice import MOST_REQUESTS, Targets, advise
    from everyflop.bench.disaggregation.printing import print_advice
    from everyflop.bench.load.traces import read_trace
    from everyflop.bench.planning.footprint import read_footprint
    from everyflop.bench.planning.offload import plan_offload, usual_link_gb_s
    from everyflop.bench.planning.plan import GIB, Deployment, make_plan
    from everyflop.bench.planning.printing import print_plan, print_sources
    from everyflop.bench.saved import read_all_reduce

    sheet = find_datasheet(gpu)
    all_reduce = read_all_reduce(collectives, tp) if collectives else None
    footprint = read_footprint(model, quantization, kv_cache_dtype)
    deployment = Deployment(footprint, sheet, tp, gpu_memory_utilization, all_reduce)
    half_context = max(footprint.spec.max_context // 2, 1)
    result = make_plan(
        deployment, input_len or min(1024, half_context), output_len or min(128, half_context), concurrency
    )
    advice = None
    if trace:
        link_gb_s = sheet.link_gb_s / 2 if kv_link_gb_s is None else kv_link_gb_s
        targets = Targets(limits_ms(goodput or []), 8 * tp if gpus is None else gpus, attainment, efficiency, link_gb_s)
        advice = advise(deployment, read_trace(trace, MOST_REQUESTS), targets)
    elif goodput or gpus is not None:
        raise InputError("--goodput and --gpus plan a fleet for a trace. Give --trace with them.")
    host_bytes = psutil.virtual_memory().available if host_memory_gb is None else host_memory_gb * GIB
    offload = plan_offload(deployment, host_bytes, host_link_gb_s or usual_link_gb_s(sheet), cpu_offload_gb * GIB)
    print_plan(result, deployment)
    if offload:
        print(f"\n{offload.summary}")
    if advice:
        print_advice(advice, deployment.tp)
    if sources:
        print_sources(sheet)
    if json_path:
        saved = {"format": FORMAT, "version": VERSION, "model": model} | asdict(result)
        saved |= {"offload": asdict(offload)} if offload else {}
        write_json(json_path, saved | ({"disaggregation": asdict(advice)} if advice else {}))
