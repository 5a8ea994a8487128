"""The bytes of an image's file: from a data URL, the web or the disk, as far as the settings allow."""

import binascii
import os
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from everyflop.core.errors import InputError
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.images.fetch import MAX_FILE_BYTES, fetch

_STANDARD = bytes.maketrans(b"-_", b"+/")
# Decoding holds the GIL, and the event loop gets its turn between two pieces.
_PIECE = 1 << 18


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
    start = url.find(",", 0, _PIECE) + 1
    if not url[:start].lower().endswith(";base64,"):
        raise InputError("a data URL must have the form data:image/png;base64,...")
    pieces, rest = [], b""
    try:
        while start < len(url):
            # An escape such as %2B stays in one piece.
            end = escape if (escape := url.find("%", start + _PIECE - 2, start + _PIECE)) > 0 else start + _PIECE
            digits = rest + unquote_to_bytes(url[start:end].encode(errors="replace")).translate(_STANDARD, b" \t\r\n=")
            whole = len(digits) // 4 * 4
            pieces.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            start, rest = end, digits[whole:]
        return b"".join([*pieces, binascii.a2b_base64(rest + b"==")])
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
