"""GET requests to GitHub's REST API: one at a time, within its rate limits, and to one host only."""

import gzip
import json
import re
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

import msgspec

from everyflop import __version__
from everyflop.apps.prwall.records import plain_text
from everyflop.core.errors import EveryflopError, InputError

MAX_ATTEMPTS = 4
MAX_PAGES = 100
MAX_BODY_BYTES = 64 << 20
MAX_WAIT_S = 300
TIMEOUT_S = 30

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_NEXT_LINK = re.compile(r'<([^>]*)>\s*;\s*rel="next"')

T = TypeVar("T")


class FetchError(EveryflopError):
    """GitHub gave no usable answer. `status` is the HTTP status, where one is the cause."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Response:
    status: int
    headers: Message
    body: Any

    @property
    def date(self) -> datetime:
        """The server's clock: resets and `updated:` are on it, and ours may be wrong."""
        try:
            return parsedate_to_datetime(self.headers.get("Date", "")).replace(tzinfo=UTC)
        except ValueError:
            return datetime.now(UTC).replace(microsecond=0)

    def number(self, header: str) -> int | None:
        value = self.headers.get(header, "").strip()
        return int(value) if re.fullmatch(r"[0-9]{1,12}", value) else None

    def parse(self, shape: type[T]) -> T:
        try:
            return msgspec.convert(self.body, shape)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise FetchError(f"The answer is not shaped like GitHub's: {error}. Check --api-url.") from error

    @property
    def seconds_to_reset(self) -> float | None:
        """How long until the primary limit lifts, or None while it has requests left."""
        reset = self.number("X-RateLimit-Reset")
        if reset is None or self.number("X-RateLimit-Remaining") != 0:
            return None
        return max(0.0, reset - self.date.timestamp()) + 1


def _origin(url: str) -> tuple[str, str, int] | None:
    """Scheme, host and port, or None for what is not a plain web address."""
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.username is None and re.fullmatch(r"[!-~]+", url):
            parts.hostname.encode("idna")
            return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        pass
    return None


