"""`everyflop bench study`: launch and measure a matrix of servers."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from everyflop.core.errors import EveryflopError, InputError

app = typer.Typer(add_completion=False)


@app.command()
def study(
    file: Annotated[Path, Argument(help="A study in TOML. Its commands run as you: read it first.")],
    json_path: Annotated[
        Path | None, Option("--json", help="Results go here, and a rerun resumes from here. Default: NAME.json.")
    ] = None,
    variables: Annotated[
        list[str] | None, Option("--set", help="NAME=VALUE, for one of the study's variables.")
    ] = None,
    only: Annotated[list[str] | None, Option(help="Run just the case with this label.")] = None,
    reuse: Annotated[list[Path] | None, Option(help="Take runs of identical cases from this result file.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the commands and loads, and run nothing.")] = False,
) -> None:
    """Launch each server of a study, wait for its health, measure it and stop it."""
    from everyflop.bench.study.definition import read_study
    from everyflop.bench.study.launch import displayed
    from everyflop.bench.study.runner import StudyRunner
    from everyflop.bench.tables import print_cases

    if malformed := [text for text in variables or [] if "=" not in text]:
        raise InputError(f"--set takes NAME=VALUE, not {malformed[0]!r}.")
    plan = read_study(file, dict(text.split("=", 1) for text in variables or []))
    labels = [case.label for case in plan.cases]
    if unknown := set(only or []) - set(labels):
        raise InputError(f"{file} has no case {min(unknown)!r}. It has: {'; '.join(labels)}.")
    if dry_run:
        for case in plan.cases:
            if not only or case.label in only:
                print(f"{case.label}\n    {displayed(case.command, case.env)}")
        print("Loads", *(load.describe() for load in plan.loads), sep="\n    ")
        return

    output = json_path or Path(f"{file.stem}.json")
    runner = StudyRunner(plan, output, reuse or [], notify=lambda message: print(message, file=sys.stderr))
    # Servers run in sessions of their own, so they must be stopped however this process is asked to end.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        failed = runner.run(only or [])
    except KeyboardInterrupt:
        print(f"Interrupted. The same command resumes from {output}.", file=sys.stderr)
        raise
    print_cases(runner.results.cases)
    print(f"Saved in {output}.", file=sys.stderr)
    if failed:
        raise EveryflopError(
            f"Failed: {'; '.join(case.label for case in failed)}. The same command retries only those."
        )
