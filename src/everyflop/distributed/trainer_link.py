"""One rank's link to a trainer, which broadcasts its weights. The trainer may die or hang at any moment."""

import base64
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from everyflop.core.errors import InputError
from everyflop.core.weight_transfer import InitInfo, Packing, WeightTransferConfig
from everyflop.distributed.collectives import Group, LinkError
from everyflop.distributed.framing import broadcasts
from everyflop.distributed.nccl import ID_BYTES, Communicator, id_in_pickle
from everyflop.support.origins import is_loopback

# Where vLLM's rank 0 leaves the first object that it broadcasts.
_ID_KEY = "broadcast_from/0/0"
_POLL_S, _ABORT_S = 0.25, 10.0


class TrainerLink:
    """`rank` counts among the engine's ranks. After any error, `close` it."""

    def __init__(self, config: WeightTransferConfig, info: InitInfo, rank: int, device: torch.device) -> None:
        self.info, self._timeout_s = info, config.timeout_s
        self._device = device if config.backend == "nccl" else torch.device("cpu")
        self._store: dist.Store | None = None
        self._nccl = Communicator(device) if config.backend == "nccl" else None
        self._gloo: Group | None = None
        self._await("meet", lambda: self._meet(info.rank_offset + rank))

    def receive(self, targets: Sequence[Tensor], root: int, packing: Packing, limit: int) -> None:
        """Fill `targets`, which are bytes on the host."""
        buffer = torch.empty(0, dtype=torch.uint8, device=self._device)
        for pieces in broadcasts([len(target) for target in targets], packing, limit):
            if len(buffer) < pieces[-1].end:
                del buffer
                buffer = torch.empty(pieces[-1].end, dtype=torch.uint8, device=self._device)
            self._broadcast(buffer[: pieces[-1].end], root)
            for piece in pieces:
                targets[piece.tensor][piece.start :][: piece.size].copy_(buffer[piece.offset : piece.end])

    def close(self) -> None:
        if self._nccl:
            wait([_in_background(self._nccl.abort)], _ABORT_S)
        self._nccl = self._gloo = self._store = None

    def _meet(self, rank: int) -> None:
        info, size = self.info, self.info.world_size
        if self._nccl and info.nccl_unique_id_b64:
            if len(unique_id := base64.b64decode(info.nccl_unique_id_b64, validate=True)) != ID_BYTES:
                raise ValueError(f"nccl_unique_id_b64 must hold {ID_BYTES} bytes")
            return self._nccl.join(unique_id, rank, size)
        if not info.master_address or not info.master_port:
            raise ValueError("init_info needs master_address and master_port")
        timeout = timedelta(seconds=self._timeout_s)
        store = dist.TCPStore(info.master_address, info.master_port, size, False, timeout, use_libuv=False)
        if self._nccl:
            self._nccl.join(id_in_pickle(store.get(_ID_KEY)), rank, size)
        else:
            self._gloo = Group.gloo(store, rank, size, is_loopback(info.master_address))
        self._store = store

    def _broadcast(self, octets: Tensor, root: int) -> None:
        group = self._nccl or self._gloo
        assert group is not None
        if self._nccl:
            # NCCL has a stream of its own, and the buffer's memory may still be in use on this one.
            torch.cuda.current_stream().synchronize()
        self._await("hear from", lambda: group.broadcast(octets, root))

    def _await(self, aim: str, work: Callable[[], None]) -> None:
        """NCCL waits for ever, and cannot be interrupted. A trainer that dies takes its store with it."""
        done, deadline = _in_background(work), time.monotonic() + self._timeout_s
        try:
            while wait([done], _POLL_S).not_done:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it was silent for {self._timeout_s:g} s")
                if self._store is not None:
                    self._store.check([_ID_KEY])
            done.result()
            if self._nccl:
                self._nccl.check()
        except (RuntimeError, OSError, ValueError, LinkError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(f"The engine could not {aim} the trainer: {cause.rstrip('.')}.") from error


def _in_background(work: Callable[[], None]) -> Future[None]:
    """On a daemon, which an exit does not wait for."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="trainer-link", daemon=True).start()
    return done
