"""`everyflop plan`: predict memory and speed from a config.json."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from everyflop.hardware.datasheets import DATASHEETS, find_datasheet
from everyflop.support.files import write_json

app = typer.Typer(add_completion=False)

FORMAT = "everyflop-plan"
VERSION = 1


@app.command()
def plan(
    model: Annotated[str, Argument(help="A config.json, its folder, or a Hub id. No weights are fetched.")],
    gpu: Annotated[str, Option(help=f"One of {', '.join(DATASHEETS)}.")],
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", help="How many GPUs.", min=1, max=1024)] = 1,
    quantization: Annotated[
        str | None, Option(help="bf16, fp8, int8, w4a16, nvfp4 or mxfp4. Default: the checkpoint's.")
    ] = None,
    kv_cache_dtype: Annotated[str, Option(help="auto, bf16 or fp8.")] = "auto",
    collectives: Annotated[
        Path | None, Option(help="All-reduce times: an nccl-tests log, or results of `bench collectives`.")
    ] = None,
    input_len: Annotated[int | None, Option(help="Prompt tokens. Default: 1,024.", min=1)] = None,
    output_len: Annotated[int | None, Option(help="Output tokens. Default: 128.", min=1)] = None,
    concurrency: Annotated[list[int] | None, Option(help="Give the ceilings for this many users.", min=1)] = None,
    gpu_memory_utilization: Annotated[float, Option(help="The share of memory that the engine takes.")] = 0.92,
    sources: Annotated[bool, Option("--sources", help="List the datasheet's figures and their sources.")] = False,
    json_path: Annotated[Path | None, Option("--json", help="Save the plan.")] = None,
) -> None:
    """Say whether a model fits, for how many users, and the most that the GPUs could deliver."""
    from everyflop.bench.planning.footprint import read_footprint
    from everyflop.bench.planning.plan import Deployment, make_plan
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
    print_plan(result, deployment)
    if sources:
        print_sources(sheet)
    if json_path:
        write_json(json_path, {"format": FORMAT, "version": VERSION, "model": model} | asdict(result))
