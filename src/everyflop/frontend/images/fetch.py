"""Fetches a URL that a client gave, without letting it reach into the server's own network."""

import http.client
import socket
import ssl
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from everyflop.core.errors import InputError

MAX_FILE_BYTES = 32 << 20
MAX_REDIRECTS = 5
ANY_PUBLIC_HOST = "*"
_REDIRECTS = (301, 302, 303, 307, 308)
_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Public by their numbers, but Azure's host agent and the IETF's special block, where some clouds keep metadata.
_INTERNAL = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))
_HEADERS = {"User-Agent": "everyflop", "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1"}
_LEFT_UNQUOTED = "%/?:@!$&'()*+,;=[]"


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in block for block in _INTERNAL)
    carried = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(carried) if carried else address in _GLOBAL_UNICAST and address.is_global


def resolve(host: str, port: int) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def fetch(url: str, allowed_hosts: Collection[str], timeout_s: float) -> bytes:
    """With `allowed_hosts`, only they are reached, at any address. `timeout_s` covers all redirects and the body."""
    deadline = time.monotonic() + timeout_s
    try:
        for _ in range(MAX_REDIRECTS + 1):
            if isinstance(answer := _get(urlsplit(url), allowed_hosts, deadline), bytes):
                return answer
            url = urljoin(url, answer)
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        if time.monotonic() >= deadline:
            raise InputError(f"it did not arrive within {timeout_s:.3g} s") from error
        # The other side's own words are not repeated.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"it could not be fetched ({cause})") from error
    raise InputError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _get(url: SplitResult, allowed_hosts: Collection[str], deadline: float) -> bytes | str:
    """The body, or where a redirect leads."""
    if url.scheme not in ("http", "https") or not url.hostname:
        raise InputError("its URL, or a redirect from it, is not an http or https address")
    host, default_port = url.hostname.encode("idna").decode(), 443 if url.scheme == "https" else 80
    connection = http.client.HTTPConnection(host, url.port or default_port)
    connection.default_port = default_port
    addresses = _allowed_addresses(host, connection.port, allowed_hosts)
    with _connect(addresses, connection.port, deadline) as link, link.dup() as handle:
        # A socket's own time-out starts again with each byte.
        watchdog = threading.Timer(deadline - time.monotonic(), _cut, [handle])
        watchdog.start()
        try:
            connection.sock = _tls().wrap_socket(link, server_hostname=host) if url.scheme == "https" else link
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            connection.request("GET", quote(target, _LEFT_UNQUOTED), headers=_HEADERS)
            with connection.getresponse() as response:
                answer = _answer(response)
        finally:
            watchdog.cancel()
            connection.close()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return answer


def _allowed_addresses(host: str, port: int, allowed_hosts: Collection[str]) -> list[str]:
    """The name is looked up once, so the addresses that were checked are the ones that are used."""
    is_listed = host.removesuffix(".") in allowed_hosts
    if allowed_hosts and not is_listed and ANY_PUBLIC_HOST not in allowed_hosts:
        raise InputError(f"the host {host:.100} is not among --allowed-media-domains")
    addresses = resolve(host, port)
    if not is_listed and not all(is_public(ip_address(address)) for address in addresses):
        raise InputError(f"the host {host:.100} has no public address, and --allowed-media-domains does not list it")
    return addresses


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    def attempt(address: str, share: float) -> socket.socket:
        link = socket.create_connection((address, port), max(1e-3, share * (deadline - time.monotonic())))
        link.settimeout(None)
        return link

    for address in addresses[:-1]:
        with suppress(OSError):
            return attempt(address, 0.25)
    return attempt(addresses[-1], 1.0)


def _answer(response: http.client.HTTPResponse) -> bytes | str:
    if response.status in _REDIRECTS and (location := response.getheader("Location")):
        return location
    if response.status != 200:
        raise InputError(f"its server answered with status {response.status}")
    if (response.length or 0) > MAX_FILE_BYTES or len(body := response.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return body


def _cut(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
