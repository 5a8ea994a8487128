"""Reads, decodes and resizes a request's images, within limits, and remembers the results. Safe on any thread."""

import hashlib
import os
import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from everyflop.core.errors import InputError, RequestError
from everyflop.core.images import ImagePixels
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.images.decoding import MAX_PIXELS, open_image, upright_rgb
from everyflop.frontend.images.files import read_file, read_url
from everyflop.frontend.images.layouts import Piece
from everyflop.frontend.images.parts import ImageSource
from everyflop.frontend.images.processors import Processor

FETCH_TIMEOUT_S = 10.0
MAX_PROMPT_FETCH_S = 60.0
MAX_PROMPT_PIXELS = 16 * MAX_PIXELS
# Pillow works without the GIL. The largest image takes about 1 GB meanwhile.
_DECODERS = threading.BoundedSemaphore(min(4, os.cpu_count() or 1))


class ReadImage(NamedTuple):
    pixels: ImagePixels
    pieces: list[Piece]

    @property
    def tokens(self) -> int:
        return sum(piece for piece in self.pieces if isinstance(piece, int))


class ImageCache:
    """By a file's content. An agent sends all its earlier screenshots again with each turn."""

    def __init__(self, capacity_bytes: float) -> None:
        self._room = capacity_bytes
        self._entries: OrderedDict[Any, ReadImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any) -> ReadImage | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Any, image: ReadImage) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = image
                self._room -= len(image.pixels.data)
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1].pixels.data)


class ImageReader:
    """For one prompt, whose images share its allowances of time and pixels."""

    def __init__(self, processor: Processor, config: FrontendConfig, cache: ImageCache) -> None:
        self.processor, self._config, self._cache = processor, config, cache
        self._seconds_left, self._pixels_left = MAX_PROMPT_FETCH_S, MAX_PROMPT_PIXELS

    def read(self, source: ImageSource) -> ReadImage:
        try:
            given = self._content(source.value)
            if not isinstance(given, bytes):
                return self._process(given)
            key = hashlib.sha256(given).digest(), self.processor
            if (image := self._cache.get(key)) is None:
                self._cache.put(key, image := self._process(given))
            return image
        except InputError as error:
            raise RequestError(f"The image {source.field} cannot be used: {error}.", source.field) from error

    def _content(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return read_file(Path(value))
        if not isinstance(value, str):
            return value
        if self._seconds_left <= 0:
            raise InputError(f"the prompt's images have taken the limit of {MAX_PROMPT_FETCH_S:g} s to fetch")
        started = time.monotonic()
        data = read_url(value, self._config, min(FETCH_TIMEOUT_S, self._seconds_left))
        self._seconds_left -= time.monotonic() - started
        return data

    def _process(self, given: Any) -> ReadImage:
        with _DECODERS:
            image = open_image(given)
            self._pixels_left -= image.width * image.height
            if self._pixels_left < 0:
                raise InputError(f"the prompt's images pass the limit of {MAX_PROMPT_PIXELS:,} pixels in all")
            tiles, pieces = self.processor.layout(upright_rgb(image), self.processor.resample)
            return ReadImage(ImagePixels.of(tiles, *self.processor.colours), pieces)
