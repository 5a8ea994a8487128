"""DeepSeek's latent attention. All heads expand their keys and values from one cached vector a token.

Nothing is expanded here. The keys' matrix is applied to the queries and the values' matrix to the results, so every
head attends over the cached vectors themselves.
"""

from dataclasses import dataclass

from torch import Tensor

from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.latent import Turns, latent_append
from everyflop.kernels.attention.paged import paged_attention
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.gemm.head_gemm import add_head_adapters, head_gemm
from everyflop.layers.batch import Batch
from everyflop.layers.linear import Linear


@dataclass(frozen=True)
class Latent:
    """`compress` gives the queries, themselves compressed if there is an `expand_queries`, then the cache's entry."""

    norm: Norm
    compress: Linear
    query_norm: Norm | None
    expand_queries: Linear | None
    latent_norm: Norm
    # Never called: it is where adapters attach. Its matrix is `head_matrices`, [heads, plain_dim + value_dim, rank].
    expand_latent: Linear
    head_matrices: Tensor
    plain_dim: int
    output: Linear
    scale: float
    rotations: Tensor
    interleaved: bool
    # For an FP8 cache. Keys and values are one tensor, so only the first counts.
    cache_scales: tuple[float, float] = (1.0, 1.0)

    def write(self, x: Tensor, out: Tensor, accumulate: bool, batch: Batch, cache: KVCache) -> None:
        heads, expanded_dim, rank = self.head_matrices.shape
        compressed = self.compress(x, self.norm, adapter_tiles=batch.adapter_tiles)
        plain, folded = self._store(compressed, batch, cache)
        self._multiply(folded[..., :rank], plain, batch, for_keys=True)
        attended = self._attend(x, compressed, folded, batch, cache)
        values = x.new_empty(len(x), heads, expanded_dim - self.plain_dim)
        self._multiply(values, attended, batch, for_keys=False)
        self.output.write(values.flatten(1), out, accumulate, batch.adapter_tiles)

    def append(self, x: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Store the tokens' entries. Returns the queries' plain part, and the folded queries with their rotary part."""
        return self._store(self.compress(x, self.norm, adapter_tiles=batch.adapter_tiles), batch, cache)

    def _attend(self, x: Tensor, compressed: Tensor, folded: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        return paged_attention(folded, self._with_values(cache), batch.attention, self.scale)

    def _store(self, compressed: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        (heads, _, rank), entry_size = self.head_matrices.shape, cache.keys.shape[3]
        queries, entries = compressed[:, :-entry_size], compressed[:, -entry_size:]
        if self.expand_queries is not None:
            queries = self.expand_queries(queries.contiguous(), self.query_norm, adapter_tiles=batch.adapter_tiles)
        queries = queries.unflatten(1, (heads, -1))
        plain, rotary = queries[..., : self.plain_dim], queries[..., self.plain_dim :]
        folded = compressed.new_empty(len(compressed), heads, entry_size)
        turns = Turns(self.rotations, batch.rotation_rows, self.interleaved)
        latent_append(
            entries, rotary, folded[..., rank:], self.latent_norm, turns, self._with_values(cache), batch.kv_slots
        )
        return plain, folded

    def _with_values(self, cache: KVCache) -> KVCache:
        return KVCache(cache.keys, cache.keys[..., : self.head_matrices.shape[2]], cache.key_scale, cache.key_scale)

    def _multiply(self, out: Tensor, x: Tensor, batch: Batch, for_keys: bool) -> None:
        """Queries go through the keys' rows backwards, and results through the values' rows forwards."""
        rows = slice(self.plain_dim) if for_keys else slice(self.plain_dim, None)
        matrices, bank = self.head_matrices[:, rows], self.expand_latent.adapters
        head_gemm(out, x, matrices if for_keys else matrices.mT)
        if bank is not None and batch.adapter_tiles is not None:
            up = bank.up.unflatten(1, (len(matrices), -1))[:, :, rows]
            down = bank.down.expand(-1, len(matrices), -1, -1)
            first, second = (up, down) if for_keys else (down.mT, up.mT)
            add_head_adapters(out, x, first, second, batch.adapter_tiles)
