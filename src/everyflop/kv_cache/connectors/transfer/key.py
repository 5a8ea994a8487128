"""The secret by which a fleet's servers know each other. Clients never see it."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from everyflop.core.errors import InputError

KEY_VARIABLE = "EVERYFLOP_KV_TRANSFER_KEY"
SIGNATURE_BYTES = 32
_LEAST_BYTES = 16


def transfer_key() -> bytes:
    """From the environment, or else from a file that one user's servers on one machine share."""
    if (given := os.environ.get(KEY_VARIABLE)) is not None:
        source, key = KEY_VARIABLE, os.fsencode(given)
    else:
        path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "everyflop" / "kv-transfer-key"
        try:
            source, key = str(path), _read_or_create(path)
        except OSError as error:
            raise InputError(f"{path} cannot be used: {error.strerror}. Set {KEY_VARIABLE} instead.") from error
    if len(key := key.strip()) < _LEAST_BYTES:
        raise InputError(f"{source} must hold at least {_LEAST_BYTES} characters, as from `openssl rand -hex 32`.")
    return key


def sign(key: bytes, purpose: bytes, message: bytes) -> bytes:
    return hmac.digest(key, purpose + b"\0" + message, "sha256")


def _read_or_create(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only its owner can read a temporary file. Of two servers that start together, one makes the link.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            os.link(draft.name, path)
    return path.read_bytes()
