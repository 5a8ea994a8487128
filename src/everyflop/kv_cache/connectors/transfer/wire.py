"""The side channel: what a decode server and a prefill server say to each other over TCP.

Each side proves that it has the key, and the producer sends `Welcome`. From then on it answers each `Call`. Pages never
pass here: `Stage` packs them into a slot, which the consumer reads with NIXL and then gives up with `Unstage`.
"""

import hmac
import secrets
import select
import socket
from typing import Any

import msgspec
from msgspec import Struct

from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE, SIGNATURE_BYTES, sign

VERSION = 1
_GREETING = b"everyflop-kv/%d\n" % VERSION
_NONCE_BYTES = 16
_MOST_MESSAGE_BYTES = 1 << 24


class TransferError(Exception):
    """The pages will not come. The engine goes on."""


class Place(Struct):
    """A slot, as NIXL names it."""

    address: int
    device: int
    memory_type: str


class Welcome(Struct):
    agent: bytes
    slot_pages: list[int]
    lease_s: float


class Stage(Struct, tag=True):
    lease: str
    pool: int
    keys: list[bytes]


class Staged(Struct):
    """The slot has the pages of `keys`: those asked for that the lease holds."""

    keys: list[bytes]
    place: Place


class Unstage(Struct, tag=True):
    """Its answer shows that the slot was still the consumer's, and so that what it read is whole."""


class Keep(Struct, tag=True):
    renewed: list[str]
    released: list[str]


Call = Stage | Unstage | Keep


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def greet(self, key: bytes) -> None:
        """As the producer."""
        self.socket.sendall(_GREETING + (nonces := secrets.token_bytes(_NONCE_BYTES)))
        nonces += self._read(_NONCE_BYTES)
        self._check(sign(key, b"consumer", nonces))
        self.socket.sendall(sign(key, b"producer", nonces))

    def answer_greeting(self, key: bytes) -> None:
        """As the consumer, which sends nothing to whatever else may have taken the port."""
        if self._read(len(_GREETING)) != _GREETING:
            raise TransferError("what listens there is no prefill server of this version")
        nonces = self._read(_NONCE_BYTES) + secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(nonces[_NONCE_BYTES:] + sign(key, b"consumer", nonces))
        self._check(sign(key, b"producer", nonces))

    def has_news(self, wait: bool = False) -> bool:
        """A message, or the connection's end."""
        return bool(self._poller.poll(None if wait else 0))

    def send(self, message: Any) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: Any) -> Any:
        if (size := int.from_bytes(self._read(4))) > _MOST_MESSAGE_BYTES:
            raise TransferError(f"a message of {size:,} bytes is too long")
        try:
            return msgspec.msgpack.decode(self._read(size), type=kind)
        except msgspec.DecodeError as error:
            raise TransferError(f"a message cannot be read: {error}") from error

    def call(self, call: Call, answer: Any = None) -> Any:
        self.send(call)
        return self.receive(answer)

    def _check(self, signature: bytes) -> None:
        if not hmac.compare_digest(self._read(SIGNATURE_BYTES), signature):
            raise TransferError(f"the two servers' {KEY_VARIABLE} differs")

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (block := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the connection was closed")
            data += block
        return bytes(data)
