"""Loads new weights into a running model's own tensors, whose addresses its graphs hold.

The usual loader builds one layer at a time from the new checkpoint: fused, cut for the rank and quantised as at the
start. That layer is compared with the running one, copied over it, and dropped.
"""

import hashlib
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.layers.members import Member, members
from everyflop.models.decoder import Decoder
from everyflop.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from everyflop.models.loading.loader import Loader, check_all_read
from everyflop.models.loading.modules import ModuleLoader
from everyflop.models.loading.vision import load_tower
from everyflop.models.vision.tower import VisionTower

# SplitMix64's constants, as signed words.
_STEP, _MIXER = -0x61C8864680B583EB, -0x40A7B892E31B1A47
_WORDS_AT_ONCE = {"cuda": 1 << 23, "cpu": 1 << 16}


class Reloader:
    """`loader` built `decoder`, which has the layers `held`."""

    def __init__(self, loader: Loader, decoder: Decoder, held: range, tower: VisionTower | None = None) -> None:
        self._loader, self._decoder, self._held, self._tower = copy(loader), decoder, held, tower
        # The first checkpoint would keep its last file mapped.
        self._loader.checkpoint = DummyCheckpoint(decoder.embedding.device)
        self._loader.options = replace(loader.options, max_loras=0)

    @torch.inference_mode()
    def load(self, checkpoint: Checkpoint, write: bool) -> bytes:
        """Returns the new weights' fingerprint. Without `write`, it only finds whatever a real load would refuse."""
        sums = []
        for old, new in self._pairs(checkpoint):
            sums.append(_checksum(new))
            if write:
                old.copy_(new)
        return hashlib.blake2b(repr(torch.stack(sums).tolist()).encode(), digest_size=16).digest()

    def _pairs(self, checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
        loader = copy(self._loader)
        loader.checkpoint, loader.remarks = checkpoint, {}
        for index, layer in zip(self._held, self._decoder.layers, strict=True):
            yield from matched_tensors(layer, loader.layer(index), f"layer {index}")
        yield from matched_tensors(replace(self._decoder, layers=()), loader.decoder(with_layers=False), "the model")
        check_all_read(loader)
        if tower := self._tower:
            # A trainer of the language model alone sends none of it.
            is_sent = f"{tower.spec.patches.name}.weight" in checkpoint or any(
                map(tower.spec.uses, checkpoint.unread())
            )
            modules = ModuleLoader(loader.spec, checkpoint, loader.dtype, 0, options=loader.options)
            yield from matched_tensors(tower, load_tower(modules, tower.spec) if is_sent else tower, "the vision tower")


def matched_tensors(old: object, new: object, owner: str) -> list[tuple[Tensor, Tensor]]:
    """Each weight of `old` once, with its successor. All else must be equal: kernels and graphs were made for it."""
    pairs: dict[tuple[int, tuple[int, ...]], tuple[Tensor, Tensor]] = {}
    olds, news = ([member for member in members(whole) if member.is_weight] for whole in (old, new))
    for was, now in zip_longest(olds, news, fillvalue=Member("end", None, True)):
        if was.place != now.place or _form(was.value) != _form(now.value):
            raise ModelError(
                f"In {owner}, the running model has {was.place} as {_form(was.value)!s:.80}, and the update has "
                f"{now.place} as {_form(now.value)!s:.80}. An update can change only the values of tensors."
            )
        if isinstance(was.value, Tensor) and isinstance(now.value, Tensor) and was.value.numel():
            _, first = pairs.setdefault((was.value.data_ptr(), tuple(was.value.shape)), (was.value, now.value))
            if first.data_ptr() != now.value.data_ptr():
                raise ModelError(f"In {owner}, {was.place} is tied to another tensor, and the update's two differ.")
    return list(pairs.values())


def _form(value: object) -> object:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else value


def _checksum(tensor: Tensor) -> Tensor:
    """Of the bits and their places. It is summed on the device, at the speed of its memory."""
    octets = tensor.contiguous().view(-1).view(torch.uint8)
    if len(octets) % 8 or octets.storage_offset() % 8:
        octets = torch.cat([octets, octets.new_zeros(-len(octets) % 8)])
    total, first = octets.new_zeros((), dtype=torch.int64), 1
    for words in octets.view(torch.int64).split(_WORDS_AT_ONCE[tensor.device.type]):
        mixed = torch.arange(first, first := first + len(words), device=words.device).mul_(_STEP).add_(words)
        mixed = mixed.bitwise_xor_(mixed >> 32).mul_(_MIXER)
        total += mixed.bitwise_xor_(mixed >> 29).sum()
    return total
