"""Reading the versioned TOML or JSON files that hold policies and probes."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from everyflop.core.errors import InputError
from everyflop.support.files import read_json, read_text, without_code_fence

MAX_FILE_BYTES = 4 << 20
FORMAT_VERSION = 1

Record = TypeVar("Record")


def read_settings(path: Path, record: type[Record]) -> Record:
    document = read_json(path, MAX_FILE_BYTES) if path.suffix.lower() == ".json" else _read_toml(path)
    version = document.pop("version", None) if isinstance(document, dict) else None
    if version is None:
        raise InputError(f"{path} must have `version = {FORMAT_VERSION}` at its top level.")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has version {version!r:.20}, and this release reads version {FORMAT_VERSION} (a number)."
        )
    try:
        return msgspec.convert(document, record)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}.") from error


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(without_code_fence(read_text(path, MAX_FILE_BYTES)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to read.") from error
