"""An image as the engine takes it: resized pixels, and where in the prompt their embeddings go."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Colour = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class ImagePixels:
    """One image, resized and cut into `tiles` of equal size, each of which the vision tower sees alone.

    `data` is uint8 RGB, [tiles, height, width, 3]. The device computes (data / 255 - mean) / std and cuts the patches.
    `digest` covers all of that, so equal digests give equal embeddings.
    With no tiles, `data` is the embeddings themselves, which the caller gave: float32, [height, width].
    """

    digest: bytes
    tiles: int
    height: int
    width: int
    mean: Colour
    std: Colour
    data: bytes

    @classmethod
    def of(cls, tiles: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> "ImagePixels":
        count, height, width, _ = tiles.shape
        data = tiles.astype(np.uint8, casting="no", copy=False).tobytes()
        means, stds = ((float(red), float(green), float(blue)) for red, green, blue in (mean, std))
        digest = hashlib.sha256(repr((count, height, width, means, stds)).encode())
        digest.update(data)
        return cls(digest.digest(), count, height, width, means, stds, data)

    @classmethod
    def of_embeddings(cls, rows: np.ndarray) -> "ImagePixels":
        data, (count, width) = rows.astype(np.float32, copy=False).tobytes(), rows.shape
        return cls(hashlib.sha256(b"embeddings" + data).digest(), 0, count, width, (0, 0, 0), (1, 1, 1), data)

    @property
    def is_embedded(self) -> bool:
        return self.tiles == 0

    def array(self) -> np.ndarray:
        if self.is_embedded:
            return np.frombuffer(self.data, np.float32).reshape(self.height, self.width)
        return np.frombuffer(self.data, np.uint8).reshape(self.tiles, self.height, self.width, 3)


@dataclass(frozen=True, slots=True)
class PromptImage:
    """`spans` are the (start, length) runs of placeholder tokens that take the image's embeddings, in order.

    Tokens between two runs, such as the marks of a row's end, are ordinary text.
    """

    pixels: ImagePixels
    spans: list[tuple[int, int]]


def images_in_page(images: Sequence[PromptImage], first: int, size: int) -> list[tuple[str, int]]:
    """For each image among `size` tokens from `first` on: its digest, and where it starts, counted from `first`."""
    return [
        (image.pixels.digest.hex(), image.spans[0][0] - first)
        for image in images
        if image.spans[0][0] < first + size and sum(image.spans[-1]) > first
    ]


def images_begun(images: Sequence[PromptImage], first: int, size: int) -> bytes:
    """What a page's key must cover besides its tokens. Keys are chained, so later pages need not repeat it."""
    begun = (image for image in images if first <= image.spans[0][0] < first + size)
    return b"".join(image.pixels.digest + np.array([*image.spans, (-1, -1)], np.int32).tobytes() for image in begun)
