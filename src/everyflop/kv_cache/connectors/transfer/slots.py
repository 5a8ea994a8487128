"""Buffers in which pages lie packed while they cross. They are all that NIXL, and so another server, can reach.

A page is one short run in each plane, and NIXL pays for each run. A slot crosses as one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.hardware.transfer import upload
from everyflop.kv_cache.connectors.pools import page_bytes, word_rows
from everyflop.kv_cache.connectors.transfer.wire import Place

SLOTS = 4


def mark_stream(device: torch.device) -> Any:
    """An event after the steps launched so far. On a CPU they have ended, and it is None."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class Slot:
    """`pools` hold tensors of [planes, pages, width]. A slot holds pages of one pool at a time, plane by plane."""

    def __init__(self, pools: list[list[Tensor]], buffer_bytes: int, on_host: bool) -> None:
        self._pools, self._device = pools, pools[0][0].device
        self._rows = [word_rows(pool) for pool in pools]
        self.page_bytes = [page_bytes(pool) for pool in pools]
        largest_pool = max(size * pool[0].shape[1] for size, pool in zip(self.page_bytes, pools, strict=True))
        size = max(*self.page_bytes, min(buffer_bytes // SLOTS, largest_pool))
        self.most_pages = [size // each for each in self.page_bytes]
        on_gpu = self._device.type == "cuda"
        where = torch.device("cpu") if on_host else self._device
        self.data = torch.empty(size, dtype=torch.uint8, device=where, pin_memory=on_gpu and on_host)
        self.place = Place(self.data.data_ptr(), self.data.device.index or 0, "VRAM" if self.data.is_cuda else "DRAM")
        # A high priority lets the short packing kernels in between a long step's.
        self._stream = torch.cuda.Stream(self._device, priority=-1) if on_gpu else None

    def enter_thread(self) -> None:
        """UCX needs the thread that calls it to have a CUDA context."""
        if self._stream is not None:
            torch.cuda.set_device(self._device)
            self._stream.synchronize()

    def pack(self, pool: int, pages: list[int], after: Any) -> None:
        with self._copying(after):
            for rows, index, part in self._parts(pool, pages):
                if part.device == rows.device:
                    torch.index_select(rows, 0, index, out=part)
                else:
                    part.copy_(rows.index_select(0, index), non_blocking=True)

    def unpack(self, pool: int, pages: list[int], after: Any) -> None:
        with self._copying(after):
            for rows, index, part in self._parts(pool, pages):
                rows.index_copy_(0, index, part.to(rows.device, non_blocking=True))

    def warm_up(self) -> None:
        """Load the kernels while no request waits. Torch has one for few rows and one for many."""
        after = mark_stream(self._device)
        for pool, most in enumerate(self.most_pages):
            for count in {1, min(most, self._pools[pool][0].shape[1], 32)}:
                self.pack(pool, list(range(count)), after)
                self.unpack(pool, list(range(count)), after)

    @contextmanager
    def _copying(self, after: Any) -> Iterator[None]:
        """The copies start after the event, and have ended when the block is left."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            self._stream.wait_event(after)
            with torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()

    def _parts(self, pool: int, pages: list[int]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each of the pool's tensors: its rows, those of the pages, and where in the slot they go."""
        indices = [np.arange(len(tensor))[:, None] * tensor.shape[1] + pages for tensor in self._pools[pool]]
        start = 0
        for rows, index in zip(self._rows[pool], upload(self._device, *map(np.ravel, indices)), strict=True):
            end = start + len(index) * rows.shape[1] * rows.element_size()
            yield rows, index.long(), self.data[start:end].view(rows.dtype).view(len(index), -1)
            start = end
