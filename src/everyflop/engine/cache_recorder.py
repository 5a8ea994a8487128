"""The prefix cache's listener in the engine process: it notes the changes until the next report takes them."""

from collections.abc import Sequence

from everyflop.core.images import images_in_page
from everyflop.core.request import Request
from everyflop.engine.commands import CacheCleared, CacheEvent, PagesRemoved, PagesStored


class CacheRecorder:
    def __init__(self) -> None:
        self._events: list[CacheEvent] = []

    def stored(
        self, keys: Sequence[bytes], parent_key: bytes | None, token_ids: Sequence[int], request: Request, first: int
    ) -> None:
        # A salt asks that no one else learn of the prompt, and routers index by tokens alone.
        if keys and request.cache_salt is None:
            event, size = (
                PagesStored(list(keys), parent_key, list(token_ids), request.adapter),
                len(token_ids) // len(keys),
            )
            if request.images:
                event.images = [images_in_page(request.images, first + page * size, size) for page in range(len(keys))]
            self._events.append(event)

    def removed(self, keys: Sequence[bytes]) -> None:
        if self._events and isinstance(last := self._events[-1], PagesRemoved):
            last.keys.extend(keys)
        elif keys:
            self._events.append(PagesRemoved(list(keys)))

    def cleared(self) -> None:
        self._events = [CacheCleared()]

    def take(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
