"""Tensors that another process on this machine can read, named by the driver's own handles. Nothing is pickled."""

import base64
import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from everyflop.core.errors import EveryflopError, InputError
from everyflop.core.weight_transfer import IpcHandle
from everyflop.kernels.runtime.driver import call_driver, cuda_driver, use_context
from everyflop.kernels.runtime.regions import DeviceBytes

HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1


def ipc_update_info(named_tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """For a trainer: the `update_info` that names its tensors. Keep them as they are until the update returns."""
    info: dict[str, Any] = {"names": [], "dtype_names": [], "shapes": [], "ipc_handles": []}
    for name, tensor in named_tensors:
        if not tensor.is_cuda or not tensor.is_contiguous():
            raise InputError(f"{name} must be a contiguous tensor on a GPU to be shared by a handle.")
        info["names"].append(name)
        info["dtype_names"].append(str(tensor.dtype).removeprefix("torch."))
        info["shapes"].append(list(tensor.shape))
        with torch.cuda.device(tensor.device):
            torch.cuda.synchronize()
            info["ipc_handles"].append({_uuid(tensor.device): _share(name, tensor)} if tensor.numel() else {})
    return info


def read_shared(
    names: Sequence[str], handles: Sequence[dict[str, IpcHandle]], targets: Sequence[Tensor], device: torch.device
) -> None:
    """Fill `targets`, which are bytes on the host. A tensor is read from this rank's GPU if it is offered there."""
    own = _uuid(device)
    use_context(device.index)
    opened: dict[str, tuple[int, int]] = {}
    try:
        for name, offers, target in zip(names, handles, targets, strict=True):
            if not len(target):
                continue
            if not offers:
                raise InputError(f"{name} has no handle.")
            offer = offers.get(own) or next(iter(offers.values()))
            if offer.handle not in opened:
                opened[offer.handle] = _open(name, offer.handle)
            address, size = opened[offer.handle]
            if offer.offset + len(target) > size:
                raise InputError(f"{name} ends at byte {offer.offset + len(target):,} of a handle to {size:,}.")
            target.copy_(torch.as_tensor(DeviceBytes(address + offer.offset, len(target)), device=device))
    finally:
        for address, _ in opened.values():
            call_driver("cuIpcCloseMemHandle", address)


def _uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _share(name: str, tensor: Tensor) -> dict[str, Any]:
    use_context(tensor.device.index)
    try:
        base = int(call_driver("cuMemGetAddressRange", tensor.data_ptr())[0])
        handle = call_driver("cuIpcGetMemHandle", base)
    except EveryflopError as error:
        raise InputError(f"{name} cannot be shared. {error} Turn torch's expandable_segments off.") from error
    octets = ctypes.string_at(handle.getPtr(), HANDLE_BYTES)
    return {"handle": base64.b64encode(octets).decode(), "offset": tensor.data_ptr() - base}


def _open(name: str, encoded: str) -> tuple[int, int]:
    """The allocation's address here, and its size."""
    handle = cuda_driver().CUipcMemHandle()
    try:
        if len(octets := base64.b64decode(encoded, validate=True)) != HANDLE_BYTES:
            raise ValueError(f"It must hold {HANDLE_BYTES} bytes.")
        ctypes.memmove(handle.getPtr(), octets, HANDLE_BYTES)
        address = int(call_driver("cuIpcOpenMemHandle", handle, _LAZY_PEER_ACCESS))
    except (EveryflopError, ValueError) as error:
        raise InputError(f"The handle of {name} cannot be opened. {error} It must be another process's.") from error
    return address, int(call_driver("cuMemGetAddressRange", address)[1])
