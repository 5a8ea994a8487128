"""Copies pages between a device pool and slots of pinned host memory, on streams beside the model's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyflop.hardware.transfer import upload
from everyflop.kv_cache.connectors.pools import page_bytes, word_rows

# Pages cross the bus packed, this much at a time. It bounds the device memory that a copy needs.
CHUNK_BYTES = 1 << 26
# Over PCIe 5 these take about as long as the host needs to admit a request, queue its saves and launch the step.
_LAST_CHUNKS = 5
_SLAB_BYTES = 1 << 30

# Takes a chunk's rows in each of the pool's tensors, and its runs of host slots.
_Move = Callable[[list[Tensor], list[Tensor]], None]


class Mover:
    """`pool` holds tensors of [planes, pages, width]. A slot holds a page's planes from each of them, in order.

    Every copy waits on the device for the steps queued before it, and for the last copy of its pages and slots.
    """

    def __init__(self, pool: list[Tensor], host_bytes: int) -> None:
        self.page_bytes = page_bytes(pool)
        self._device, self._pool_pages = pool[0].device, pool[0].shape[1]
        on_gpu = self._device.type == "cuda"
        self._planes = [len(tensor) for tensor in pool]
        self._rows = word_rows(pool)
        self._widths = [planes * rows.shape[1] for planes, rows in zip(self._planes, self._rows, strict=True)]
        self._chunk = max(1, CHUNK_BYTES // self.page_bytes)
        self._slabs = [
            torch.empty(count, sum(self._widths), dtype=self._rows[0].dtype, pin_memory=on_gpu)
            for count in _slab_sizes(host_bytes, self.page_bytes)
        ]
        self._places = [(slab, row) for slab in self._slabs for row in range(len(slab))]
        self.slots = len(self._places)
        # A high priority lets the short packing kernels in between a long step's.
        self._out, self._in = (torch.cuda.Stream(self._device, priority=-1) if on_gpu else None for _ in range(2))
        self._page_events: dict[int, Any] = {}
        self._slot_events: dict[int, Any] = {}

    def save(self, pages: list[int], slots: list[int]) -> None:
        self._copy(self._pack, self._out, pages, slots)

    def load(self, pages: list[int], slots: list[int]) -> None:
        self._copy(self._unpack, self._in, pages, slots)

    def is_nearly_done(self, pages: list[int]) -> bool:
        """Whether their copies have ended, or are under way and will end about when a step planned now could start."""
        done = [event.query() for event in _events(self._page_events, pages)]
        return all(done) or (any(done) and done.count(False) <= _LAST_CHUNKS)

    def settle(self, pages: list[int]) -> None:
        """Make later steps wait for the copies of these pages. The host does not wait."""
        for event in _events(self._page_events, pages):
            if not event.query():
                event.wait(torch.cuda.current_stream(self._device))

    def synchronize(self) -> None:
        for stream in filter(None, (self._out, self._in)):
            stream.synchronize()

    def host_bytes(self, slot: int) -> memoryview:
        """Blocks until the device is done with the slot. Any thread may call it."""
        if (event := self._slot_events.get(slot)) is not None:
            event.synchronize()
        slab, row = self._places[slot]
        return slab.numpy()[row].view(np.uint8).data

    def warm_up(self) -> None:
        """Load the kernels and take the device memory for packing now, while no request waits."""
        some = list(range(min(self._chunk, self.slots, self._pool_pages)))
        for count in {1, len(some)}:
            self.save(some[:count], some[:count])
            self.load(some[:count], some[:count])
        self.synchronize()

    @torch.inference_mode()
    def _copy(self, move: _Move, stream: torch.cuda.Stream | None, pages: list[int], slots: list[int]) -> None:
        page_of = dict(zip(slots, pages, strict=True))
        slots = sorted(slots)
        for first in range(0, len(slots), self._chunk):
            own_slots = slots[first : first + self._chunk]
            own_pages = [page_of[slot] for slot in own_slots]
            with nullcontext() if stream is None else self._fenced(stream, own_pages, own_slots):
                rows = [np.array(own_pages)[:, None] + np.arange(planes) * self._pool_pages for planes in self._planes]
                move([index.view(-1).long() for index in upload(self._device, *rows)], self._runs(own_slots))

    @contextmanager
    def _fenced(self, stream: torch.cuda.Stream, pages: list[int], slots: list[int]) -> Iterator[None]:
        stream.wait_stream(torch.cuda.current_stream(self._device))
        for earlier in _events(self._page_events, pages) | _events(self._slot_events, slots):
            stream.wait_event(earlier)
        with torch.cuda.stream(stream):
            yield
        event = stream.record_event(torch.cuda.Event(blocking=True))
        self._page_events.update(dict.fromkeys(pages, event))
        self._slot_events.update(dict.fromkeys(slots, event))

    def _pack(self, indices: list[Tensor], runs: list[Tensor]) -> None:
        parts = [
            rows.index_select(0, index).view(-1, width)
            for rows, index, width in zip(self._rows, indices, self._widths, strict=True)
        ]
        packed = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        for host, run in zip(runs, packed.split([len(host) for host in runs]), strict=True):
            host.copy_(run, non_blocking=True)

    def _unpack(self, indices: list[Tensor], runs: list[Tensor]) -> None:
        counts = [len(host) for host in runs]
        packed = self._rows[0].new_empty(sum(counts), sum(self._widths))
        for host, run in zip(runs, packed.split(counts), strict=True):
            run.copy_(host, non_blocking=True)
        for rows, index, part in zip(self._rows, indices, packed.split(self._widths, 1), strict=True):
            rows.index_copy_(0, index, part.reshape(len(index), -1))

    def _runs(self, slots: list[int]) -> list[Tensor]:
        runs: list[list[Any]] = []
        for slab, row in map(self._places.__getitem__, slots):
            if runs and runs[-1][0] is slab and runs[-1][2] == row:
                runs[-1][2] += 1
            else:
                runs.append([slab, row, row + 1])
        return [slab[first:end] for slab, first, end in runs]


def _events(events: dict[int, Any], indices: list[int]) -> set[Any]:
    return set(map(events.get, indices)) - {None}


def _slab_sizes(host_bytes: int, page_bytes: int) -> Iterator[int]:
    """Pages in each allocation. Torch rounds pinned memory up to a power of two, so each stays just within one."""
    while host_bytes >= page_bytes:
        size = min(1 << host_bytes.bit_length() - 1, max(_SLAB_BYTES, 1 << (8 * page_bytes).bit_length()))
        yield max(1, size // page_bytes)
        host_bytes -= max(size, page_bytes)
