"""A model in one GGUF file, or split over several. Where other models have a folder, this has its first file."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from everyflop.core.errors import ModelError
from everyflop.models.fields import Fields

if TYPE_CHECKING:
    from everyflop.models.gguf.header import Header, Stored

MAX_PARTS = 1024
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GgufFile:
    paths: tuple[Path, ...]
    metadata: Fields
    tensors: dict[str, "Stored"]
    # A temporary folder that the files are in, which lasts as long as this does.
    holder: object = None

    def tensor(self, name: str) -> "Stored":
        if name not in self.tensors:
            raise ModelError(f"{self.paths[0]} lacks the tensor {name}.")
        return self.tensors[name]


def is_gguf(model: Path) -> bool:
    """The name need not end in .gguf: Ollama's do not."""
    if not model.is_file() or model.suffix.lower() == ".gguf":
        return model.is_file()
    with suppress(OSError), model.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def part_names(name: str) -> list[str]:
    """All the files of the model that has a file of this name."""
    if not (part := PART_NAME.fullmatch(name)) or not 0 < int(part[3]) <= MAX_PARTS:
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)]


def open_gguf(path: Path) -> GgufFile:
    paths = tuple(map(path.with_name, part_names(path.name)))
    for number, part in enumerate(paths, 1):
        if not part.is_file():
            raise ModelError(f"{part} is missing" + (f": it is part {number} of {len(paths)}." if paths[1:] else "."))
    return _open(paths, tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)))


@lru_cache(maxsize=2)
def _open(paths: tuple[Path, ...], versions: tuple[object, ...]) -> GgufFile:
    # Only here, so that no other model waits for the library's import.
    from everyflop.models.gguf.header import read_header

    headers = [read_header(path) for path in paths]
    tensors = {name: stored for header in headers for name, stored in header.tensors.items()}
    for number, (path, header) in enumerate(zip(paths, headers, strict=True)):
        _check_part(path, header, number, len(paths), len(tensors))
    return GgufFile(paths, Fields(headers[0].metadata, f"{paths[0].name}: "), tensors)


def _check_part(path: Path, header: "Header", number: int, parts: int, tensors: int) -> None:
    split = Fields(header.metadata, f"{path.name}: ")
    # Merged files say that they have no parts.
    claimed = split.count("split.no", 0, least=0), max(split.count("split.count", 1, least=0), 1)
    if claimed != (number, parts):
        raise ModelError(
            f"{path} says that it is part {claimed[0] + 1} of {claimed[1]}, and its name does not. "
            "Parts must keep their names, such as NAME-00001-of-00003.gguf."
        )
    if (total := split.count("split.tensors.count", tensors, least=0)) != tensors:
        raise ModelError(f"{path} is a part of a model of {total:,} tensors, and the parts here hold {tensors:,}.")
