"""One HTML file that shows a verdict. It fetches nothing."""

from pathlib import Path

import jinja2
import numpy as np

from everyflop.apps.physgate.audit import Entry
from everyflop.apps.physgate.film import make_film
from everyflop.apps.physgate.gate import Trial
from everyflop.apps.physgate.verdict import GATES
from everyflop.support.files import write_atomically

_PAGE = Path(__file__).with_name("page")


def write_report(trial: Trial, entry: Entry | None, path: Path) -> None:
    film, touches = make_film(trial)
    starts = {}
    if trial.motion:
        trajectory = trial.motion.trajectory
        numbers, frames = np.unique(trajectory.step, return_index=True)
        starts = dict(zip(numbers.tolist(), (frames * trajectory.period).tolist(), strict=True))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html").render(
        trial=trial, verdict=trial.verdict, entry=entry, gates=GATES, starts=starts, film=film, touches=touches
    )
    write_atomically(path, page)
