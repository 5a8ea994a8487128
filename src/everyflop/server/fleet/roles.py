"""A fleet whose replicas either prefill or decode. vllm-router can do less in that mode, and this makes up for it."""

import asyncio
import random
from contextlib import suppress
from typing import Any

import aiohttp

from everyflop.core.errors import EveryflopError
from everyflop.core.kv_transfer import Address
from everyflop.server.fleet.members import Replica
from everyflop.server.fleet.router import Router, RouterPorts
from everyflop.server.settings import ServerSettings

_SPLIT_PATHS = (
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/invocations",
    "/inference/v1/generate",
)
_ROUTERS_OWN = ("/readiness", "/liveness", "/list_workers", "/workers")


class SplitRouter(Router):
    """It cannot be given a worker once it runs. So it starts with them all, and finds the healthy ones by itself."""

    def __init__(self, settings: ServerSettings, ports: RouterPorts, key: str | None, replicas: list[Replica]) -> None:
        super().__init__(settings, ports, key, lambda: [replica.url for replica in replicas if replica.ready])
        self._roles = replicas[: settings.prefill_replicas], replicas[settings.prefill_replicas :]
        self._replicas, self._healthy = replicas, set[str]()
        self._orders |= {
            "vllm_pd_disaggregation": True,
            "worker_urls": [],
            "health_check_interval_secs": 1,
            "health_failure_threshold": 1,
            "health_success_threshold": 1,
        }
        # In this mode it takes the workers' key from here.
        self._environment["OPENAI_API_KEY"] = key or ""

    def bypass(self, method: str, path: str) -> Address | None:
        """The replica that should get a request in place of the router, if any.

        The router would refuse every GET, and run every POST twice. It fails all requests while a role has no replica.
        """
        if (method == "GET" and path in _ROUTERS_OWN) or method == "OPTIONS":
            return None
        ready = [[replica for replica in role if replica.ready] for role in self._roles]
        can_split = self.ready and all(any(replica.url in self._healthy for replica in role) for role in ready)
        if can_split and method == "POST" and path in _SPLIT_PATHS:
            return None
        chosen = ready[1] or ready[0]
        return random.choice(chosen).address if chosen else None

    async def align(self) -> None:
        self._healthy &= set(self._workers())
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._client.get("/workers", raise_for_status=True) as response:
                self._healthy = {one["url"] for one in (await response.json())["workers"] if one["is_healthy"]}

    async def _worker_options(self) -> dict[str, Any]:
        while not all(replica.ready or replica.is_given_up for replica in self._replicas):
            await asyncio.sleep(0.1)
        prefill, decode = ([replica.url for replica in role if replica.ready] for role in self._roles)
        if not (prefill and decode):
            raise EveryflopError(f"The router has no {'decode' if prefill else 'prefill'} replica left.")
        self._healthy = {*prefill, *decode}
        return {"prefill_urls": prefill, "decode_urls": decode}
