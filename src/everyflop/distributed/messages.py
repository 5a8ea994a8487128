"""What ranks say to each other: plain values, arrays and the records of `core`, over a gloo group on the host."""

from collections.abc import Iterable
from dataclasses import fields
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from msgspec import DecodeError, msgpack

from everyflop.core.config import EngineConfig
from everyflop.core.groups import LayerGroups
from everyflop.core.image_steps import EncoderWork, ImageTokens
from everyflop.core.images import ImagePixels
from everyflop.core.step import SamplingBatch, ScoreRequest, StepPlan
from everyflop.distributed.collectives import COLLECTIVE_TIMEOUT, Group, LinkError

# An idle server sends nothing, for as long as it is idle.
FOREVER = timedelta(days=36_500)
# A receiver must know the size. So every message starts with this many bytes, which hold all of a small step.
HEAD_BYTES = 4096
_LENGTH_BYTES = 8
_ARRAY, _TUPLE, _RECORD = range(3)
# Messages cross the network, so they can name nothing but these.
_RECORDS = {
    kind.__name__: kind
    for kind in (
        EncoderWork,
        ImagePixels,
        ImageTokens,
        EngineConfig,
        LayerGroups,
        SamplingBatch,
        ScoreRequest,
        StepPlan,
    )
}


def encode(message: Any) -> bytes:
    return msgpack.encode(_packed(message))


def decode(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=_unpacked)


def _packed(value: Any) -> Any:
    """MessagePack has no arrays, and would turn tuples and records into lists."""
    if isinstance(value, np.ndarray):
        return msgpack.Ext(_ARRAY, msgpack.encode([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, np.generic):
        return value.item()
    if _RECORDS.get(name := type(value).__name__) is type(value):
        named = (
            value._asdict()
            if isinstance(value, tuple)
            else {own.name: getattr(value, own.name) for own in fields(value)}
        )
        return msgpack.Ext(_RECORD, encode([name, named]))
    if isinstance(value, tuple):
        return msgpack.Ext(_TUPLE, encode(list(value)))
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    return list(map(_packed, value)) if isinstance(value, list) else value


def _unpacked(code: int, data: memoryview) -> Any:
    content = decode(data)
    if code == _ARRAY:
        dtype, shape, octets = content
        return np.frombuffer(bytearray(octets), dtype).reshape(shape)
    if code == _TUPLE:
        return tuple(content)
    name, named = content
    if name not in _RECORDS:
        raise DecodeError(f"A message between ranks cannot hold {name!r:.80}.")
    return _RECORDS[name](**named)


def send(group: Group, ranks: Iterable[int], message: Any) -> None:
    data = encode(message)
    framed = (len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(HEAD_BYTES)
    whole = torch.frombuffer(bytearray(framed), dtype=torch.uint8)
    parts = [part for part in (whole[:HEAD_BYTES], whole[HEAD_BYTES:]) if len(part)]
    try:
        for work in [group.backend.send([part], rank, tag) for rank in ranks for tag, part in enumerate(parts)]:
            work.wait(COLLECTIVE_TIMEOUT)
    except RuntimeError as error:
        raise LinkError(str(error)) from error


def receive(group: Group, rank: int, timeout: timedelta = COLLECTIVE_TIMEOUT) -> Any:
    def take(count: int, tag: int) -> bytes:
        buffer = np.empty(count, np.uint8)
        try:
            group.backend.recv([torch.from_numpy(buffer)], rank, tag).wait(timeout)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        return buffer.tobytes()

    head = take(HEAD_BYTES, 0)
    missing = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little") - HEAD_BYTES
    return decode(
        head[_LENGTH_BYTES:] + take(missing, 1) if missing > 0 else head[_LENGTH_BYTES : HEAD_BYTES + missing]
    )
