"""Using a classifier that a run saved."""

from pathlib import Path

import torch
from torch import nn

from everyflop.apps.federated.config import Config
from everyflop.apps.federated.data import Schema, read_dataset
from everyflop.apps.federated.models import BUILT_IN, build_classifier
from everyflop.apps.federated.wire import restore
from everyflop.core.errors import InputError


def predict(path: Path | str, data: Path | str, model: nn.Module | None = None) -> list[str]:
    """The class of each example in `data`, which needs no labels.

    For a model of your own, pass a fresh one as `model`: no code is ever run on the word of a saved file.
    """
    saved = restore(Path(path), "model")
    schema, name = saved.get("schema", Schema), saved.get("model", str)
    if model is None:
        if name not in BUILT_IN:
            raise InputError(f"{path} holds the weights of {name}. Build that module and pass it as `model`.")
        model = build_classifier(name, schema.shape, len(schema.classes))
    model.load_state_dict(saved.tensors)
    inputs = torch.from_numpy(schema.inputs(read_dataset(str(data), Config(), for_test=True, labelled=False)))
    with torch.no_grad():
        numbers = torch.cat([model.eval()(chunk).argmax(dim=1) for chunk in inputs.split(256)])
    return [schema.classes[number] for number in numbers]
