"""Images and labels in MNIST's idx format, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from everyflop.core.errors import InputError

MAX_IDX_BYTES = 1 << 30
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(path: Path) -> bool:
    return path.is_dir() or ("idx" in path.name and "ubyte" in path.name)


def find_images(path: Path, *, for_test: bool) -> Path | None:
    """The images file that `path` is, or the one in that folder for training or for test."""
    if not path.is_dir():
        return path
    found = sorted(
        file
        for file in path.glob("*images*idx3*")
        if file.is_file() and not file.name.startswith(".") and ("t10k" in file.name or "test" in file.name) == for_test
    )
    if len({file.name.removesuffix(".gz") for file in found}) > 1:
        raise InputError(f"{path} holds several sets of images ({', '.join(f.name for f in found)}). Name one file.")
    return found[0] if found else None


def read_pixels(path: Path) -> np.ndarray:
    """[count, 1, height, width], from 0 to 1."""
    return _read_idx(path, dimensions=3)[:, None].astype(np.float32) / 255


def read_labels(path: Path, count: int) -> np.ndarray:
    """From the file beside the `count` images in `path`."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    labels_path = next((file for file in (path.with_name(name), path.with_name(f"{name}.gz")) if file.exists()), None)
    if labels_path is None:
        raise InputError(f"{path} has no labels: {name} should lie beside it.")
    labels = _read_idx(labels_path, dimensions=1)
    if count != len(labels):
        raise InputError(f"{path} holds {count:,} images, but {labels_path} holds {len(labels):,} labels.")
    return labels


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            if source.read(4) != _UNSIGNED_BYTES + bytes([dimensions]):
                raise InputError(f"{path} is not an idx{dimensions} file of unsigned bytes.")
            shape = struct.unpack(f">{dimensions}I", source.read(4 * dimensions))
            size = math.prod(shape)
            if not 0 < size <= MAX_IDX_BYTES:
                raise InputError(f"{path} declares {size:,} bytes. It must hold between 1 and {MAX_IDX_BYTES:,}.")
            body = source.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if len(body) != size:
        raise InputError(
            f"{path} is {'shorter' if len(body) < size else 'longer'} than the {size:,} bytes it declares."
        )
    return np.frombuffer(body, np.uint8).reshape(shape)
