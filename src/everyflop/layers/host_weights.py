"""Weights that live in pinned host memory, and come to the device when a step needs them."""

from dataclasses import dataclass, field

from torch import Tensor

from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.epilogue import Epilogue
from everyflop.kernels.moe.expert_cache import MOST_TOKENS_COUNTED, CacheState, admit, fetch
from everyflop.kernels.moe.routing import Groups
from everyflop.layers.weights import Weight


@dataclass(frozen=True)
class HostWeight:
    """A matrix that crosses the link for every GEMM. The tensors of `staged` lie in `staging`, which others share."""

    staged: Weight
    octets: Tensor
    staging: Tensor

    @property
    def rows(self) -> int:
        return self.staged.rows

    @property
    def nbytes(self) -> int:
        return self.staged.nbytes

    def multiply(self, x: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
        self.staging.copy_(self.octets, non_blocking=True)
        self.staged.multiply(x, norm, epilogue)


@dataclass(frozen=True)
class HostExperts:
    """One layer's experts, as `rows` on the host, and the `pool` on the device that they share with other layers'."""

    rows: tuple[Tensor, ...]
    pool: tuple[Tensor, ...]
    state: CacheState
    # Of this layer's experts, in `state`.
    first: int = field(compare=False)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.rows)

    def bring(self, groups: Groups) -> Tensor:
        """Returns each expert's place in the pool, which holds for those that have pairs."""
        admit(groups.counts, self.state, self.first, min(1.0, MOST_TOKENS_COUNTED / groups.pairs.shape[1]))
        fetch(self.rows, self.pool, self.state.moves)
        return self.state.places[self.first : self.first + len(groups.counts)]
