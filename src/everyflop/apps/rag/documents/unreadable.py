"""Why a file is skipped, and the checks that several formats share."""

import io
import re
import zipfile

from everyflop.core.errors import InputError
from everyflop.support.files import AmbiguousEncodingError, decode_text

_OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"
# Byte order marks inside joined files, and the colour codes in a saved log.
_INVISIBLE = re.compile("\ufeff|\x1b\\[[0-9;]*m")


class UnreadableError(InputError):
    """The message is the reason, worded to follow the file's name."""


def checked_text(data: bytes) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        raise UnreadableError(f"not text: byte {error.start:,} is not valid; save it as UTF-8") from error
    except AmbiguousEncodingError as error:
        raise UnreadableError(str(error)) from error
    if "\0" in text:
        raise UnreadableError("not text: it holds NUL bytes")
    return _INVISIBLE.sub("", text)


def checked_office_file(data: bytes, suffix: str, max_unpacked_bytes: int) -> io.BytesIO:
    if data.startswith(_OFFICE_CONTAINER):
        raise UnreadableError(f"encrypted, or in Office's old format; save a {suffix} copy without a password")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_unpacked_bytes:
            raise UnreadableError(f"it unpacks to more than the limit of {max_unpacked_bytes >> 20} MiB")
    return io.BytesIO(data)
