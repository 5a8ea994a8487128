"""What a server says about itself, outside the timed requests."""

import json
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from everyflop.core.errors import EveryflopError, InputError

MAX_REPLY_BYTES = 16 << 20
PROBE_TIMEOUT_S = 30

_CACHE_COUNTERS = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")


class UnreachableError(EveryflopError):
    """Nothing that speaks HTTP answers at the address."""


def normalise_url(text: str) -> str:
    """The server's root, from what people paste: with or without the scheme, the last slash or /v1."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"[^!-~]", text)
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{text!r} is not a server's address. Write it like http://127.0.0.1:8000.")
    if url.username:
        raise InputError("The address is stored with the results, so it cannot hold a password. Use --api-key.")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{url.scheme}://{url.netloc}{path}"


@dataclass(frozen=True)
class Server:
    base_url: str
    api_key: str | None = None

    def __post_init__(self) -> None:
        if self.api_key and not (self.api_key.strip().isascii() and self.api_key.strip().isprintable()):
            raise InputError("The API key holds a line break or a character that is not ASCII.")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}

    @property
    def is_local(self) -> bool:
        return urlsplit(self.base_url).hostname in ("127.0.0.1", "localhost", "::1")

    def get(self, path: str, timeout_s: float = PROBE_TIMEOUT_S) -> tuple[int, str]:
        url = urlsplit(self.base_url + path)
        connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=timeout_s)
        try:
            connection.request("GET", url.path, headers=self.headers)
            response = connection.getresponse()
            return response.status, response.read(MAX_REPLY_BYTES).decode(errors="replace")
        except (OSError, HTTPException, UnicodeError) as error:
            advice = "Is the server up, and on that port?"
            if isinstance(error, ssl.SSLError):
                advice = "It must speak TLS, with a certificate that this machine or SSL_CERT_FILE trusts."
            reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
            raise UnreachableError(f"Cannot reach {self.base_url}: {reason}. {advice}") from error
        finally:
            connection.close()

    def _get_object(self, path: str) -> dict[str, Any]:
        status, text = self.get(path)
        if status in (401, 403) and path == "/v1/models":
            raise InputError(f"{self.base_url} refused the request (HTTP {status}). Give its key with --api-key.")
        with suppress(ValueError, RecursionError):
            if status == 200 and isinstance(value := json.loads(text), dict):
                return value
        return {}

    def models(self) -> list[dict[str, Any]]:
        listed = self._get_object("/v1/models").get("data")
        return [m for m in listed if isinstance(m, dict) and "id" in m] if isinstance(listed, list) else []

    def version(self, backend: str) -> str | None:
        with suppress(UnreachableError):
            if version := self._get_object("/v2" if backend == "triton" else "/version").get("version"):
                return str(version)
        return None

    def cache_counters(self) -> tuple[float, float] | None:
        """Prefix-cache hits and queries, in tokens, from a server that has vLLM's metrics."""
        with suppress(UnreachableError, ValueError, IndexError):
            lines = self.get("/metrics")[1].splitlines()
            hits, queries = (
                [float(line[len(name) :].rpartition("}")[2].split()[0]) for line in lines if line.startswith(name)]
                for name in _CACHE_COUNTERS
            )
            if queries:
                return sum(hits), sum(queries)
        return None
