"""One evaluation, from the file of questions to the folder of results."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import Any

from everyflop.apps.rag.evaluation.plot import plot_risk
from everyflop.apps.rag.evaluation.recording import Recorder
from everyflop.apps.rag.evaluation.report import FORMAT_VERSION, risk_and_coverage, summarise
from everyflop.apps.rag.evaluation.run import index_paragraphs, recorded, run_questions
from everyflop.apps.rag.evaluation.squad import draw, read_squad
from everyflop.apps.rag.models import open_embedder, open_models
from everyflop.apps.rag.pipeline import Pipeline
from everyflop.apps.rag.planning import plan
from everyflop.apps.rag.settings import Settings
from everyflop.apps.rag.store import Store
from everyflop.core.errors import InputError
from everyflop.support.files import write_atomically, write_json


def evaluate(path: Path, folder: Path, settings: Settings, count: int, seed: int, split: str) -> dict[str, Any]:
    paragraphs, questions = read_squad(path)
    sample = draw(questions, count, seed, split)
    for question in sample:
        try:
            plan(question.text)
        except InputError as error:
            raise InputError(f"{path}, question {question.id}: {error}") from error
    embedder = open_embedder(settings, None)
    models = open_models(settings, embedder)
    with (
        Store(folder / "store", embedder.name, create=True) as store,
        closing(Recorder(folder / "outputs.sqlite")) as recorder,
    ):
        index_paragraphs(store, paragraphs, embedder)
        outcomes = run_questions(Pipeline(store, recorded(models, recorder), settings), sample)
    report = {
        "format_version": FORMAT_VERSION,
        "kind": "rag_eval",
        "data": {"file": path.name, "paragraphs": len(paragraphs), "split": split, "seed": seed, "n": len(sample)},
        "models": models.names,
        "threshold": settings.threshold,
        **summarise(outcomes),
    }
    write_json(folder / "report.json", report)
    rows = ({"format_version": FORMAT_VERSION, **dataclasses.asdict(outcome)} for outcome in outcomes)
    write_atomically(folder / "answers.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    plot_risk(folder / "risk.png", risk_and_coverage(outcomes), report["arms"])
    return report
