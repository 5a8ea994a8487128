"""Reads the headers of a GGUF model on the Hub, without its weights. No torch."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import GgufFile, open_gguf

FIRST_BYTES = 1 << 20


def remote_headers(repository: str, names: list[str]) -> GgufFile:
    """Each file is stood in for by a sparse one of its size, which has only its header and its rotary factors."""
    folder = tempfile.TemporaryDirectory(prefix="everyflop-")
    paths = [Path(folder.name, PurePosixPath(name).name) for name in names]
    for name, path in zip(names, paths, strict=True):
        _fetch_header(repository, name, path)
    return replace(open_gguf(paths[0]), holder=folder)


def _fetch_header(repository: str, name: str, path: Path) -> None:
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    from everyflop.models.gguf.header import MAX_HEADER_BYTES, read_header

    url = hf_hub_url(repository, name)
    size = get_hf_file_metadata(url).size or 0

    def fetch(start: int, end: int) -> None:
        answer = get_session().get(url, headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"})
        hf_raise_for_status(answer)
        with path.open("r+b") as file:
            file.seek(start if answer.status_code == 206 else 0)
            file.write(answer.content)

    with path.open("wb") as file:
        file.truncate(size)
    held, most = 0, min(size, MAX_HEADER_BYTES)
    while held < most:
        start, held = held, min(4 * held or FIRST_BYTES, most)
        fetch(start, held)
        # Until all of it is here, a header runs on into zeros, and is either refused or ends too late.
        with suppress(ModelError):
            if read_header(path).end <= held:
                break
    for tensor, stored in read_header(path).tensors.items():
        if tensor.startswith("rope_") and 0 < stored.nbytes <= FIRST_BYTES:
            fetch(stored.offset, stored.offset + stored.nbytes)
