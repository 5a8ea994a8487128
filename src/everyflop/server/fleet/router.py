"""vllm-router: the settings it is started with, and its list of workers."""

import asyncio
import ipaddress
import logging
import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import aiohttp

from everyflop.server.fleet.members import Member, MemberMessage
from everyflop.server.settings import LOOPBACK, MAX_BODY_BYTES_WITH_IMAGES, ServerSettings
from everyflop.server.startup import bracketed
from everyflop.support.channel import Child

log = logging.getLogger("everyflop.server")

_CALL_TIMEOUT_S = 30
# It covers a whole stream, and the router's own half hour would cut long ones.
_REQUEST_TIMEOUT_S = 24 * 3600
_SESSION_IDLE_S = 600
# What the router prints at every start and stop, whatever its log level.
_ROUTINE = re.compile(rb"^DEBUG:|queue processor shutting down|DP discovery for .* 401")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class RouterPorts:
    """Reserved for the fleet's life. `main` may lie behind a gateway. Nothing ever listens on `nowhere`."""

    main: socket.socket
    metrics: socket.socket
    key_check: socket.socket
    nowhere: socket.socket


def url_of(port: socket.socket, scheme: str = "http") -> str:
    address, number = port.getsockname()[:2]
    return f"{scheme}://{bracketed(address)}:{number}"


def _options(settings: ServerSettings, ports: RouterPorts, key: str | None) -> dict[str, Any]:
    (address, port), (metrics_address, metrics_port) = ports.main.getsockname()[:2], ports.metrics.getsockname()[:2]
    # To the router, an empty list allows every origin.
    origins = [] if "*" in settings.allowed_origins else [*settings.allowed_origins] or ["none"]
    return {
        "policy": settings.router_policy,
        # The router cannot read the prompts of /v1/messages. A client that names its session still finds its cache.
        "kv_aware_session_affinity_ttl_secs": _SESSION_IDLE_S if settings.router_policy == "kv_aware" else None,
        "host": bracketed(address),
        "port": port,
        # It must be a numeric address: given a name, even localhost, the router listens on every interface.
        "prometheus_host": metrics_address,
        "prometheus_port": metrics_port,
        # On most routes the router puts this key in place of the client's, so it has to check the client's itself.
        "api_key": key,
        "api_key_validation_urls": [url_of(ports.key_check)] if key else [],
        "cors_allowed_origins": origins,
        # A replica that takes no images holds to its own lower limit.
        "max_payload_size": MAX_BODY_BYTES_WITH_IMAGES,
        "request_timeout_secs": _REQUEST_TIMEOUT_S,
        "worker_startup_timeout_secs": _CALL_TIMEOUT_S,
        "worker_startup_check_interval": 1,
        "health_check_interval_secs": 2,
        "retry_max_retries": 3,
        # The supervisor takes out a failed replica. The breaker would shut out a healthy one for a client's failures.
        "disable_circuit_breaker": True,
        "log_level": "warn",
    }


def _environment(ports: RouterPorts) -> dict[str, str]:
    """Any client may ask the router to add a worker. A proxy that refuses keeps it from reaching other hosts."""
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), url_of(ports.nowhere)) | {"no_proxy": LOOPBACK}
    return proxies | {name.upper(): value for name, value in proxies.items()}


class Router(Member):
    """`workers` gives the URLs of the replicas that are ready."""

    def __init__(
        self, settings: ServerSettings, ports: RouterPorts, key: str | None, workers: Callable[[], list[str]]
    ) -> None:
        options = _options(settings, ports, key)
        super().__init__("The router", "everyflop.server.fleet.router_process", options, _environment(ports))
        self._workers = workers
        address, port = ports.main.getsockname()[:2]
        if ipaddress.ip_address(address).is_unspecified:
            address = "::1" if ":" in address else LOOPBACK
        self._client = aiohttp.ClientSession(
            f"http://{bracketed(address)}:{port}",
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=_CALL_TIMEOUT_S),
        )

    async def start(self) -> None:
        self._orders |= await self._worker_options()
        await super().start()

    async def align(self) -> None:
        """Make its workers the ready replicas. Removing one also drops what it knew of that one's cache."""
        with suppress(aiohttp.ClientError, TimeoutError):
            listed, wanted = await self.listed(), set(self._workers())
            for path, urls in (("/remove_worker", listed - wanted), ("/add_worker", wanted - listed)):
                for url in urls:
                    async with self._client.post(path, params={"url": url}):
                        pass

    async def listed(self) -> set[str]:
        async with self._client.get("/list_workers", raise_for_status=True) as response:
            return set((await response.json())["urls"])

    async def close(self) -> None:
        await self._client.close()

    async def _worker_options(self) -> dict[str, Any]:
        while not (urls := self._workers()):
            await asyncio.sleep(0.1)
        return {"worker_urls": urls}

    def _spawn(self) -> Child:
        child = Child(self._module, MemberMessage, self._receive, self._environment, own_group=True, captured=True)
        threading.Thread(target=_relay, args=[child.process.stdout], daemon=True).start()
        return child

    async def _serves(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            # Whatever else has taken the port does not know our replicas.
            self._set_ready(not (await self.listed()).isdisjoint(self._workers()))
        return self.ready


def _relay(output: IO[bytes]) -> None:
    with output:
        for line in output:
            if not _ROUTINE.search(line):
                log.warning("[router] %s", _COLOUR.sub("", line.decode(errors="replace")).rstrip())
