"""One rank's part in sleep and in weight updates."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError, InputError, ModelError
from everyflop.core.ranks import LEADER, RankError
from everyflop.core.weight_transfer import InitInfo, Packing, UpdateInfo
from everyflop.distributed.trainer_link import TrainerLink
from everyflop.distributed.world import World
from everyflop.engine.startup import Started
from everyflop.kernels.runtime.ipc import read_shared
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.loading.staged import StagedCheckpoint
from everyflop.runner.rank_runner import RankRunner, first_interrupt_deferred

_ORDER = "rank_weights"
_ORDERS = "sleep", "wake", "connect", "disconnect", "discard", "receive", "open_handles", "reserve", "load"


class RankWeights:
    """The leader reaches every rank's methods through `on_all_ranks`. It holds no runner, whose end ends the ranks."""

    def __init__(self, config: EngineConfig, started: Started) -> None:
        self._config, self._memory, self._reloader = config, started.runner.model.memory, started.reloader
        self._device, self._spec = started.runner.device, started.cost.spec
        self._world: World | None = started.runner.world if isinstance(started.runner, RankRunner) else None
        self._staged = StagedCheckpoint(self._device)
        self._link: TrainerLink | None = None
        self._reserved = torch.empty(0)
        if self._world:
            self._world.callable |= {_ORDER: self._obey, f"{_ORDER}_fill": self._fill}

    def on_all_ranks(self, order: Callable[..., Any], *arguments: Any) -> list[Any]:
        """A refusal on any rank is raised once all have answered, so they stay in step."""
        if self._world is None:
            answers = [self._obey(order.__name__, *arguments)]
        else:
            with first_interrupt_deferred():
                answers = self._world.ask(_ORDER, order.__name__, *arguments)
        if refusals := [(refusal, is_input) for _, refusal, is_input in answers if refusal is not None]:
            raise (InputError if refusals[0][1] else ModelError)(refusals[0][0])
        return [value for value, _, _ in answers]

    def stage(self, name: str, tensor: Tensor) -> None:
        """A tensor of this process. It is copied now, since a trainer may reuse its memory for the next."""
        self.on_all_ranks(self.reserve, name, str(tensor.dtype), list(tensor.shape))
        self._reserved.copy_(tensor.detach().contiguous().view(-1).view(torch.uint8))
        if self._world:
            with first_interrupt_deferred():
                self._world.ask(f"{_ORDER}_fill")

    def sleep(self, keep_weights: bool) -> None:
        assert self._memory is not None
        self._memory.sleep(keep_weights)

    def wake(self, tags: list[str]) -> None:
        assert self._memory is not None
        self._memory.wake(tags)

    def connect(self, info: dict[str, Any]) -> None:
        assert self._config.weight_transfer is not None
        self.disconnect()
        rank = self._world.place.rank if self._world else LEADER
        self._link = TrainerLink(self._config.weight_transfer, msgspec.convert(info, InitInfo), rank, self._device)

    def disconnect(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None

    def discard(self) -> None:
        self._staged.clear()
        self._reserved = torch.empty(0)

    def receive(self, info: dict[str, Any], packing: Packing, limit: int) -> None:
        assert self._link is not None
        update = msgspec.convert(info, UpdateInfo)
        targets = self._staged.reserve(update.names, update.dtype_names, update.shapes)
        self._link.receive(targets, update.src, packing, limit)

    def open_handles(self, info: dict[str, Any]) -> None:
        update = msgspec.convert(info, UpdateInfo)
        targets = self._staged.reserve(update.names, update.dtype_names, update.shapes)
        read_shared(update.names, update.ipc_handles or [], targets, self._device)

    def reserve(self, name: str, dtype_name: str, shape: list[int]) -> None:
        (self._reserved,) = self._staged.reserve([name], [dtype_name], [shape])

    def load(self, source: tuple[str, str] | None, write: bool) -> bytes:
        """`source` is a folder and its load format. Without one, what is staged is loaded."""
        assert self._reloader is not None
        self._staged.check()
        checkpoint: Checkpoint = self._staged
        if source is not None:
            checkpoint = open_checkpoint(Path(source[0]), self._spec, self._device, source[1])
        if write and self._memory:
            self._memory.weights_changed()
        try:
            return self._reloader.load(checkpoint, write)
        finally:
            if write:
                torch.cuda.empty_cache()

    def _fill(self) -> None:
        assert self._world is not None
        if len(self._reserved):
            octets = self._reserved.to(self._device)
            self._world.links.everyone.broadcast(octets, LEADER)
            self._reserved.copy_(octets)

    def _obey(self, name: str, *arguments: Any) -> tuple[Any, str | None, bool]:
        """The value, or the refusal and whether the input caused it."""
        assert name in _ORDERS
        try:
            return getattr(self, name)(*arguments), None, False
        except RankError:
            raise
        except torch.OutOfMemoryError:
            return None, "The card has no room for one more layer. Lower --gpu-memory-utilization.", False
        except EveryflopError as error:
            return None, str(error), isinstance(error, InputError)
        except (RuntimeError, OSError) as error:
            return None, f"{type(error).__name__}: {error}".splitlines()[0][:300], False
