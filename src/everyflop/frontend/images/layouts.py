"""How each family resizes and tiles an image, and spells it in the prompt. The sizes equal transformers'."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from everyflop.core.errors import InputError

# Text, or the length of a run of tokens that take the image's embeddings.
Piece = str | int
_QWEN_MAX_ASPECT = 200
_SMOLVLM_MAX_SIDE = 4096


class Tiled(NamedTuple):
    """`tiles` is uint8 [tiles, height, width, 3]."""

    tiles: np.ndarray
    pieces: list[Piece]


class Layout(Protocol):
    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled: ...


def _whole(image: Image.Image, width: int, height: int, resample: Image.Resampling) -> np.ndarray:
    return np.asarray(image if image.size == (width, height) else image.resize((width, height), resample))[None]


def _cut(image: Image.Image, side: int) -> np.ndarray:
    """Square tiles, row by row."""
    grid = np.asarray(image).reshape(image.height // side, side, image.width // side, side, 3)
    return grid.swapaxes(1, 2).reshape(-1, side, side, 3)


@dataclass(frozen=True)
class QwenLayout:
    """One token for each square of `unit` pixels."""

    unit: int
    min_pixels: int
    max_pixels: int

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        if max(image.size) > _QWEN_MAX_ASPECT * min(image.size):
            raise InputError(f"one side is over {_QWEN_MAX_ASPECT} times the other, which this model does not take")
        unit, area = self.unit, image.width * image.height
        columns, rows = (round(side / unit) for side in image.size)
        if columns * rows * unit**2 > self.max_pixels:
            columns, rows = (max(1, int(side / math.sqrt(area / self.max_pixels) / unit)) for side in image.size)
        elif columns * rows * unit**2 < self.min_pixels:
            columns, rows = (math.ceil(side * math.sqrt(self.min_pixels / area) / unit) for side in image.size)
        return Tiled(_whole(image, columns * unit, rows * unit, resample), [columns * rows])


@dataclass(frozen=True)
class Gemma3Layout:
    side: int
    tokens: int

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        pieces: list[Piece] = ["\n\n<start_of_image>", self.tokens, "<end_of_image>\n\n"]
        return Tiled(_whole(image, self.side, self.side, resample), pieces)


@dataclass(frozen=True)
class Gemma4Layout:
    """The largest grid of the image's shape with at most `max_tokens` squares of `unit` pixels."""

    unit: int
    max_tokens: int

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        scale = math.sqrt(self.max_tokens * self.unit**2 / (image.width * image.height))
        columns, rows = (int(scale * side / self.unit) for side in image.size)
        if not (columns and rows):
            long = min(max(image.size) // min(image.size), self.max_tokens)
            columns, rows = (long, 1) if columns else (1, long)
        pieces: list[Piece] = ["<|image>", columns * rows, "<image|>"]
        return Tiled(_whole(image, columns * self.unit, rows * self.unit, resample), pieces)


@dataclass(frozen=True)
class MistralLayout:
    unit: int
    max_side: int

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        shrink = max(1.0, max(image.size) / self.max_side)
        columns, rows = (max(1, math.ceil(int(side / shrink) / self.unit)) for side in image.size)
        row: list[Piece] = [columns, "[IMG_BREAK]"]
        pieces = [*row * (rows - 1), columns, "[IMG_END]"]
        return Tiled(_whole(image, columns * self.unit, rows * self.unit, resample), pieces)


@dataclass(frozen=True)
class InternLayout:
    """The grid of tiles nearest the image's shape, and then a thumbnail of the whole."""

    side: int
    tokens: int
    min_tiles: int
    max_tiles: int
    thumbnail: bool

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        columns, rows = self._grid(*image.size)
        tiles = _cut(image.resize((columns * self.side, rows * self.side), resample), self.side)
        if self.thumbnail and len(tiles) > 1:
            tiles = np.concatenate([tiles, _whole(image, self.side, self.side, resample)])
        return Tiled(tiles, ["<img>", self.tokens * len(tiles), "</img>"])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Of equally near grids, the largest that the image would half fill."""
        best, least = (1, 1), math.inf
        for count in range(self.min_tiles, self.max_tiles + 1):
            for columns in (number for number in range(1, count + 1) if count % number == 0):
                distance = abs(width / height - columns / (count // columns))
                if distance < least or (distance == least and 2 * width * height > count * self.side**2):
                    best, least = (columns, count // columns), distance
        return best


@dataclass(frozen=True)
class SmolLayout:
    """The image is scaled to `longest_side`, stretched to whole tiles, and followed by a thumbnail."""

    side: int
    tokens: int
    longest_side: int | None
    split: bool

    def __call__(self, image: Image.Image, resample: Image.Resampling) -> Tiled:
        side, around = self.side, "<fake_token_around_image>"
        if self.longest_side:
            size = _with_longest(image.size, self.longest_side, even=True)
            size = _with_longest(size, _SMOLVLM_MAX_SIDE) if max(size) > _SMOLVLM_MAX_SIDE else size
            image = image.resize(size, resample)
        overview: list[Piece] = [f"{around}<global-img>", self.tokens, around]
        if not self.split or max(image.size) <= side:
            return Tiled(_whole(image, side, side, resample), overview)
        stretched = _with_longest(image.size, math.ceil(max(image.size) / side) * side)
        columns, rows = (math.ceil(length / side) for length in stretched)
        image = image.resize((columns * side, rows * side), resample)
        pieces: list[Piece] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"{around}<row_{row}_col_{column}>", self.tokens]
            pieces.append("\n" if row < rows else "\n\n")
        return Tiled(np.concatenate([_cut(image, side), _whole(image, side, side, resample)]), pieces + overview)


def _with_longest(size: tuple[int, int], longest: int, even: bool = False) -> tuple[int, int]:
    aspect = size[0] / size[1]
    other = int(longest / aspect) if aspect >= 1 else int(longest * aspect)
    other = max(1, other + other % 2 * even)
    return (longest, other) if aspect >= 1 else (other, longest)
