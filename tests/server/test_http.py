"""The HTTP server behind proxies and before browsers: host names, origins, a root path, TLS and traces."""

import asyncio
import http.client
import json
import os
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.server.access import foreign_refusal
from everyflop.server.app import build_app
from everyflop.server.settings import ReplicaPlace, ServerSettings
from everyflop.server.tls import TlsConfig
from tests.server.fleets import running_fleet
from tests.server.running import PATIENCE_S, running_server, sse, wait_for
from tests.server.scripted_engine import say

BEHIND_A_PROXY = ("--allowed-hosts", "https://LLM.example:8443/", "--allowed-origins", "http://ui.test")
BEHIND_A_PROXY += ("--root-path", "llm/", "--enable-request-id-headers")
HELLO = {"prompt": say("Hello")}


@contextmanager
def running(kind, folder, *flags):
    if kind == "single":
        with running_server(folder, *flags, scripted=True) as server:
            yield server
    else:
        with running_fleet(folder, *flags) as fleet:
            fleet.front.fleet = fleet
            yield fleet.front


@pytest.fixture(scope="module", params=["single", pytest.param("fleet", marks=pytest.mark.slow)])
def server(request, script_folder):
    with running(request.param, script_folder, *BEHIND_A_PROXY, "--stream-interval", 4) as server:
        yield server


def status_of(server, path, body=None, headers=None):
    with server.open(path, body, headers) as response:
        return response.status


@pytest.mark.parametrize(
    ("headers", "way_in"),
    [
        ({"Host": "rebound.test"}, "--allowed-hosts"),
        ({"Host": "localhost.rebound.test:8000", "Origin": "http://localhost.rebound.test:8000"}, "--allowed-hosts"),
        ({"Origin": "http://elsewhere.test"}, "--allowed-origins"),
        ({"Origin": "http://localhost:1"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Sec-Fetch-Site": "cross-site"}, "--allowed-origins"),
    ],
)
def test_a_foreign_host_or_origin_gets_403_and_nothing_happens(server, headers, way_in):
    before = server.metric("vllm:prompt_tokens_total")
    for path, body in [
        *[("/v1/completions", HELLO), ("/reset_prefix_cache", b""), ("/remove_worker?url=x", b"")],
        *[("/v1/models", None), ("/health", None), ("/", None), ("/llm/metrics", None)],
    ]:
        status, answer = server.call(path, body, headers)
        assert status == 403 and way_in in answer["error"]["message"], path
    assert server.metric("vllm:prompt_tokens_total") == before


def test_the_page_proxies_containers_and_listed_origins_get_in(server):
    for headers in (
        {"Origin": server.url, "Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost:9000"},
        {"Host": "[::1]:9000"},
        {"Host": "host.docker.internal:8000"},
        {"Host": "llm.example", "Origin": "https://llm.example"},
        {"Origin": "http://ui.test", "Sec-Fetch-Site": "cross-site"},
    ):
        assert server.call("/v1/completions", HELLO, headers)[1]["choices"][0]["text"] == "Hello", headers
    assert status_of(server, "/", None, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}) == 200


def test_each_request_on_a_kept_connection_is_checked_whatever_frames_its_body(server):
    body, kind = json.dumps(HELLO | {"user": "x" * 200_000}).encode(), {"Content-Type": "application/json"}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE_S)) as connection:
        sockets = set()
        for sent in (body, iter([body[:9], body[9:]]), body):
            connection.request("POST", "/v1/completions", sent, kind)
            sockets.add(connection.sock)
            assert json.load(connection.getresponse())["choices"][0]["text"] == "Hello"
        connection.request("POST", "/v1/completions", body, kind | {"Host": "rebound.test"})
        assert len(sockets | {connection.sock}) == 1 and connection.getresponse().status == 403


# A fleet's router reads a whole body before any replica sees it.
@pytest.mark.parametrize("server", ["single"], indirect=True)
def test_a_body_beyond_the_limit_gets_its_answer_while_it_is_still_being_sent(server):
    with server.send("/v1/completions", HELLO, missing_bytes=9 << 20) as connection:
        assert b" 413 " in connection.recv(99)


