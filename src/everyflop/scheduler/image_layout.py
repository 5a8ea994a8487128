"""Where a request's images lie in its prompt, and the positions that they give its tokens."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everyflop.core.errors import RequestError
from everyflop.core.image_steps import ImageLimits
from everyflop.core.images import ImagePixels, PromptImage
from everyflop.core.request import Request

Column = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """`key` names its embeddings. The arrays have an entry for each of them."""

    key: Hashable
    pixels: ImagePixels
    positions: Column
    grid: Column
    ahead: Column

    def within(self, first: int, end: int) -> slice:
        """The embeddings whose tokens lie from `first` to `end`."""
        return slice(*self.positions.searchsorted((first, end)).tolist())


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """`shifts` is added to each position for the rotary table. Its last entry serves all that follow the images."""

    images: list[PlacedImage]
    shifts: Column

    @property
    def end(self) -> int:
        return len(self.shifts) - 1

    def overlapping(self, first: int, end: int) -> list[tuple[PlacedImage, slice]]:
        near = (image for image in self.images if image.positions[0] < end and image.positions[-1] >= first)
        return [(image, own) for image in near if (own := image.within(first, end)).stop > own.start]


def lay_out_images(request: Request, limits: ImageLimits, step_tokens: int) -> ImageLayout:
    """Refuses images that the tower cannot take, or that do not match their placeholders."""
    placed, end = [], 0
    steps = np.zeros(len(request.prompt_token_ids) + 1, np.int32)
    for number, image in enumerate(request.images or (), 1):
        pixels, room = image.pixels, range(end, len(request.prompt_token_ids))
        if pixels.is_embedded and pixels.height > limits.cache_tokens:
            raise RequestError(f"prompt_embeds needs --encoder-cache-tokens of {pixels.height:,} or more.", "prompt")
        if not pixels.is_embedded and (fault := _fault(image, limits, step_tokens, room)):
            raise RequestError(f"Image {number} {fault}", "prompt")
        positions = np.concatenate([np.arange(start, start + count, dtype=np.int32) for start, count in image.spans])
        end = positions.item(-1) + 1
        grid, ahead = np.zeros((len(positions), 2), np.int32), np.zeros_like(positions)
        if limits.grid_positions and not pixels.is_embedded:
            grid[:, 0], grid[:, 1] = np.divmod(np.arange(len(positions)), pixels.width // limits.token_side)
            # All of its tokens stand at the first one's position, and text resumes past the longer side.
            steps[positions[1:]] -= 1
            steps[end] += grid.max()
        if limits.bidirectional and not pixels.is_embedded:
            ahead = np.concatenate([np.arange(count, dtype=np.int32)[::-1] for _, count in image.spans])
        key = pixels.digest, request.adapter, request.cache_salt
        placed.append(PlacedImage(key, pixels, positions, grid, ahead))
    return ImageLayout(placed, steps[: end + 1].cumsum(dtype=np.int32))


def _fault(image: PromptImage, limits: ImageLimits, step_tokens: int, room: range) -> str | None:
    pixels, side, spans = image.pixels, limits.token_side, image.spans
    sides, size = (pixels.width, pixels.height), f"is {pixels.width:,} x {pixels.height:,} pixels after resizing"
    if min(pixels.tiles, *sides) < 1 or len(pixels.data) != pixels.tiles * pixels.height * pixels.width * 3:
        return "has no pixels, or not as many as its size says."
    if limits.tile_side and set(sides) != {limits.tile_side}:
        return f"{size}, and the vision tower takes squares of {limits.tile_side:,}."
    if not limits.tile_side and any(length % side or length > limits.longest_side for length in sides):
        return f"{size}, and the vision tower takes multiples of {side} up to {limits.longest_side:,}."
    tokens = pixels.tiles * (pixels.height // side) * (pixels.width // side)
    if tokens != (given := sum(count for _, count in spans)):
        return f"makes {tokens:,} tokens, and the prompt has {given:,} placeholders for it."
    ends = [room.start, *(start + count for start, count in spans)]
    if ends[-1] > room.stop or any(start < end or count < 1 for (start, count), end in zip(spans, ends, strict=False)):
        return "has placeholders that are out of order or outside the prompt."
    if limits.grid_positions and (pixels.tiles, len(spans)) != (1, 1):
        return "must be one tile, with its placeholders in one run."
    if tokens > limits.cache_tokens:
        return (
            f"makes {tokens:,} tokens, and the encoder cache holds {limits.cache_tokens:,}. "
            "Send a smaller image or raise --encoder-cache-tokens."
        )
    if limits.bidirectional and (longest := max(count for _, count in spans)) > step_tokens:
        return (
            f"has {longest:,} tokens that must be computed together, and a step holds {step_tokens:,}. "
            "Raise --max-num-batched-tokens."
        )
    return None
