"""The mixer with paged keys and values."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.attention.decode import Append
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged import append_and_attend, appends_itself, paged_attention
from everyflop.kernels.attention.rope import PLAIN_HEADS, HeadLayout, rope_append
from everyflop.kernels.attention.shared_prefix import shared_prefix_attention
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
        qkv = self.qkv(x, self.norm, adapter_tiles=batch.adapter_tiles)
        self.project(qkv, self._append_and_attend(qkv, batch, cache), out, accumulate, batch)

    def append(self, x: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Store the tokens' keys and values. Returns the projection, and the queries."""
        qkv = self.qkv(x, self.norm, adapter_tiles=batch.adapter_tiles)
        return qkv, self._rotate(qkv, batch, cache)

    def attend(self, queries: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        plan, sinks, cap = batch.attention, self.sinks, self.score_cap
        if plan.shared:
            return shared_prefix_attention(queries, cache, plan, self.scale, sinks=sinks, cap=cap)
        return paged_attention(
            queries, cache, plan, self.scale, self.window, sinks=sinks, cap=cap, chunked=self.chunked
        )

    def project(self, qkv: Tensor, attended: Tensor, out: Tensor, accumulate: bool, batch: Batch) -> None:
        if self.layout.gated:
            gate_heads(attended, qkv)
        self.output.write(attended.flatten(1), out, accumulate, batch.adapter_tiles)

    def _append_and_attend(self, qkv: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        plan, rotations = batch.attention, self._rotations(batch)
        if plan.decode and rotations is not None and self.query_gains is None:
            append = Append(batch.kv_slots, rotations, batch.rotation_rows, self.head_norms)
            if appends_itself(qkv, cache, plan, append, self.layout):
                return append_and_attend(qkv, cache, plan, append, self.scale, self.window, self.sinks)
        return self.attend(self._rotate(qkv, batch, cache), batch, cache)

    def _rotate(self, qkv: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        rotary = self._rotations(batch), batch.rotation_rows
        return rope_append(qkv, cache, batch.kv_slots, *rotary, self.head_norms, self.layout, self.query_gains)

    def _rotations(self, batch: Batch) -> Tensor | None:
        return self.rotations if batch.rotations is None else batch.rotations