def test_a_fleets_inner_ports_refuse_web_pages_too(server):
    if not hasattr(server, "fleet"):
        pytest.skip("only a fleet has inner ports")
    assert status_of(server.fleet.replicas[0], "/v1/completions", HELLO, {"Origin": "http://elsewhere.test"}) == 403
    assert status_of(server.fleet.replicas[0], "/v1/models", None, {"Host": "rebound.test"}) == 403
    assert status_of(server.fleet.router(), "/list_workers") == 401


def test_beyond_loopback_any_host_name_is_served_and_a_foreign_origin_still_is_not():
    settings = ServerSettings(engine=EngineConfig(), host="0.0.0.0")
    assert foreign_refusal({"Host": "llm.svc:8000", "Origin": "http://llm.svc:8000"}, "0.0.0.0", settings) is None
    assert "--allowed-origins" in foreign_refusal({"Host": "llm.svc", "Origin": "http://a.test"}, "0.0.0.0", settings)


def test_a_replica_behind_the_bare_router_serves_the_page_whose_host_it_cannot_see():
    async def status(headers):
        settings = ServerSettings(engine=EngineConfig(), replica=ReplicaPlace(0, (), None, behind_gateway=False))
        app = build_app(SimpleNamespace(settings=settings, open_requests=0), "127.0.0.1")
        async with TestClient(TestServer(app)) as client, client.get("/version", headers=headers) as response:
            return response.status

    assert asyncio.run(status({"Origin": "http://llm.svc:8000"})) == 200
    assert asyncio.run(status({"Origin": "http://elsewhere.test", "Sec-Fetch-Site": "cross-site"})) == 403


def test_routes_answer_with_the_root_path_and_without_it(server):
    for root in ("", "/llm"):
        assert server.ok(f"{root}/v1/completions", HELLO)["choices"][0]["text"] == "Hello"
        assert server.call(f"{root}/v1/messages", {})[1]["type"] == "error"
        assert server.ok(f"{root}/openapi.json")["servers"] == [{"url": "/llm"}]
        assert status_of(server, f"{root}/") == status_of(server, f"{root}/page/page.js") == 200
    assert status_of(server, "/llmx/v1/models") == 404


def test_every_answer_has_a_request_id_which_is_the_clients_if_it_sent_one(server):
    with server.open("/version") as unnamed, server.open("/v1/models", None, {"X-Request-Id": "mine"}) as named:
        assert len(unnamed.headers["X-Request-Id"]) > 8 and named.headers["X-Request-Id"] == "mine"


def test_a_stream_interval_gathers_tokens_into_fewer_chunks(server):
    body = HELLO | {"ignore_eos": True, "max_tokens": 33, "return_token_ids": True}
    sizes = [len(event["choices"][0]["token_ids"]) for event in server.events("/v1/completions", body)[:-1]]
    assert sum(sizes) == 33 and min(sizes[1:-1]) >= 4


