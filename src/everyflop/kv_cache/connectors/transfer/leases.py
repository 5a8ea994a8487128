"""The pages that a prefill server keeps for decode servers, until they are read or their time is up."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from everyflop.kv_cache.connectors.connector import Pages


@dataclass(eq=False)
class Held:
    """Its pages may be read once it is sealed, after the event `written`."""

    pages: Pages
    deadline: float
    is_sealed: bool = False
    written: Any = None


class Leases:
    """The engine's thread adds leases and collects those that have ended. Any thread may read, renew or release one."""

    def __init__(self, duration_s: float) -> None:
        self.duration_s, self.expired = duration_s, 0
        self._lock = threading.Lock()
        # In the order of their deadlines.
        self._live: dict[str, Held] = {}
        self._ended: list[Held] = []
        self.unsealed: list[Held] = []

    def __len__(self) -> int:
        with self._lock:
            return len(self._live) + len(self._ended)

    def add(self, lease: str, pages: Pages) -> Pages:
        """Returns those that it did not have yet."""
        with self._lock:
            held = self._live.pop(lease, None) or Held([{} for _ in pages], 0)
            new = [
                {key: page for key, page in given.items() if key not in own}
                for given, own in zip(pages, held.pages, strict=True)
            ]
            for own, added in zip(held.pages, new, strict=True):
                own |= added
            held.deadline, held.is_sealed = time.monotonic() + self.duration_s, False
            self._live[lease] = held
            self.unsealed.append(held)
        return new

    def seal(self, written: Any) -> None:
        with self._lock:
            for held in self.unsealed:
                held.is_sealed, held.written = True, written
            self.unsealed = []

    def find(self, lease: str, pool: int, keys: list[bytes]) -> tuple[Held | None, dict[bytes, int]]:
        """What is read from these pages counts only if the lease `is_live` afterwards."""
        with self._lock:
            if (held := self._live.get(lease)) is None or not held.is_sealed:
                return None, {}
            return held, {key: held.pages[pool][key] for key in keys if key in held.pages[pool]}

    def is_live(self, lease: str, held: Held) -> bool:
        with self._lock:
            return self._live.get(lease) is held

    def renew(self, leases: Iterable[str]) -> None:
        with self._lock:
            for lease in leases:
                if (held := self._live.pop(lease, None)) is not None:
                    held.deadline, self._live[lease] = time.monotonic() + self.duration_s, held

    def release(self, leases: Iterable[str]) -> None:
        with self._lock:
            self._ended += filter(None, [self._live.pop(lease, None) for lease in leases])

    def names(self) -> set[str]:
        with self._lock:
            return set(self._live)

    def collect(self) -> list[Pages]:
        with self._lock:
            now = time.monotonic()
            while self._live and self._live[oldest := next(iter(self._live))].deadline < now:
                self._ended.append(self._live.pop(oldest))
                self.expired += 1
            ended, self._ended = self._ended, []
        return [held.pages for held in ended]

    def pages(self) -> list[Pages]:
        with self._lock:
            return [held.pages for held in (*self._live.values(), *self._ended)]
