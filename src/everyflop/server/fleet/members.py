"""The supervisor's handles on its processes. Each can be started, watched until it fails, and ended."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from everyflop.core.errors import EveryflopError
from everyflop.engine.commands import HEARTBEAT_S
from everyflop.server.settings import ServerSettings
from everyflop.support.channel import Child, Failure, describe_status

MemberMessage = bool | Failure | None


class Member:
    """A process, in a group of its own, that runs `module` and is sent `orders`.

    It may send True as a heartbeat once it serves, False when it no longer can, and a `Failure`.
    """

    def __init__(self, name: str, module: str, orders: Any, environment: dict[str, str]) -> None:
        self.name = name
        self.ready = self.is_given_up = False
        self.on_change: Callable[[], None] = lambda: None
        self._module = module
        self._orders = orders
        self._environment = environment
        self._child: Child | None = None
        self._error: EveryflopError | None = None
        self._silent_beats = 0

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    async def start(self) -> None:
        """Return once it serves."""
        self._error = None
        self._child = child = self._spawn()
        await child.connect()
        child.send(self._orders)
        while not await self._serves():
            if child.closed.is_set():
                status = await self.end(grace_s=2)
                raise self._error or EveryflopError(f"{self.name} ended while it started ({describe_status(status)}).")
            await asyncio.sleep(0.05)

    async def watch(self, silence_s: float = float("inf")) -> str:
        """Return what happened to it."""
        assert self._child is not None
        # Beats are counted, not seconds, so that a pause of this process is not blamed on another.
        self._silent_beats = 0
        while self.ready and not self._child.closed.is_set() and self._silent_beats * HEARTBEAT_S <= silence_s:
            self._silent_beats += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._child.closed.wait()
        fault = "lost its engine" if not self.ready else "died" if self._child.closed.is_set() else "froze"
        self._set_ready(False)
        return fault

    def send_signal(self, number: signal.Signals) -> None:
        if self._child is not None:
            self._child.process.send_signal(number)

    async def end(self, grace_s: float = 0) -> int | None:
        """Whatever is left of its group after `grace_s` is killed."""
        self._set_ready(False)
        if self._child is None:
            return None
        child, self._child = self._child, None
        return await child.end(grace_s)

    def _spawn(self) -> Child:
        return Child(self._module, MemberMessage, self._receive, self._environment, own_group=True)

    async def _serves(self) -> bool:
        return self.ready

    def _set_ready(self, ready: bool) -> None:
        if ready != self.ready:
            self.ready = ready
            self.on_change()

    def _receive(self, message: MemberMessage) -> None:
        self._silent_beats = 0
        if isinstance(message, Failure):
            self._error = message.error()
        elif message is not None:
            self._set_ready(message)


class Replica(Member):
    def __init__(self, settings: ServerSettings, environment: dict[str, str]) -> None:
        assert settings.replica is not None
        super().__init__(f"Replica {settings.replica.index}", "everyflop.server.replica_process", settings, environment)
        self.address = settings.host, settings.port
        self.url = f"http://{settings.host}:{settings.port}"
