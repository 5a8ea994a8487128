"""On a prefill server, keeps each prompt's pages from eviction until a decode server has read them."""

from everyflop.core.request_table import RequestTable, Sequence
from everyflop.kv_cache.connectors.connector import Pages, PeerConnector
from everyflop.kv_cache.page_tables import PageTables
from everyflop.kv_cache.recurrent import RecurrentStates


class Lender:
    """A lease holds what a repeat of the prompt would find in the prefix cache: all but its last page."""

    def __init__(
        self, connector: PeerConnector, table: RequestTable, pages: PageTables, states: RecurrentStates | None
    ) -> None:
        self.connector, self._table, self._pages, self._states = connector, table, pages, states
        self._pools = [pages.pool, states.pool] if states else [pages.pool]
        # By request, the running sequences that have yet to pass their last key.
        self._watched: dict[int, tuple[Sequence, str, list[bytes]]] = {}

    @property
    def holds_pages(self) -> bool:
        return self.connector.is_lending

    @property
    def lacks_states(self) -> bool:
        """Whether a sequence that started now could find no entry for its snapshot, until a lease ends."""
        return self._states is not None and (self._states.pool.available < len(self._watched) + 3 and self.holds_pages)

    def watch(self, sequence: Sequence) -> None:
        """For a sequence that starts now. A prompt that is scored is computed whole on the other side too."""
        request = sequence.request
        if request.lease is None or request.lease.producer is not None or request.params.prompt_logprobs is not None:
            return
        if keys := self._pages.keys(sequence, 0, (len(request.prompt_token_ids) - 1) // self._pages.page_size):
            self._watched[request.id] = sequence, request.lease.id, keys

    def unwatch(self, sequence: Sequence) -> None:
        self._watched.pop(sequence.request.id, None)
        self.connector.seal()

    def before_step(self, stuck: bool) -> None:
        """Pages are lent as soon as they are planned: a window moves on before the step is read."""
        self.connector.seal()
        for request_id, (sequence, lease, keys) in list(self._watched.items()):
            past = self._table.computed.item(sequence.request_index) - len(keys) * self._pages.page_size
            if past >= 0:
                self._lend(lease, keys)
            # The snapshot is taken by the step that goes past it.
            if past > 0:
                del self._watched[request_id]
        self.take_back(stuck)

    def take_back(self, stuck: bool = False, everything: bool = False) -> None:
        for pages in self.connector.take_back(stuck, everything):
            for pool, own in zip(self._pools, pages, strict=True):
                pool.release(list(own.values()))

    def held_pages(self, pool: int) -> list[int]:
        return [page for pages in self.connector.lent() for page in pages[pool].values()]

    def _lend(self, lease: str, keys: list[bytes]) -> None:
        pool = self._pages.pool
        needed = [key for key in self._pages.keys_needed(keys, len(keys)) if key in pool]
        pages: Pages = [dict(zip(needed, pool.find(needed), strict=True))]
        if self._states:
            pages.append(self._states.snapshot_of(keys[-1]))
        for each, new in zip(self._pools, self.connector.lend(lease, pages), strict=True):
            each.share(list(new.values()))
