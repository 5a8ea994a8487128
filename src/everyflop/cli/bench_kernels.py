"""`everyflop bench kernels`: check each kernel and time it against its peer."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from everyflop.core.errors import EveryflopError, InputError

app = typer.Typer(add_completion=False)

COOKBOOK = ("flash", "kv-cache", "paging")
NAMES = ("matmul", "scaled-matmul", "attention", "top-k", "ladder", *COOKBOOK)


@app.command()
def kernels(
    names: Annotated[
        list[str] | None, Argument(help=f"Any of {', '.join(NAMES)}; cookbook is the last three. Default: all.")
    ] = None,
    json_path: Annotated[Path | None, Option("--json", help="Save the results, after each workload.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the results, as .png, .svg or .pdf.")] = None,
    saved: Annotated[Path | None, Option("--from", help="Show these saved results, and measure nothing.")] = None,
) -> None:
    """Check each kernel against a float64 reference, then time it in turns with its peer."""
    from everyflop.bench.kernels.plots import plot_format, write_plot
    from everyflop.bench.kernels.results import KernelResults, contest_table, read_kernel_results, write_kernel_results
    from everyflop.bench.results import check_writable

    chosen = _expand(names or list(NAMES))
    for path in filter(None, (json_path, plot)):
        check_writable(path)
        if saved and path.resolve() == saved.resolve():
            raise InputError(f"{path} is the file being read. Write to another.")
    if plot:
        plot_format(plot)

    results = KernelResults()
    if saved:
        results = read_kernel_results(saved)
        results.contests = [contest for contest in results.contests if contest.name in chosen]
        for contest in results.contests:
            contest_table(contest).print()
            print()
        if json_path:
            write_kernel_results(json_path, results)
    else:
        import torch

        if not torch.cuda.is_available():
            raise EveryflopError("No CUDA device is visible to torch. Without one, --from shows saved results.")
        from everyflop.bench.kernels.suite import run_suites
        from everyflop.hardware.device import choose_device

        print("Kernels compile on first use, so the first run is slower.", file=sys.stderr)
        for results in run_suites(chosen, choose_device("cuda")):
            contest_table(results.contests[-1]).print()
            print()
            if json_path:
                write_kernel_results(json_path, results)

    if not results.contests:
        raise InputError(f"There is no result for {', '.join(chosen)} {f'in {saved}' if saved else 'on this GPU'}.")
    print(f"On {results.provenance.get('hardware')}. The roofline's ceilings: {results.roofline.get('source')}.")
    if plot:
        write_plot(plot, results)
    if wrong := [
        f"{e.name} ({c.workload})" for c in results.contests for e in c.entries if e.wrong and e.role == "ours"
    ]:
        raise EveryflopError(f"Wrong results, so not timed: {'; '.join(wrong)}.")


def _expand(names: list[str]) -> list[str]:
    spelled = [name.replace("_", "-") for name in names]
    if unknown := set(spelled) - {*NAMES, "cookbook"}:
        raise InputError(f"There is no benchmark named {min(unknown)!r}. There are: {', '.join(NAMES)}, cookbook.")
    return list(dict.fromkeys(part for name in spelled for part in (COOKBOOK if name == "cookbook" else [name])))
