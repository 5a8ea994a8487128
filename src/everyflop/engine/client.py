"""The handle on an engine process: it starts it, feeds it, notices its death and starts another."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import assert_never

from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError, UnavailableError
from everyflop.core.request import EngineInfo, EngineStats, StepOutput
from everyflop.engine.commands import (
    HEARTBEAT_S,
    CacheCleared,
    CacheEvent,
    Call,
    Command,
    Done,
    EngineMessage,
    Launch,
    Ready,
    Report,
)
from everyflop.support.channel import Child, Failure, describe_status

log = logging.getLogger("everyflop.server")

HEALTHY_S_TO_FORGET_RESTARTS = 600
# Loading holds the interpreter's lock for long stretches, so the heartbeat is given longer then.
_LOADING_SILENCE_S = 600


@dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    stall_timeout_s: float = 10
    step_timeout_s: float | None = None
    max_restarts: int = 0
    polling: bool | None = None
    # What the process builds. Tests and benchmarks put a stand-in here.
    engine_class: str = "everyflop.engine.engine:Engine"


class EngineClient:
    """`unavailable` is None while requests are taken, and otherwise the reason.

    Each of `on_launch` runs on each new engine before it is given any request, and `on_loss` as soon as one has failed.
    """

    info: EngineInfo

    def __init__(self, config: EngineConfig, process: ProcessConfig, on_output: Callable[[StepOutput], None]) -> None:
        self.unavailable: str | None = "The engine is starting."
        self.stats = EngineStats()
        self.restarts = 0
        self.on_launch: list[Callable[[], Awaitable[None]]] = []
        self.on_loss: list[Callable[[UnavailableError], None]] = []
        self.on_cache_events: Callable[[Sequence[CacheEvent]], None] | None = None
        self._config, self._process, self._on_output = config, process, on_output
        self._child: Child | None = None
        self._calls: deque[asyncio.Future[Done | Failure]] = deque()
        self._silent_beats = 0

    async def start(self) -> None:
        self._calls.clear()
        self._child = child = Child("everyflop.engine.process", EngineMessage, self._receive)
        await child.connect()
        watch = asyncio.create_task(self._watch(child, _LOADING_SILENCE_S))
        launched = asyncio.create_task(self._launch())
        try:
            done, _ = await asyncio.wait([watch, launched], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            launched.cancel()
        if launched not in done or launched.exception():
            status = describe_status(await child.end(grace_s=2))
            cause = launched.exception() if launched in done else None
            raise cause or EveryflopError(f"The engine ended while it loaded ({status}).")
        self.unavailable = None

    async def connect(self) -> None:
        """Go on in this event loop, after `disconnect` or the end of another."""
        if self._child is not None:
            await self._child.connect()

    async def disconnect(self) -> None:
        if self._child is not None:
            await self._child.disconnect()

    async def supervise(self) -> None:
        """Run until the engine has failed more often than it may be restarted, and then raise."""
        restarts, allowed = 0, self._process.max_restarts
        while self._child is not None:
            began = time.monotonic()
            fault = await self._watch(self._child, self._process.stall_timeout_s)
            self.unavailable = f"The engine {fault}{' and is being restarted' if allowed else ''}."
            self._lose(UnavailableError(f"The engine {fault} while it ran this request."))
            log.error("The engine %s (%s).", fault, describe_status(await self._child.end(grace_s=1)))
            if self.on_cache_events:
                self.on_cache_events([CacheCleared()])
            if time.monotonic() - began > HEALTHY_S_TO_FORGET_RESTARTS:
                restarts = 0
            while self.unavailable:
                if restarts >= allowed:
                    raise EveryflopError(f"The engine {fault}, and --max-restarts ({restarts}) is used up.")
                restarts += 1
                log.warning("Restarting the engine, try %d of %d.", restarts, allowed)
                try:
                    await self.start()
                except EveryflopError as error:
                    log.error("%s", error)
            self.restarts += 1
            log.info("The engine is ready again.")

    async def stop(self) -> None:
        """End the process. A healthy engine audits its pages on the way out."""
        if self._child is not None:
            child, healthy = self._child, self.unavailable is None
            self._child, self.unavailable = None, "The engine has been shut down."
            status = await child.end(grace_s=4 + self._config.flush_s if healthy else 0)
            if healthy and status is not None and status > 0:
                raise EveryflopError(f"The engine failed as it stopped ({describe_status(status)}).")

    def send(self, command: Command) -> None:
        if self._child is not None:
            self._child.send(command)

    async def call(self, command: Call | Launch) -> str:
        """The engine answers between two steps."""
        if self._child is None:
            raise UnavailableError(self.unavailable)
        self._calls.append(answered := asyncio.get_running_loop().create_future())
        self._child.send(command)
        if isinstance(answer := await answered, Failure):
            raise answer.error()
        return answer.value

    async def _launch(self) -> None:
        process, events = self._process, self.on_cache_events is not None
        await self.call(Launch(process.engine_class, self._config, process.step_timeout_s, process.polling, events))
        for restore in self.on_launch:
            await restore()

    def _lose(self, error: UnavailableError) -> None:
        for listener in self.on_loss:
            listener(error)
        self.stats = EngineStats()
        for call in self._calls:
            if not call.done():
                call.set_exception(error)

    async def _watch(self, child: Child, silence_s: float) -> str:
        # Beats are counted, not seconds, so that a pause of this process is not blamed on the engine.
        self._silent_beats = 0
        while not child.closed.is_set():
            if self._silent_beats * HEARTBEAT_S > silence_s:
                return "froze"
            self._silent_beats += 1
            # Its last words may still be in the socket, so a death counts only after one more wait.
            dead = child.process.poll() is not None
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await child.closed.wait()
            if dead:
                break
        return "died"

    def _receive(self, message: EngineMessage) -> None:
        self._silent_beats = 0
        match message:
            case Report(output, stats, cache_events):
                self.stats = stats
                self._on_output(output)
                if cache_events and self.on_cache_events:
                    self.on_cache_events(cache_events)
            case Ready(info):
                self.info = info
                self._answer(Done())
            case Done() | Failure():
                self._answer(message)
            case None:
                pass
            case _:
                assert_never(message)

    def _answer(self, answer: Done | Failure) -> None:
        if not (call := self._calls.popleft()).done():
            call.set_result(answer)
