"""Writes a model's folder: whole or not at all, with one shard in memory at a time."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from everyflop.core.errors import EveryflopError, InputError
from everyflop.support.files import write_json

SHARD_BYTES = 2 << 30

_COMPANION_FILES = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "chat_template.*", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
)


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new or empty folder.")
    if folder.resolve().is_mount():
        raise InputError(f"{folder} is a mount point, which cannot be replaced. Name a new folder inside it.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the name of `folder` only when the block ends without an error."""
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_companions(source: Path, folder: Path) -> None:
    for path in {path for pattern in _COMPANION_FILES for path in source.glob(pattern) if path.is_file()}:
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.total_bytes = 0
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Tensors that are added together share a shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and size + sum(tensor.nbytes for tensor in self._pending.values()) > SHARD_BYTES:
            self._flush()
        self._pending |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        self.total_bytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        files: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / str(index)).rename(self._folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self.total_bytes}, "weight_map": files}
            write_json(self._folder / "model.safetensors.index.json", index_file)

    def _flush(self) -> None:
        path = self._folder / str(len(self._shards))
        try:
            save_file(self._pending, path, {"format": "pt"})
        except SafetensorError as error:
            raise EveryflopError(f"Could not write the weights in {self._folder.parent}: {error}.") from error
        # safetensors leaves the file to its owner alone, and a server may run as someone else.
        path.chmod(self._folder.stat().st_mode & 0o666)
        self._shards.append(list(self._pending))
        self._pending = {}
