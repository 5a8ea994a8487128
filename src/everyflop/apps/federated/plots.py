"""The pictures that the commands save."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from everyflop.support.files import atomic_writer


def _save(figure: Figure, path: Path) -> None:
    with atomic_writer(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _over_rounds(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def draw_run(report: dict[str, Any], path: Path) -> None:
    def curve(axes: Axes, key: str, label: str) -> None:
        if points := [(row["round"], row[key]) for row in report["rounds"] if row[key] is not None]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _over_rounds(left, "Held-out R²" if "r2" in report["metrics"] else "Held-out accuracy")
    left.yaxis.set_major_formatter(PercentFormatter(1))
    curve(left, "accuracy", "shared model")
    curve(left, "r2", "shared model")
    curve(left, "personal_accuracy", "personal models")
    if report["personal_accuracy"] is not None:
        left.legend(frameon=False)
    if privacy := report["privacy"]:
        seeded = " (seeded noise)" if report["seeded_noise"] else ""
        _over_rounds(right, f"Epsilon for each {privacy['unit']}, at delta {privacy['delta']:g}{seeded}")
        curve(right, "epsilon", "spent")
        right.axhline(report["config"]["privacy"]["epsilon"], color="grey", linestyle="--", label="budget")
        right.set_ylim(bottom=0)
        right.legend(frameon=False, loc="lower right")
    else:
        _over_rounds(right, "Held-out loss")
        curve(right, "loss", "shared model")
    _save(figure, path)


def draw_comparison(comparison: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    variants = comparison["variants"]
    score = "accuracy" if variants[0]["r2"] is None else "R²"
    _over_rounds(axes, f"Held-out {score}, mean of {len(comparison['seeds'])} seeds")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    lines = [
        axes.plot(range(1, len(row["curve"]) + 1), row["curve"], linestyle=("-", "--", ":")[number // 10 % 3])[0]
        for number, row in enumerate(variants)
    ]
    labels = [f"{row['name']}: {row['final_accuracy'] or row['r2'] or 0:.1%}".replace("$", r"\$") for row in variants]
    figure.legend(lines, labels, loc="outside right center", frameon=False)
    _save(figure, path)


def draw_leakage_scores(defences: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    scores = {"ssim": "mean", "worst_ssim": "worst image", "stranger_ssim": "other image of the class"}
    for number, (key, label) in enumerate(scores.items(), -1):
        places = [place + number / 4 for place in range(len(defences))]
        axes.bar(places, [row[key] for row in defences], 1 / 4, label=label)
    axes.set_xticks(range(len(defences)), [row["name"] for row in defences])
    axes.set_title("SSIM of the rebuilt images", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def draw_leakage(rows: dict[str, Tensor], path: Path) -> None:
    """Each row is a caption and [count, 1, height, width] images. They are training data, so it must be public."""
    count = len(next(iter(rows.values())))
    figure = Figure(figsize=(2.4 + 0.8 * count, 0.85 * len(rows)), layout="constrained")
    for panels, (caption, images) in zip(figure.subplots(len(rows), count, squeeze=False), rows.items(), strict=True):
        for panel, image in zip(panels, images, strict=True):
            panel.imshow(image[0].numpy(), cmap="gray", vmin=0, vmax=1)
            panel.set(xticks=[], yticks=[])
        panels[0].set_ylabel(caption, rotation=0, ha="right", va="center", labelpad=10)
    _save(figure, path)
