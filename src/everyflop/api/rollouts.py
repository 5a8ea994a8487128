"""The part of `LLM` that a trainer on the same card calls, under vLLM's names."""

from collections.abc import Mapping
from typing import Any

from everyflop.api.control import DEFAULT_WEIGHT_VERSION, check_pause, init_info, member, reload_path, update_info
from everyflop.core.errors import InputError
from everyflop.engine import control_commands as commands
from everyflop.engine.engine import Engine


class Rollouts:
    engine: Engine
    _weight_version = DEFAULT_WEIGHT_VERSION

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Level 1 frees the KV cache and moves the weights to the host. Level 2 drops them. Level 0 only stops."""
        check_pause(mode, level)
        self._control(commands.Sleep(level))

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Returns whether all is awake."""
        self._control(commands.WakeUp(tags))
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return bool(self.engine.control.state.asleep)

    def init_weight_transfer_engine(self, request: Any) -> None:
        self._control(commands.InitTransfer(init_info(request)))

    def shutdown_weight_transfer_engine(self) -> None:
        self._control(commands.CloseTransfer())

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        self._control(commands.StartUpdate(is_checkpoint_format))

    def update_weights(self, request: Any) -> None:
        """Here `update_info` may also be `{"weights": pairs of a name and a tensor}`."""
        if (weights := member(member(request, "update_info"), "weights")) is not None:
            self.engine.control.intake.add_tensors(weights.items() if isinstance(weights, Mapping) else weights)
        else:
            self._control(commands.UpdateWeights(update_info(request)))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Only now do the weights change."""
        self._control(commands.FinishUpdate())
        self._weight_version = self._weight_version if weight_version is None else weight_version

    def update_weight_version(self, new_version: str) -> None:
        self._weight_version = new_version

    def get_weight_version(self) -> str:
        return self._weight_version

    def collective_rpc(
        self, method: str, timeout: float | None = None, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> list[None]:
        """Only for `reload_weights`."""
        self._control(commands.ReloadWeights(reload_path(method, args, kwargs)))
        return [None]

    def _control(self, command: commands.AnyControl) -> None:
        if self.engine.loop.scheduler.sequences:
            raise InputError("Requests are under way. Sleep and update between two calls.")
        self.engine.run_control(command)
