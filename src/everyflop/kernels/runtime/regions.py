"""Memory that can be given back and taken again at the same address, so that graphs which name it stay valid."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from everyflop.core.errors import EveryflopError
from everyflop.kernels.runtime.driver import call_driver, cuda_driver, use_context

_unfreed: list[tuple[int, Callable[[], object]]] = []


class Region:
    """`octets` must not be touched between `release` and `restore`, and holds junk after."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._memory: _DeviceRange | _HostRange
        if device.type == "cuda":
            # What torch keeps for reuse is out of the driver's reach.
            torch.cuda.empty_cache()
            self._memory = _DeviceRange(nbytes, device.index)
            self.octets = torch.as_tensor(self._memory, device=device)
        else:
            self._memory = _HostRange(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self.octets = torch.frombuffer(self._memory, dtype=torch.uint8)
        self.resident = True

    def release(self) -> None:
        """The device must be idle."""
        if self.resident:
            self._memory.unmap()
            self.resident = False

    def restore(self) -> None:
        if not self.resident:
            self._memory.map()
            self.resident = True


class DeviceBytes:
    """Lets `torch.as_tensor` view memory that the driver gave. The tensor keeps this alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}


class _HostRange(mmap.mmap):
    def map(self) -> None:
        """The system brings pages as they are touched."""

    def unmap(self) -> None:
        self.madvise(mmap.MADV_DONTNEED)


class _DeviceRange(DeviceBytes):
    def __init__(self, nbytes: int, device: int) -> None:
        driver, self._device = cuda_driver(), device
        use_context(device)
        self._kind: Any = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access: Any = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._size = nbytes + -nbytes % int(call_driver("cuMemGetAllocationGranularity", self._kind, recommended))
        self._address = int(call_driver("cuMemAddressReserve", self._size, 0, 0, 0))
        _free_with(self, device, partial(_free_range, self._address, self._size))
        super().__init__(self._address, nbytes)
        self.map()

    def map(self) -> None:
        use_context(self._device)
        try:
            memory = call_driver("cuMemCreate", self._size, self._kind, 0)
        except EveryflopError as error:
            raise torch.OutOfMemoryError(str(error)) from error
        try:
            call_driver("cuMemMap", self._address, self._size, 0, memory, 0)
        finally:
            # The mapping now holds the memory alone, so unmapping frees it.
            call_driver("cuMemRelease", memory)
        call_driver("cuMemSetAccess", self._address, self._size, [self._access], 1)

    def unmap(self) -> None:
        use_context(self._device)
        call_driver("cuMemUnmap", self._address, self._size)


def _free_range(address: int, size: int) -> None:
    # It may be asleep.
    with suppress(EveryflopError):
        call_driver("cuMemUnmap", address, size)
    call_driver("cuMemAddressFree", address, size)


def _free_with(owner: object, device: int, free: Callable[[], object]) -> None:
    weakref.finalize(owner, _free_when_idle, device, free).atexit = False


def _free_when_idle(device: int, free: Callable[[], object]) -> None:
    """Garbage can be collected in the middle of a graph's capture, which a wait would ruin. Then it goes later."""
    _unfreed.append((device, free))
    while _unfreed and not torch.cuda.is_current_stream_capturing():
        device, free = _unfreed.pop()
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            free()
