"""The attention half of a decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.kv_cache import KVCache
from everyflop.kernels.norm import Norm
from everyflop.kernels.paged_attention import paged_attention
from everyflop.kernels.rope import rope_append
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Linear
    output: Linear
    scale: float
    rotations: Tensor | None
    head_norms: Norm | None = None
    window: int | None = None
    # For keys and values in an FP8 cache. A wider cache ignores them.
    cache_scales: tuple[float, float] = (1.0, 1.0)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output

    def add_to(self, residual: Tensor, batch: Batch, cache: KVCache) -> None:
        qkv = self.qkv(residual, self.norm, adapter_tiles=batch.adapter_tiles)
        queries = rope_append(qkv, cache, batch.cache_slots, self.rotations, batch.rotation_rows, self.head_norms)
        attended = paged_attention(queries, cache, batch.attention, self.scale, self.window)
        self.output.add_to(residual, attended.flatten(1), batch.adapter_tiles)
