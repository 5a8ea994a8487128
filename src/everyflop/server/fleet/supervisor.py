"""A fleet's life: start the replicas and the router, restart what fails, and drain."""

import asyncio
import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace

import uvloop
from aiohttp import web

from everyflop.core.errors import EveryflopError, InputError
from everyflop.core.kv_transfer import HOST_VARIABLE, PORT_VARIABLE
from everyflop.engine.client import HEALTHY_S_TO_FORGET_RESTARTS
from everyflop.engine.polling import CORES_FOR_POLLING, usable_cores
from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE
from everyflop.server.access import has_key
from everyflop.server.fleet.devices import replica_environments
from everyflop.server.fleet.gateway import Gateway, needs_gateway
from everyflop.server.fleet.members import Member, Replica
from everyflop.server.fleet.roles import SplitRouter
from everyflop.server.fleet.router import Router, RouterPorts, url_of
from everyflop.server.kv_events_config import KVEventsConfig
from everyflop.server.settings import (
    LOOPBACK,
    ReplicaPlace,
    ServerSettings,
)
from everyflop.server.startup import StopSignals, allow_many_connections, bind, bind_main_port, start_log
from everyflop.support.channel import describe_status
from everyflop.support.extras import require_extra

log = logging.getLogger("everyflop.server")

_ALIGN_INTERVAL_S = 1
# For a replica to end its streams with an error, audit its pages and exit.
_EXIT_GRACE_S = 15
_MAX_SOCKET_FOLDER_BYTES = 60


def serve_fleet(settings: ServerSettings) -> None:
    """Return after SIGTERM or SIGINT, with no process left."""
    _check(settings)
    environments = replica_environments(settings.engine, settings.data_parallel_size)
    require_extra("fleet", "vllm_router")
    if settings.prefill_replicas:
        require_extra("disaggregation", "nixl")
        shared = {HOST_VARIABLE: LOOPBACK, PORT_VARIABLE: "0", KEY_VARIABLE: secrets.token_hex()}
        environments = [own | shared for own in environments]
    start_log()
    allow_many_connections()
    with ExitStack() as held:
        main = held.enter_context(bind_main_port(settings))
        metrics = held.enter_context(bind_metrics(main.getsockname()[0], settings.router_metrics_port))
        key_check, nowhere, *replica_ports = (held.enter_context(bind(LOOPBACK)) for _ in range(2 + len(environments)))
        # Events spell out prompts, so their sockets lie in a folder that only this user can enter. A socket's path
        # holds 107 bytes.
        short = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER_BYTES else "/tmp"
        folder = held.enter_context(tempfile.TemporaryDirectory(prefix="everyflop-", dir=short))
        has_gateway = needs_gateway(settings) or settings.prefill_replicas > 0
        key = secrets.token_urlsafe(32) if settings.api_keys or has_gateway else None
        ports = RouterPorts(held.enter_context(bind(LOOPBACK)) if has_gateway else main, metrics, key_check, nowhere)
        gateways = [Gateway(settings, main, ports.main, None if settings.api_keys else key)] if has_gateway else []
        if needs_gateway(plain := replace(settings, tls=None, root_path="")):
            ports = replace(ports, metrics=held.enter_context(bind(_secret_address())))
            gateways.append(Gateway(plain, metrics, ports.metrics, None))
        replicas = [
            Replica(_replica_settings(settings, index, replica_ports, key, folder, has_gateway), environment)
            for index, environment in enumerate(environments)
        ]
        url = url_of(main, "https" if settings.tls else "http")
        uvloop.run(_run(settings, replicas, ports, key, gateways, url, url_of(metrics)))


def _secret_address() -> str:
    """The router's metrics take no key. A web page can try every port of 127.0.0.1, but not of all loopback."""
    return str(ipaddress.ip_address("127.1.0.0") + secrets.randbelow(254 << 16))


