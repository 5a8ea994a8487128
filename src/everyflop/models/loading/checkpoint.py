"""Named tensors, read one at a time so that host memory stays near one shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import is_gguf, open_gguf
from everyflop.models.loading.weight_files import WeightFiles, find_weight_files
from everyflop.models.names import is_transposed, plain_name

# Picks the part of a tensor that is wanted, before any of it is read.
Select = Callable[[Tensor], Tensor]


class Checkpoint(ABC):
    device: torch.device

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def view(self, name: str) -> Tensor:
        """The tensor in its mapped file. It counts as used, and only what is then copied from it is read."""

    @abstractmethod
    def unread(self) -> list[str]: ...

    def published_name(self, name: str) -> str:
        """What a checkpoint in the Hugging Face layout calls the tensor."""
        return name

    def stored(self, name: str) -> Tensor:
        """The tensor as it was saved, on the device."""
        return self._copy(self.view(name))

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.view(name).dtype

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, select: Select | None = None) -> Tensor:
        value = self.view(name).t() if is_transposed(name) else self.view(name)
        if value.shape != shape:
            raise ModelError(f"{name} has shape {list(value.shape)}, and config.json implies {list(shape)}.")
        if not value.is_floating_point() or value.element_size() < 2:
            raise ModelError(f"{name} is stored as {value.dtype}, and config.json names no quantisation for it.")
        return check_finite(name, self._copy(select(value) if select else value).to(dtype))

    def _copy(self, view: Tensor) -> Tensor:
        return view.to(self.device, copy=True, memory_format=torch.contiguous_format)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path, device: torch.device, files: WeightFiles | None = None) -> None:
        self.device = device
        self._folder = folder
        self._open: tuple[Path, Any] | None = None
        # Opening each shard now finds a missing or cut-off file before any weight is loaded.
        self._files: dict[str, tuple[Path, str]] = {}
        for path, name in self._stored_names(files or find_weight_files(folder)):
            if (plain := self.plain_name(name)) in self._files:
                first = self._files[plain][0].name
                raise ModelError(f"{folder} holds {plain} in {first} and again in {path.name}. Remove the stale one.")
            self._files[plain] = path, name
        self._unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def view(self, name: str) -> Tensor:
        if name not in self._files:
            raise ModelError(f"The checkpoint in {self._folder} lacks the tensor {name}.")
        self._unread.discard(name)
        path, stored_name = self._files[name]
        return self._shard(path).get_tensor(stored_name)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def published_name(self, name: str) -> str:
        stored_name = self._files[name][1]
        return stored_name if plain_name(stored_name) == name else name

    def plain_name(self, stored_name: str) -> str:
        return plain_name(stored_name)

    def _stored_names(self, files: WeightFiles) -> Iterator[tuple[Path, str]]:
        """A copy of a tensor in another file than the index gives is stale."""
        for path in files.paths:
            yield from ((path, name) for name in list(self._shard(path).keys()) if files.homes.get(name, path) == path)

    def _shard(self, path: Path) -> Any:
        # Only one shard is mapped at a time: its pages count against the process until it is closed.
        if self._open is None or self._open[0] != path:
            self._open = None
            try:
                self._open = path, safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is missing, cut off or damaged ({error}). Download it again.") from error
        return self._open[1]


def check_finite(name: str, value: Tensor) -> Tensor:
    if value.numel() and not torch.stack(value.aminmax()).isfinite().all():
        raise ModelError(f"{name} holds values that are NaN or infinite in {value.dtype}.")
    return value


def shard_paths(folder: Path) -> list[Path]:
    return list(open_gguf(folder).paths) if is_gguf(folder) else find_weight_files(folder).paths


class DummyCheckpoint(Checkpoint):
    """Seeded random weights. Like real ones they keep activations near unit size, which sets the power drawn."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def view(self, name: str) -> Tensor:
        raise KeyError(name)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, select: Select | None = None) -> Tensor:
        value = torch.empty(shape, dtype=dtype, device=self.device)
        if "norm" in name or name.endswith("layer_scalar"):
            value.normal_(1.0, 0.05, generator=self._generator)
        else:
            value.normal_(0.0, 1.0 if "embed_tokens" in name else shape[-1] ** -0.5, generator=self._generator)
        return self._copy(select(value)) if select else value

    def unread(self) -> list[str]:
        return []
