"""The server's one outward port.

A SuperLink serves its nodes and its Control API on the same port, and the Control API asks nobody who they are:
whoever reached it could register a key. So the SuperLink stays on loopback, and this passes on only what nodes call.
"""

import asyncio
import datetime
import ipaddress
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from everyflop.core.errors import InputError

MAX_REQUEST_BYTES = 32 << 20  # Flower sends a large message in chunks of 5 MB.
_HOP_HEADERS = {"host", "connection", "content-length", "content-encoding", "transfer-encoding", "upgrade", "expect"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def host_of(address: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise InputError(f"{address!r} is not an address. Write it as host:port.")
    return match[1]


def write_loopback_certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed certificate for 127.0.0.1, and its key. Flower authenticates nodes only over TLS."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "everyflop")])
    now = datetime.datetime.now(datetime.UTC)
    lifetime = (now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lifetime)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_path, key_path = folder / "certificate.pem", folder / "key.pem"
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return certificate_path, key_path


def server_tls(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InputError(f"{certificate} and {key} are not a PEM certificate and its key: {error}.") from error
    return context


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


@contextmanager
def open_gateway(
    listener: socket.socket, tls: ssl.SSLContext | None, link_address: str, link_certificate: bytes | None
) -> Iterator[None]:
    link_tls = ssl.create_default_context(cadata=link_certificate.decode()) if link_certificate else None
    base_url = f"{'https' if link_tls else 'http'}://{link_address}/v1/fleet/"

    async def start() -> web.AppRunner:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=link_tls or True))

        async def forward(request: web.Request) -> web.Response:
            headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_HEADERS}
            url, body = base_url + request.match_info["method"], await request.read()
            try:
                async with session.post(url, data=body, headers=headers, allow_redirects=False) as reply:
                    headers = {name: value for name, value in reply.headers.items() if name.lower() not in _HOP_HEADERS}
                    return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            except aiohttp.ClientError as error:
                raise web.HTTPServiceUnavailable from error

        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/v1/fleet/{method:[a-z-]+}", forward)
        app.on_cleanup.append(lambda _: session.close())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=tls).start()
        return runner

    loop = asyncio.new_event_loop()
    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
