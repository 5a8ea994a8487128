"""The loop over rounds, with its checkpoint and its report. It is the same in one process and across machines."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from everyflop.apps.federated.client import Client
from everyflop.apps.federated.config import Config, as_plain, differences, digest
from everyflop.apps.federated.coordinator import Coordinator, RoundReport
from everyflop.apps.federated.data import Schema
from everyflop.apps.federated.task import Classification, Examples, Task
from everyflop.apps.federated.wire import BadMessage, Message, restore, store
from everyflop.core.errors import EveryflopError, InputError
from everyflop.support.files import write_json

REPORT_VERSION = 1
MAX_FAILED_ROUNDS = 5


class RunFailed(EveryflopError):
    """Round after round came to nothing. `report` covers the run up to there."""

    def __init__(self, message: str, report: dict[str, Any]) -> None:
        super().__init__(message)
        self.report = report | {"stopped": "failed"}


def build_task(config: Config, schema: Schema) -> Task:
    if schema.kind == "text":
        from everyflop.apps.federated.lora import LoraTuning

        return LoraTuning(config)
    if config.algorithm == "fedlora":
        raise InputError("fedlora tunes a language model. Give it a .jsonl file of text as its data.")
    return Classification(config, schema)


@contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Two processes on one folder would each spend the whole budget."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is using {folder}. Stop it, or choose another --out.") from error
    with lock:
        yield


class Checkpoint:
    """One file that holds the state of each of `parties`, so that all of them move on together or not at all."""

    def __init__(self, folder: Path, config: Config, data: str, parties: Sequence[Coordinator | Client]) -> None:
        self.path = folder / "checkpoint.safetensors"
        self._terms = config.terms() | {"data": data[:16]}
        self._parties = parties

    def save(self) -> None:
        states = [party.state() for party in self._parties]
        tensors = {f"{n}/{name}": value for n, state in enumerate(states) for name, value in state.tensors.items()}
        fields = {"terms": self._terms, "layout": self._layout(), "parties": [state.fields for state in states]}
        store(self.path, Message("checkpoint", fields, tensors))

    def resume(self) -> None:
        if not self.path.exists():
            return
        saved = restore(self.path, "checkpoint")
        try:
            changed = differences(self._terms, saved.get("terms", dict[str, Any]))
            if changed or saved.get("layout", str) != self._layout():
                cause = changed or "the model has other tensors"
                raise InputError(f"{self.path} belongs to another run: {cause}. Choose another --out.")
            for number, (party, fields) in enumerate(zip(self._parties, saved.get("parties", list[dict]), strict=True)):
                prefix = f"{number}/"
                own = {name.removeprefix(prefix): t for name, t in saved.tensors.items() if name.startswith(prefix)}
                party.load_state(Message("state", fields, own))
        except InputError:
            raise
        except (BadMessage, ValueError) as error:
            raise InputError(f"{self.path} was not written by this command. Choose another --out.") from error

    def _layout(self) -> str:
        return digest([[name, *tensor.shape] for name, tensor in self._parties[0].task.tensors.items()])


def default_folder(config: Config, data: str, prefix: str) -> Path:
    """The same command on the same data finds its checkpoint again."""
    defaults = Config().terms()
    chosen = {key: value for key, value in config.terms().items() if value != defaults[key]}
    return Path("federated-runs") / f"{prefix}-{digest([chosen, data])[:8]}"


def run_rounds(
    coordinator: Coordinator,
    test: Examples,
    checkpoint: Checkpoint | None,
    *,
    progress: bool,
    personal_accuracy: Callable[[], float] | None = None,
) -> dict[str, Any]:
    config, task, history = coordinator.config, coordinator.task, coordinator.record.history
    if progress and history:
        _tell(f"Resuming after round {len(history)}.")
    if not history and not task.local_names:
        coordinator.record.initial_loss = task.evaluate(coordinator.weights, test).loss
    failures = 0
    bar = tqdm(
        total=max(config.rounds, len(history)), initial=len(history), unit="round", disable=None if progress else True
    )
    with bar:
        while len(history) < config.rounds and not coordinator.budget_is_spent():
            report = coordinator.run_round()
            # With local heads the shared model has no head of its own to score.
            if not task.local_names:
                loss, report.accuracy = task.evaluate(coordinator.weights, test)
                report.loss = loss if math.isfinite(loss) else None
            report.personal_accuracy = personal_accuracy() if personal_accuracy else None
            if checkpoint:
                checkpoint.save()
            if progress:
                _show(bar, report, config.rounds)
            failures = failures + 1 if report.skipped or (report.dropped and not report.clients) else 0
            if failures == min(MAX_FAILED_ROUNDS, config.rounds):
                causes = "".join(f" {name}: {reason}." for name, reason in list(report.dropped.items())[:3])
                raise RunFailed(f"The last {failures} rounds came to nothing.{causes}", _report(coordinator))
    return _report(coordinator)


def _show(bar: tqdm, report: RoundReport, rounds: int) -> None:
    for name, reason in report.dropped.items():
        _tell(f"Round {report.round}: dropped {name}: {reason}.")
    if report.skipped:
        _tell(f"Round {report.round} changed nothing: {report.skipped}.")
    figures = {name: getattr(report, name) for name in ("accuracy", "personal_accuracy", "loss", "epsilon")}
    summary = ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
    bar.set_postfix_str(summary, refresh=False)
    bar.update()
    # A log gets a line for each round in place of the bar.
    if bar.disable:
        _tell(f"Round {report.round}/{rounds}: {summary or 'done'}")


def _tell(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def _report(coordinator: Coordinator) -> dict[str, Any]:
    config, task, history = coordinator.config, coordinator.task, coordinator.record.history
    last = history[-1]
    privacy = config.privacy and {"unit": config.privacy.unit, "epsilon": last.epsilon, "delta": config.privacy.delta}
    draws_noise = config.privacy or (config.defence and config.defence.kind == "selective")
    return {
        "version": REPORT_VERSION,
        "final_accuracy": last.personal_accuracy if last.accuracy is None else last.accuracy,
        "initial_loss": coordinator.record.initial_loss,
        "final_loss": last.loss,
        "personal_accuracy": last.personal_accuracy,
        "privacy": privacy,
        "seeded_noise": bool(draws_noise) and config.seed is not None,
        "stopped": "rounds" if len(history) >= config.rounds else "budget",
        "classes": list(task.schema.classes) if isinstance(task, Classification) else None,
        "examples": {name: member.examples for name, member in sorted(coordinator.record.members.items())},
        "config": public_settings(config),
        "rounds": as_plain(history),
    }


def public_settings(config: Config) -> dict[str, Any]:
    """The settings for a report, which gets passed around: files go by their names, without their folders."""
    files = {key: value and Path(value).name for key, value in (("data", config.data), ("test_data", config.test_data))}
    return as_plain(config) | config.terms() | files


def save_results(coordinator: Coordinator, report: dict[str, Any], folder: Path) -> None:
    from everyflop.apps.federated.plots import draw_run

    report["folder"] = str(folder)
    report["model"] = str(coordinator.task.save(coordinator.weights, folder))
    write_json(folder / "report.json", report)
    draw_run(report, folder / "curves.png")
