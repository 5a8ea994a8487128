"""The report's charts, each as the text of an SVG file."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from everyflop.bench.collectives.sweep import Sweep
from everyflop.bench.results import PERCENTILES, Published, Run
from everyflop.bench.tables import figure as as_text

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "osD^vP"
GAIN, LOSS, GREY = COLOURS[2], COLOURS[1], "#6b7280"
MAX_LABEL = 48

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "everyflop",  # The same results give the same bytes.
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")


@dataclass
class Series:
    """`number` picks the colour, so that a case keeps its own in every chart."""

    label: str
    number: int
    runs: list[Run] = field(default_factory=list)


class _Canvas:
    def __init__(self, panels: int, height: float) -> None:
        self.figure = Figure(figsize=(10, height), layout="constrained")
        self.axes: list[Axes] = list(self.figure.subplots(1, panels, squeeze=False)[0])
        self.svg = ""

    def legend(self, entries: Sequence[tuple[str, int]]) -> None:
        handles = [Line2D([], [], **_style(number)) for _, number in entries]
        labels = [_shorten(label) for label, _ in entries]
        columns = 3 if max(map(len, labels)) > 24 else 5
        self.figure.set_figheight(self.figure.get_figheight() + 0.22 * (len(labels) // columns))
        self.figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


@contextmanager
def _drawing(panels: int = 1, height: float = 4) -> Iterator[_Canvas]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # Text stays text in the SVG, so the browser finds a font for any script.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = _Canvas(panels, height)
        yield canvas
        text = io.StringIO()
        canvas.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        canvas.svg = text.getvalue()[text.getvalue().index("<svg") :]


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)], "markersize": 5}


def _shorten(label: str) -> str:
    label = "".join(character if character.isprintable() else " " for character in label)
    return label if len(label) <= MAX_LABEL else f"{label[:16]}…{label[17 - MAX_LABEL :]}"


def _log_scale(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    if high < 4 * low:
        axes.set(**{f"{which}lim": (low / 2, high * 2)})
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (latency, throughput) points that no other beats on both."""
    front: list[tuple[float, float]] = []
    for latency, throughput in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or throughput > front[-1][1]:
            front.append((latency, throughput))
    return front


def pareto(series: Sequence[Series]) -> str:
    latencies = {"median_tpot_ms": "Median time per output token, ms", "p99_ttft_ms": "p99 time to first token, ms"}
    with _drawing(2) as canvas:
        for axes, (key, title) in zip(canvas.axes, latencies.items(), strict=True):
            for one in series:
                runs = {(x, r.metrics.get("output_throughput") or 0): r for r in one.runs if (x := r.metrics.get(key))}
                if not runs:
                    continue
                axes.plot(*zip(*runs, strict=True), linestyle="", markerfacecolor="white", **_style(one.number))
                axes.plot(*zip(*pareto_front(list(runs)), strict=True), **_style(one.number))
                for point, run in runs.items() if len(series) <= 3 else ():
                    rate, users = run.load.request_rate, run.load.max_concurrency
                    note = f"{rate:.3g}/s" if rate else str(users or "")
                    axes.annotate(note, point, xytext=(5, -10), textcoords="offset points", fontsize=8, color=GREY)
            axes.set(xlabel=title, ylabel="Output tokens/s")
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.yaxis.set_major_formatter(_PLAIN)
            if axes.lines:
                _log_scale(axes, "x")
        canvas.legend([(one.label, one.number) for one in series])
    return canvas.svg


def roofline(series: Sequence[Series]) -> str:
    places = {
        one.number: [run.roofline.place for run in one.runs if run.roofline and run.roofline.place] for one in series
    }
    everywhere = [place for listed in places.values() for place in listed]
    right = 4 * max(max(place.flops_per_byte, place.peak_tflops / place.peak_tb_s) for place in everywhere)
    left = min(place.flops_per_byte for place in everywhere) / 2
    with _drawing() as canvas:
        axes = canvas.axes[0]
        roofs: list[tuple[float, float]] = []
        for number, listed in places.items():
            tb_s, tflops = listed[0].peak_tb_s, max(place.peak_tflops for place in listed)
            if not any(abs(tb_s / b - 1) < 0.03 and abs(tflops / f - 1) < 0.1 for b, f in roofs):
                roofs.append((tb_s, tflops))
                ridge = max(tflops / tb_s, left)
                axes.plot([left, ridge, right], [min(left * tb_s, tflops), tflops, tflops], color=GREY, linewidth=1)
                text = f"{tb_s:.3g} TB/s, {as_text(tflops)} TFLOP/s"
                axes.annotate(text, (right, tflops), ha="right", va="bottom", fontsize=8, color=GREY)
            axes.plot([p.flops_per_byte for p in listed], [p.achieved_tflops for p in listed], **_style(number), ls="")
        axes.set(xlabel="Operations for each byte read", ylabel="TFLOP/s")
        _log_scale(axes, "x")
        _log_scale(axes, "y")
        canvas.legend([(one.label, one.number) for one in series])
    return canvas.svg


