"""The plot of risk against coverage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from everyflop.support.files import atomic_writer

_MARKS = {"unguarded": ("s", "#b42318"), "self_judged": ("^", "#d98200"), "validated": ("o", "#1f5fbf")}


def plot_risk(path: Path, curve: Sequence[tuple[float, float]], arms: dict[str, dict[str, Any]]) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve], color="#1f5fbf", label="validated, as the threshold falls")
    for name, arm in arms.items():
        if arm["risk"] is not None:
            marker, colour = _MARKS[name]
            label = name.replace("_", "-")
            axes.plot(arm["coverage"], arm["risk"], marker, color=colour, markersize=8, label=label, clip_on=False)
    axes.set(xlabel="Coverage: questions answered", ylabel="Risk: answers that are wrong", xlim=(0, 1), ylim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", frameon=False)
    with atomic_writer(path) as file:
        figure.savefig(file, format="png", dpi=120)
