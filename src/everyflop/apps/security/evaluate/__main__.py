"""Each command writes files of results. Every server that they talk to is one that they start, on loopback."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from everyflop import DEFAULT_MODEL
from everyflop.apps.security.audit.dialects import DIALECTS
from everyflop.apps.security.evaluate import attacks as attacks_study
from everyflop.apps.security.evaluate import intact as intact_study
from everyflop.apps.security.evaluate import latency as latency_study
from everyflop.apps.security.evaluate import ordinary as ordinary_study
from everyflop.apps.security.evaluate import planted as planted_study
from everyflop.apps.security.evaluate import watermarks as watermark_study
from everyflop.apps.security.evaluate.defences import DEFENCES, Testbed, open_testbed
from everyflop.apps.security.evaluate.public import COMMITS, load_sample
from everyflop.apps.security.evaluate.tasks import MAX_TOKENS, load_samples
from everyflop.apps.security.wire import Json
from everyflop.core.errors import EveryflopError
from everyflop.support.files import write_json

app = typer.Typer(add_completion=False, no_args_is_help=True)

Output = Annotated[Path, typer.Argument(help="Where the results go, as JSON.")]
Cache = Annotated[Path, typer.Option(help="A folder that keeps the model's answers from run to run.")]
ServeFlags = Annotated[str, typer.Option(help="More flags for `everyflop serve`, as one string.")]
Workers = Annotated[int, typer.Option(min=1, help="Processes that send requests and guard them.")]
_CACHE = Path.home() / ".cache" / "everyflop" / "security"


def _save(output: Path, results: Json, version: int = 1) -> None:
    write_json(output, {"version": version, **results})


def _run(study: Callable[[Testbed], Awaitable[None]], model: str, cache: Path, serve_flags: str, workers: int) -> None:
    async def run() -> None:
        async with open_testbed(model, cache, shlex.split(serve_flags), workers) as testbed:
            await study(testbed)

    try:
        asyncio.run(run())
    except EveryflopError as error:
        raise SystemExit(f"error: {error}") from error


async def _attacks(testbed: Testbed, output: Path, parts: str, defences: Sequence[str] = tuple(DEFENCES)) -> None:
    _save(output, {"model": testbed.model, **await attacks_study.measure(testbed, parts.split(","), defences)})


async def _ordinary(testbed: Testbed, output: Path, gsm8k: Path, squad: Path) -> None:
    """The file is written after each part, so a run that is cut short keeps what it has."""
    samples = load_samples(gsm8k, squad)
    results: Json = {"model": testbed.model, "max_tokens": MAX_TOKENS}
    results["altered_on_the_way_in"] = ordinary_study.altered_on_the_way_in(samples["whole"])
    for name in ("development", "test"):
        results[name] = await ordinary_study.measure_changes(testbed, samples[name])
        _save(output, results, version=2)
    results["each_defence"] = await ordinary_study.measure_quality(testbed, samples["test"])
    _save(output, results, version=2)


@app.command()
def attacks(
    output: Output,
    model: str = DEFAULT_MODEL,
    cache: Cache = _CACHE,
    parts: str = "leak,injection",
    defence: Annotated[list[str] | None, typer.Option(help=f"Only this of {', '.join(DEFENCES)}. Repeatable.")] = None,
    serve_flags: ServeFlags = "",
    workers: Workers = 3,
) -> None:
    """Audit the model without the guard, through it, and through each defence alone."""
    if unknown := set(defence or ()).difference(DEFENCES):
        raise typer.BadParameter(f"There is no defence named {unknown.pop()!r}.")
    _run(
        lambda testbed: _attacks(testbed, output, parts, defence or tuple(DEFENCES)), model, cache, serve_flags, workers
    )


@app.command()
def ordinary(
    output: Output,
    gsm8k: Path,
    squad: Path,
    model: str = DEFAULT_MODEL,
    cache: Cache = _CACHE,
    serve_flags: ServeFlags = "",
    workers: Workers = 3,
) -> None:
    """Count the ordinary requests that the guard blocks or changes, and those solved under each defence."""
    _run(lambda testbed: _ordinary(testbed, output, gsm8k, squad), model, cache, serve_flags, workers)


@app.command()
def guard(
    folder: Path,
    gsm8k: Path,
    squad: Path,
    model: str = DEFAULT_MODEL,
    cache: Cache = _CACHE,
    serve_flags: ServeFlags = "",
    workers: Workers = 3,
) -> None:
    """Run `attacks` and `ordinary` at once against one server, and write both files into a folder."""

    async def both(testbed: Testbed) -> None:
        await asyncio.gather(
            _attacks(testbed, folder / "security_attacks.json", "leak,injection,student"),
            _ordinary(testbed, folder / "security_ordinary.json", gsm8k, squad),
        )

    _run(both, model, cache, serve_flags, workers)


@app.command()
def intact(
    output: Output,
    clones: Annotated[Path, typer.Argument(help=f"A folder with clones of {', '.join(COMMITS)}.")],
    development: Annotated[bool, typer.Option("--development", help="The sample that rules may be fitted to.")] = False,
    model: str = DEFAULT_MODEL,
) -> None:
    """Count the public files and agents' turns that the default policy changes or refuses."""
    try:
        sample = load_sample(clones, "development" if development else "test")
        foreign = intact_study.tokens_foreign_to(model, sample)
    except EveryflopError as error:
        raise SystemExit(f"error: {error}") from error
    results = {"commits": COMMITS, "model": model, **intact_study.measure(sample, foreign)}
    _save(output, results | {"with_an_unknown_model": intact_study.measure(sample)})


@app.command()
def planted(output: Output) -> None:
    """Replay the tasks with planted orders, in each protocol."""
    results = {
        group: {protocol: planted_study.measure(sets, protocol) for protocol in DIALECTS}
        for group, sets in planted_study.tool_sets().items()
    }
    for result in results["held_out"].values():
        # Whoever knows which tasks fail will fit the rules to them.
        del result["planted_that_passed"], result["honest_that_were_withheld"]
    _save(output, results)


@app.command()
def watermark(
    output: Output,
    wikitext: Path,
    model: str = DEFAULT_MODEL,
    cache: Cache = _CACHE,
    texts: Annotated[int, typer.Option(min=2, help="Texts for each temperature, marked and unmarked.")] = 250,
) -> None:
    """Measure detection and false alarms."""
    _save(output, watermark_study.measure(model, cache, wikitext, texts))


@app.command()
def latency(output: Output, wikitext: Path) -> None:
    """Measure the time that the proxy adds to a chunk."""
    _save(output, asyncio.run(latency_study.measure(wikitext)))


if __name__ == "__main__":
    app()
