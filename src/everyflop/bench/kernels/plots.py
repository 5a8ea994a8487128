"""Draws saved results: bars for the ladder and the operations, and curves against length for the cookbook."""

import io
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from everyflop.bench.kernels.results import ContestResult, KernelResults
from everyflop.bench.report.charts import COLOURS, GREY, MARKERS
from everyflop.bench.tables import figure as as_text
from everyflop.core.errors import InputError
from everyflop.support.files import write_atomically

ROLE_COLOURS = {"ours": COLOURS[0], "baseline": COLOURS[1], "peer": GREY}
COOKBOOK = {
    "flash": "Naive against flash attention",
    "kv-cache": "Recomputing against a KV cache",
    "paging": "Contiguous against paged KV",
}
_STYLE = {"text.parse_math": False, "font.size": 9.5, "axes.spines.top": False, "axes.spines.right": False}


def plot_format(path: Path) -> str:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"A plot's name must end in .png, .svg or .pdf, and {path} does not.")
    return path.suffix.lower()[1:]


def write_plot(path: Path, results: KernelResults) -> None:
    suites: dict[str, list[ContestResult]] = {}
    for contest in results.contests:
        if any(entry.seconds for entry in contest.entries):
            suites.setdefault(contest.name, []).append(contest)
    if not suites:
        raise InputError("The results hold no times to plot.")
    heights = [3.5 if name in COOKBOOK else 1 + 0.25 * sum(len(c.entries) for c in cs) for name, cs in suites.items()]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, sum(heights)), layout="constrained")
        panels = figure.subfigures(len(suites), squeeze=False, height_ratios=heights)[:, 0]
        for panel, (name, contests) in zip(panels, suites.items(), strict=True):
            title = COOKBOOK.get(name, f"{name}: {contests[0].workload}" if len(contests) == 1 else name)
            panel.suptitle(f"{title} ({results.provenance.get('hardware', 'unknown GPU')})")
            if name in COOKBOOK:
                _curves(panel, contests)
            else:
                _bars(panel.subplots(), contests)
        image = io.BytesIO()
        figure.savefig(image, format=plot_format(path), dpi=100)
    write_atomically(path, image.getvalue())


def _bars(axes: Axes, contests: list[ContestResult]) -> None:
    timed = [(contest, entry) for contest in contests for entry in contest.entries if entry.seconds]
    bars = axes.barh(
        range(len(timed)),
        [100 * (entry.share_of_roofline or 0) for _, entry in timed],
        color=[ROLE_COLOURS[entry.role] for _, entry in timed],
        tick_label=[entry.name if len(contests) == 1 else f"{c.workload}: {entry.name}" for c, entry in timed],
    )
    axes.bar_label(
        bars, [f"{c.rate(entry)}, {as_text(1e6 * (entry.seconds or 0))} us" for c, entry in timed], padding=3
    )
    axes.set(xlabel="% of the roofline", xlim=(0, 110), ylim=(len(timed) - 0.5, -0.5))


def _curves(panel: SubFigure, contests: list[ContestResult]) -> None:
    time_axes, memory_axes = panel.subplots(1, 2)
    roles = {entry.name: entry.role for contest in contests for entry in contest.entries}
    for number, (name, role) in enumerate(roles.items()):
        points = [
            (contest.size, entry.seconds * 1e6, (entry.peak_bytes or 0) / 2**20)
            for contest in contests
            for entry in contest.entries
            if entry.name == name and entry.seconds
        ]
        if points:
            sizes, times, memory = zip(*points, strict=True)
            style = f"{MARKERS[number % len(MARKERS)]}{'--' if role == 'peer' else '-'}"
            for axes, values in ((time_axes, times), (memory_axes, memory)):
                axes.loglog(
                    sizes,
                    values,
                    style,
                    color=ROLE_COLOURS[role],
                    label=name + " (ours)" * (role == "ours"),
                    markersize=4,
                )
    for axes, label in ((time_axes, "time, us"), (memory_axes, "peak memory, MiB")):
        axes.set(xlabel="tokens", ylabel=label, xticks=[contest.size for contest in contests])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.grid(color="#e5e7eb")
    panel.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