def certify(folder, name):
    """A certificate for loopback that is its own authority, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    files = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}".split()
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", "fleet"])
def test_https_checks_clients_certificates_and_takes_a_renewed_one(script_folder, tmp_path, kind):
    first, renewed, client, stranger = (certify(tmp_path, name) for name in ("first", "renewed", "client", "stranger"))
    flags = ["--ssl-certfile", first[0], "--ssl-keyfile", first[1], "--enable-ssl-refresh"]
    flags += ["--ssl-ca-certs", client[0], "--ssl-cert-reqs", 2, "--ssl-ciphers", "ECDHE-ECDSA-AES128-GCM-SHA256"]
    shutil.copy(first[0], trusted := tmp_path / "first-copy.pem")

    def ask(authority, identity, newest=ssl.TLSVersion.TLSv1_3):
        context = ssl.create_default_context(cafile=authority)
        context.maximum_version = newest
        if identity:
            context.load_cert_chain(*identity)
        with closing(http.client.HTTPSConnection(server.url.removeprefix("https://"), context=context)) as connection:
            body = json.dumps(HELLO | {"stream": True})
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            cipher, events = connection.sock.cipher()[0], sse(connection.getresponse().read())
            assert "".join(event["choices"][0]["text"] for event in events[:-1]) == "Hello"
            return cipher

    with running(kind, script_folder, *flags) as server:
        assert ask(trusted, client, ssl.TLSVersion.TLSv1_2) == "ECDHE-ECDSA-AES128-GCM-SHA256"
        os.replace(renewed[1], first[1])
        wait_for(lambda: "The earlier files stay in use" in server.log, "a key without its certificate to be refused")
        assert ask(trusted, client)
        shutil.copy(renewed[0], first[0])
        wait_for(lambda: "were read again" in server.log, "the renewal")
        assert ask(renewed[0], client)
        for authority, identity in ((trusted, client), (renewed[0], None), (renewed[0], stranger)):
            with pytest.raises(OSError):
                ask(authority, identity)


def test_wrong_tls_files_are_named(tmp_path):
    (certificate, key), (_, other_key) = certify(tmp_path, "a"), certify(tmp_path, "b")
    locked = str(tmp_path / "locked.key")
    subprocess.run(["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:abcd", "-out", locked], check=True)
    for settings, words in [
        ({"keyfile": other_key}, "key values mismatch"),
        ({"keyfile": locked}, "the key is encrypted"),
        ({"keyfile": "missing"}, "missing cannot be used: No such file"),
        ({}, "--ssl-certfile"),
        ({"keyfile": key, "ca_certs": key}, "--ssl-ca-certs"),
        ({"keyfile": key, "cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"keyfile": key, "ciphers": "none-such"}, "--ssl-ciphers"),
    ]:
        with pytest.raises(InputError, match=words):
            TlsConfig(certfile=certificate, **settings).context()


@contextmanager
def collector(protocol):
    """Its endpoint, and the OTLP messages that it has received."""
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

    received = []

    class OverGrpc(services.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return messages.ExportTraceServiceResponse()

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    if protocol == "grpc":
        services.add_TraceServiceServicer_to_server(OverGrpc(), mock := grpc.server(ThreadPoolExecutor(1)))
        port = mock.add_insecure_port("127.0.0.1:0")
        mock.start()
        yield f"grpc://127.0.0.1:{port}", received
        mock.stop(0)
    else:
        with HTTPServer(("127.0.0.1", 0), OverHttp) as mock:
            threading.Thread(target=mock.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{mock.server_port}/v1/traces", received
            mock.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_each_sequence_becomes_a_span_under_the_clients_trace(script_folder, protocol):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.grpc", reason="needs the tracing extra")
    trace_id, parent_id = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    environment = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "" if protocol == "grpc" else protocol,
        "no_proxy": "127.0.0.1",
    }
    with (
        collector(protocol) as (endpoint, received),
        running_server(
            script_folder, "--otlp-traces-endpoint", endpoint, scripted=True, environment=environment
        ) as one,
    ):
        body = {"prompt": "s3cret" + say("Hello there"), "temperature": 0.5, "max_tokens": 99}
        answer = one.call("/v1/completions", body, {"traceparent": f"00-{trace_id}-{parent_id}-01"})[1]
        assert one.call("/v1/completions", {"prompt": "FAIL", "ignore_eos": True})[0] == 500
    spans = [span for sent in received for group in sent.resource_spans for span in group.scope_spans[0].spans]
    good, failed = sorted(spans, key=lambda span: span.start_time_unix_nano)
    found = {
        one.key.removeprefix("gen_ai."): getattr(one.value, one.value.WhichOneof("value")) for one in good.attributes
    }
    assert (good.name, good.trace_id.hex(), good.parent_span_id.hex()) == ("llm_request", trace_id, parent_id)
    assert (found["request.id"], found["request.temperature"], found["request.max_tokens"]) == (answer["id"], 0.5, 99)
    assert all(found[f"usage.{name}"] == answer["usage"][name] for name in ("prompt_tokens", "completion_tokens"))
    assert 0 < found["latency.time_to_first_token"] < found["latency.e2e"]
    assert (good.end_time_unix_nano - good.start_time_unix_nano) / 1e9 == pytest.approx(found["latency.e2e"], abs=1e-3)
    assert (good.status.code, failed.status.code, failed.parent_span_id) == (0, 2, b"")
    assert "s3cret" not in str(received)
