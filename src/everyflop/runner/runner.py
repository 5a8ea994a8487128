"""Owns what lives on the device between steps, and runs each step's forward pass."""

from bisect import bisect_left
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.core.step import SamplePlan, StepPlan
from everyflop.kernels.kv_cache import KVCache
from everyflop.kernels.launch import kernel_chip
from everyflop.kernels.paged_attention import tile_planner
from everyflop.models.decoder import Decoder
from everyflop.runner.buckets import Bucket, bucket_sizes
from everyflop.runner.sampler import PendingResult, sample_step
from everyflop.runner.sizing import Capacity
from everyflop.runner.transfer import upload


class Runner:
    def __init__(self, decoder: Decoder, capacity: Capacity, repeatable: bool = False) -> None:
        spec, like = decoder.spec, decoder.embedding
        self.decoder = decoder
        self.capacity = capacity
        # Whether a step takes the path with adapters. The two round differently, so a repeatable run keeps to one.
        self.paths = (False,) if not capacity.adapters else (True,) if repeatable else (False, True)
        self.caches: list[KVCache] = []
        for layer, mixer in zip(decoder.layers, (each.mixer for each in spec.layers), strict=True):
            if mixer.cache_source is not None:
                self.caches.append(self.caches[mixer.cache_source])
                continue
            kv_heads, head_dim = mixer.paged[0]
            shape = len(mixer.paged), capacity.pages, kv_heads, capacity.page_size, head_dim
            stored = like.new_empty(shape, dtype=capacity.kv_dtype)
            scales = layer.mixer.cache_scales if stored.element_size() == 1 else (1.0, 1.0)
            self.caches.append(KVCache(stored[0], stored[-1], *scales))
        pages_per_slot = -(-capacity.max_length // capacity.page_size)
        self.page_table = like.new_zeros(capacity.slots, pages_per_slot, dtype=torch.int32)
        self.last_tokens = like.new_zeros(capacity.slots, dtype=torch.int32)

        chip = kernel_chip(like)
        self._sizes = bucket_sizes(capacity.step_tokens)
        self.hidden = like.new_zeros(self._sizes[-1], spec.hidden_size)
        # The torch references take any size, so they get no buckets and no padding.
        self.buckets: list[Bucket] = []
        if chip is not None:
            planner = replace(tile_planner(chip, mixer.heads, kv_heads, like.dtype), repeatable=repeatable)
            if capacity.kv_dtype.itemsize == 1:
                # Widening FP8 makes each block slower, so a part-empty last wave cannot keep memory busy.
                planner = replace(planner, spare_per_tile=2)
            self.buckets = [Bucket(size, planner, self.page_table, capacity.adapters) for size in self._sizes]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        if plan.page_updates.size:
            indices, pages = upload(self.device, *plan.page_updates)
            self.page_table.view(-1).scatter_(0, indices.long(), pages)
        count = len(plan.token_ids)
        if self.buckets:
            bucket = self.buckets[bisect_left(self._sizes, count)]
        else:
            bucket = Bucket(count, None, self.page_table, self.capacity.adapters)
        bucket.fill(plan)
        adapted = self.paths[0 if plan.adapter_slots is None else -1]
        if adapted in bucket.graphs:
            bucket.graphs[adapted].replay()
        else:
            batches = [bucket.batch(plan, adapted)] * len(self.caches)
            self.decoder.forward(batches, self.caches, self.last_tokens, self.residual(bucket))

    @torch.inference_mode()
    def sample(self, plan: SamplePlan) -> PendingResult:
        """Sample from the last forward pass. It is a separate call so that only sampling waits for a grammar's mask."""
        return sample_step(self.decoder, self.hidden, self.last_tokens, plan)

    def residual(self, bucket: Bucket) -> Tensor:
        return self.hidden[: bucket.size]
