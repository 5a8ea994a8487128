"""The engine process: it takes commands between steps and sends one report a step."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, assert_never

from msgspec import json

from everyflop.core.errors import EveryflopError, InputError, RequestError
from everyflop.core.ranks import RankError
from everyflop.core.request import Finish, StepOutput
from everyflop.engine.cache_recorder import CacheRecorder
from everyflop.engine.commands import (
    HEARTBEAT_S,
    Abort,
    Add,
    Command,
    Done,
    Launch,
    LoadAdapter,
    Pool,
    Ready,
    Report,
    ResetPrefixCache,
    StartProfile,
    StopProfile,
    UnloadAdapter,
)
from everyflop.engine.control_commands import ControlCommand
from everyflop.engine.polling import should_poll
from everyflop.support.channel import Failure, Parent

GPU_STEP_TIMEOUT_S = 20
CPU_STEP_TIMEOUT_S = 600
# A command can read a large adapter from a slow disk.
_COMMANDS_TIMEOUT_S = 120
# Or a whole model, twice.
_CONTROL_TIMEOUT_S = 3600
_AWAKE_S = 1.0
_LEASE_CHECK_S = 0.05
_HEARTBEATS_TO_CLEAN_UP = 20


class Heartbeat(threading.Thread):
    """Beats through a slow step, and falls silent once a step is overdue. It ends an orphaned process."""

    def __init__(self, parent: Parent) -> None:
        super().__init__(daemon=True)
        self.beats_left = float("inf")
        self.clean_up_s = HEARTBEAT_S * _HEARTBEATS_TO_CLEAN_UP
        self.engine: Any = None
        self._parent = parent
        self._failing = threading.Lock()

    def run(self) -> None:
        server = os.getppid()
        with suppress(ConnectionError):
            while os.getppid() == server:
                time.sleep(HEARTBEAT_S)
                if failure := getattr(self.engine, "failure", None):
                    self.fail(failure)
                self.beats_left -= 1
                if self.beats_left > 0:
                    self._parent.send(None)
        time.sleep(self.clean_up_s)
        os._exit(1)

    def fail(self, cause: str) -> None:
        """A rank is gone. The main thread may be idle, stuck in a collective, or about to say the same."""
        with self._failing:
            print(cause, file=sys.stderr, flush=True)
            os._exit(1)


def _handle_command(engine: Any, parent: Parent, command: Command, refused: dict[int, Finish]) -> None:
    match command:
        case Add(requests):
            for request in requests:
                try:
                    engine.add(request)
                except RequestError as error:
                    refused[request.id] = Finish("error", error=str(error), field=error.field or "prompt")
        case Pool(sequences):
            engine.pool(sequences)
        case Abort(request_ids):
            for request_id in request_ids:
                engine.abort(request_id)
        case ResetPrefixCache():
            engine.reset_prefix_cache()
        case UnloadAdapter(key):
            engine.unload_adapter(key)
        case LoadAdapter(path):
            parent.send(_answer(lambda: engine.load_adapter(path), f"The adapter in {path} cannot be read"))
        case StartProfile():
            parent.send(_answer(lambda: engine.profiler.start(), "The profiler cannot start"))
        case StopProfile():
            parent.send(_answer(lambda: engine.profiler.stop(), "The profile cannot be written"))
        case _ if isinstance(command, ControlCommand) and not hasattr(engine, "run_control"):
            parent.send(Failure.of(InputError("A model that pools cannot pause, sleep or take new weights.")))
        case _ if isinstance(command, ControlCommand):
            parent.send(Report(engine.loop.drain(), engine.stats(), []))
            parent.send(_answer(lambda: json.encode(engine.run_control(command)).decode(), "The engine failed"))
        case _:
            assert_never(command)


def _answer(call: Callable[[], str | None], otherwise: str) -> Done | Failure:
    try:
        return Done(call() or "")
    except EveryflopError as error:
        return Failure.of(error)
    except Exception as error:  # Whatever is wrong with the files, the engine is as it was and goes on serving.
        return Failure.of(EveryflopError(f"{otherwise}: {error}"))


def _await_leases(parent: Parent, engine: Any) -> list[Command]:
    """An idle prefill server has no step in which to free what has been read. It reports each change."""
    leases = engine.stats().transfer_leases
    while not (commands := parent.receive(wait=True, timeout_s=_LEASE_CHECK_S)):
        if not engine.take_back_pages() or engine.stats().transfer_leases != leases:
            break
    return commands


def _await_commands(parent: Parent, awake_s: float) -> list[Command]:
    """Poll for a while before sleeping: the next request often follows soon, and a sleeping core is slow to wake."""
    sleep_at = time.monotonic() + awake_s
    while time.monotonic() < sleep_at:
        if commands := parent.receive(wait=False):
            return commands
    return parent.receive(wait=True)


def _step_timeout_s(launch: Launch) -> float:
    on_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return launch.step_timeout_s or (GPU_STEP_TIMEOUT_S if on_gpu else CPU_STEP_TIMEOUT_S)


def _run(parent: Parent) -> None:
    (launch,) = parent.receive(wait=True)
    heartbeat = Heartbeat(parent)
    heartbeat.start()
    try:
        engine = resolve_name(launch.engine_class)(launch.config)
    except (EveryflopError, OSError) as error:
        parent.send(Failure.of(error))
        return
    recorder = CacheRecorder() if launch.cache_events else None
    if recorder:
        engine.listen(recorder)
    heartbeat.clean_up_s += launch.config.flush_s
    heartbeat.engine = engine
    # A full collection over torch's objects would stall every stream.
    gc.freeze()
    awake_s = _AWAKE_S if should_poll(launch.polling, engine.info) else 0
    beats_per_step = _step_timeout_s(launch) / HEARTBEAT_S
    try:
        parent.send(Ready(engine.info))
        parent.send(Report(StepOutput(), engine.stats(), []))
        while True:
            heartbeat.beats_left = float("inf")
            if engine.has_work:
                commands = parent.receive(wait=False)
            elif engine.info.kv_transfer and engine.stats().transfer_leases:
                commands = _await_leases(parent, engine)
            else:
                commands = _await_commands(parent, awake_s)
            refused: dict[int, Finish] = {}
            for command in commands:
                timeout_s = _CONTROL_TIMEOUT_S if isinstance(command, ControlCommand) else _COMMANDS_TIMEOUT_S
                heartbeat.beats_left = timeout_s / HEARTBEAT_S
                _handle_command(engine, parent, command, refused)
            heartbeat.beats_left = beats_per_step
            output = engine.step() if engine.has_work else StepOutput()
            output.finished |= refused
            parent.send(Report(output, engine.stats(), recorder.take() if recorder else []))
    except ConnectionError:
        engine.audit()
    except RankError as error:
        heartbeat.fail(str(error))
    engine.close()


if __name__ == "__main__":
    with suppress(ConnectionError):
        _run(Parent(Launch | Command))
    # Tearing down torch takes seconds, and the system frees it all anyway.
    sys.stdout.flush()
    os._exit(0)
