"""Publishes the prefix cache's changes in vLLM's ZeroMQ format, and replays them to a subscriber that missed some.

It runs in the HTTP process, so a step pays only for a list in its report, and numbering outlives an engine.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from everyflop.core.errors import EveryflopError
from everyflop.engine.commands import CacheCleared, CacheEvent, PagesRemoved, PagesStored
from everyflop.server.fleet.adapter_marks import mark_adapter
from everyflop.server.kv_events_config import KVEventsConfig
from everyflop.server.served_model import ServedModel
from everyflop.server.startup import bracketed

# vllm-router refuses a batch of over 4,096 events or 16 MiB.
MAX_BATCH_EVENTS = 4096
MAX_BATCH_BYTES = 8 << 20
MAX_REPLAY_BYTES = 256 << 20
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)
_SENDS_A_TURN = 64
_MAX_INCOMING_BYTES = 1 << 16

_encode = msgspec.msgpack.Encoder().encode


class KVEventPublisher:
    """`host` is the address that a `*` in an endpoint stands for."""

    def __init__(self, config: KVEventsConfig, host: str, model: ServedModel) -> None:
        self._config = config
        self._host = host
        self._model = model
        self._topic = config.topic.encode()
        self._sequence = 0
        self._kept: deque[tuple[int, bytes]] = deque()
        self._kept_bytes = 0
        self._context = zmq.asyncio.Context()
        self._replay: zmq.asyncio.Socket | None = None
        # As in vLLM, a named host is a subscriber that listens.
        self._connects = config.endpoint.startswith("tcp://") and not _is_wildcard(config.endpoint)
        try:
            self._live = self._open(zmq.XPUB, config.endpoint, config.hwm, self._connects)
            self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
            if config.replay_endpoint:
                self._replay = self._open(zmq.ROUTER, config.replay_endpoint, config.buffer_steps + 1, connects=False)
        except EveryflopError:
            self.close()
            raise

    def describe(self) -> dict[str, Any]:
        """The answer of /kv_event_sources: by data-parallel rank, where to subscribe."""
        if self._connects:
            return {}
        bound = {
            "endpoint": self._live.getsockopt_string(zmq.LAST_ENDPOINT),
            "replay_endpoint": self._replay.getsockopt_string(zmq.LAST_ENDPOINT) if self._replay else None,
        }
        wire = {"publisher": "zmq", "encoding": "msgpack", "schema_version": 1}
        return {"0": msgspec.structs.asdict(self._config) | bound | wire}

    def publish(self, events: Sequence[CacheEvent]) -> None:
        """Never waits. A subscriber that is too slow loses batches, sees the gap, and asks for a replay."""
        batch: list[msgspec.Raw] = []
        size = 0
        for encoded in map(_encode, self._on_the_wire(events)):
            if batch and (len(batch) == MAX_BATCH_EVENTS or size + len(encoded) > MAX_BATCH_BYTES):
                self._send(batch)
                batch, size = [], 0
            batch.append(msgspec.Raw(encoded))
            size += len(encoded)
        if batch:
            self._send(batch)

    async def run(self) -> None:
        await asyncio.gather(self._greet_subscribers(), *([self._answer_replays(self._replay)] if self._replay else []))

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _open(self, kind: int, endpoint: str, high_water_mark: int, connects: bool) -> zmq.asyncio.Socket:
        if endpoint.startswith("tcp://*:"):
            endpoint = endpoint.replace("*", bracketed(self._host), 1)
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.SNDHWM, high_water_mark)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_INCOMING_BYTES)
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        try:
            (socket.connect if connects else socket.bind)(endpoint)
        except zmq.ZMQError as error:
            socket.close(linger=0)
            raise EveryflopError(f"Cannot publish KV events on {endpoint}: {error.strerror}.") from error
        return socket

    def _on_the_wire(self, events: Sequence[CacheEvent]) -> Iterator[dict[str, Any]]:
        for event in events:
            if isinstance(event, CacheCleared):
                yield {"type": "AllBlocksCleared"}
            elif isinstance(event, PagesRemoved):
                yield {"type": "BlockRemoved", "block_hashes": event.keys, "medium": "GPU"}
            else:
                yield self._stored(event)

    def _stored(self, event: PagesStored) -> dict[str, Any]:
        token_ids, name = event.token_ids, None
        if event.adapter is not None and not self._model.in_fleet:
            # An adapter that is unloaded while its requests finish has only its key left.
            names = (name for name, adapter in self._model.adapters.items() if adapter.key == event.adapter)
            name = next(names, event.adapter)
        elif event.adapter is not None and event.parent_key is None:
            token_ids = mark_adapter(token_ids, event.adapter)
        return {
            "type": "BlockStored",
            "block_hashes": event.keys,
            "parent_block_hash": event.parent_key,
            "token_ids": token_ids,
            "block_size": len(token_ids) // len(event.keys),
            "lora_id": None,
            "medium": "GPU",
            "lora_name": name,
            **({"extra_keys": [own or None for own in event.images]} if event.images else {}),
        }

    def _send(self, events: list[msgspec.Raw]) -> None:
        payload = _encode([time.time(), events, 0])
        self._live.send_multipart([self._topic, self._sequence.to_bytes(8, "big"), payload], zmq.DONTWAIT)
        if self._replay is not None:
            self._kept.append((self._sequence, payload))
            self._kept_bytes += len(payload)
            while len(self._kept) > self._config.buffer_steps or self._kept_bytes > MAX_REPLAY_BYTES:
                self._kept_bytes -= len(self._kept.popleft()[1])
        self._sequence += 1

    async def _greet_subscribers(self) -> None:
        """An empty batch shows a newcomer the present number, so it catches up, or notices a restart, while idle."""
        while True:
            if (await self._live.recv()).startswith(b"\x01"):
                self._send([])
            await asyncio.sleep(0)

    async def _answer_replays(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames = await socket.recv_multipart()
            if len(frames) == 3 and len(frames[2]) == 8:
                peer, first = frames[0], int.from_bytes(frames[2], "big")
                for sequence, payload in [kept for kept in self._kept if kept[0] >= first]:
                    reply = [peer, b"", self._topic, sequence.to_bytes(8, "big"), payload]
                    await socket.send_multipart(reply, copy=False)
                    if sequence % _SENDS_A_TURN == 0:
                        await asyncio.sleep(0)
                await socket.send_multipart([peer, b"", b"", _END_OF_REPLAY, b""])
            await asyncio.sleep(0)


def _is_wildcard(endpoint: str) -> bool:
    return endpoint.startswith(("tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:"))
