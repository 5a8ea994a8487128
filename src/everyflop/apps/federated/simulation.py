"""Every client in one process, for experiments."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from everyflop.apps.federated.client import Client
from everyflop.apps.federated.config import Config, digest
from everyflop.apps.federated.coordinator import Coordinator
from everyflop.apps.federated.data import Dataset, describe, read_train_and_test
from everyflop.apps.federated.randomness import SecretStream, public_rng
from everyflop.apps.federated.rounds import (
    Checkpoint,
    build_task,
    default_folder,
    run_rounds,
    save_results,
    sole_use_of,
)
from everyflop.apps.federated.splits import split_indices
from everyflop.apps.federated.task import Examples, Task
from everyflop.apps.federated.wire import Message, failure
from everyflop.core.errors import EveryflopError, InputError


class SignFlipper(Client):
    """Sends the opposite of what it learned, magnified."""

    def compute_update(self, request: Message, stream: SecretStream) -> Tensor:
        assert self.config.hostile
        return -self.config.hostile.scale * super().compute_update(request, stream)


class LocalTransport:
    def __init__(self, clients: list[Client], config: Config) -> None:
        self.clients = {client.name: client for client in clients}
        self._config = config

    def names(self) -> list[str]:
        return list(self.clients)

    def exchange(self, requests: dict[str, Message]) -> dict[str, Message]:
        return {name: self._deliver(name, request) for name, request in requests.items()}

    def _deliver(self, name: str, request: Message) -> Message:
        if request.kind == "train" and self._config.dropout:
            rng = public_rng(self._config.public_seed, "dropout", request.fields["round"], name)
            if rng.random() < self._config.dropout:
                return failure("simulated dropout")
        try:
            return self.clients[name].handle(request)
        except EveryflopError as error:
            return failure(str(error))
        except Exception as error:
            return failure(f"failed with {type(error).__name__}: {error}")


class Simulation:
    def __init__(self, config: Config, train: Dataset, test: Dataset) -> None:
        schema = describe(test, train)
        if schema.kind == "text":
            _refuse_what_needs_classes(config)
        if train.kind != test.kind:
            raise InputError(f"{train.source} holds {train.kind}, but {test.source} holds {test.kind}.")
        parts = split_indices(train.labels, config)
        self.task: Task = build_task(config, schema)
        self.test = self.task.encode(test)
        self._classes = len(schema.classes)
        examples = self.task.encode(train)
        self.clients = [self._client(number, examples[torch.from_numpy(part)]) for number, part in enumerate(parts)]
        self.coordinator = Coordinator(self.task, LocalTransport(self.clients, config))

    def _client(self, number: int, examples: Examples) -> Client:
        config, kind = self.task.config, Client
        if config.hostile and number < config.hostile.clients:
            if config.hostile.behaviour == "flip_signs":
                kind = SignFlipper
            else:
                examples = Examples(examples.inputs, self._classes - 1 - examples.targets)
        return kind(f"client-{number}", self.task, examples, config.seed)

    def personal_accuracy(self) -> float:
        """Each honest client's own model on the test data, weighted to that client's mix of classes and to its size."""
        config = self.task.config
        honest = self.clients[config.hostile.clients if config.hostile else 0 :]
        count = partial(torch.bincount, minlength=self._classes)
        correct = total = 0.0
        for client in honest:
            importance = (count(client.examples.targets) / count(self.test.targets))[self.test.targets]
            if importance.any():
                weights, seen = client.personal_weights(self.coordinator.weights), importance.nonzero().flatten()
                correct += (
                    len(client.examples) * self.task.evaluate(weights, self.test[seen], importance[seen]).accuracy
                )
                total += len(client.examples)
        return correct / max(total, 1)

    def run(self, checkpoint: Checkpoint | None = None, *, progress: bool = False) -> dict[str, Any]:
        personal = self.personal_accuracy if self.task.config.personalisation else None
        return run_rounds(self.coordinator, self.test, checkpoint, progress=progress, personal_accuracy=personal)


def _refuse_what_needs_classes(config: Config) -> None:
    if config.personalisation or (config.hostile and config.hostile.behaviour == "flip_labels"):
        raise InputError("Personalisation and flipped labels need classes to predict, and this data is text.")
    if not config.label and (config.split in ("dirichlet", "shard") or (config.alpha and not config.split)):
        raise InputError("This split groups examples by a label. Name a field of the JSONL records with --label.")


def run(config: Config, out: Path | str | None = None, *, progress: bool = False) -> dict[str, Any]:
    """Train in this process, resuming from the checkpoint in `out` if there is one. Returns the report."""
    train, test = read_train_and_test(config)
    data = digest([train.fingerprint(), test.fingerprint()])
    folder = Path(out) if out else default_folder(config, data, config.algorithm)
    simulation = Simulation(config, train, test)
    with sole_use_of(folder):
        checkpoint = Checkpoint(folder, config, data, [simulation.coordinator, *simulation.clients])
        checkpoint.resume()
        # The keys are stored before they are used, so a first round that is run twice draws its noise once.
        checkpoint.save()
        report = simulation.run(checkpoint, progress=progress)
        save_results(simulation.coordinator, report, folder)
        if config.personalisation:
            for client in simulation.clients:
                simulation.task.save(client.personal_weights(simulation.coordinator.weights), folder / client.name)
    return report
