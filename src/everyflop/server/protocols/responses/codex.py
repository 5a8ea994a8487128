"""How Codex is told that the context is full, so that it compacts its history and goes on.

The error context_length_exceeded ends its turn, and every later one. It compacts only when a completed response
reports more tokens than the window that it assumes. While compacting, it does drop old items on that error.

So it is told the true count, which is enough if it knows the window. No answer of ours can teach it the window: one
that comes back without having compacted is given a count that is past any.
"""

import logging
import time
from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from everyflop.core.errors import ContextLengthError
from everyflop.server.errors import OVERFLOW
from everyflop.server.exchange import typed_event
from everyflop.server.protocols.responses.exchange import new_response_id
from everyflop.server.protocols.responses.history import is_the_models
from everyflop.server.protocols.responses.request import ResponsesRequest

log = logging.getLogger("everyflop.server")

_METADATA = "x-codex-turn-metadata"
# Only total_tokens says this. What is billed goes by input_tokens and output_tokens.
_PAST_ANY_WINDOW = 100_000_000
_REMEMBERED_TURNS = 1024


class _Turn(msgspec.Struct, frozen=True):
    request_kind: str = ""
    turn_id: str = ""
    # It changes with each compaction.
    window_id: str = ""


def is_codex(headers: Mapping[str, str], body: ResponsesRequest) -> bool:
    """A gateway may drop its header, and older versions have no metadata."""
    return bool(body.stream) and ("originator" in headers or _METADATA in (body.client_metadata or ()))


class CodexOverflows:
    def __init__(self) -> None:
        self._asked: deque[int] = deque(maxlen=_REMEMBERED_TURNS)

    def end(self, headers: Mapping[str, str], body: ResponsesRequest, response: dict[str, Any], message: str) -> None:
        """Give `response` its last status."""
        response |= {"status": "failed", "error": {"code": OVERFLOW, "message": message}}
        turn = _turn_of(headers, body)
        asked = self._asked.count(hash(turn))
        # A client that does not compact at all would ask for ever.
        if turn.request_kind == "turn" and asked < 2 and any(map(is_the_models, body.items())):
            self._asked.append(hash(turn))
            response |= {"status": "completed", "end_turn": False}
            if asked:
                _advise_once()
                response["usage"] |= {"total_tokens": _PAST_ANY_WINDOW}

    def refusal(self, headers: Mapping[str, str], body: ResponsesRequest, error: ContextLengthError) -> bytes:
        """The whole stream, for a prompt that does not fit."""
        response = {"id": new_response_id(), "object": "response", "created_at": int(time.time()), "output": []}
        events = typed_event("response.created", sequence_number=0, response=response | {"status": "in_progress"})
        response["usage"] = {"output_tokens": 0} | dict.fromkeys(("input_tokens", "total_tokens"), error.prompt_tokens)
        self.end(headers, body, response, str(error))
        return events + typed_event(f"response.{response['status']}", sequence_number=1, response=response)


@cache
def _advise_once() -> None:
    log.warning(
        f"Codex assumes a larger context than this server has. To make it compact, it was sent a total_tokens of "
        f"{_PAST_ANY_WINDOW:,}. Set model_context_window in its config.toml, and every count will be true."
    )


def _turn_of(headers: Mapping[str, str], body: ResponsesRequest) -> _Turn:
    metadata = (body.client_metadata or {}).get(_METADATA) or headers.get(_METADATA, "")
    try:
        return msgspec.json.decode(metadata, type=_Turn)
    except (ValueError, TypeError, RecursionError):
        return _Turn()
