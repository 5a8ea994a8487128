"""vLLM's `features`: images as /render has prepared them, which a client hands back with token ids of its own."""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from everyflop.core.errors import RequestError
from everyflop.core.images import ImagePixels, PromptImage

_Count = Annotated[int, Meta(ge=0, lt=1 << 30)]
_Mean = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Deviation = Annotated[float, Meta(ge=1e-6, le=1e6)]


class Placeholder(Struct):
    offset: _Count
    length: _Count


class Features(Struct):
    """`kwargs_data` is this server's own. The hashes are not read, since a cache cannot trust them."""

    mm_placeholders: dict[Literal["image"], list[Placeholder]]
    kwargs_data: dict[Literal["image"], list[str]]


class _Prepared(Struct):
    """`spans` count from the image's first token."""

    version: Literal[1]
    shape: tuple[_Count, _Count, _Count]
    mean: tuple[_Mean, _Mean, _Mean]
    std: tuple[_Deviation, _Deviation, _Deviation]
    spans: Annotated[list[tuple[_Count, _Count]], Meta(min_length=1)]
    data: bytes


def write_features(images: list[PromptImage]) -> dict[str, Any]:
    places = [Placeholder(image.spans[0][0], sum(image.spans[-1]) - image.spans[0][0]) for image in images]
    return {
        "mm_hashes": {"image": [image.pixels.digest.hex() for image in images]},
        "mm_placeholders": {"image": places},
        "kwargs_data": {"image": list(map(_encoded, images))},
    }


def read_features(features: Features, most_images: int) -> list[PromptImage]:
    """The engine checks each against its tower and the prompt."""
    places, encoded = features.mm_placeholders.get("image", []), features.kwargs_data.get("image", [])
    if len(places) != len(encoded) or len(places) > most_images:
        counts = f"{len(encoded):,} images and {len(places):,} placeholders"
        raise RequestError(f"features has {counts}, and the server takes {most_images:,} images.", "features")
    return list(map(_decoded, encoded, places))


def _encoded(image: PromptImage) -> str:
    pixels, spans = image.pixels, [(start - image.spans[0][0], length) for start, length in image.spans]
    prepared = _Prepared(1, (pixels.tiles, pixels.height, pixels.width), pixels.mean, pixels.std, spans, pixels.data)
    return base64.b64encode(msgspec.msgpack.encode(prepared)).decode()


def _decoded(encoded: str, place: Placeholder) -> PromptImage:
    try:
        prepared = msgspec.msgpack.decode(base64.b64decode(encoded, validate=True), type=_Prepared)
        tiles = np.frombuffer(prepared.data, np.uint8).reshape(*prepared.shape, 3)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RequestError("features must be as this server's /render route gave them.", "features") from error
    if (length := sum(prepared.spans[-1])) != place.length:
        raise RequestError(f"An image takes {length:,} tokens, and its placeholder has {place.length:,}.", "features")
    spans = [(place.offset + start, count) for start, count in prepared.spans]
    return PromptImage(ImagePixels.of(tiles, prepared.mean, prepared.std), spans)
