"""The one vision tower that every family runs on: pixels to patches, the encoder, and the projector.

Patches are ordered token by token, not row by row. Attention cannot tell, and merging them then moves nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from everyflop.core.images import ImagePixels
from everyflop.hardware.transfer import upload
from everyflop.kernels.attention.rotate_heads import Rotations
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.kernels.gemm.lora import ADAPTER_TILE_FIELDS, adapter_tile_capacity, fill_adapter_tiles
from everyflop.layers.encoder import Encoder, EncoderBatch
from everyflop.layers.linear import Linear
from everyflop.layers.projector import AdapterTiles, ProjectorStep
from everyflop.models.vision.spec import AxialRope, VisionSpec

Projector = tuple[ProjectorStep, ...]
# Runs all the encoder's layers at once, if it can. It gives their output, and then that of each of deepstack's.
Shortcut = Callable[[Tensor, EncoderBatch], Tensor | None]


@dataclass(frozen=True)
class VisionTower:
    """`positions` is [side, side, hidden], or [2, side, hidden] by axis. `class_token` includes its position."""

    spec: VisionSpec
    patch_embedding: Linear
    positions: Tensor | None
    class_token: Tensor | None
    input_norm: LayerNorm | None
    encoder: Encoder
    projector: Projector
    deepstack: tuple[Projector, ...]

    def encode(
        self,
        pixels: ImagePixels,
        tiles: slice,
        lora_index: int,
        out: Tensor,
        rows: Tensor,
        shortcut: Shortcut | None = None,
    ) -> Iterator[None]:
        """Pauses after each layer. The embeddings go to `rows` of `out[0]`, and deepstack's to the planes after it."""
        spec, adapter_tiles = self.spec, cache(partial(_adapter_tiles, out.device, lora_index))
        grid = pixels.height // spec.patches.side, pixels.width // spec.patches.side
        x = self._embed(self._patches(pixels, tiles, grid, out), grid, adapter_tiles)
        (count, length, _), x = x.shape, x.flatten(0, 1)
        starts = torch.arange(0, (count + 1) * length, length, dtype=torch.int32, device=x.device)
        rotations = self._rotations(spec.rope, grid, count, x.device) if spec.rope else None
        planes = {layer: plane for plane, (layer, _) in enumerate(spec.deepstack, 1)}

        def project(hidden: Tensor, projector: Projector, plane: int) -> None:
            if self.class_token is not None:
                hidden = hidden.view(count, length, -1)[:, 1:].flatten(0, 1).contiguous()
            for step in projector:
                hidden = step(hidden, adapter_tiles)
            out[plane].index_copy_(0, rows, hidden)

        batch = EncoderBatch(starts, adapter_tiles(len(x)), rotations)
        if shortcut and (results := shortcut(x, batch)) is not None:
            for place, projector in enumerate((self.projector, *self.deepstack)):
                project(results[place], projector, place)
            yield from (None for _ in self.encoder.layers)
            return
        for index, result in enumerate(self.encoder.layer_by_layer(x, batch)):
            if plane := planes.get(index):
                project(x, self.deepstack[plane - 1], plane)
            if index == len(self.encoder.layers) - 1:
                project(result, self.projector, 0)
            yield

    def rotations_in(self, table: Tensor) -> Rotations | None:
        return Rotations(table, 2 if self.spec.rope.column_first else 1) if self.spec.rope else None

    def _patches(self, pixels: ImagePixels, tiles: slice, grid: tuple[int, int], like: Tensor) -> Tensor:
        """A row a patch, normalised. Pixels past the last whole patch are left out, as a convolution leaves them."""
        patches, merge, side = self.spec.patches, self.spec.merge, self.spec.patches.side
        array = pixels.array()[tiles, : grid[0] * side, : grid[1] * side]
        staging = torch.empty(array.shape, dtype=torch.uint8, pin_memory=like.is_cuda)
        staging.numpy()[:] = array
        gain, offset = 1 / (255 * np.array(pixels.std)), -np.divide(pixels.mean, pixels.std)
        gain, offset = (2 * gain, 2 * offset - 1) if patches.flat else (gain, offset)
        offsets, gains = upload(like.device, offset.astype(np.float32), gain.astype(np.float32))
        values = torch.addcmul(offsets, staging.to(like.device, non_blocking=True).float(), gains).to(like.dtype)
        squares = values.view(-1, merge, side, grid[1] // merge, merge, side, 3).permute(0, 3, 1, 4, 2, 5, 6)
        if not patches.flat:
            squares = squares.movedim(6, 4).unsqueeze(5).expand(*(-1,) * 5, patches.frames or 1, -1, -1)
        return squares.reshape(len(array) * grid[0] * grid[1], -1).contiguous()

    def _embed(self, patches: Tensor, grid: tuple[int, int], adapter_tiles: AdapterTiles) -> Tensor:
        """[tiles, patches, hidden]."""
        x = self.patch_embedding(patches, adapter_tiles=adapter_tiles(len(patches)))
        x = (layer_norm(x, self.input_norm) if self.input_norm else x).unflatten(0, (-1, grid[0] * grid[1]))
        if (table := self.positions) is not None:
            if self.spec.positions and self.spec.positions.by_axis:
                table = table[0, None, : grid[1]] + table[1, : grid[0], None]
            elif table.shape[:2] != grid:
                planes = table.float()[None].permute(0, 3, 1, 2)
                planes = torch.nn.functional.interpolate(planes, grid, mode="bilinear", align_corners=True)
                table = planes[0].permute(1, 2, 0).to(x.dtype)
            x += self._by_token(table)
        return x if self.class_token is None else torch.cat([self.class_token.expand(len(x), 1, -1), x], 1)

    def _rotations(self, rope: AxialRope, grid: tuple[int, int], tiles: int, device: torch.device) -> Rotations | None:
        size = self.spec.encoder.head_dim
        rates = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)
        by_row = torch.arange(grid[0], device=device)[:, None, None] * rates[::2]
        by_column = torch.arange(grid[1], device=device)[:, None] * rates[int(rope.alternating) :: 2]
        axes = torch.broadcast_tensors(by_row, by_column)
        angles = self._by_token(torch.cat(axes[::-1] if rope.column_first else axes, 2)).repeat(tiles, 1)
        return self.rotations_in(torch.cat([angles.cos(), angles.sin()], 1))

    def _by_token(self, table: Tensor) -> Tensor:
        """[rows, columns, width] to [patches, width]."""
        merge = self.spec.merge
        return table.unflatten(0, (-1, merge)).unflatten(2, (-1, merge)).transpose(1, 2).flatten(0, 3)


def _adapter_tiles(device: torch.device, lora_index: int, rows: int) -> Tensor | None:
    if lora_index < 0:
        return None
    tiles = np.full((adapter_tile_capacity(rows, 1), ADAPTER_TILE_FIELDS), -1, np.int32)
    fill_adapter_tiles(np.full(rows, lora_index), tiles)
    # A plain launch, since the adapters' kernels read their tiles early.
    return upload(device, tiles)[0].clone()
