"""CUDA graphs of a vision tower's layers. Up to a few thousand patches they end sooner than the host launches them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from everyflop.layers.encoder import Encoder, EncoderBatch
from everyflop.models.vision.tower import VisionTower

MAX_GRAPH_PATCHES = 6144
PATCH_BUCKETS = (*range(256, 2048, 256), *range(2048, MAX_GRAPH_PATCHES + 1, 512))


class EncoderGraphs:
    """Patches are padded to a bucket, with a sequence of their own. `replays` has the buckets that were captured."""

    def __init__(self, tower: VisionTower, like: Tensor, most_patches: int) -> None:
        spec, self._encoder = tower.spec, tower.encoder
        # How many tiles each bucket has.
        self._tiles = dict.fromkeys(PATCH_BUCKETS, 1)
        if spec.tile_side:
            length = (spec.tile_side // spec.patches.side) ** 2 + (spec.class_token is not None)
            self._tiles = {tiles * length: tiles for tiles in range(1, min(MAX_GRAPH_PATCHES // length, 8) + 1)}
        self._tiles = {size: tiles for size, tiles in self._tiles.items() if size <= most_patches}
        self._taps, largest = [layer for layer, _ in spec.deepstack], max(self._tiles, default=0)
        # The input and then the output, and each tapped layer's.
        self._planes = like.new_zeros(1 + len(self._taps), largest, spec.encoder.hidden_size)
        self._table = like.new_zeros(largest, spec.encoder.head_dim, dtype=torch.float32)
        self._batches = {
            size: EncoderBatch(
                torch.tensor([*range(0, size + 1, size // tiles), size], dtype=torch.int32, device=like.device),
                rotations=tower.rotations_in(self._table[:size]),
            )
            for size, tiles in self._tiles.items()
        }
        self.replays: dict[int, Callable[[], None]] = {}

    def parts(self, layers: int | None = None) -> dict[int, Callable[[], None]]:
        """What to capture for each bucket, largest first. To warm up, the first `layers` are enough."""
        encoder = replace(self._encoder, layers=self._encoder.layers[:layers])
        return {size: partial(self._run, encoder, size) for size in reversed(self._tiles)}

    def __call__(self, x: Tensor, batch: EncoderBatch) -> Tensor | None:
        """The encoder's output, then each tapped layer's, until the next call. None if no graph suits."""
        patches, tiles = len(x), len(batch.starts) - 1
        fitting = [size for size in self.replays if size >= patches and self._tiles[size] == tiles]
        if not fitting or batch.adapter_tiles is not None:
            return None
        size = min(fitting)
        self._batches[size].starts[:-1].copy_(batch.starts)
        self._planes[0, :patches].copy_(x)
        self._planes[0, patches:size].zero_()
        if batch.rotations:
            self._table[:patches].copy_(batch.rotations.table)
        self.replays[size]()
        return self._planes[:, :patches]

    def _run(self, encoder: Encoder, size: int) -> None:
        x = self._planes[0, :size]
        for index, result in enumerate(encoder.layer_by_layer(x, self._batches[size])):
            if index in self._taps:
                self._planes[1 + self._taps.index(index), :size].copy_(x)
            if index == len(encoder.layers) - 1 and result is not x:
                x.copy_(result)