class Client:
    def __init__(
        self, api_url: str, token: str, report: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.api_url = api_url.strip().rstrip("/")
        self.report = report
        self.sleep = sleep
        self._token = token.strip()
        self._origin = _origin(self.api_url)
        # Search and the rest of the API are limited apart. The value is when that limit lifts.
        self._spent_until: dict[bool, float] = {}
        if self._origin is None or self._origin[0] not in ("http", "https") or re.search("[?#]", api_url):
            raise InputError("--api-url must look like https://HOST or https://HOST/api/v3, with no password or query.")
        scheme, host, _ = self._origin
        if not re.fullmatch(r"[!-~]*", self._token):
            raise InputError("GITHUB_TOKEN holds a space or a character that no token has. Copy it again.")
        if self._token and scheme == "http" and host not in _LOOPBACK:
            raise InputError(f"GITHUB_TOKEN would reach {host} unencrypted. Use https, or unset it.")
        # No redirect handler: urllib's own would carry the token to any host.
        self._opener = OpenerDirector()
        for handler in (ProxyHandler({} if host in _LOOPBACK else None), HTTPHandler(), HTTPSHandler()):
            self._opener.add_handler(handler)

    @property
    def web_url(self) -> str:
        parts = urlsplit(self.api_url)
        return f"{parts.scheme}://{parts.netloc.removeprefix('api.')}"

    def get(self, path: str, **query: str | int) -> Response:
        return next(self.pages(path, **query))

    def pages(self, path: str, **query: str | int) -> Iterator[Response]:
        """Yield a page, then each that its Link header leads to."""
        url = f"{self.api_url}/{path}?{urlencode(query)}".removesuffix("?")
        for _ in range(MAX_PAGES):
            response = self._get(url)
            yield response
            link = _NEXT_LINK.search(response.headers.get("Link", ""))
            if link is None:
                return
            url = self._on_own_host(url, link[1])
        raise FetchError(f"{self.api_url}/{path} goes on past the limit of {MAX_PAGES} pages.")

    def _on_own_host(self, base: str, target: str) -> str:
        url = urljoin(base, target) if target.startswith("/") and not target.startswith("//") else target
        if _origin(url) != self._origin:
            raise FetchError(f"{self.api_url} points to another host, which is never followed. Check --api-url.")
        return url

    def _get(self, url: str) -> Response:
        is_search = url.startswith(f"{self.api_url}/search/")
        if (wait_s := self._spent_until.pop(is_search, 0) - time.monotonic()) > 0:
            self._wait(wait_s, "GitHub's rate limit is used up")
        for attempt in range(MAX_ATTEMPTS):
            wait_s = 2**attempt
            try:
                response = self._send(url)
            except (OSError, HTTPException, EOFError, zlib.error) as error:
                problem = f"No answer from {self.api_url} ({self._quote(str(getattr(error, 'reason', error)))})"
            else:
                if response.status == 200:
                    if response.seconds_to_reset is not None:
                        self._spent_until[is_search] = time.monotonic() + response.seconds_to_reset
                    return response
                if response.status in (301, 302, 307, 308):
                    url = self._on_own_host(url, response.headers.get("Location", ""))
                    problem = f"{self.api_url} redirects in a circle"
                    continue
                problem, wait_s = self._diagnose(response, attempt)
            if attempt + 1 < MAX_ATTEMPTS:
                self._wait(wait_s, problem)
        raise FetchError(f"{problem}. Gave up after {MAX_ATTEMPTS} tries.")

    def _diagnose(self, response: Response, attempt: int) -> tuple[str, float]:
        """Name a failure that waiting may cure, with the wait. Raise for any other."""
        message = self._message(response)
        if response.status in (403, 429):
            waits = [wait for wait in (response.number("Retry-After"), response.seconds_to_reset) if wait is not None]
            if waits or response.status == 429 or "rate limit" in message.lower():
                return "GitHub's rate limit was hit", max(waits, default=60 * 2**attempt)
        if response.status == 401:
            advice = "Renew GITHUB_TOKEN, or unset it" if self._token else "Set GITHUB_TOKEN"
            raise InputError(f"GitHub refused the credentials (401: {message}). {advice}.")
        problem = f"{self.api_url} answered {response.status} ({message})"
        if response.status >= 500:
            return problem, 2**attempt
        raise FetchError(f"{problem}.", response.status)

    def _wait(self, seconds: float, problem: str) -> None:
        if seconds > MAX_WAIT_S:
            advice = "Run again then" if self._token else "Run again then, or set GITHUB_TOKEN for a higher limit"
            raise FetchError(f"{problem}, and lifts in {seconds / 60:,.0f} minutes. {advice}.")
        self.report(f"{problem}; waiting {seconds:.0f} s")
        self.sleep(seconds)

    def _send(self, url: str) -> Response:
        headers = {
            "Accept": "application/vnd.github+json",
            "Accept-Encoding": "gzip",
            "User-Agent": f"everyflop-prwall/{__version__}",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        with self._opener.open(Request(url, headers=headers), timeout=TIMEOUT_S) as answer:
            source = gzip.GzipFile(fileobj=answer) if answer.headers.get("Content-Encoding") == "gzip" else answer
            data = source.read(MAX_BODY_BYTES + 1)
            if len(data) > MAX_BODY_BYTES:
                raise FetchError(f"{self.api_url} sent more than the limit of {MAX_BODY_BYTES:,} bytes.")
            if answer.length:
                raise EOFError("the answer was cut short")
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            if answer.status == 200:
                raise FetchError(f"{self.api_url} did not answer with JSON. Check --api-url.") from error
            body = None
        return Response(answer.status, answer.headers, body)

    def _message(self, response: Response) -> str:
        match response.body:
            case {"errors": [{"message": str(message)}, *_]} | {"message": str(message)}:
                return self._quote(message)
        return "no reason given"

    def _quote(self, text: str) -> str:
        """A server's words, fit to print. A gateway may echo the request's headers."""
        return plain_text(text.replace(self._token, "***") if self._token else text)[:200].rstrip(".")
