"""`everyflop bench serve`: put load on any server and measure it."""

import json
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Option

from everyflop.cli.goodput import limits_ms
from everyflop.core.errors import EveryflopError, InputError

if TYPE_CHECKING:
    from everyflop.bench.results import Run

app = typer.Typer(add_completion=False)

Number = TypeVar("Number", int, float)


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **settings)


@app.command()
def serve(
    base_url: Annotated[str, _option("Server", "Such as http://127.0.0.1:8000.")],
    model: Annotated[str | None, _option("Server", "Default: the first that the server lists.")] = None,
    backend: Annotated[str, _option("Server", "openai (completions), openai-chat, or triton.")] = "openai",
    api_key: Annotated[str | None, _option("Server", "Sent as a bearer token.", envvar="EVERYFLOP_API_KEY")] = None,
    extra_body: Annotated[str, _option("Server", "A JSON object to merge into each request.")] = "{}",
    ignore_eos: Annotated[bool, _option("Server", "Ask for outputs of full length.")] = True,
    request_timeout: Annotated[float, _option("Server", "Seconds for a whole answer.", min=0.001)] = 900,
    num_prompts: Annotated[int | None, _option("Requests", "Default: 4 for each user, or the whole trace.")] = None,
    input_len: Annotated[int, _option("Requests", "Prompt tokens.", "--input-len", "--random-input-len")] = 1024,
    output_len: Annotated[int, _option("Requests", "Output tokens.", "--output-len", "--random-output-len")] = 128,
    prefix_len: Annotated[int, _option("Requests", "How many of the prompt's tokens all requests share.")] = 0,
    range_ratio: Annotated[float, _option("Requests", "Vary lengths evenly by this share, up and down.")] = 0,
    prompt_format: Annotated[str, _option("Requests", "text, or tokens for ids of exact length.")] = "text",
    trace: Annotated[Path | None, _option("Requests", "Replay an Azure, Mooncake or ShareGPT file.")] = None,
    trace_speed: Annotated[float, _option("Requests", "Replay this many times faster.")] = 1,
    max_model_len: Annotated[int | None, _option("Requests", "Skip a trace's longer requests.")] = None,
    seed: Annotated[int | None, _option("Requests", "Repeat the same prompts. Default: new in each run.")] = None,
    max_concurrency: Annotated[str | None, _option("Load", "Requests in flight: 64, or a sweep: 1,8,64.")] = None,
    request_rate: Annotated[str | None, _option("Load", "Poisson arrivals a second: 10, or a sweep: 5,10.")] = None,
    duration: Annotated[float | None, _option("Load", "Seconds of arrivals, for a rate or a trace.")] = None,
    sweep: Annotated[bool, _option("Load", "Double the concurrency until throughput levels off.", "--sweep")] = False,
    goodput: Annotated[list[str] | None, _option("Load", "Limits in ms: ttft:200,tpot:20,e2el:5000.")] = None,
    find_max_rate: Annotated[
        bool, _option("Load", "Search for the highest rate within --goodput.", "--find-max-rate")
    ] = False,
    attainment: Annotated[float, _option("Load", "The share that must meet the limits.", min=0.01, max=1)] = 0.99,
    repeats: Annotated[int, _option("Load", "Two or more give 95% intervals.")] = 1,
    num_warmups: Annotated[int | None, _option("Load", "Untimed requests first. Default: one for each user.")] = None,
    processes: Annotated[int | None, _option("Load", "Of the client. Default: as needed.", min=1, max=256)] = None,
    gpu: Annotated[str | None, _option("Roofline", "As in `everyflop plan`. Default: found, if local.")] = None,
    model_config: Annotated[str | None, _option("Roofline", "A config.json, its folder, or a Hub id.")] = None,
    tp: Annotated[int, _option("Roofline", "The GPUs that serve the model.")] = 1,
    quantization: Annotated[str | None, _option("Roofline", "If the server quantises while loading.")] = None,
    kv_cache_dtype: Annotated[str | None, _option("Roofline", "fp8 or nvfp4, if the server's cache is.")] = None,
    speculative: Annotated[bool, _option("Roofline", "The server drafts tokens.", "--speculative")] = False,
    json_path: Annotated[Path | None, _option("Output", "Save the results, after each repeat.", "--json")] = None,
    label: Annotated[str | None, _option("Output", "This server's name in reports.")] = None,
    strict: Annotated[bool, _option("Output", "Exit with 1 on any warning.", "--strict")] = False,
) -> None:
    """Put load on an OpenAI or Triton server, measure it, and say when a figure cannot be trusted."""
    from everyflop.bench.load import search
    from everyflop.bench.load.server import Server, normalise_url
    from everyflop.bench.load.session import Session
    from everyflop.bench.load.workload import plan_requests
    from everyflop.bench.results import Case, Load, Results, Setup, check_writable, write_results
    from everyflop.bench.saved import describe_machine
    from everyflop.bench.tables import print_cases

    loads = [
        Load(
            num_prompts=num_prompts,
            input_len=input_len,
            output_len=output_len,
            prefix_len=prefix_len,
            range_ratio=range_ratio,
            max_concurrency=concurrency,
            request_rate=rate,
            duration=duration,
            trace=str(trace) if trace else None,
            trace_speed=trace_speed,
            max_model_len=max_model_len,
            goodput=limits_ms(goodput or []),
            repeats=repeats,
            num_warmups=num_warmups,
            seed=seed,
        )
        for concurrency in _numbers("--max-concurrency", max_concurrency, int)
        for rate in _numbers("--request-rate", request_rate, float)
    ]
    if (sweep or find_max_rate) and len(loads) + sweep + find_max_rate > 2:
        raise InputError("Choose one of --sweep, --find-max-rate, or a list of concurrencies or rates.")
    if find_max_rate and not goodput:
        raise InputError("--find-max-rate needs limits, such as --goodput ttft:200,tpot:20.")
    if duration and not (find_max_rate or trace or loads[0].request_rate):
        raise InputError("--duration is the length of a stream of arrivals. Give --request-rate or --trace with it.")
    plan_requests(loads[0])
    if json_path:
        check_writable(json_path)
    setup = Setup(
        model=model,
        backend=backend,
        prompt_format=prompt_format,
        ignore_eos=ignore_eos,
        extra_body=_json_object(extra_body),
        model_config=model_config,
        gpu=gpu,
        tp=tp,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        speculative=speculative,
        provenance=describe_machine(),
    )
    with closing(Session(Server(normalise_url(base_url), api_key), setup, processes, request_timeout)) as session:
        case = Case(label=label or session.setup.model or "", setup=session.setup)
        results = Results(cases=[case])

        def save() -> None:
            if json_path:
                at_max_rate = (run for run in case.runs if find_max_rate and run.load.request_rate == rate_found)
                best = max(case.runs, key=lambda run: run.metrics["output_throughput"] or 0)
                write_results(json_path, results, headline=next(at_max_rate, best))

        def measure(load: Load) -> "Run":
            earlier = case.runs
            for run in session.measure(load):
                case.runs = [*earlier, run]
                save()
            if not run.repeats[-1]["completed"] and not (find_max_rate and earlier):
                raise EveryflopError(f"No request was answered at {load.describe()}.")
            return run

        rate_found = None
        try:
            if find_max_rate:
                rate_found, missed = search.find_max_rate(measure, loads[0], attainment)
                results.max_rate_within_limits = rate_found
                save()
            elif sweep:
                search.sweep_concurrency(measure, loads[0])
            else:
                for load in loads:
                    measure(load)
        finally:
            print_cases(results.cases)
    if session.physics is None:
        print("Not checked against the roofline: that needs --gpu and --model-config.", file=sys.stderr)
    if find_max_rate:
        if rate_found is None:
            raise EveryflopError(f"The limits were missed even at {missed:.3g} requests/s.")
        bound = f"{missed:.4g} misses them" if missed else "no rate tried missed them, so send more requests"
        print(f"Highest rate with {attainment:.0%} of requests within the limits: {rate_found:.4g}/s ({bound}).")
    if strict and any(run.warnings for run in case.runs):
        raise typer.Exit(1)


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number | None]:
    try:
        return [None if part.strip() == "inf" else kind(part) for part in (text or "inf").split(",")]
    except ValueError as error:
        raise InputError(f"{flag} takes a number, or several between commas, not {text!r}.") from error


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError("--extra-body must be a JSON object.")
    return value
