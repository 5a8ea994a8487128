"""Keeps the most used experts on the device, and fetches the others from pinned host memory as a step needs them.

All layers share one pool of places. Every decision is made on the device, so a CUDA graph serves any routing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from everyflop.kernels.runtime.launch import kernel_chip, launch

# An expert's heat is its recent count of tokens. This much of it survives a step.
DECAY = 0.99
# A longer step counts as this many tokens, so that one prompt does not outweigh all that was learned.
MOST_TOKENS_COUNTED = 16
# These keep 256 KiB on the link, which fills it. More only scatters the reads.
FETCH_BLOCKS, FETCH_BLOCK, FETCH_WARPS = 32, 2048, 4


class CacheState(NamedTuple):
    """`places` and `heats` have an entry for each expert of each layer, and `owners` one for each place. -1 is none.

    `moves` is a count, then pairs of an expert and its new place. `totals` counts experts needed, and those fetched.
    """

    places: Tensor
    heats: Tensor
    owners: Tensor
    moves: Tensor
    totals: Tensor

    @classmethod
    def empty(cls, layers: int, experts: int, places: int, device: torch.device) -> "CacheState":
        def filled(size: int, value: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.full((size,), value, dtype=dtype, device=device)

        heats, totals = filled(layers * experts, 0, torch.float32), filled(2, 0, torch.int64)
        return cls(filled(layers * experts, -1), heats, filled(places, -1), filled(1 + 2 * experts, 0), totals)


def admit_reference(counts: Tensor, state: CacheState, first: int, weight: float) -> None:
    own, needed = slice(first, first + len(counts)), counts > 0
    state.heats[own] = state.heats[own] * DECAY + counts * weight
    missing = (needed & (state.places[own] < 0)).nonzero().flatten()
    heats = torch.where(state.owners >= 0, state.heats[state.owners], -1.0)
    heats[state.places[own][needed & (state.places[own] >= 0)]] = torch.inf
    places = heats.argsort(stable=True)[: len(missing)]
    evicted = state.owners[places]
    state.places[evicted[evicted >= 0]] = -1
    state.places[first + missing], state.owners[places] = places.int(), (first + missing).int()
    state.moves[0], state.moves[1 : 1 + 2 * len(missing)] = len(missing), torch.stack([missing, places], 1).flatten()
    state.totals.add_(torch.stack([needed.sum(), state.moves[0]]))


@triton.jit(do_not_specialize=["first"])
def _admit_kernel(
    counts: tl.tensor,
    places: tl.tensor,
    heats: tl.tensor,
    owners: tl.tensor,
    moves: tl.tensor,
    totals: tl.tensor,
    first: int,
    weight: float,
    EXPERTS: tl.constexpr,
    PLACES: tl.constexpr,
    DECAY: tl.constexpr,
) -> None:
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    real = experts < EXPERTS
    count = tl.load(counts + experts, real, 0)
    heat = tl.load(heats + first + experts, real, 0.0) * DECAY + count * weight
    missing = (count > 0) & (tl.load(places + first + experts, real, 0) < 0)
    misses = tl.sum(missing.to(tl.int32))
    sums = tl.load(totals) + tl.sum((count > 0).to(tl.int32)), tl.load(totals + 1) + misses
    # Several threads hold each value, so all read it before any writes it.
    tl.debug_barrier()
    tl.store(heats + first + experts, heat, real)
    tl.store(totals, sums[0])
    tl.store(totals + 1, sums[1])
    tl.store(moves, misses)
    if misses == 0:
        return

    tl.debug_barrier()
    pool = tl.arange(0, triton.next_power_of_2(PLACES))
    owner = tl.load(owners + pool, pool < PLACES, -1)
    is_needed = tl.load(counts + (owner - first), (owner >= first) & (owner < first + EXPERTS), 0) > 0
    worth = tl.where(is_needed | (pool >= PLACES), float("inf"), tl.load(heats + owner, owner >= 0, -1.0))
    turns = tl.where(missing, tl.cumsum(missing.to(tl.int32)) - 1, -1)
    tl.debug_barrier()
    for turn in range(misses):
        place, expert = tl.argmin(worth, 0), tl.max(tl.where(turns == turn, experts, -1))
        evicted = tl.max(tl.where(pool == place, owner, -1))
        tl.store(places + evicted, -1, evicted >= 0)
        tl.store(places + first + expert, place)
        tl.store(owners + place, first + expert)
        tl.store(moves + 1 + 2 * turn, expert)
        tl.store(moves + 2 + 2 * turn, place)
        worth = tl.where(pool == place, float("inf"), worth)


def admit(counts: Tensor, state: CacheState, first: int, weight: float) -> None:
    """Give a place to each expert that has tokens, at the cost of the coldest others. The layer's are from `first`."""
    if kernel_chip(counts, "moe") is None:
        return admit_reference(counts, state, first, weight)
    sizes = len(counts), len(state.owners)
    launch(_admit_kernel, (1,), counts, *state, first, weight, *sizes, DECAY, num_warps=4 if sizes[1] <= 4096 else 16)


def fetch_reference(sources: Sequence[Tensor], targets: Sequence[Tensor], moves: Tensor) -> None:
    count, *pairs = moves.tolist()
    for expert, place in zip(pairs[: 2 * count : 2], pairs[1 : 2 * count : 2], strict=True):
        for source, target in zip(sources, targets, strict=True):
            target[place].copy_(source[expert])


@triton.jit
def _fetch_kernel(
    sources: tl.tuple, targets: tl.tuple, moves: tl.tensor, WIDTHS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    count = tl.load(moves)
    for part in tl.static_range(len(sources)):
        _fetch_rows(sources[part], targets[part], moves, count, WIDTHS[part], BLOCK)


@triton.jit
def _fetch_rows(
    source: tl.tensor, target: tl.tensor, moves: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for chunk in range(tl.program_id(0), count * CHUNKS, tl.num_programs(0)):
        move = moves + 1 + 2 * (chunk // CHUNKS)
        expert, place = tl.load(move).to(tl.int64), tl.load(move + 1).to(tl.int64)
        columns = chunk % CHUNKS * BLOCK + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        tl.store(target + place * WIDTH + columns, tl.load(source + expert * WIDTH + columns, inside), inside)


def fetch(sources: Sequence[Tensor], targets: Sequence[Tensor], moves: Tensor) -> None:
    """Make the `moves`: from rows of `sources`, which are pinned, to rows of `targets`. All are `as_rows`."""
    if kernel_chip(moves, "moe") is None:
        return fetch_reference(sources, targets, moves)
    tensors, widths = (tuple(sources), tuple(targets), moves), tuple(source.shape[1] for source in sources)
    launch(_fetch_kernel, (FETCH_BLOCKS,), *tensors, widths, FETCH_BLOCK, num_warps=FETCH_WARPS)


def as_rows(tensor: Tensor) -> Tensor:
    """A row for each expert, in words if its bytes allow."""
    octets = tensor.flatten(1).view(torch.uint8)
    return octets if octets.shape[1] % 4 else octets.view(torch.int32)
