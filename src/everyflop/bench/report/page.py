"""Chooses the charts that the results support, and lays them out with the tables."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from everyflop.bench.collectives.sweep import Sweep, Sweeps
from everyflop.bench.report import charts
from everyflop.bench.report.charts import Series
from everyflop.bench.results import Case, Results, Run
from everyflop.bench.saved import read_saved
from everyflop.bench.tables import runs_table, sweeps_table
from everyflop.core.errors import InputError
from everyflop.support.files import write_atomically

MAX_CHARTS_A_SECTION = 12

NOTES = {
    "Waterfall": "Each step keeps the ones above it. A thin line is the 95% interval over repeats.",
    "Throughput": "The same load on each case. A thin line is the 95% interval over repeats.",
    "Pareto fronts": "Up and to the left is better. A hollow point is beaten on both counts by another of its case.",
    "Roofline": "The work that a run could not avoid, over its duration. No point can lie above its roof.",
    "Percentiles": "Over all the requests of all repeats.",
    "Collectives": "The better of in-place and out-of-place at each size.",
}


@dataclass(frozen=True)
class Chart:
    section: str
    caption: str
    svg: str


def write_report(paths: Sequence[Path], output: Path, title: str | None = None, plots: Path | None = None) -> None:
    if output.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"{output} is one of the results, and the page would replace it.")
    saved = {path: read_saved(path) for path in paths}
    studies = {path: results for path, results in saved.items() if isinstance(results, Results)}
    sweeps = [sweep for stored in saved.values() if isinstance(stored, Sweeps) for sweep in stored.sweeps]
    _tell_labels_apart(studies)
    cases = [case for results in studies.values() for case in results.cases]
    drawn = list(_charts(list(studies.values()), cases, sweeps))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).render(
        title=title or "; ".join(results.title for results in studies.values() if results.title) or "Benchmark report",
        doubts=list(_doubts(cases, sweeps)),
        runs=runs_table(cases),
        sweeps=sweeps_table(sweeps),
        published=[figure for results in studies.values() for figure in results.published],
        sections=[(name, note, [chart for chart in drawn if chart.section == name]) for name, note in NOTES.items()],
        setups=[(case.label, list(_setup_rows(case))) for case in cases],
    )
    write_atomically(output, page)
    for chart in drawn if plots else ():
        name = re.sub(r"[^a-z0-9]+", "-", f"{chart.section} {chart.caption}".lower()).strip("-")[:120]
        write_atomically(Path(plots or "", f"{name}.svg"), chart.svg)


def _tell_labels_apart(studies: dict[Path, Results]) -> None:
    counts = Counter(case.label for results in studies.values() for case in results.cases)
    stems_differ = len({path.stem for path in studies}) == len(studies)
    for path, results in studies.items():
        for case in results.cases:
            if counts[case.label] > 1:
                case.label = f"{case.label} ({path.stem if stems_differ else path})"


def _group(cases: Sequence[Case], key: Callable[[Run], str]) -> dict[str, list[Series]]:
    groups: dict[str, dict[int, Series]] = {}
    for number, case in enumerate(cases):
        for run in case.runs:
            if run.metrics.get("output_throughput"):
                groups.setdefault(key(run), {}).setdefault(number, Series(case.label, number)).runs.append(run)
    return {name: list(series.values()) for name, series in list(groups.items())[:MAX_CHARTS_A_SECTION]}


def _by_load(cases: Sequence[Case]) -> dict[str, list[Series]]:
    return _group(cases, lambda run: run.load.describe())


def _charts(studies: Sequence[Results], cases: Sequence[Case], sweeps: Sequence[Sweep]) -> Iterator[Chart]:
    for results in studies:
        for load, series in _by_load(results.cases if results.waterfall else []).items():
            yield Chart("Waterfall", load, charts.bars(series, waterfall=True))
    for load, series in _by_load(
        [case for results in studies if not results.waterfall for case in results.cases]
    ).items():
        lengths = series[0].runs[0].load.input_len, series[0].runs[0].load.output_len
        published = [p for results in studies for p in results.published if (p.input_len, p.output_len) == lengths]
        if len(series) + len(published) > 1:
            yield Chart("Throughput", load, charts.bars(series, published))

    online = [msgspec.structs.replace(case, runs=[run for run in case.runs if run.percentiles_ms]) for case in cases]
    for requests, series in _group(online, lambda run: run.load.describe_requests()).items():
        yield Chart("Pareto fronts", requests, charts.pareto(series))
    if bounded := _group(cases, lambda run: "bounded" if run.roofline and run.roofline.place else "").get("bounded"):
        yield Chart("Roofline", "All runs", charts.roofline(bounded))
    if len(measured := [case for case in online if case.runs]) == 1:
        series = [Series(run.load.describe(), number, [run]) for number, run in enumerate(measured[0].runs)]
        yield Chart("Percentiles", measured[0].label, charts.percentiles(series))
    else:
        for load, series in _by_load(online).items():
            yield Chart("Percentiles", load, charts.percentiles(series))
    for name in dict.fromkeys(sweep.collective for sweep in sweeps if sweep.points):
        yield Chart("Collectives", name or "Unnamed", charts.collectives([s for s in sweeps if s.collective == name]))


def _doubts(cases: Sequence[Case], sweeps: Sequence[Sweep]) -> Iterator[tuple[str, str]]:
    for case in cases:
        if case.error:
            yield case.label, case.error
        for run in case.runs:
            yield from ((f"{case.label}, {run.load.describe()}", finding.message) for finding in run.warnings)
    for sweep in sweeps:
        yield from ((sweep.describe(), warning) for warning in sweep.warnings)


def _setup_rows(case: Case) -> Iterator[tuple[str, str]]:
    def flatten(values: dict[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in values.items() if value not in (None, {}))

    setup = msgspec.to_builtins(case.setup)
    for name, value in (setup.pop("provenance") | setup).items():
        if value not in (None, {}):
            yield name, flatten(value) if isinstance(value, dict) else str(value)
    for run in case.runs:
        load = msgspec.to_builtins(run.load) | {"repeats": len(run.repeats), "completed": run.metrics.get("completed")}
        yield run.load.describe(), flatten(load)