def percentiles(series: Sequence[Series]) -> str:
    """Each series holds one run."""
    names = {"ttft": "Time to first token, ms", "itl": "Inter-token latency, ms", "e2el": "End to end, ms"}
    with _drawing(3, 3.2) as canvas:
        for axes, (name, title) in zip(canvas.axes, names.items(), strict=True):
            for one in series:
                axes.plot(one.runs[0].percentiles_ms.get(name, []), **_style(one.number))
            axes.set_xticks(range(len(PERCENTILES)), [f"{percentile:g}" for percentile in PERCENTILES])
            axes.set(xlabel="Percentile", ylabel=title)
            if any(value > 0 for one in series for value in one.runs[0].percentiles_ms.get(name, [])):
                _log_scale(axes, "y")
        canvas.legend([(one.label, one.number) for one in series])
    return canvas.svg


def bars(series: Sequence[Series], published: Sequence[Published] = (), waterfall: bool = False) -> str:
    """Each series holds one run. In a waterfall a bar starts where the one above it ended."""
    labels = [one.label for one in series] + [f"{figure.label} (published)" for figure in published]
    with _drawing(height=0.9 + 0.42 * len(labels)) as canvas:
        axes = canvas.axes[0]
        before = 0.0
        for row, one in enumerate(series):
            run = one.runs[0]
            value = run.metrics.get("output_throughput") or 0
            note, colour = as_text(value), COLOURS[0]
            if before:
                note, colour = f"{note}  ({value / before - 1:+.0%})", GAIN if value >= before else LOSS
                axes.barh(row, min(before, value), 0.6, color="#e5e7eb")
            axes.barh(row, value - before, 0.6, left=before, color=colour)
            if interval := run.intervals.get("output_throughput"):
                axes.plot([max(interval[0], 0), interval[1]], [row, row], color="black", linewidth=1)
            if run.roofline:
                axes.plot([run.roofline.ceiling_tokens_s] * 2, [row - 0.4, row + 0.4], color="black", linewidth=2)
                note += f",  {run.roofline.share:.0%} of the roofline"
            axes.text(1.01, row, note, transform=axes.get_yaxis_transform(), va="center")
            before = value if waterfall else 0
        for row, figure in enumerate(published, len(series)):
            axes.barh(row, figure.output_throughput, 0.6, color="white", edgecolor=GREY, hatch="//")
            axes.text(1.01, row, as_text(figure.output_throughput), transform=axes.get_yaxis_transform(), va="center")
        axes.set_yticks(range(len(labels)), [_shorten(label) for label in labels])
        marks = " (the upright mark is the roofline)" if any(one.runs[0].roofline for one in series) else ""
        axes.set(xlabel=f"Output tokens/s{marks}", xlim=(0, None), ylim=(len(labels) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.grid(False, axis="y")
    return canvas.svg


def collectives(sweeps: Sequence[Sweep]) -> str:
    def size_name(size: float, _: object) -> str:
        power = min(max(round(size).bit_length() - 1, 0) // 10, 3)
        return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"

    with _drawing(2) as canvas:
        bandwidth, latency = canvas.axes
        for number, sweep in enumerate(sweeps):
            best = {point.size_bytes: point for point in sorted(sweep.points, key=lambda point: -point.time_us)}
            points = [best[size] for size in sorted(best)]
            style: dict[str, Any] = _style(number) | {"markersize": 3}
            bandwidth.plot(sorted(best), [point.busbw_gb_s for point in points], **style)
            latency.plot(sorted(best), [point.time_us for point in points], **style)
        for link_gb_s in {sweep.link_gb_s for sweep in sweeps if sweep.link_gb_s}:
            bandwidth.axhline(link_gb_s, color=GREY, linewidth=1, linestyle="--")
        bandwidth.set(ylabel="Bus bandwidth, GB/s (dashed: the link)", ylim=(0, None))
        latency.set(ylabel="Time, us")
        _log_scale(latency, "y")
        for axes in canvas.axes:
            axes.set_xscale("log", base=2)
            axes.set(xlabel="Message size")
            axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
            axes.xaxis.set_major_formatter(FuncFormatter(size_name))
        canvas.legend([(sweep.describe(), number) for number, sweep in enumerate(sweeps)])
    return canvas.svg
