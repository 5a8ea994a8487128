"""A prompt or an answer of gpt-oss, as the JSON of Harmony's messages."""

import re
from typing import Any

from everyflop.frontend.formats import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START

_HEADER_FIELDS = {"channel": re.escape(CHANNEL), "recipient": r"\bto=", "content_type": re.escape(CONSTRAIN)}
_ROLES = ("system", "developer", "user", "assistant")


def harmony_messages(text: str) -> list[dict[str, Any]]:
    """An answer's first message has no author: the prompt ends with it."""
    messages = []
    for written in text.split(START):
        header, has_body, body = written.partition(MESSAGE)
        if not has_body:
            continue
        author = re.split(r"[\s<]", header)[0] or "assistant"
        message = {"role": author, "name": None} if author in _ROLES else {"role": "tool", "name": author}
        for name, lead in _HEADER_FIELDS.items():
            message[name] = found[1] if (found := re.search(lead + r"([^\s<]+)", header)) else None
        body = body.removesuffix(END).removesuffix(CALL).removesuffix(RETURN)
        messages.append(message | {"content": [{"type": "text", "text": body}]})
    return messages
