"""vLLM's `prompt_embeds`: what torch.save wrote of a tensor, in base64."""

import base64
import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyflop.core.errors import RequestError
from everyflop.core.request import EngineInfo
from everyflop.frontend.embedded_prompts import FIELD, as_rows, mark

_REASONING_FIELDS = ("reasoning", "reasoning_content")


def read_embeddings(text: Any, info: EngineInfo) -> np.ndarray:
    if not info.embedding_width:
        raise RequestError(f"{FIELD} needs --enable-prompt-embeds.", FIELD)
    import torch

    try:
        file = io.BytesIO(data := base64.b64decode(text, validate=True))
        # torch.save compresses nothing, and a tensor with strides of 0 is larger than its file.
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > len(data):
            raise ValueError("it is compressed")
        tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if tensor.layout != torch.strided or not tensor.is_floating_point() or tensor.numel() > len(data):
            raise ValueError("it is not a dense tensor of floats")
    except Exception as error:  # Unpickling can raise anything.
        raise RequestError(f"{FIELD} must be a tensor from torch.save, in base64: {error!s:.100}", FIELD) from error
    return as_rows(tensor, info)


def take_embeddings(messages: list[dict[str, Any]], info: EngineInfo) -> list[np.ndarray]:
    """Put a mark in place of each part of type prompt_embeds, and return those parts' embeddings."""
    found: list[np.ndarray] = []

    def marked(part: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") == FIELD):
            return part
        found.append(read_embeddings(part.get("data"), info))
        return mark(len(found) - 1)

    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = list(map(marked, message["content"]))
        message |= {name: marked(message[name]) for name in _REASONING_FIELDS if name in message}
    return found
