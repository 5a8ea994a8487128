"""An update's tensors, gathered in host memory until all are there. The model's own weights are not touched."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from everyflop.core.errors import InputError, ModelError
from everyflop.hardware.device import memory_bytes
from everyflop.hardware.pinned import pinned_bytes
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.names import plain_name

GIB = 1 << 30
_SLAB_BYTES, _ALIGNMENT = {"cuda": GIB // 4, "cpu": 1 << 20}, 64


class StagedCheckpoint(Checkpoint):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tensors: dict[str, Tensor] = {}
        self._unread: set[str] = set()
        self._repeated: str | None = None
        # Pinning memory is far slower than filling it, so a GPU's slabs serve every update.
        self._slabs: list[Tensor] = []
        self._rests: list[Tensor] = []

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def view(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ModelError(f"The update lacks the tensor {name}{self._stranger()}. It must have all of the model's.")
        self._unread.discard(name)
        return self._tensors[name]

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def reserve(
        self, names: Sequence[str], dtype_names: Sequence[str], shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """The bytes of each tensor, for the caller to fill."""
        dtypes = list(map(_dtype, names, dtype_names))
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        if sum(sizes) > (free := memory_bytes(torch.device("cpu"))[0] + sum(map(len, self._rests))):
            raise InputError(
                f"These tensors need {min(sum(sizes), 1 << 80) / GIB:,.1f} GiB of host memory, "
                f"and {free / GIB:,.1f} GiB is free."
            )
        places = list(map(self._take, sizes))
        for name, dtype, shape, place in zip(map(plain_name, names), dtypes, shapes, places, strict=True):
            self._repeated = name if name in self._tensors else self._repeated
            self._tensors[name] = place.view(dtype).view(tuple(shape))
            self._unread.add(name)
        return places

    def check(self) -> None:
        """Once the tensors have come: a trainer whose broadcast nobody takes waits for ever."""
        if self._repeated is not None:
            raise InputError(f"The update has {self._repeated} twice.")

    def clear(self) -> None:
        self._tensors, self._unread, self._repeated = {}, set(), None
        self._slabs *= self.device.type == "cuda"
        self._rests = list(self._slabs)

    def _take(self, size: int) -> Tensor:
        aligned = size + -size % _ALIGNMENT
        index = next((index for index, rest in enumerate(self._rests) if len(rest) >= aligned), -1)
        if index < 0:
            self._slabs.append(pinned_bytes(max(aligned, _SLAB_BYTES[self.device.type]), self.device))
            self._rests.append(self._slabs[-1])
        place, self._rests[index] = self._rests[index][:size], self._rests[index][aligned:]
        return place

    def _stranger(self) -> str:
        """Names that are all wrong alike, by a wrapper's prefix for one, are best shown by an example."""
        odd = [name for name in self.unread() if not name.startswith(("model.", "lm_head."))]
        return f", and has {odd[0]:.200}" if odd else ""


def _dtype(name: str, dtype_name: str) -> torch.dtype:
    dtype = vars(torch).get(dtype_name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{name:.200} has the type {dtype_name!r:.80}, which torch does not know.")
    return dtype
