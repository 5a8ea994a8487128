"""The device's pools as connectors see them: for each, tensors of [planes, pages, width]."""

import math

import torch
from torch import Tensor

from everyflop.kernels.attention.kv_cache import StateCache
from everyflop.runner.paged_model import PagedModel

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def page_bytes(pool: list[Tensor]) -> int:
    return sum(tensor[:, 0].nbytes for tensor in pool)


def word_rows(pool: list[Tensor]) -> list[Tensor]:
    """Each tensor as [planes * pages, words], in the widest word that divides all of their rows."""
    word = _WORDS[math.gcd(8, *(tensor[0, 0].nbytes for tensor in pool))]
    return [tensor.view(-1, tensor.shape[2]).view(word) for tensor in pool]


def pools_of(models: list[PagedModel]) -> list[list[Tensor]]:
    capacity, device = models[0].capacity, models[0].device
    caches = [cache for model in models for cache in model.caches if isinstance(cache, StateCache)]
    pages = [model.storage for model in models if model.storage.numel()]
    states = [tensor.flatten(1)[None] for cache in caches for tensor in (cache.tails, cache.matrices)]
    # A pipeline stage may have no layer of one kind. It keeps a word for each page, so that all ranks work alike.
    return [
        tensors or [torch.zeros(1, count, 1, dtype=torch.int64, device=device)]
        for tensors, count in ((pages, capacity.pages), (states, capacity.states))
        if count
    ]
