"""Loads one rank's share. Blocks are built as ever, from a spec with smaller sizes, and only the reading differs."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from everyflop.distributed.collectives import Links
from everyflop.layers.layer import Layer
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.loading.modules import PLAIN_LAYERS, LayerOptions
from everyflop.models.loading.quantized.matrix import Matrix
from everyflop.models.loading.sharded.reading import read_cut, select
from everyflop.models.quantized.formats import Format, Quantization
from everyflop.models.sharding.decoder import RankDecoder
from everyflop.models.sharding.share import Share


class RankLoader(Loader):
    """`before_layer` may raise, to stop a load that another rank has already failed."""

    def __init__(
        self,
        share: Share,
        links: Links,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None = None,
        before_layer: Callable[[], None] = lambda: None,
        options: LayerOptions = PLAIN_LAYERS,
    ) -> None:
        super().__init__(share.spec, checkpoint, dtype, max_length, quantization, options)
        self._share, self._links, self._before_layer = share, links, before_layer

    def decoder(self, with_layers: bool = True) -> RankDecoder:
        spec, place, vocabulary = self.spec, self._share.place, self._share.cut("lm_head")
        nothing = torch.empty(0, spec.hidden_size, dtype=self.dtype, device=self.checkpoint.device)
        embedding = self.embedding() if place.is_first_stage or (place.is_last_stage and spec.tied_head) else nothing
        layers = self.layers(self._share.layers) if with_layers else ()
        embeds, rows = nothing.new_zeros(spec.vocab_size), vocabulary.size if vocabulary else spec.vocab_size
        embeds[place.tensor_rank * rows : (place.tensor_rank + 1) * rows] = 1
        return RankDecoder(
            spec,
            embedding,
            layers,
            self.residual_norm("model.norm"),
            self.head(embedding) if place.is_last_stage else Linear(DenseWeight(nothing)),
            self.embedding_scale(),
            self.layer_inputs(),
            positions=self.positions() if place.is_first_stage else None,
            links=self._links,
            first_token=vocabulary.spans[0].start if vocabulary else 0,
            embeds=embeds,
        )

    def layer(self, index: int) -> Layer:
        self._before_layer()
        return replace(super().layer(index), reduce=self._links.tensor)

    def quantized_matrix(self, module: str, rows: int, columns: int, format_: Format) -> Matrix:
        if (cut := self._share.cut(module)) is None:
            return super().quantized_matrix(module, rows, columns, format_)
        return read_cut(self.checkpoint, module, rows if cut.columns else cut.size, columns, format_, cut)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        module, _, last = name.rpartition(".")
        cut = self._share.cut(module if last in ("weight", "bias") else name)
        if cut is None:
            return super().tensor(name, *shape, dtype=dtype)
        if cut.columns and last == "bias":
            # The ranks' results are summed, and the sum must hold it once.
            return super().tensor(name, *shape, dtype=dtype) * (self._share.place.tensor_rank == 0)
        axis = int(cut.columns)
        whole = (*shape[:axis], cut.whole, *shape[axis + 1 :])
        return self.checkpoint.tensor(name, whole, dtype or self.dtype, lambda view: select(view, cut, axis))
