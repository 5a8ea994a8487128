"""Finds the images among a message's parts, in each protocol's spelling. Nothing is read or decoded yet."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from everyflop.core.errors import RequestError
from everyflop.frontend.templates.image_marks import MARK, mark
from everyflop.frontend.templates.messages import content_text

_IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil", "computer_screenshot")
_IMAGE_KEYS = ("image_url", "image_pil", "image")
_SPACED_MARK = re.compile(rf"\n?({MARK.pattern})\n?")


@dataclass(frozen=True, slots=True, eq=False)
class ImageSource:
    """`value` is a URL or, from a caller in this process, a path, a file's bytes, an array or a Pillow image."""

    value: Any
    field: str


@dataclass(frozen=True, slots=True)
class ImagePrompt:
    """A prompt's text, in which each mark stands for one of `sources`. Or token ids, with a placeholder for each."""

    text: str | list[int]
    sources: Sequence[ImageSource]


Content = str | list[str | ImageSource]


def image_source(part: Any, field: str) -> ImageSource | None:
    """None if `part` is no image."""
    if isinstance(part, ImageSource):
        return part
    if not isinstance(part, Mapping):
        return None
    value = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if part.get("type") not in _IMAGE_TYPES and (value is None or "type" in part):
        return None
    if value is None:
        value = part.get("source") or part.get("url") or (part.get("path") and f"file://{part['path']}")
    if isinstance(value, Mapping):
        value = f"data:;base64,{value.get('data')}" if value.get("type") == "base64" else value.get("url")
    return ImageSource(value, field)


def content_with_images(content: Any, field: str) -> Content:
    """Its text alone, if it holds no image."""
    sources: list[ImageSource] = []
    pieces = MARK.split(_marked(content, field, sources))
    if not sources:
        return pieces[0]
    parts = (part for pair in zip(pieces[::3], [*sources, ""], strict=True) for part in pair)
    return [part for part in parts if part]  # type: ignore[misc]


def take_images(messages: Any) -> tuple[Any, list[ImageSource]]:
    """The messages with a mark for each image, and those images. What is malformed is left for the template's check."""
    sources: list[ImageSource] = []

    def marked(message: Any, index: int) -> Any:
        if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list):
            return message
        if message.get("role") == "assistant" or not any(image_source(part, "") for part in content):
            return message
        return {**message, "content": _marked(content, f"messages[{index}].content", sources)}

    if not isinstance(messages, list | tuple):
        return messages, sources
    return [marked(message, index) for index, message in enumerate(messages)], sources


def given_images(multi_modal_data: Any) -> list[ImageSource]:
    """Those of vLLM's `multi_modal_data`."""
    if not isinstance(multi_modal_data, Mapping) or multi_modal_data.keys() - {"image"}:
        raise RequestError('multi_modal_data must be {"image": an image or a list of them}.', "multi_modal_data")
    given = multi_modal_data.get("image", [])
    listed = given if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4 else [given]
    return [ImageSource(image, f"multi_modal_data.image[{index}]") for index, image in enumerate(listed)]


def _marked(content: Any, field: str, sources: list[ImageSource]) -> str:
    """As in the models' templates, nothing stands between an image and the text beside it."""
    if not isinstance(content, list):
        return content_text(content, field)
    parts = []
    for index, part in enumerate(content):
        source = image_source(part, f"{field}[{index}]")
        parts.append(mark(len(sources)) if source else part)
        sources += [source] if source else []
    text = content_text(parts, field)
    return _SPACED_MARK.sub(r"\1", text) if sources else text
