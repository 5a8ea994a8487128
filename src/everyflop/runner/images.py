"""The vision tower and the encoder cache on the device, and what a step with images shows the decoder."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from everyflop.core.image_steps import EncoderWork, ImageLimits, ImageTokens
from everyflop.core.images import ImagePixels
from everyflop.hardware.transfer import upload
from everyflop.layers.attention import Attention
from everyflop.layers.batch import Batch, ImageInputs
from everyflop.lora.adapter import Adapter, place_factors
from everyflop.lora.indices import NO_ADAPTER
from everyflop.models.decoder import Decoder
from everyflop.models.vision.spec import VisionSpec
from everyflop.models.vision.tower import Shortcut, VisionTower
from everyflop.runner.encoder_graphs import EncoderGraphs
from everyflop.support.ranges import named_range

# Square images of these sides, in tokens, reach every choice of tiles that larger GEMMs have.
WARM_UP_SIDES = 8, 12, 16, 24, 32, 48


class ImageRunner:
    """Its device holds the decoder's layers from `first_layer` on. A later stage of a pipeline may need no `tower`."""

    def __init__(
        self, spec: VisionSpec, limits: ImageLimits, tower: VisionTower | None, like: Tensor, first_layer: int = 0
    ) -> None:
        self.spec, self.limits, self.tower, self._first_layer = spec, limits, tower, first_layer
        self.cache = like.new_empty(1 + len(spec.deepstack), limits.cache_tokens if tower else 0, like.shape[1])
        self.graphs: EncoderGraphs | None = None
        self._layers: Iterator[None] = iter(())
        # The indices whose adapters change the tower.
        self._adapted: set[int] = set()

    def encode(self, work: EncoderWork) -> None:
        if self.tower is None:
            return
        if work.pixels is not None and work.pixels.is_embedded:
            return _store(self.cache, work.rows, work.pixels)
        if work.pixels is not None:
            lora_index = work.lora_index if work.lora_index in self._adapted else NO_ADAPTER
            # A graph cannot pause between layers.
            is_whole = work.layers == self.limits.layers * -(-work.pixels.tiles // work.tiles_at_once)
            graphs = self.graphs if is_whole else None
            self._layers = self._passes(self.tower, work.pixels, work.rows, work.tiles_at_once, lora_index, graphs)
        with named_range("encode"):
            for _ in range(work.layers):
                next(self._layers)

    def place_adapter(self, adapter: Adapter, lora_index: int) -> None:
        self._adapted.discard(lora_index)
        if self.tower and any(map(self.spec.uses, adapter.factors)):
            place_factors(self.tower, {each.name: each for each in self.spec.linears}, adapter.factors, lora_index)
            self._adapted.add(lora_index)

    def show(self, decoder: Decoder, batches: list[Batch], images: ImageTokens) -> list[Batch]:
        """Each layer's batch, with the images in it."""
        spec, first, device = self.spec, batches[0], self.cache.device
        by_token = np.zeros((len(first.token_ids), 4), np.int32)
        by_token[images.tokens, 1:3], by_token[images.tokens, 3] = images.grid, images.ahead
        tokens, rows, offsets, ahead = upload(device, images.tokens, images.rows, by_token[:, :3], by_token[:, 3])
        embeddings, *additions = self.cache
        inputs = ImageInputs(
            tokens.long(), rows, None if self._first_layer else embeddings, additions[self._first_layer :]
        )
        token_ids, rotations, rotation_rows = first.token_ids, None, first.rotation_rows
        if spec.stand_in_token is not None:
            token_ids = token_ids.index_fill(0, inputs.tokens, spec.stand_in_token)
        tables = (layer.mixer.rotations for layer in decoder.layers if isinstance(layer.mixer, Attention))
        if spec.grid_pairs and (table := next(tables, None)) is not None:
            rotations = _grid_rotations(table, rotation_rows[:, None] + offsets, spec.grid_pairs)
            rotation_rows = torch.arange(len(rotations), dtype=torch.int32, device=device)

        shown: dict[tuple[int, bool], Batch] = {}
        keys = []
        for batch, layer in zip(batches, decoder.layers, strict=True):
            has_window = isinstance(layer.mixer, Attention) and layer.mixer.window is not None
            sees_ahead = spec.bidirectional == "all" or (spec.bidirectional == "windowed" and has_window)
            keys.append(key := (id(batch), sees_ahead))
            if key not in shown:
                shown[key] = replace(
                    batch,
                    token_ids=token_ids,
                    rotations=rotations,
                    rotation_rows=rotation_rows,
                    attention=replace(batch.attention, ahead=ahead, gathers={}) if sees_ahead else batch.attention,
                    images=inputs,
                )
        return [shown[key] for key in keys]

    def warm_up(self, adapters: bool, max_length: int) -> None:
        """Run the tower's first layers on blank images. Call it before any image is encoded."""
        if (tower := self.tower) is None:
            return
        spec, limits, encoder = self.spec, self.limits, tower.encoder
        short = replace(spec, deepstack=tuple((0, steps) for _, steps in spec.deepstack[:1]))
        tower = replace(tower, spec=short, encoder=replace(encoder, layers=encoder.layers[:2]))
        sizes = [(1, side * limits.token_side) for side in WARM_UP_SIDES]
        for tiles, side in [(tiles, limits.tile_side) for tiles in (1, 2, 3, 4)] if limits.tile_side else sizes:
            tokens = tiles * (side // limits.token_side) ** 2
            if (
                tokens <= min(limits.cache_tokens, max_length, spec.most_tokens or tokens)
                and side <= limits.longest_side
            ):
                pixels = ImagePixels(b"", tiles, side, side, (0, 0, 0), (1, 1, 1), bytes(tiles * side * side * 3))
                for lora_index in (NO_ADAPTER, 0)[: 1 + adapters]:
                    list(self._passes(tower, pixels, np.arange(tokens, dtype=np.int32), tiles, lora_index))

    def plan_graphs(self, max_length: int) -> EncoderGraphs | None:
        """For the caller to capture."""
        if self.tower:
            tokens = min(self.limits.cache_tokens, max_length, self.spec.most_tokens or max_length)
            self.graphs = EncoderGraphs(self.tower, self.cache, tokens * self.limits.patches_per_token)
        return self.graphs

    def _passes(
        self,
        tower: VisionTower,
        pixels: ImagePixels,
        rows: np.ndarray,
        at_once: int,
        lora_index: int,
        shortcut: Shortcut | None = None,
    ) -> Iterator[None]:
        by_tile = upload(self.cache.device, rows)[0].long().view(pixels.tiles, -1)
        for first in range(0, pixels.tiles, at_once):
            tiles = slice(first, first + at_once)
            yield from tower.encode(pixels, tiles, lora_index, self.cache, by_tile[tiles].flatten(), shortcut)


class EmbeddingRunner:
    """In the place of an `ImageRunner`, for a model without a tower whose prompts may give embeddings."""

    spec = None

    def __init__(self, limits: ImageLimits, like: Tensor, first_layer: int) -> None:
        self.limits = limits
        self.cache = None if first_layer else like.new_empty(1, limits.cache_tokens, like.shape[1])

    def encode(self, work: EncoderWork) -> None:
        if self.cache is not None and work.pixels is not None:
            _store(self.cache, work.rows, work.pixels)

    def show(self, decoder: Decoder, batches: list[Batch], images: ImageTokens) -> list[Batch]:
        if self.cache is None:
            return batches
        tokens, rows = upload(self.cache.device, images.tokens, images.rows)
        inputs = ImageInputs(tokens.long(), rows, self.cache[0], [])
        return [replace(batch, images=inputs) for batch in batches]

    def place_adapter(self, adapter: Adapter, lora_index: int) -> None:
        pass

    def warm_up(self, adapters: bool, max_length: int) -> None:
        pass

    def plan_graphs(self, max_length: int) -> None:
        pass


def _store(cache: Tensor, rows: np.ndarray, embeddings: ImagePixels) -> None:
    """Unlike an image, they add nothing after later layers."""
    places = upload(cache.device, rows)[0].long()
    cache[0].index_copy_(0, places, torch.tensor(embeddings.array()).to(cache))
    cache[1:].index_fill_(1, places, 0)


def _grid_rotations(table: Tensor, positions: Tensor, grid_pairs: tuple[int, int]) -> Tensor:
    """M-RoPE: a table with a row a token. Its pairs take turns among `positions`: in the text, row and column."""
    by_axis, pairs = table[positions.T].view(3, len(positions), 2, -1), table.shape[1] // 2
    for axis, count in enumerate(grid_pairs, 1):
        own = slice(axis, min(3 * count, pairs), 3)
        by_axis[0, :, :, own] = by_axis[axis, :, :, own]
    return by_axis[0].flatten(1).contiguous()
