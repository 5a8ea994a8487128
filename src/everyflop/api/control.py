"""Pause, sleep and weight updates for an engine in another process. `AsyncLLM` and the server both stand on this."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

import msgspec

from everyflop.core.errors import EveryflopError, InputError, UnavailableError
from everyflop.core.weight_transfer import InitInfo, UpdateInfo, read_record
from everyflop.engine import control_commands as commands
from everyflop.engine.client import EngineClient
from everyflop.engine.control_commands import AnyControl, ControlState

PAUSE_MODES = ("abort", "wait", "keep")
DEFAULT_WEIGHT_VERSION = "default"
_POLL_S = 0.01

log = logging.getLogger("everyflop.server")


def check_pause(mode: str, level: int = 0) -> None:
    if mode not in PAUSE_MODES:
        raise InputError(f"mode must be one of {', '.join(PAUSE_MODES)}, not {mode!r:.80}.")
    if level not in (0, 1, 2):
        raise InputError(f"level must be 0, 1 or 2, not {level!r:.80}.")


def init_info(request: Any) -> InitInfo:
    return read_record("init_info", member(request, "init_info"), InitInfo)


def update_info(request: Any) -> UpdateInfo:
    return read_record("update_info", member(request, "update_info"), UpdateInfo)


def member(request: Any, name: str) -> Any:
    return request.get(name) if isinstance(request, dict) else getattr(request, name, None)


def reload_path(method: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> str | None:
    """The folder that a `collective_rpc` names, if any."""
    path = (given := dict(kwargs or {})).pop("weights_path", None)
    if method != "reload_weights" or args or given or not isinstance(path, str | os.PathLike | None):
        raise InputError("collective_rpc runs only reload_weights, with at most the folder weights_path.")
    return os.fspath(path) if path else None


class AsyncControl:
    """It remembers the engine's state, to give it to the next one after a restart."""

    def __init__(self, client: EngineClient, abort_all: Callable[[], None], is_idle: Callable[[], bool]) -> None:
        self.state = ControlState()
        self.weight_version = DEFAULT_WEIGHT_VERSION
        self._client, self._abort_all, self._is_idle = client, abort_all, is_idle
        self._queues = self._is_stopping = False
        client.on_launch.append(self._restore)

    def check_open(self) -> None:
        """After a pause or sleep with the mode `keep`, new requests wait. Otherwise they are refused."""
        if self._is_stopping:
            raise UnavailableError("The engine is being paused.")
        state = self.state
        if state.halted and not (self._queues and (state.paused or state.asleep)):
            raise UnavailableError(state.refusal())

    async def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        check_pause(mode)
        await _to_its_end(self._stop(mode, commands.Pause(bool(clear_cache))))

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        check_pause(mode, level)
        await _to_its_end(self._stop(mode, commands.Sleep(level)))

    async def finish_update(self, weight_version: str | None) -> None:
        async def finish() -> None:
            await self._call(commands.FinishUpdate())
            self.weight_version = self.weight_version if weight_version is None else weight_version

        await _to_its_end(finish())

    async def run(self, command: AnyControl) -> None:
        await _to_its_end(self._call(command))

    async def _restore(self) -> None:
        """For a new engine, before it takes a request."""
        if self.state != ControlState():
            self._keep(await self._client.call(commands.Restore(self.state)))
            if self.state.lost:
                log.error("%s", self.state.refusal())

    async def _stop(self, mode: str, command: AnyControl) -> None:
        self._is_stopping = mode != "keep"
        try:
            while mode == "wait" and not (self._is_idle() or self.state.halted):
                await asyncio.sleep(_POLL_S)
            if mode == "abort":
                self._abort_all()
            self._queues = mode == "keep"
            await self._call(command)
        finally:
            self._is_stopping = False

    async def _call(self, command: AnyControl) -> None:
        if self._client.unavailable:
            raise UnavailableError(self._client.unavailable)
        try:
            self._keep(await self._client.call(command))
        except EveryflopError as error:
            # A failure can change the state too.
            if not isinstance(error, UnavailableError):
                self._keep(await self._client.call(commands.GetState()))
            raise

    def _keep(self, answer: str) -> None:
        self.state = msgspec.json.decode(answer, type=ControlState)


async def _to_its_end(work: Coroutine[Any, Any, None]) -> None:
    """It goes on if its caller leaves, so that what is remembered stays true."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.shield(task)
