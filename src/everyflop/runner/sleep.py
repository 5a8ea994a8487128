"""Holds the weights and the KV cache where their memory can be given back to a trainer."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.hardware.device import memory_bytes
from everyflop.hardware.pinned import pinned_bytes
from everyflop.hardware.transfer import upload
from everyflop.kernels.moe.expert_cache import fetch
from everyflop.kernels.runtime.regions import Region
from everyflop.layers.members import tensors_of
from everyflop.models.decoder import Decoder
from everyflop.models.placement import GIB
from everyflop.models.vision.tower import VisionTower
from everyflop.speculation.drafter import Drafter

# Moving the weights in needs this much beside them.
REGION_BYTES = GIB
# A region that has a copy is whole rows.
_ROW_BYTES, _PINNING_THREADS = 1 << 20, 8
# As from torch's allocator.
_ALIGNMENT = 512


class SleepMemory:
    """`weights` are those that every update has. `kept` comes back at either level: adapters, a drafter, a tower."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: list[Region] = []
        self._kept: list[Region] = []
        self._cache: list[Region] = []
        # They stay after waking, since pinning memory is far slower than filling it.
        self._copies: dict[Region, Tensor] = {}
        self._weights_are_copied = False

    def adopt(self, weights: Iterable[Tensor], kept: Iterable[Tensor]) -> None:
        """Move these tensors, in place. Call it before anything else takes a view of one, or its address."""
        weight_groups, kept_groups = _by_storage(weights), _by_storage(kept)
        for address in weight_groups.keys() & kept_groups.keys():
            shared = weight_groups[address] + kept_groups.pop(address)
            weight_groups[address] = list({id(tensor): tensor for tensor in shared}.values())
        self._weights += self._move(weight_groups.values())
        self._kept += self._move(kept_groups.values())
        torch.cuda.empty_cache()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For the KV cache and recurrent state."""
        if not prod(shape):
            return torch.empty(shape, dtype=dtype, device=self._device)
        self._cache.append(region := Region(prod(shape) * dtype.itemsize, self._device))
        return region.octets.view(dtype).view(shape)

    def weights_changed(self) -> None:
        self._weights_are_copied = False

    def sleep(self, keep_weights: bool) -> None:
        saved = self._kept + self._weights * (keep_weights and not self._weights_are_copied)
        self._pin([region for region in saved if region not in self._copies])
        for region in saved:
            if region.resident:
                self._copies[region].copy_(region.octets, non_blocking=True)
        self._synchronize()
        self._weights_are_copied = keep_weights
        for region in self._weights + self._kept + self._cache:
            region.release()
        if not keep_weights:
            self._copies = {region: self._copies[region] for region in self._kept}
        torch.cuda.empty_cache()

    def wake(self, tags: Collection[str]) -> None:
        """All of `tags`, or nothing."""
        wanted = (self._weights + self._kept) * ("weights" in tags) + self._cache * ("kv_cache" in tags)
        wanted = [region for region in wanted if not region.resident]
        # A trainer in this process leaves what it has freed with torch.
        torch.cuda.empty_cache()
        try:
            filled = [region for region in wanted if region in self._copies]
            for region in filled:
                region.restore()
            for region in filled:
                _fill(region.octets, self._copies[region])
            for region in wanted:
                region.restore()
            self._synchronize()
        except BaseException as error:
            self._synchronize()
            for region in wanted:
                region.release()
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            needed, free = sum(len(region.octets) for region in wanted), memory_bytes(self._device)[0]
            raise ModelError(
                f"Waking needs {needed / GIB:,.1f} GiB of the card, and {free / GIB:,.1f} GiB is free. "
                "Free the trainer's memory, and wake the engine again."
            ) from error

    def _move(self, groups: Iterable[list[Tensor]]) -> list[Region]:
        batches: list[list[list[Tensor]]] = []
        size = REGION_BYTES
        for group in groups:
            if size >= REGION_BYTES:
                batches, size = [*batches, []], 0
            batches[-1].append(group)
            size += _aligned_bytes(group)
        return [self._move_batch(batch) for batch in batches]

    def _move_batch(self, groups: list[list[Tensor]]) -> Region:
        sizes = list(map(_aligned_bytes, groups))
        region = Region(sum(sizes) + -sum(sizes) % _ROW_BYTES, self._device)
        for group, home in zip(groups, region.octets[: sum(sizes)].split(sizes), strict=True):
            storage = group[0].untyped_storage()
            home[: storage.nbytes()].copy_(home.new_empty(0).set_(storage))
            for tensor in group:
                typed = home.view(tensor.dtype)
                offset = typed.storage_offset() + tensor.storage_offset()
                tensor.data = typed.as_strided(tensor.shape, tensor.stride(), offset)
        return region

    def _pin(self, regions: list[Region]) -> None:
        needed, free = sum(len(region.octets) for region in regions), memory_bytes(torch.device("cpu"))[0]
        if needed > free:
            raise ModelError(
                f"Sleep needs {needed / GIB:,.1f} GiB of host memory, and {free / GIB:,.1f} GiB is free. "
                "Level 2 keeps no weights."
            )
        with ThreadPoolExecutor(_PINNING_THREADS) as threads:
            self._copies |= zip(regions, threads.map(self._pinned_like, regions), strict=True)

    def _pinned_like(self, region: Region) -> Tensor:
        with torch.cuda.device_of(region.octets):
            return pinned_bytes(len(region.octets), self._device)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def sleep_memory(decoder: Decoder, drafter: Drafter | None, tower: VisionTower | None) -> SleepMemory:
    memory, drafting = SleepMemory(decoder.embedding.device), tuple(vars(drafter).values()) if drafter else ()
    memory.adopt(tensors_of(decoder, weights=True), tensors_of(decoder, weights=False) + tensors_of((drafting, tower)))
    return memory


def _fill(octets: Tensor, copy: Tensor) -> None:
    """By a kernel: after a sleep the driver is still wiping what was freed, on the engines that would copy."""
    rows = len(copy) // _ROW_BYTES
    (moves,) = upload(octets.device, np.concatenate([[rows], np.arange(rows).repeat(2)]))
    source, target = (tensor.view(torch.int32).view(rows, -1) for tensor in (copy, octets))
    fetch([source], [target], moves)


def _by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Each tensor once. A view's base is listed too, as it would keep the old memory alive."""
    distinct = {id(one): one for tensor in tensors for one in (tensor, tensor._base) if one is not None}
    groups: dict[int, list[Tensor]] = {}
    for tensor in distinct.values():
        if tensor.numel():
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    return groups


def _aligned_bytes(group: list[Tensor]) -> int:
    nbytes = group[0].untyped_storage().nbytes()
    return nbytes + -nbytes % _ALIGNMENT
