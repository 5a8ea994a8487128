"""The part of `AsyncLLM` that a training loop calls, under vLLM's names."""

from collections.abc import Mapping
from typing import Any

from everyflop.api.async_engine import AsyncEngine
from everyflop.api.control import AsyncControl, init_info, reload_path, update_info
from everyflop.engine import control_commands as commands


class AsyncRollouts:
    _engine: AsyncEngine

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Requests under way are aborted, waited for, or kept where they are."""
        await (await self._control()).pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self._run(commands.Resume())

    async def is_paused(self) -> bool:
        return self._engine.control.state.paused

    async def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Level 1 frees the KV cache and moves the weights to the host. Level 2 drops them. Level 0 only stops."""
        await (await self._control()).sleep(level, mode)

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        """Returns whether all is awake."""
        await self._run(commands.WakeUp(tags))
        return not await self.is_sleeping()

    async def is_sleeping(self) -> bool:
        return bool(self._engine.control.state.asleep)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        await self._run(commands.InitTransfer(init_info(request)))

    async def shutdown_weight_transfer_engine(self) -> None:
        await self._run(commands.CloseTransfer())

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        await self._run(commands.StartUpdate(is_checkpoint_format))

    async def update_weights(self, request: Any) -> None:
        await self._run(commands.UpdateWeights(update_info(request)))

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Only now do the weights change."""
        await (await self._control()).finish_update(weight_version)

    async def update_weight_version(self, new_version: str) -> None:
        self._engine.control.weight_version = new_version

    async def get_weight_version(self) -> str:
        return self._engine.control.weight_version

    async def collective_rpc(
        self, method: str, timeout: float | None = None, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> list[None]:
        """Only for `reload_weights`."""
        await self._run(commands.ReloadWeights(reload_path(method, args, kwargs)))
        return [None]

    async def _connect(self) -> None:
        raise NotImplementedError

    async def _control(self) -> AsyncControl:
        await self._connect()
        return self._engine.control

    async def _run(self, command: commands.AnyControl) -> None:
        await (await self._control()).run(command)
