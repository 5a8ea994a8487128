"""The one seam for moving KV out of the device's pools and back."""

from typing import Protocol, runtime_checkable

from everyflop.core.kv_transfer import Lease, TransferInfo

# Keys and their device pages, for each pool: attention's pages, then any snapshots of recurrent state.
Pages = list[dict[bytes, int]]


class KVConnector(Protocol):
    """It answers three questions: what do you hold, load these pages, save these pages. It knows no requests."""

    def holds(self, pool: int, key: bytes) -> bool: ...

    def begin_load(self, load_id: int, pages: Pages, evicted: Pages) -> None:
        """Start to fill `pages`. `evicted` is what they hold now, and may be saved first."""

    def poll_loads(self) -> dict[int, list[list[bytes]]]:
        """The loads that are over, each with the keys that did not come."""

    def end_load(self, load_id: int) -> None:
        """Over or not. Steps may then use its pages."""

    def wants(self, pool: int, key: bytes) -> bool:
        """Whether saving this page now would spare a later step the wait."""

    def most_ahead(self, pool: int) -> int:
        """How many pages it can take before their eviction."""

    def save(self, pages: Pages) -> None: ...

    def settle(self, pages: list[list[int]]) -> None:
        """A step is about to write to these pages, which may have been given to `save`."""

    def clear(self, lasting: bool) -> None:
        """Forget what it holds, and with `lasting` also what would outlive the engine. It leaves no copy under way."""

    def close(self, cached: Pages) -> None:
        """`cached` is all that the device's prefix cache still has."""

    def counts(self) -> dict[str, int]:
        """By the names of `EngineStats`."""


@runtime_checkable
class PeerConnector(KVConnector, Protocol):
    """It also lends pages to other engines and loads theirs, under leases. A request's load has the request's id."""

    info: TransferInfo
    # The loads that failed and may not be made up for by computing, each with the cause, until `forget`.
    refused: dict[int, str]

    def expect(self, load_id: int, lease: Lease) -> None:
        """A request with this lease waits. Another engine's lease is kept alive until `forget`."""

    def offers(self, load_id: int) -> bool:
        """Whether another engine should have all of this request's prompt, whatever `holds` says."""

    def forget(self, load_id: int) -> None: ...

    def pause(self, seconds: float) -> None:
        """Sleep, but only until a load ends."""

    @property
    def is_lending(self) -> bool: ...

    def lend(self, lease: str, pages: Pages) -> Pages:
        """Returns those that are new to the lease. They must stay as they are until `take_back` returns them."""

    def seal(self) -> None:
        """The steps that write the pages lent so far have been launched."""

    def lent(self) -> list[Pages]: ...

    def take_back(self, stuck: bool = False, everything: bool = False) -> list[Pages]:
        """The pages of the leases that have ended.

        If the engine is `stuck`, and every lease still waits for one of its own prompts, they all end.
        """
