"""`everyflop bench report`: draw saved results as one HTML page."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False)


@app.command()
def report(
    results: Annotated[list[Path], Argument(help="Results of `bench serve`, `study`, `throughput` or `collectives`.")],
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    title: Annotated[str | None, Option(help="Default: the study's title.")] = None,
    plots: Annotated[Path | None, Option(help="Also write each chart into this folder, as SVG.")] = None,
) -> None:
    """Draw saved results as one page that needs no network and no script."""
    from everyflop.bench.report.page import write_report

    write_report(results, output, title, plots)
    print(f"Wrote {output}.")