def _check(settings: ServerSettings) -> None:
    if sys.platform != "linux":
        raise InputError("--data-parallel-size above 1 needs Linux.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("--data-parallel-size starts replicas on this machine, and cannot run under torchrun.")
    if settings.lora_dir is not None:
        raise InputError(
            "--lora-dir cannot go with --data-parallel-size: the router would load an adapter on one replica only. "
            "Use --lora-modules."
        )
    if settings.engine.kv_transfer_config is not None and not settings.prefill_replicas:
        raise InputError(
            "--kv-transfer-config cannot go with --data-parallel-size. For prefill and decode replicas on this "
            "machine, use --disaggregate; for a router of your own, start single servers."
        )
    if settings.kv_events is not None:
        raise InputError(
            "--kv-events-config cannot go with --data-parallel-size: a fleet's events go to its own router. "
            "To read them yourself, start single servers."
        )


def bind_metrics(address: str, port: int | None) -> socket.socket:
    """They need no key, so they leave the machine only when a port is asked for."""
    return bind(address if port is not None or ipaddress.ip_address(address).is_loopback else LOOPBACK, port or 0)


def _replica_settings(
    settings: ServerSettings, index: int, ports: list[socket.socket], key: str | None, folder: str, has_gateway: bool
) -> ServerSettings:
    engine = settings.engine
    if engine.seed is not None:
        # Otherwise two requests that bring no seed would get the same sample from two replicas.
        engine = replace(engine, seed=engine.seed ^ index)
    if engine.kv_offload_dir is not None:
        engine = replace(engine, kv_offload_dir=os.path.join(engine.kv_offload_dir, f"replica-{index}"))
    has_events = settings.router_policy == "kv_aware"
    if engine.kv_transfer_config is not None:
        role = "kv_producer" if index < settings.prefill_replicas else "kv_consumer"
        engine = replace(engine, kv_transfer_config=engine.kv_transfer_config | {"kv_role": role, "engine_id": None})
        has_events &= role == "kv_producer"
    # Without a key, a router that splits would read the fleet's metrics, and take each replica for several.
    is_keyed = settings.api_keys or settings.prefill_replicas
    events = KVEventsConfig(True, "zmq", f"ipc://{folder}/{index}", f"ipc://{folder}/{index}-replay")
    crowded = usable_cores() < CORES_FOR_POLLING * len(ports)
    polling = False if settings.process.polling is None and crowded else settings.process.polling
    return replace(
        settings,
        engine=engine,
        host=LOOPBACK,
        port=ports[index].getsockname()[1],
        api_keys=(*settings.api_keys, key) if key and is_keyed else (),
        tls=None,
        # The supervisor restarts the whole replica, having taken it from the router.
        process=replace(settings.process, polling=polling, max_restarts=0),
        kv_events=events if has_events else None,
        data_parallel_size=1,
        prefill_replicas=0,
        replica=ReplicaPlace(
            index, tuple(url_of(port) for port in ports if port is not ports[index]), key, has_gateway
        ),
    )


async def _run(
    settings: ServerSettings,
    replicas: list[Replica],
    ports: RouterPorts,
    key: str | None,
    gateways: list[Gateway],
    url: str,
    metrics_url: str,
) -> None:
    async def check_key(request: web.BaseRequest) -> web.Response:
        return web.Response(status=200 if key and has_key(request.headers, (*settings.api_keys, key)) else 401)

    # The router remembers each verdict for good, so it must not come from a replica, which may be down.
    key_check = web.ServerRunner(web.Server(check_key, access_log=None))
    await key_check.setup()
    if settings.prefill_replicas:
        router: Router = (split := SplitRouter(settings, ports, key, replicas))
        gateways[0].bypass = split.bypass
    else:
        router = Router(settings, ports, key, lambda: [replica.url for replica in replicas if replica.ready])
    try:
        if key:
            await web.SockSite(key_check, ports.key_check).start()
        await _Fleet(settings, replicas, router, gateways).run(url, metrics_url)
    finally:
        await router.close()
        await key_check.cleanup()


async def keep_aligned(router: Router, changed: asyncio.Event) -> None:
    """A change cuts short the call under way, so the router never goes on trying a replica that has since died."""

    async def align() -> None:
        while True:
            await router.align()
            await asyncio.sleep(_ALIGN_INTERVAL_S)

    while True:
        changed.clear()
        async with asyncio.TaskGroup() as group:
            aligning = group.create_task(align())
            await changed.wait()
            aligning.cancel()


class _Fleet:
    def __init__(
        self, settings: ServerSettings, replicas: list[Replica], router: Router, gateways: list[Gateway]
    ) -> None:
        self._settings = settings
        self._replicas = replicas
        self._router = router
        self._gateways = gateways
        self._stop = StopSignals(settings.shutdown_timeout_s)
        self._changed = asyncio.Event()
        for replica in replicas:
            replica.on_change = self._changed.set

    async def run(self, url: str, metrics_url: str) -> None:
        life = asyncio.create_task(self._live(url, metrics_url))
        try:
            await self._stop.or_end_of(life)
        finally:
            life.cancel()
            await asyncio.wait([life])
            failed = await self._drain()
        if failed:
            raise EveryflopError(f"{failed[0].name} failed as it stopped.")

    async def _live(self, url: str, metrics_url: str) -> None:
        try:
            async with asyncio.TaskGroup() as starting:
                for replica in self._replicas:
                    starting.create_task(replica.start())
            await self._router.start()
            for gateway in self._gateways:
                await gateway.start()
            count, prefills = len(self._replicas), self._settings.prefill_replicas
            log.info(
                "Serving %s on %s (%s replicas, %s routing; the router's metrics are at %s/metrics).",
                *(self._settings.model_names[0], url),
                f"{prefills} prefill and {count - prefills} decode" if prefills else count,
                *(self._settings.router_policy, metrics_url),
            )
            async with asyncio.TaskGroup() as serving:
                for chore in (self._keep_replicas(), self._keep_router(), keep_aligned(self._router, self._changed)):
                    serving.create_task(chore)
        except* EveryflopError as errors:
            raise errors.exceptions[0] from None

    async def _keep_replicas(self) -> None:
        await asyncio.gather(
            *(self._keep(replica, self._settings.process.stall_timeout_s) for replica in self._replicas)
        )
        raise EveryflopError("Every replica has failed, and --max-restarts is used up.")

    async def _keep_router(self) -> None:
        await self._keep(self._router)
        raise EveryflopError("The router has failed, and --max-restarts is used up.")

    async def _keep(self, member: Member, silence_s: float = float("inf")) -> None:
        """Return once it has failed more often than it may be restarted."""
        restarts, allowed = 0, self._settings.process.max_restarts
        while True:
            began = time.monotonic()
            fault = await member.watch(silence_s)
            status = await member.end(grace_s=0 if fault == "froze" else _EXIT_GRACE_S)
            log.error("%s %s (%s).", member.name, fault, describe_status(status))
            if time.monotonic() - began > HEALTHY_S_TO_FORGET_RESTARTS:
                restarts = 0
            while not member.ready:
                if restarts >= allowed:
                    log.error("%s stays down: --max-restarts (%d) is used up.", member.name, allowed)
                    member.is_given_up = True
                    return
                restarts += 1
                log.warning("%s is restarting, try %d of %d.", member.name, restarts, allowed)
                try:
                    await member.start()
                except EveryflopError as error:
                    log.error("%s", error)
            log.info("%s is ready again.", member.name)

    def _is_answering(self) -> bool:
        return (self._router.ready and self._router.running) or any(one.open_relays for one in self._gateways)

    async def _drain(self) -> list[Replica]:
        """Return the healthy replicas that did not stop cleanly."""
        for gateway in self._gateways:
            gateway.stop_listening()
        # The router closes its port, and exits once its streams have ended.
        self._router.send_signal(signal.SIGTERM)
        while self._is_answering() and self._stop.may_drain:
            await asyncio.sleep(0.05)
        healthy = [replica for replica in self._replicas if replica.ready]
        for replica in healthy:
            replica.send_signal(signal.SIGINT)
        grace_s = _EXIT_GRACE_S + self._settings.engine.flush_s
        statuses = await asyncio.gather(*(one.end(grace_s if one in healthy else 0) for one in self._replicas))
        await self._router.end(grace_s=1)
        for gateway in self._gateways:
            await gateway.close()
        return [one for one, status in zip(self._replicas, statuses, strict=True) if one in healthy and status == 1]
