"""The bytes of an image's file: from a data URL, the web or the disk, as far as the settings allow."""

import binascii
import os
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from everyflop.core.errors import InputError
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.images.fetch import MAX_FILE_BYTES, fetch

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_url(url: str, config: FrontendConfig, timeout_s: float) -> bytes:
    url = url.strip()
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return _within_limit(_decoded(url))
    if scheme in ("http", "https"):
        return fetch(url, config.media_hosts, timeout_s)
    if scheme == "file":
        return read_file(_allowed_path(url, config.allowed_local_media_path))
    raise InputError("its URL must begin with data:, http://, https:// or file://")


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise InputError(f"its file cannot be read ({error.strerror})") from error


def _decoded(url: str) -> bytes:
    """The stated media type is not trusted, since clients often get it wrong."""
    header, _, payload = url.encode(errors="replace").partition(b",")
    data = unquote_to_bytes(payload) if b"%" in payload else payload
    if not header.lower().endswith(b";base64"):
        return data
    try:
        return binascii.a2b_base64(data.translate(_FROM_URL_SAFE) + b"==")
    except binascii.Error as error:
        raise InputError("its data is not valid base64") from error


def _allowed_path(url: str, folder: str | None) -> Path:
    if not folder:
        raise InputError("local files are read only with --allowed-local-media-path")
    given = unquote(url[len("file:") :].removeprefix("//").removeprefix("localhost"))
    # Links are followed first, and what lies outside gets one answer whether it exists or not.
    path = Path(os.path.realpath(given if given.isprintable() else "/"))
    if not path.is_relative_to(os.path.realpath(os.path.expanduser(folder))) or not os.path.isfile(path):
        raise InputError("it is not a file within --allowed-local-media-path")
    return path


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return data
