"""A SuperLink or SuperNode as a child process. Its one port is always on loopback."""

import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.app import Array, ArrayRecord, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from everyflop.apps.federated.wire import BadMessage, Message
from everyflop.core.errors import EveryflopError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 180
POLL_S = 0.5


@dataclass
class Daemon:
    title: str
    process: subprocess.Popen
    address: str
    log: Path
    certificate: bytes | None
    secret: bytes

    def __post_init__(self) -> None:
        signer = SuperExecAuthHttpInterceptor(
            master_secret=self.secret, protected_methods=frozenset({"/flwr.proto.Runtime/AcquireTask"})
        )
        self._executor = RuntimeHttpClient.from_server_address(
            self.address, not self.certificate, self.certificate, [signer]
        )

    def acquire_task(self, kind: str) -> str | None:
        """The token of a task that is waiting, if there is one."""
        return self._executor.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token or None

    def task_client(self, token: str) -> RuntimeHttpClient:
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        return RuntimeHttpClient.from_server_address(self.address, not self.certificate, self.certificate, interceptors)

    def stopped_error(self) -> EveryflopError:
        lines = re.sub(r"\x1b\[[0-9;]*m", "", self.log.read_text(errors="replace")).splitlines()
        if any("Failed to activate SuperNode" in line for line in lines):
            return EveryflopError("The server does not admit this key, or a client with it was there a minute ago.")
        causes = [line.strip() for line in lines if re.search(r"\[code|\[SSL|Error", line)]
        return EveryflopError(f"{self.title} stopped{': ' + causes[-1] if causes else ''} (see {self.log})")


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def start_daemon(title: str, arguments: list[str], folder: Path, certificate: bytes | None = None) -> Iterator[Daemon]:
    """`title` is SuperLink or SuperNode. `certificate` is the one that its port serves, if any."""
    port, secret, log = _free_port(), secrets.token_hex(32).encode(), folder / f"{title.lower()}.log"
    with TemporaryDirectory() as home, log.open("wb") as output:
        secret_file = Path(home, "secret")
        secret_file.write_bytes(secret)
        command = [sys.executable, "-m", __package__, title.lower(), *arguments, "--isolation", "process"]
        command += ["--host", LOOPBACK, "--port", str(port), "--superexec-auth-secret-file", str(secret_file)]
        environment = os.environ | {"FLWR_HOME": home}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)
        try:
            daemon = Daemon(title, process, f"{LOOPBACK}:{port}", log, certificate, secret)
            _wait_until_listening(daemon, port)
            yield daemon
        finally:
            # Closing its input tells it to leave. It ends itself by force if that takes too long.
            try:
                process.communicate(timeout=30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_listening(daemon: Daemon, port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while daemon.process.poll() is None and time.monotonic() < deadline:
        try:
            return socket.create_connection((LOOPBACK, port), timeout=5).close()
        except OSError:
            time.sleep(0.1)
    raise daemon.stopped_error()


def wrap(message: Message) -> RecordDict:
    """As an array of bytes, which Flower sends in chunks."""
    data = message.encode()
    return RecordDict({"everyflop": ArrayRecord({"message": Array("uint8", (len(data),), "bytes", data)})})


def unwrap(carrier: FlowerMessage) -> Message:
    try:
        data = carrier.content.array_records["everyflop"]["message"].data
    except (KeyError, ValueError) as error:
        raise BadMessage("holds no readable message") from error
    return Message.decode(data)
