"""What a server and a fleet both begin with: the log, the port, and the signals that stop them."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from everyflop.core.errors import EveryflopError
from everyflop.server.settings import ServerSettings

log = logging.getLogger("everyflop.server")


def start_log(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def bind(host: str, port: int = 0) -> socket.socket:
    """Until it listens, the socket only reserves the port: a child process can bind the same one and listen there."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", error)
        raise EveryflopError(f"Cannot listen on {host}:{port}: {reason}.") from error
    return listener


def bind_main_port(settings: ServerSettings) -> socket.socket:
    """Bound before the model loads, to fail early. It listens only after, because scripts wait for the port to open."""
    listener = bind(settings.host, settings.port)
    if warning := exposure_warning(listener.getsockname()[0], bool(settings.api_keys)):
        log.warning("%s", warning)
    return listener


def exposure_warning(address: str, has_key: bool) -> str | None:
    if has_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Warning: anyone who can reach {address} can use this server. Set --api-key or EVERYFLOP_API_KEY."


def bracketed(address: str) -> str:
    """An address as it stands before a port."""
    return f"[{address}]" if ":" in address else address


class StopSignals:
    """SIGTERM gives open requests time to finish. SIGINT, or a second SIGTERM, gives none."""

    def __init__(self, drain_s: float) -> None:
        self.received = asyncio.Event()
        self._drain_s = drain_s
        self._drain_until = 0.0
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    @property
    def may_drain(self) -> bool:
        return time.monotonic() < self._drain_until

    async def or_end_of(self, *tasks: "asyncio.Future[Any]") -> None:
        """Wait for a signal or for one of `tasks`, whose exception is raised."""
        stopping = asyncio.create_task(self.received.wait())
        done, _ = await asyncio.wait([*tasks, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        for task in done:
            task.result()

    def _on_signal(self, number: int) -> None:
        patient = number == signal.SIGTERM and not self.received.is_set()
        self._drain_until = time.monotonic() + (self._drain_s if patient else 0)
        self.received.set()
