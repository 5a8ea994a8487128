"""Which rows of the encoder cache hold which image's embeddings."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int32]


class EncoderCache:
    """An image is held only for the step that is being planned. The device runs steps in order, so that is enough."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = np.arange(size, dtype=np.int32)
        self._rows: OrderedDict[Hashable, Rows] = OrderedDict()
        self._held: set[Hashable] = set()

    def hold(self, key: Hashable) -> Rows | None:
        if (rows := self._rows.get(key)) is not None:
            self._rows.move_to_end(key)
            self._held.add(key)
        return rows

    def allocate(self, key: Hashable, count: int) -> Rows | None:
        """Evicts the least recently used. None if those that are held leave too little room."""
        if count + sum(len(self._rows[held]) for held in self._held) > self._size:
            return None
        while len(self._free) < count:
            self.discard(next(iter(self._rows)))
        self._rows[key], self._free = self._free[:count].copy(), self._free[count:]
        return self.hold(key)

    def discard(self, key: Hashable) -> None:
        self._free = np.concatenate([self._free, self._rows.pop(key)])
        self._held.discard(key)

    def release_all(self) -> None:
        self._held.clear()

    def clear(self) -> None:
        for key in list(self._rows):
            self.discard(key)

    def audit(self) -> None:
        if not np.array_equal(np.sort(np.concatenate([self._free, *self._rows.values()])), np.arange(self._size)):
            raise RuntimeError("Free and used rows do not add up to the encoder cache.")
