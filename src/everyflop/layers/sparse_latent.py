"""DeepSeek V3.2's latent attention, in which an indexer chooses the keys that each token attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everyflop.kernels.attention.indexer import select_keys
from everyflop.kernels.attention.kv_cache import KVCache
from everyflop.kernels.attention.paged_batch import paged_batch
from everyflop.kernels.attention.rope import HeadLayout, rope_append
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.layers.batch import Batch
from everyflop.layers.latent import Latent
from everyflop.layers.linear import Linear

_INDEX_HEADS = HeadLayout(kv_parts=1, stores_values=False)


@dataclass(frozen=True, kw_only=True)
class SparseLatent(Latent):
    """The cache's `values` are the index keys. The scores' two positive factors are left out, as only order counts."""

    index_queries: Linear
    index_key: Linear
    index_weights: Linear
    index_norm: LayerNorm
    kept: int

    def _attend(self, x: Tensor, compressed: Tensor, folded: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        tiles, entry_size = batch.adapter_tiles, cache.keys.shape[3]
        queries = self.index_queries(compressed[:, :-entry_size].contiguous(), self.query_norm, adapter_tiles=tiles)
        key = layer_norm(self.index_key(x, self.norm, adapter_tiles=tiles), self.index_norm)
        joined, index_cache = torch.cat([queries, key], 1), KVCache(cache.values, cache.values)
        queries = rope_append(
            joined, index_cache, batch.kv_slots, self.rotations, batch.rotation_rows, None, _INDEX_HEADS
        )
        weights = self.index_weights(x, self.norm, torch.float32, tiles)
        chosen = select_keys(queries, weights, cache.values, batch.attention, self.kept)
        # Each token is now a sequence of its own, in pages of one entry.
        entries = self._with_values(cache._replace(keys=cache.keys.view(-1, 1, 1, entry_size)))
        return paged_batch(folded[:, None], entries, *chosen, self.scale, None, None, batch.attention.repeatable)[:, 0]
