"""A bare NCCL communicator. torch's groups meet in a way of their own, so they cannot join one that vLLM made."""

import ctypes
import pickletools
from functools import cache
from typing import Any

import torch
from torch import Tensor

ID_BYTES = 128
_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * ID_BYTES)]


def id_in_pickle(data: bytes) -> bytes:
    """vLLM pickles the id. The pickle is only taken apart, never run, and the id is its one run of 128 bytes."""
    found = [value for _, value, _ in pickletools.genops(data) if isinstance(value, bytes) and len(value) == ID_BYTES]
    if len(found) != 1:
        raise ValueError("its store holds no NCCL id")
    return found[0]


class Communicator:
    """`join` and `broadcast` block for as long as a peer is absent. Another thread can `abort` them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._handle = device, torch.cuda.Stream(device), ctypes.c_void_p()

    def join(self, unique_id: bytes, rank: int, size: int) -> None:
        torch.cuda.set_device(self._device)
        one = torch.zeros(1, device=self._device)
        torch.cuda.current_stream().synchronize()
        _call("ncclCommInitRank", ctypes.byref(self._handle), size, _UniqueId.from_buffer_copy(unique_id), rank)
        # vLLM's side begins with this sum.
        self._run("ncclAllReduce", one, _FLOAT32, _SUM)

    def broadcast(self, octets: Tensor, root: int) -> None:
        torch.cuda.set_device(self._device)
        self._run("ncclBroadcast", octets, _UINT8, root)

    def abort(self) -> None:
        if self._handle:
            torch.cuda.set_device(self._device)
            _library().ncclCommAbort(self._handle)

    def _run(self, name: str, tensor: Tensor, *settings: int) -> None:
        place, stream = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(self._stream.cuda_stream)
        _call(name, place, place, ctypes.c_size_t(tensor.numel()), *settings, self._handle, stream)
        self._stream.synchronize()

    def check(self) -> None:
        """A collective that lost its peer can end as if it had worked."""
        status = ctypes.c_int()
        _call("ncclCommGetAsyncError", self._handle, ctypes.byref(status))
        _check("a broadcast", status.value)


@cache
def _library() -> ctypes.CDLL:
    """The one that torch has loaded."""
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"NCCL failed in {name}: {_library().ncclGetErrorString(status).decode()}")
