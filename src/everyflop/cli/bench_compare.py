"""`everyflop bench compare`: fail on a regression beyond the noise."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False)


@app.command()
def compare(
    old: Annotated[Path, Argument(help="Results of `bench serve`, `bench study` or `bench throughput`.")],
    new: Annotated[Path, Argument(help="Results of the same load, after the change.")],
    tolerance: Annotated[float, Option(help="A smaller loss passes, however certain.", min=0, max=1)] = 0.02,
    allow: Annotated[list[str] | None, Option(help="A field of the setup or load that may differ.")] = None,
) -> None:
    """Print a Markdown table. Exit with 1 on a regression beyond the noise, and with 2 if the setups differ."""
    from everyflop.bench.compare import compare as compare_results
    from everyflop.bench.saved import read_results

    comparison = compare_results(read_results(old), read_results(new), tolerance, allow or [])
    print(comparison.markdown())
    if comparison.regressions:
        raise typer.Exit(1)
