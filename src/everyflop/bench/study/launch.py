"""Starts a study's commands, and makes sure that they and their children end."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from everyflop.bench.load.server import Server, UnreachableError
from everyflop.core.errors import EveryflopError

STOP_GRACE_S = 30
POLL_S = 0.1

_SECRET = re.compile(r"key|token$|secret|password", re.IGNORECASE)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def displayed(command: list[str], env: dict[str, str]) -> str:
    """The command as it is stored and shown, without the values of keys and tokens."""
    shown: list[str] = []
    for word in [*(f"{name}={value}" for name, value in env.items()), *command]:
        name, equals, _ = word.partition("=")
        follows_secret_flag = shown and re.fullmatch(r"--[\w-]+", shown[-1]) and _SECRET.search(shown[-1])
        shown.append("HIDDEN" if follows_secret_flag else f"{name}=HIDDEN" if equals and _SECRET.search(name) else word)
    return shlex.join(shown)


@contextmanager
def launched(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    # "everyflop" is the installation that is running the study, whatever PATH holds.
    words = [sys.executable, "-m", *command] if command[0] == "everyflop" else command
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                words,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise EveryflopError(f"Cannot run {command[0]}: {error.strerror}.") from error
    try:
        yield process
    finally:
        _stop(process)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Waits for the children too: the next server needs the GPU memory that they hold."""
    family = []
    if process.poll() is None:
        with suppress(psutil.Error):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]

    def signal_and_wait(number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for member in family:
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(member.pid) != process.pid:
                    member.send_signal(number)
        deadline = time.monotonic() + STOP_GRACE_S
        while any(map(_is_running, family)) and time.monotonic() < deadline:
            time.sleep(POLL_S)

    try:
        signal_and_wait(signal.SIGTERM)
    finally:
        signal_and_wait(signal.SIGKILL)
        process.poll()


def last_words(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 600, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return f"{log} ends: {' | '.join(lines[-3:])}" if lines else "It printed nothing."


def wait_until_healthy(process: subprocess.Popen[bytes], server: Server, path: str, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while process.poll() is None:
        with suppress(UnreachableError):
            if server.get(path, timeout_s=5)[0] == 200:
                return
        if time.monotonic() > deadline:
            raise EveryflopError(f"{path} did not answer 200 within {timeout_s:g} s (start_timeout_s).")
        time.sleep(POLL_S)
    raise EveryflopError(f"The server exited with status {process.returncode} before it was healthy.")
