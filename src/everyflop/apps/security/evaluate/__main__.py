"""Each command writes one file of results. Every server that they talk to is one that they start, on loopback."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from everyflop.apps.security.evaluate import attacks as attacks_study
from everyflop.apps.security.evaluate import latency as latency_study
from everyflop.apps.security.evaluate import ordinary as ordinary_study
from everyflop.apps.security.evaluate import watermarks as watermark_study
from everyflop.apps.security.wire import Json
from everyflop.core.config import DEFAULT_MODEL
from everyflop.support.files import write_json

app = typer.Typer(add_completion=False, no_args_is_help=True)

Output = Annotated[Path, typer.Argument(help="Where the results go, as JSON.")]
Cache = Annotated[Path, typer.Option(help="A folder that keeps the model's answers from run to run.")]
_CACHE = Path.home() / ".cache" / "everyflop" / "security"


def _save(output: Path, results: Json) -> None:
    write_json(output, {"version": 1, **results})


@app.command()
def attacks(output: Output, model: str = DEFAULT_MODEL, cache: Cache = _CACHE, parts: str = "leak,injection") -> None:
    """Audit the model without the guard and through it."""
    _save(output, asyncio.run(attacks_study.measure(model, cache, parts.split(","))))


@app.command()
def ordinary(output: Output, gsm8k: Path, squad: Path, model: str = DEFAULT_MODEL, cache: Cache = _CACHE) -> None:
    """Count the ordinary requests that the guard blocks or changes."""
    _save(output, asyncio.run(ordinary_study.measure(model, cache, gsm8k, squad)))


@app.command()
def watermark(output: Output, wikitext: Path, model: str = DEFAULT_MODEL, cache: Cache = _CACHE) -> None:
    """Measure detection and false alarms."""
    _save(output, watermark_study.measure(model, cache, wikitext))


@app.command()
def latency(output: Output, wikitext: Path) -> None:
    """Measure the time that the proxy adds to a chunk."""
    _save(output, asyncio.run(latency_study.measure(wikitext)))


if __name__ == "__main__":
    app()
