"""Large blocks of pinned host memory, and the speed of the link to them."""

import mmap
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.hardware.ceilings import best_seconds

_PORTABLE_AND_MAPPED = 3
_PROBE_BYTES = 1 << 27


class _Block(mmap.mmap):
    """The tensors on it keep it alive."""

    address: int | None = None

    def __del__(self) -> None:
        if self.address is not None:
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Kernels on `device` can read it. Torch's own allocator would round the size up to a power of two."""
    block = _Block(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    # Touched on all cores: pinning would take the faults one at a time.
    octets = torch.frombuffer(block, dtype=torch.uint8).zero_()
    if device.type == "cuda":
        if error := int(torch.cuda.cudart().cudaHostRegister(octets.data_ptr(), size, _PORTABLE_AND_MAPPED)):
            raise ModelError(f"Host memory for the weights cannot be pinned (CUDA error {error}). Free some.")
        block.address = octets.data_ptr()
    return octets


def measure_link(device: torch.device) -> float:
    """Bytes a second, from pinned host memory to the device."""
    source = pinned_bytes(_PROBE_BYTES, device)
    target = torch.empty_like(source, device=device)
    return _PROBE_BYTES / best_seconds(partial(target.copy_, source, non_blocking=True), device)
