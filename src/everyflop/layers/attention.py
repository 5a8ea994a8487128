"""The mixer with paged keys and values."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import paged_attention
from everyflop.kernels.attention.rope import PLAIN_HEADS, HeadLayout, rope_append
from everyflop.kernels.elementwise.activation import gate_heads
from everyflop.kernels.elementwise.layer_norm import AnyNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class Attention:
    norm: AnyNorm | None
    qkv: Linear
    output: Linear
    scale: float
    rotations: Tensor | None
    head_norms: Norm | None = None
    window: int | None = None
    layout: HeadLayout = PLAIN_HEADS
    sinks: Tensor | None = None
    # For keys and values in an FP8 cache. A wider cache ignores them.
    cache_scales: tuple[float, float] = (1.0, 1.0)
    score_cap: float | None = None
    chunked: bool = False
    query_gains: Tensor | None = None

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: KVCache) -> None:
        qkv, queries = self.append(x, batch, cache)
        attended = paged_attention(
            queries,
            cache,
            batch.attention,
            self.scale,
            self.window,
            sinks=self.sinks,
            cap=self.score_cap,
            chunked=self.chunked,
        )
        if self.layout.gated:
            gate_heads(attended, qkv)
        self.output.write(attended.flatten(1), out, accumulate, batch.adapter_tiles)

    def append(self, x: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Store the tokens' keys and values. Returns the projection, and the queries."""
        qkv = self.qkv(x, self.norm, adapter_tiles=batch.adapter_tiles)
        rotations = self.rotations if batch.rotations is None else batch.rotations
        return qkv, rope_append(
            qkv, cache, batch.kv_slots, rotations, batch.rotation_rows, self.head_norms, self.layout, self.query_gains
        )
