"""Carries images through a conversation's reshaping and its template as words that no client can know."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from everyflop.core.errors import RequestError
from everyflop.frontend.templates.messages import Message

_WORD = f"image{secrets.token_hex(12)}"
_SLOT = f"{_WORD}slot"
# After the image's number, "x" says that the mark passed as text, and "y" that it stands for the placeholder itself.
MARK = re.compile(rf"{_WORD}([0-9]+)([xy])")

Render = Callable[[str, list[Message], dict[str, str]], str]


def mark(index: int, as_placeholder: bool = False) -> str:
    return f"{_WORD}{index}{'y' if as_placeholder else 'x'}"


def has_marks(message: Message) -> bool:
    return message["role"] == "user" and _WORD in message["content"]


def render_with_images(render: Render, source: str, messages: list[Message], placeholder: str) -> str:
    """A user's images are given to the template as parts, so that it frames them as the model was trained.

    In other roles, which templates drop or refuse them in, and with a template that knows no parts, they stay text.
    """
    order: list[int] = []

    def in_parts(message: Message) -> Message:
        pieces, parts = MARK.split(message["content"]), []
        for start in range(0, len(pieces), 3):
            parts += [{"type": "text", "text": pieces[start]}] if pieces[start] else []
            for index in pieces[start + 1 : start + 2]:
                parts.append({"type": "image"})
                order.append(int(index))
        return message | {"content": parts}

    shown = [in_parts(message) if has_marks(message) else message for message in messages]
    with suppress(RequestError):
        # The template writes a slot for its placeholder, which a user's text may spell too.
        first, *rest = render(source.replace(placeholder, _SLOT), shown, {"image_token": _SLOT}).split(_SLOT)
        if len(rest) == len(order):
            return first + "".join(mark(index, True) + text for index, text in zip(order, rest, strict=True))
    return render(source, messages, {})
