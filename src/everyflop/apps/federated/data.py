"""Data sets as they are read, and the schema that turns every site's rows into the same tensors."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from everyflop.apps.federated import images, tables, texts
from everyflop.apps.federated.config import DIGITS, Config
from everyflop.apps.federated.randomness import public_rng
from everyflop.core.errors import InputError

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT_TEXTS = 200
MAX_CLASSES = 1000

Kind = Literal["images", "table", "text"]


@dataclass(frozen=True)
class Dataset:
    """`rows` holds pixels [count, 1, height, width], cells [count, columns], or one text or chat each."""

    source: str
    kind: Kind
    rows: np.ndarray
    labels: np.ndarray
    columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> "Dataset":
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def fingerprint(self) -> str:
        content = self.rows.tobytes() if self.kind == "images" else msgspec.json.encode(self.rows.tolist())
        return hashlib.sha256(content + msgspec.json.encode(self.labels.tolist())).hexdigest()


class Schema(msgspec.Struct, frozen=True):
    """Scales and categories come from the held-out data, so that no client's rows are read to make them."""

    kind: Kind
    shape: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    columns: tuple[tables.Column, ...] = ()

    def inputs(self, dataset: Dataset) -> np.ndarray:
        if dataset.kind != self.kind:
            raise InputError(f"{dataset.source} holds {dataset.kind}, and this run trains on {self.kind}.")
        if self.kind == "table":
            return tables.encode(dataset.rows, dataset.columns, self.columns, dataset.source)
        if dataset.rows.shape[1:] != self.shape:
            raise InputError(f"{dataset.source} has images of shape {dataset.rows.shape[1:]}, not {self.shape}.")
        return dataset.rows

    def targets(self, dataset: Dataset) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := sorted(set(dataset.labels.tolist()) - set(numbers)):
            raise InputError(f"{dataset.source} has the label {unknown[0]!r}, which the server's held-out data lacks.")
        return np.array([numbers[label] for label in dataset.labels.tolist()], dtype=np.int64)


def describe(test: Dataset, train: Dataset | None = None) -> Schema:
    """`train` only adds the names of classes that `test` lacks."""
    if test.kind == "text":
        return Schema("text")
    labels = set(test.labels.tolist()) | set(train.labels.tolist() if train else [])
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"{test.source} has {len(labels):,} different labels, and a classifier needs 2 to {MAX_CLASSES:,}. "
            "Name the column of classes with --label."
        )
    classes = tuple(sorted(labels, key=lambda label: label.zfill(20) if label.isdigit() else label))
    if test.kind == "images":
        return Schema("images", test.rows.shape[1:], classes)
    columns = tables.describe(test.rows, test.columns)
    return Schema("table", (sum(column.width for column in columns),), classes, columns)


def read_dataset(source: str, config: Config, *, for_test: bool = False, labelled: bool = True) -> Dataset:
    if source == DIGITS:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return Dataset(DIGITS, "images", (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(str))
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give `digits`, idx images, a CSV table or a JSONL file.")
    if images.is_idx(path):
        file = images.find_images(path, for_test=for_test) or images.find_images(path, for_test=not for_test)
        if file is None:
            raise InputError(f"{path} holds no idx images, such as train-images-idx3-ubyte.gz.")
        pixels = images.read_pixels(file)
        labels = images.read_labels(file, len(pixels)) if labelled else np.zeros(len(pixels), int)
        return Dataset(str(file), "images", pixels, labels.astype(str))
    if {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes}:
        return Dataset(source, "text", *texts.read_texts(path, config.lora.text_fields, config.label))
    return Dataset(source, "table", *tables.read_table(path, config.label, config.ignore_columns, labelled=labelled))


def read_train_and_test(config: Config) -> tuple[Dataset, Dataset]:
    """Without test data, a fifth is held out: the same fifth for every seed, so that runs compare."""
    train = read_dataset(config.data, config)
    if config.test_data:
        return train, read_dataset(config.test_data, config, for_test=True)
    if train.kind == "images" and config.data != DIGITS:
        test = read_dataset(config.data, config, for_test=True)
        if test.source != train.source:
            return train, test
    held_out = round(HELD_OUT_SHARE * len(train))
    if held_out == 0:
        raise InputError(f"{train.source} has {len(train)} examples: too few to hold some out for test.")
    if train.kind == "text":
        held_out = min(held_out, MAX_HELD_OUT_TEXTS)
    order = public_rng(0, "held out").permutation(len(train))
    return train.take(order[held_out:]), train.take(order[:held_out])
