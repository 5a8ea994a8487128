"""Results as rows of text, shared by the terminal and the report."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from everyflop.bench.collectives.sweep import Sweep
from everyflop.bench.results import Case, Run


@dataclass
class Table:
    """The first `text_columns` hold words, and the rest figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def print(self) -> None:
        table = RichTable(box=None, pad_edge=False, header_style="bold")
        for position, name in enumerate(self.header):
            table.add_column(Text(name), justify="left" if position < self.text_columns else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        console = Console()
        (console if console.is_terminal else Console(width=240)).print(table)

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return "| " + " | ".join(cells) + " |"

        rule = ["---" if position < self.text_columns else "---:" for position in range(len(self.header))]
        return "\n".join([line(self.header), line(rule), *(line([*map(escape_markdown, row)]) for row in self.rows)])


def escape_markdown(text: str) -> str:
    return "".join(f"\\{mark}" if mark in "\\`*_[]<>|&~$" else mark for mark in " ".join(text.split()))


def figure(value: float | None) -> str:
    """Three significant digits or more, and never an exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def with_interval(run: Run, key: str) -> str:
    low, high = run.intervals.get(key, (0, 0))
    return figure(run.metrics.get(key)) + (f" ± {figure((high - low) / 2)}" if key in run.intervals else "")


def _share_of_roofline(run: Run) -> str:
    if run.roofline is None:
        return "-"
    return percent(run.roofline.share) + (" of measured" if run.roofline.basis == "measured" else "")


def runs_table(cases: Sequence[Case], with_labels: bool = True) -> Table:
    keys = ("output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_itl_ms")
    header = ["Case", "Load", "Output tokens/s", "TTFT ms", "p99", "TPOT ms", "ITL p99 ms", "Roofline", "Failed"]
    rows = [
        [
            case.label,
            run.load.describe(),
            *(with_interval(run, key) if not key.startswith("p99") else figure(run.metrics.get(key)) for key in keys),
            _share_of_roofline(run),
            str(round(sum(repeat.get("failed") or 0 for repeat in run.repeats))),
        ]
        for case in cases
        for run in case.runs
    ]
    return Table(header, rows, text_columns=2) if with_labels else Table(header[1:], [row[1:] for row in rows])


def _latency_table(run: Run) -> Table:
    statistics = ("mean", "median", "p90", "p99")
    names = {"ttft": "Time to first token", "tpot": "Time per output token", "itl": "Inter-token", "e2el": "End to end"}
    rows = [[title, *(with_interval(run, f"{s}_{name}_ms") for s in statistics)] for name, title in names.items()]
    return Table(["Latency, ms", *statistics], rows)


def sweeps_table(sweeps: Sequence[Sweep]) -> Table:
    header = [
        "Collective",
        "Device",
        "Peak bus GB/s",
        "Algorithm GB/s",
        "Floor us",
        "Fit us",
        "Fit GB/s",
        "Link",
        "Values",
    ]
    rows = [
        [
            sweep.describe(),
            (sweep.device or "-").removeprefix("NVIDIA "),
            *map(figure, (sweep.peak_busbw_gb_s, sweep.peak_algbw_gb_s, sweep.latency_floor_us)),
            *map(figure, (sweep.fit_latency_us, sweep.fit_algbw_gb_s)),
            f"{sweep.share_of_link:.0%} of {sweep.link_gb_s:g}" if sweep.share_of_link is not None else "-",
            "unchecked" if sweep.wrong_values is None else "WRONG" if sweep.wrong_values else "right",
        ]
        for sweep in sweeps
    ]
    return Table(header, rows, text_columns=2)


def print_cases(cases: Sequence[Case]) -> None:
    """One run in full, or several as a row each, then their warnings."""
    runs = [(case, run) for case in cases for run in case.runs]
    if len(runs) == 1:
        _throughput_table(runs[0][1]).print()
        if runs[0][1].percentiles_ms:
            print()
            _latency_table(runs[0][1]).print()
    elif runs:
        runs_table(cases, with_labels=len(cases) > 1).print()
    sys.stdout.flush()
    for case, run in runs:
        label = f"{case.label}, " if len(cases) > 1 else ""
        place = f"{label}{run.load.describe()}: " if len(runs) > 1 else ""
        for finding in run.warnings:
            print(f"warning: {place}{finding.message}", file=sys.stderr)


def _throughput_table(run: Run) -> Table:
    metrics = run.metrics
    rows = [
        ["Requests completed, failed", f"{metrics['completed']:,.0f}, {metrics['failed']:,.0f}"],
        ["Duration, s", figure(metrics["duration"])],
        ["Requests/s", with_interval(run, "request_throughput")],
        ["Requests/s within the limits", with_interval(run, "request_goodput")],
        ["Output tokens/s", with_interval(run, "output_throughput")],
        ["All tokens/s", with_interval(run, "total_token_throughput")],
        ["Prompt tokens from the cache", percent(metrics.get("cached_token_share"))],
    ]
    if run.roofline:
        rows.append(["Share of the roofline", f"{run.roofline.share:.0%} of {figure(run.roofline.ceiling_tokens_s)}"])
    return Table([run.load.describe(), ""], [row for row in rows if row[1] != "-"])
