"""Moves weights to pinned host memory a layer at a time, as they load, and gives them their room on the device."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from everyflop.hardware.pinned import pinned_bytes
from everyflop.kernels.moe.expert_cache import CacheState, as_rows
from everyflop.layers.host_weights import HostExperts, HostWeight
from everyflop.layers.layer import Layer
from everyflop.layers.linear import Linear
from everyflop.layers.moe import Experts
from everyflop.layers.parts import find_parts, kind_of, map_parts
from everyflop.models.decoder import Decoder
from everyflop.models.placement import Placement

Whole = TypeVar("Whole")
# As the allocator would place a tensor of its own.
ALIGNMENT = 512


class Offloader:
    """Load each layer through `place`, and then show `finish` the whole decoder."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement, self._device, self._layers_left = placement, device, placement.layers
        self._stagings: dict[int, Tensor] = {}
        # The names of the blocks of experts that are on the host.
        self._moved: set[str] = set()

    def place(self, load: Callable[[int], Layer], index: int) -> Layer:
        # Otherwise this layer's small tensors would be cut from the last one's freed experts, and keep those blocks.
        self._release()
        layer = load(index)
        kind = Experts if self._placement.experts else Linear
        if not self._layers_left or not any(find_parts(layer, kind)):
            return layer
        self._layers_left -= 1
        if self._placement.experts:
            return map_parts(layer, Experts, self._move_experts)
        return map_parts(layer, Linear, self._move_matrix)

    def finish(self, decoder: Decoder, taken_bytes: int = 0) -> Decoder:
        """Layers whose experts are stored alike share a pool. The pools give up what other models have taken."""
        kinds: dict[Hashable, list[Experts]] = defaultdict(list)
        for block in find_parts(decoder.layers, Experts):
            if block.name in self._moved:
                kinds[kind_of(_matrices(block))].append(block)
        self._release()
        share = (self._placement.cache_bytes - taken_bytes) / self._placement.host_bytes
        cached = {block.name: block for blocks in kinds.values() for block in self._with_pool(blocks, share)}
        return replace(decoder, layers=map_parts(decoder.layers, Experts, lambda block: cached.get(block.name, block)))

    def _release(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _move_experts(self, block: Experts) -> Experts:
        self._moved.add(block.name)
        matrices = _matrices(block)
        octets = pinned_bytes(_packed_size(matrices), self._device)
        return _with_matrices(block, _laid_in(matrices, octets))

    def _move_matrix(self, linear: Linear) -> Linear:
        size = _packed_size(linear.weight)
        if size not in self._stagings:
            self._stagings[size] = torch.zeros(size, dtype=torch.uint8, device=self._device)
        staging = self._stagings[size]
        staged = _laid_in(linear.weight, staging)
        return replace(linear, weight=HostWeight(staged, pinned_bytes(size, self._device).copy_(staging), staging))

    def _with_pool(self, blocks: list[Experts], share: float) -> list[Experts]:
        experts = len(blocks[0].routing.owned)
        places = max(experts, int(share * experts * len(blocks)))

        def pool_of(tensor: Tensor) -> Tensor:
            return torch.zeros(places, *tensor.shape[1:], dtype=tensor.dtype, device=self._device)

        pool = map_parts(_matrices(blocks[0]), Tensor, pool_of)
        state, targets = CacheState.empty(len(blocks), experts, places, self._device), _rows(pool)
        return [
            replace(
                _with_matrices(block, pool), host=HostExperts(_rows(_matrices(block)), targets, state, at * experts)
            )
            for at, block in enumerate(blocks)
        ]


def _matrices(block: Experts) -> tuple:
    return block.gate_up.matrices, block.down.matrices


def _with_matrices(block: Experts, matrices: tuple) -> Experts:
    gate_up, down = matrices
    return replace(block, gate_up=replace(block.gate_up, matrices=gate_up), down=replace(block.down, matrices=down))


def _tensors(whole: object) -> list[Tensor]:
    found: list[Tensor] = []
    map_parts(whole, Tensor, found.append)
    return found


def _rows(matrices: tuple) -> tuple[Tensor, ...]:
    return tuple(map(as_rows, _tensors(matrices)))


def _aligned_size(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def _packed_size(whole: object) -> int:
    return sum(map(_aligned_size, _tensors(whole)))


def _laid_in(whole: Whole, octets: Tensor) -> Whole:
    """A copy whose tensors lie in `octets`, end to end."""

    def lay(tensor: Tensor) -> Tensor:
        nonlocal octets
        own, octets = octets[: tensor.nbytes], octets[_aligned_size(tensor) :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return map_parts(whole, Tensor, lay)
