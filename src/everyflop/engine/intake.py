"""The leader's side of an update that is arriving. Whatever goes wrong here drops the update, and nothing else."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.core.weight_transfer import InitInfo, Packing, UpdateInfo, WeightTransferConfig
from everyflop.engine.rank_weights import RankWeights

_BROADCASTING = ("nccl", "gloo")


class Intake:
    def __init__(self, config: EngineConfig, ranks: RankWeights, on_gpu: bool) -> None:
        self._config, self._ranks, self._on_gpu = config, ranks, on_gpu
        self._link: InitInfo | None = None
        self._packing: Packing = "unpacked"
        # By sender. vLLM leaves out a list of tensors that is the same as last time.
        self._last_lists: dict[int, UpdateInfo] = {}
        self._is_open = self._has_tensors = False
        self._folder: str | None = None

    @property
    def settings(self) -> WeightTransferConfig:
        if (settings := self._config.weight_transfer) is None:
            raise InputError("Weight updates need --weight-transfer-config (weight_transfer_config).")
        return settings

    def connect(self, info: InitInfo) -> None:
        if self.settings.backend not in _BROADCASTING:
            return
        if self.settings.backend == "nccl" and not self._on_gpu:
            raise InputError("NCCL needs a GPU. On a CPU, use the backend gloo or folder.")
        ranks = self._config.tensor_parallel_size * self._config.pipeline_parallel_size
        if info.rank_offset + ranks > info.world_size:
            raise InputError(f"world_size is {info.world_size}: too few for {ranks} ranks from {info.rank_offset} on.")
        self._packing = info.packing(self.settings)
        self.disconnect()
        with self._dropping_link():
            self._ranks.on_all_ranks(self._ranks.connect, msgspec.to_builtins(info))
        self._link = info

    def disconnect(self) -> None:
        self._link, self._last_lists = None, {}
        self._ranks.on_all_ranks(self._ranks.disconnect)

    def start(self, is_checkpoint_format: bool) -> None:
        """What a trainer left unfinished is dropped."""
        self.drop()
        if self.settings and not is_checkpoint_format:
            raise InputError("An update must have the checkpoint's names and shapes, not those of vLLM's layers.")
        self._is_open = True

    def add(self, info: UpdateInfo) -> None:
        with self._adding():
            info.check()
            if info.path is not None:
                self._add_folder(info.path)
            elif info.ipc_handles is not None:
                self._add_handles(info)
            else:
                self._add_broadcast(info)

    def add_tensors(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        with self._adding():
            for name, tensor in weights:
                if not isinstance(name, str) or not isinstance(tensor, Tensor):
                    raise InputError("weights must give pairs of a name and a tensor.")
                self._ranks.stage(name, tensor)
                self._has_tensors = True

    @contextmanager
    def finishing(self) -> Iterator[str | None]:
        """Gives the update's folder, or None for what is staged. Either way the update is then over."""
        self._check_open()
        try:
            if self._has_tensors == (self._folder is not None):
                raise InputError("An update must have either tensors or one folder.")
            yield self._folder
        finally:
            self.drop()

    def drop(self) -> None:
        self._is_open = self._has_tensors = False
        self._folder = None
        self._ranks.on_all_ranks(self._ranks.discard)

    def _add_folder(self, path: str) -> None:
        if self._folder is not None:
            raise InputError("An update has one folder.")
        self._folder = os.path.abspath(os.path.expanduser(path))

    def _add_handles(self, info: UpdateInfo) -> None:
        if self.settings.backend != "ipc" or not self._on_gpu:
            raise InputError("ipc_handles need a GPU, and the backend ipc.")
        self._ranks.on_all_ranks(self._ranks.open_handles, msgspec.to_builtins(info))
        self._has_tensors = True

    def _add_broadcast(self, info: UpdateInfo) -> None:
        if self.settings.backend not in _BROADCASTING:
            raise InputError(f"The backend is {self.settings.backend}, and update_info has no path and no handles.")
        if (link := self._link) is None:
            raise InputError("The engine has no link to a trainer. Call init_weight_transfer_engine first.")
        with self._dropping_link():
            if info.src >= link.rank_offset:
                raise InputError(f"src is {info.src}, and the trainer's ranks are those below {link.rank_offset}.")
            self._last_lists[info.src] = info = info if info.names else self._last_lists.get(info.src, info)
            packing = "whole" if info.packed else self._packing
            limit = info.packed_buffer_size_bytes or link.packed_buffer_size_bytes
            self._ranks.on_all_ranks(self._ranks.receive, msgspec.to_builtins(info), packing, limit)
        self._has_tensors |= bool(info.names)

    def _check_open(self) -> None:
        if self.settings and not self._is_open:
            raise InputError("No update is under way: none was started, or it failed. Call start_weight_update first.")

    @contextmanager
    def _adding(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except BaseException:
            self.drop()
            raise

    @contextmanager
    def _dropping_link(self) -> Iterator[None]:
        """The two ends no longer agree on what comes next."""
        try:
            yield
        except BaseException:
            self.disconnect()
            raise
