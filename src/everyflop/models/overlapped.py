"""The decoder's forward pass on two halves of a step, out of phase.

    GEMM lane       qkv A | qkv B  | rest A, next qkv A | rest B, next qkv B | ...
    attention lane        | A      | B                  | next A             | ...

The second half follows the first through each layer, so a prompt may begin in the first and go on in the second.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.streamed import streamed_attention
from everyflop.kernels.runtime.lanes import Lane, Lanes
from everyflop.kernels.runtime.launch import kernel_chip, on_sms
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch
from everyflop.layers.layer import Layer
from everyflop.models.decoder import Decoder


@dataclass(frozen=True)
class _Attending:
    """A mixer whose attention is under way. It holds `queries`, so that nothing takes their memory meanwhile."""

    attention: Attention
    qkv: Tensor
    queries: Tensor
    attended: Tensor

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: Any) -> None:
        self.attention.project(self.qkv, self.attended, out, accumulate, batch)


def forward_in_halves(
    decoder: Decoder, halves: Sequence[Batch], caches: Sequence[Any], residuals: Sequence[Tensor], lanes: Lanes
) -> None:
    """As `Decoder.forward`, for layers that all attend through one page table."""
    streams = torch.get_device_module(residuals[0].device)
    for batch, residual in zip(halves, residuals, strict=True):
        decoder.embed(batch, residual)
    lanes.gemms.stream.wait_stream(streams.current_stream())
    with streams.stream(lanes.gemms.stream):
        unfinished: deque[Callable[[], None]] = deque()
        for layer, cache in zip(decoder.layers, caches, strict=True):
            for batch, residual in zip(halves, residuals, strict=True):
                if len(unfinished) == len(halves):
                    unfinished.popleft()()
                unfinished.append(_begin(layer, residual, batch, cache, lanes))
        for finish in unfinished:
            finish()
    streams.current_stream().wait_stream(lanes.gemms.stream)


def _begin(layer: Layer, residual: Tensor, batch: Batch, cache: KVCache, lanes: Lanes) -> Callable[[], None]:
    """Launches a layer up to its attention, and returns the rest."""
    attention = layer.mixer
    assert isinstance(attention, Attention)
    with on_sms(residual, lanes.gemms.sm_count):
        qkv, queries = attention.append(residual, batch, cache)
    plan, lane = batch.attention, lanes.attention
    lane.stream.wait_stream(lanes.gemms.stream)
    # Prompts' long tiles are bound by arithmetic, so they stay on this lane. On a CPU the reference attends to all.
    prompts = replace(batch, attention=replace(plan, short_tiles=plan.short_tiles[:0]))
    attended = attention.attend(queries, prompts, cache)
    if chip := kernel_chip(queries):
        with torch.cuda.stream(lane.stream):
            streamed_attention(chip, lane.sm_count, queries, cache, plan, attention.scale, attended)
    layer = replace(layer, mixer=_Attending(attention, qkv, queries, attended))
    return partial(_finish, layer, residual, batch, lane.stream.record_event(), lanes.gemms)


def _finish(layer: Layer, residual: Tensor, batch: Batch, attended: Any, lane: Lane) -> None:
    lane.stream.wait_event(attended)
    with on_sms(residual, lane.sm_count):
        layer.forward(residual, batch, None)
