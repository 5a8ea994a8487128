"""Typed messages between a parent and a child process, as MessagePack on a socket pair that has no address."""

import asyncio
import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from everyflop.core.errors import EveryflopError, InputError, ModelError

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_PR_SET_PDEATHSIG = 1


def describe_status(status: int | None) -> str:
    return f"signal {-status}" if status is not None and status < 0 else f"exit status {status}"


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays pass every check that Python's do."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise NotImplementedError(f"A message cannot hold {type(value).__name__}.")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def _frame(message: Any) -> bytes:
    data = _encode(message)
    return _LENGTH.pack(len(data)) + data


class _Inbox:
    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type, strict=False).decode
        self._buffer = bytearray()

    def take(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(self._decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages


class Failure(msgspec.Struct, tag=True):
    """An error that a user can act on, on its way from the child."""

    message: str
    exit_status: int = 1

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(str(error).encode(errors="replace").decode(), getattr(error, "exit_status", 1))

    def error(self) -> EveryflopError:
        return (InputError if self.exit_status == InputError.exit_status else ModelError)(self.message)


class Child(asyncio.Protocol):
    """The parent's end: a process that runs `module` and sends `message_type`.

    Its death shows as the end of the stream.
    With `own_group`, a terminal's signals pass it by, and `end` also kills what it has started.
    """

    def __init__(
        self,
        module: str,
        message_type: Any,
        on_message: Callable[[Any], None],
        environment: dict[str, str] | None = None,
        own_group: bool = False,
        captured: bool = False,
    ) -> None:
        self._own_group = own_group
        self.closed = asyncio.Event()
        self._on_message = on_message
        self._inbox = _Inbox(message_type)
        self._transport: asyncio.Transport | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            # -P keeps a folder of the user's, named like one of our imports, off the path.
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if captured else None,
                env=os.environ | (environment or {}),
                start_new_session=own_group,
            )

    async def connect(self) -> None:
        """Call it again to go on in another event loop."""
        self.closed, loop = asyncio.Event(), asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket.dup())

    async def disconnect(self) -> None:
        """Leave this event loop, and keep the process."""
        if self._transport is not None:
            self._transport.close()
            await self.closed.wait()

    def send(self, message: Any) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(_frame(message))

    def data_received(self, data: bytes) -> None:
        for message in self._inbox.take(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    async def end(self, grace_s: float = 0) -> int | None:
        """Hang up, kill the process if it outlasts `grace_s`, and return its exit status."""
        self._transport = None
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            await self._wait(grace_s)
        finally:
            self.process.kill()
            if self._own_group:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
        await self._wait(30)
        return self.process.returncode

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.process.poll() is None:
                    await asyncio.sleep(0.01)


class Parent:
    """The child's end. Both calls raise ConnectionError once the server is gone."""

    def __init__(self, message_type: Any) -> None:
        # A signal to the whole process group is meant for the server, which drains and then hangs up.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._socket.set_inheritable(False)
        self._inbox = _Inbox(message_type)
        self._sending = threading.Lock()
        # A busy server hands over a descriptor whose number is too high for select().
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def share_fate(self) -> None:
        """Have Linux kill this process when the parent ends. A watching thread would need the interpreter's lock."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # It may have ended already.
        self.send(None)

    def send(self, message: Any) -> None:
        with self._sending:
            self._socket.sendall(_frame(message))

    def receive(self, wait: bool, timeout_s: float | None = None) -> list[Any]:
        """Every message that has arrived; with `wait`, at least one, unless the time runs out."""
        messages: list[Any] = []
        while self._poller.poll(timeout_s and 1000 * timeout_s if wait and not messages else 0):
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            messages += self._inbox.take(data)
            if messages and len(data) < _READ_BYTES:
                break
        return messages
