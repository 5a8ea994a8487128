"""Writes a model's folder: whole or not at all, with one shard in memory at a time."""

import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from everyflop.core.errors import EveryflopError, InputError
from everyflop.support.files import write_json

SHARD_BYTES = 2 << 30

COMPANION_FILES = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tekken.json", "chat_template.*", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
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
    _remove_abandoned(folder)
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        with _locked(partial):
            yield partial
            for path in partial.rglob("*"):
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether this process holds the folder. The system lets go of it however the process ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except OSError:
            is_held = False
        yield is_held
    finally:
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """A run that was killed outright could not clean up."""
    for partial in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), _locked(partial) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(partial)


def copy_companions(source: Path, folder: Path) -> None:
    for path in {path for pattern in COMPANION_FILES for path in source.glob(pattern) if path.is_file()}:
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.total_bytes = 0
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Tensors that are added together share a shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and size + self._pending_bytes > SHARD_BYTES:
            self._flush()
        self._pending |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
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
        self._pending, self._pending_bytes = {}, 0
