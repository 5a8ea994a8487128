"""Finished responses, kept in memory up to a fixed size. Those used longest ago go first."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from everyflop.core.errors import RequestError
from everyflop.server.errors import ApiError
from everyflop.server.exchange import to_json
from everyflop.server.protocols.responses.request import InputItem
from everyflop.server.settings import MAX_BODY_BYTES

MAX_STORE_BYTES = 256 << 20
# What Python spends on a record, and on each thing in it, beside the bytes themselves.
_RECORD_BYTES, _ENTRY_BYTES = 1024, 256


@dataclass(frozen=True, slots=True)
class Record:
    """Everything is JSON. `history` is the whole input, so a record outlives those that it followed."""

    response: bytes
    history: bytes
    output: dict[str, bytes]
    events: Sequence[bytes] = ()

    @classmethod
    def of(cls, response: dict[str, Any], history: bytes, events: Sequence[bytes] = ()) -> "Record":
        output = {item["id"]: _tight(to_json(_without_logprobs(item))) for item in response["output"]}
        return cls(_tight(to_json(response)), _tight(history), output, events)

    @property
    def size(self) -> int:
        parts = [self.response, self.history, *self.output.values(), *self.events]
        return _RECORD_BYTES + _ENTRY_BYTES * len(parts) + sum(map(len, parts))

    def conversation(self) -> bytes:
        """The input and the output, as one list of items."""
        return b"[%b]" % b",".join(filter(None, (self.history[1:-1], *self.output.values())))


class ResponseStore:
    """Safe on any thread."""

    def __init__(self, capacity: int = MAX_STORE_BYTES) -> None:
        self.size, self._capacity = 0, capacity
        self._records: OrderedDict[str, Record] = OrderedDict()
        # The response that each output item belongs to.
        self._owners: dict[str, str] = {}
        self._lock = threading.RLock()

    def put(self, response_id: str, record: Record) -> None:
        with self._lock:
            self.remove(response_id)
            if (size := record.size) > self._capacity:
                return
            while self.size + size > self._capacity:
                self.remove(next(iter(self._records)))
            self._records[response_id] = record
            self._owners.update(dict.fromkeys(record.output, response_id))
            self.size += size

    def get(self, response_id: str) -> Record | None:
        with self._lock:
            if record := self._records.get(response_id):
                self._records.move_to_end(response_id)
            return record

    def remove(self, response_id: str) -> bool:
        with self._lock:
            if record := self._records.pop(response_id, None):
                self.size -= record.size
                for item_id in record.output:
                    del self._owners[item_id]
            return record is not None

    def resolve(self, earlier: bytes, own: list[InputItem], limit: int = MAX_BODY_BYTES) -> list[InputItem]:
        """The items of `earlier`, then the request's own, with each reference replaced by its item."""
        size, resolved = len(earlier), []
        for index, item in enumerate(own):
            data = self._item(item.id or "", f"input[{index}]") if item.kind == "item_reference" else None
            if (size := size + len(data or b"")) > limit:
                raise RequestError(
                    f"The stored part of the conversation is larger than the limit of {limit:,} bytes.",
                    "input",
                )
            resolved.append(item if data is None else msgspec.json.decode(data, type=InputItem))
        return msgspec.json.decode(earlier, type=list[InputItem]) + resolved

    def _item(self, item_id: str, field: str) -> bytes:
        with self._lock:
            if (record := self.get(self._owners.get(item_id, ""))) is None:
                raise not_found("Item", item_id, field)
            return record.output[item_id]


def not_found(what: str, id_: str, field: str) -> ApiError:
    message = (
        f"{what} with id {id_!r:.80} not found. Responses are kept in memory, until the server stops or newer ones "
        "need the room. Send the whole conversation instead."
    )
    return ApiError(404, message, field, "previous_response_not_found" if field == "previous_response_id" else None)


def _tight(data: bytes) -> bytes:
    """A copy, without the spare room that the encoder leaves after the end."""
    return memoryview(data).tobytes()


def _without_logprobs(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] != "message":
        return item
    return item | {"content": [{"type": part["type"], "text": part["text"]} for part in item["content"]]}
