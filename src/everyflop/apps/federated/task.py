"""A model with its loss, and all that it learns as one flat vector: the form that every algorithm works on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyflop.apps.federated.config import Config
from everyflop.apps.federated.data import Dataset, Schema
from everyflop.apps.federated.models import EdgeFeatures, build_classifier
from everyflop.apps.federated.wire import Message
from everyflop.core.errors import InputError
from everyflop.support.files import write_atomically


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: Tensor) -> "Examples":
        return Examples(self.inputs.index_select(0, index), self.targets.index_select(0, index))


class Score(NamedTuple):
    loss: float
    accuracy: float


class Recipe(NamedTuple):
    optimizer: str
    learning_rate: float
    batch_size: int


@contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed initialisers and dropout, and leave the caller's generator as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        torch.default_generator.manual_seed(seed)
        yield


def find_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}: {error}") from error


class Task(ABC):
    """The model's tensors are views of `weights`, so writing to that vector sets the model."""

    default_recipe: Recipe

    def __init__(self, config: Config, model: nn.Module, statistics: dict[str, Tensor]) -> None:
        self.config = config
        self.model = model
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        if not self.parameters:
            raise InputError("The model has no parameter to train.")
        if statistics and config.privacy:
            raise InputError(
                f"The model's running statistics ({next(iter(statistics))}) would escape differential privacy. "
                "Use GroupNorm or LayerNorm in place of BatchNorm."
            )
        self.tensors: dict[str, Tensor] = {**self.parameters, **statistics}
        self.weights = torch.cat([tensor.detach().flatten() for tensor in self.tensors.values()])
        self.spans: dict[str, slice] = {}
        start = 0
        for name, tensor in self.tensors.items():
            self.spans[name] = slice(start, start + tensor.numel())
            tensor.data = self.weights[self.spans[name]].view(tensor.shape)
            start += tensor.numel()
        self.initial_weights = self.weights.to("cpu", copy=True)
        self.is_parameter = self.mask(list(self.parameters))
        self.local_names = self.head_names() if config.personalisation == "local_head" else []
        default = self.default_recipe
        optimizer = config.optimizer or ("sgd" if config.algorithm == "scaffold" else default.optimizer)
        learning_rate = config.learning_rate or (default.learning_rate if optimizer == default.optimizer else None)
        self.recipe = Recipe(
            optimizer, learning_rate or {"sgd": 0.2, "adam": 2e-3}[optimizer], config.batch_size or default.batch_size
        )

    @property
    def device(self) -> torch.device:
        return self.weights.device

    def mask(self, names: list[str]) -> Tensor:
        mask = torch.zeros(len(self.weights), dtype=torch.bool)
        for name in names:
            mask[self.spans[name]] = True
        return mask

    def learning_rate(self, round_number: int) -> float:
        return self.recipe.learning_rate * self.config.learning_rate_decay ** (round_number - 1)

    def trained_names(self, round_number: int) -> list[str]:
        return list(self.tensors)

    def shared_names(self, round_number: int) -> list[str]:
        """The tensors, in order, that make up an update in this round."""
        return [name for name in self.trained_names(round_number) if name not in self.local_names]

    def head_names(self) -> list[str]:
        last_module = list(self.parameters)[-1].rpartition(".")[0]
        names = [name for name in self.tensors if name.rpartition(".")[0] == last_module]
        if len(names) == len(self.tensors):
            raise InputError("With local heads, a model of one layer has nothing left to share. Use ditto.")
        return names

    @abstractmethod
    def encode(self, dataset: Dataset) -> Examples: ...

    @abstractmethod
    def losses(self, batch: Examples) -> Tensor:
        """One loss for each example."""

    @abstractmethod
    def evaluate(self, weights: Tensor, examples: Examples, importance: Tensor | None = None) -> Score:
        """`importance` weighs each example."""

    @abstractmethod
    def save(self, weights: Tensor, folder: Path) -> Path: ...


class Classification(Task):
    default_recipe = Recipe("sgd", 0.2, 32)
    EVALUATION_BATCH = 1000

    def __init__(self, config: Config, schema: Schema) -> None:
        device = find_device(config.device)
        self.schema = schema
        # Under DP-SGD every learned weight takes noise, so features that need no learning do far better.
        private_images = schema.kind == "images" and config.privacy_for("example")
        self.name = config.model or ("edges" if private_images else "mlp")
        if self.name == "edges":
            self.default_recipe = Recipe("sgd", 0.5, 125)
        with seeded_torch(config.public_seed, device):
            model = build_classifier(self.name, schema.shape, len(schema.classes)).float().to(device)
        saved = model.state_dict()
        statistics = {
            name: value for name, value in model.named_buffers() if name in saved and value.is_floating_point()
        }
        super().__init__(config, model, statistics)
        # Features that never change are computed once, when the data is read.
        self._front: nn.Module = nn.Identity()
        self.learner = model
        if isinstance(model, nn.Sequential) and isinstance(model[0], EdgeFeatures):
            self._front, self.learner = model[0], model[1:]

    def encode(self, dataset: Dataset) -> Examples:
        inputs = torch.from_numpy(self.schema.inputs(dataset))
        features = torch.cat([self._front(chunk) for chunk in inputs.split(64)])
        return Examples(features, torch.from_numpy(self.schema.targets(dataset)))

    def losses(self, batch: Examples) -> Tensor:
        logits = self.learner(batch.inputs.to(self.device))
        return functional.cross_entropy(logits, batch.targets.to(self.device), reduction="none")

    @torch.no_grad()
    def evaluate(self, weights: Tensor, examples: Examples, importance: Tensor | None = None) -> Score:
        self.weights.copy_(weights)
        self.model.eval()
        chunks = examples.inputs.split(self.EVALUATION_BATCH)
        logits = torch.cat([self.learner(chunk.to(self.device)).cpu() for chunk in chunks]).double()
        shares = torch.ones(len(examples)).double() if importance is None else importance.double()
        losses = functional.cross_entropy(logits, examples.targets, reduction="none")
        correct = (logits.argmax(dim=1) == examples.targets).double()
        return Score(float(losses @ shares / shares.sum()), float(correct @ shares / shares.sum()))

    def save(self, weights: Tensor, folder: Path) -> Path:
        self.weights.copy_(weights)
        tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in self.model.state_dict().items()}
        path = folder / "model.safetensors"
        write_atomically(path, Message("model", {"model": self.name, "schema": self.schema}, tensors).encode())
        return path
