"""From the tokens' hidden states to one row a sequence, in float32."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from everyflop.models.pooling.bert_spec import read_bert
from everyflop.models.pooling.packed import Packed
from everyflop.models.pooling.spec import PoolingSpec


class _Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    tanh: bool


class PoolingHead:
    def __init__(self, spec: PoolingSpec, checkpoint: Checkpoint, folder: Path) -> None:
        self._modes = spec.modes
        self._layers: list[_Dense] = []
        self._width = len(spec.modes) * spec.config.count("hidden_size")
        if spec.classifier:
            first, second = read_bert(spec.config).head
            self._add(checkpoint, first, spec.config.count("hidden_size"), biased=True, tanh=True)
            self._add(checkpoint, second, spec.width, biased=True, tanh=False)
        for dense in spec.dense:
            is_dummy = isinstance(checkpoint, DummyCheckpoint)
            own = checkpoint if is_dummy else SafetensorsCheckpoint(folder / dense.folder, checkpoint.device)
            self._add(own, "linear", dense.rows, dense.biased, dense.tanh)

    def __call__(self, hidden: Tensor, packed: Packed) -> Tensor:
        rows = torch.cat([_pool(hidden, packed, mode) for mode in self._modes], 1)
        for weight, bias, tanh in self._layers:
            rows = torch.nn.functional.linear(rows, weight, bias)
            rows = rows.tanh() if tanh else rows
        return rows

    def _add(self, checkpoint: Checkpoint, name: str, rows: int, biased: bool, tanh: bool) -> None:
        weight = checkpoint.tensor(f"{name}.weight", (rows, self._width), torch.float32)
        bias = checkpoint.tensor(f"{name}.bias", (rows,), torch.float32) if biased else None
        self._layers.append(_Dense(weight, bias, tanh))
        self._width = rows


def _pool(hidden: Tensor, packed: Packed, mode: str) -> Tensor:
    starts = packed.starts
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, starts[:-1] if mode == "cls" else starts[1:] - 1).float()
    values = hidden.float() * (packed.positions[:, None] + 1) if mode == "weightedmean" else hidden.float()
    # The check of the offsets would wait for the device.
    reduced = torch.segment_reduce(values, "max" if mode == "max" else "sum", offsets=starts, unsafe=True)
    lengths = starts.diff()[:, None].float()
    if mode == "weightedmean":
        return reduced / (lengths * (lengths + 1) / 2)
    return reduced if mode == "max" else reduced / (lengths if mode == "mean" else lengths.sqrt())
