"""Replicas behind the real vllm-router."""

import asyncio
import http.client
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import pytest
import yaml
from aiohttp import web

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.server.fleet import devices
from everyflop.server.fleet.router import Router, RouterPorts
from everyflop.server.fleet.supervisor import bind_metrics, keep_aligned
from everyflop.server.protocols.pooling import POOLING_ROUTES
from everyflop.server.rollouts import ROLLOUT_ROUTES
from everyflop.server.routes import ROUTES
from everyflop.server.settings import ServerSettings
from everyflop.server.startup import bind
from tests.server.fleets import NUMBERS, cached_tokens, listening, new_prompt, running_fleet
from tests.server.running import PATIENCE_S, ROOT, Server, gone, serve_command, sse, wait_for
from tests.server.scripted_engine import say

ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True}
HELLO = [{"role": "user", "content": say("Hello")}]


@pytest.fixture(scope="module")
def fleet(script_folder):
    # A name, because the router opens its metrics on every interface when it cannot read the host as a number.
    with running_fleet(script_folder, "--host", "localhost", "--served-model-name", "org/m", key="s3cret") as fleet:
        yield fleet


def test_every_socket_listens_on_the_given_host(fleet):
    addresses = [address for process in fleet.everything() for address in listening(process)]
    # Two gateways, the router, the key check and the replicas; and the router's metrics.
    *known, secret = sorted(ipaddress.ip_address(address.ip) for address in addresses)
    assert list(map(str, known)) == ["127.0.0.1"] * 6 and secret.is_loopback and secret not in known


def test_the_routers_metrics_refuse_a_foreign_host_or_origin(fleet):
    metrics = Server(None, None, "")
    metrics.url = fleet.metrics_url
    assert metrics.open("").status == 200
    for foreign in ({"Host": "evil.example"}, {"Origin": "http://evil.example"}):
        assert metrics.open("", headers=foreign).status == 403


@pytest.mark.parametrize("index", [0, 1])
def test_a_request_goes_to_the_replica_that_holds_its_prefix(fleet, index):
    def text():
        return f"{next(NUMBERS)} and then a good many more words " * 8

    def chat():
        return {"messages": [{"role": "user", "content": text()}]}

    def tools():
        return [{"type": "function", "function": {"name": f"f{next(NUMBERS)}", "parameters": {"type": "object"}}}]

    def finds_its_cache(path, body):
        fleet.replicas[index].ok(path, body)
        whole = cached_tokens(fleet.replicas[index], path, body)
        fleet.wait_for_events_of(index)
        return cached_tokens(fleet.front, path, body) == whole >= 64

    for path, new_body in [
        ("/v1/completions", lambda: {"prompt": new_prompt()}),
        ("/v1/completions", lambda: {"prompt": text()}),
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", lambda: chat() | {"tools": tools()}),
        ("/v1/responses", lambda: {"input": text()}),
    ]:
        # The router waits only a second for a prompt's tokens. Blind, it picks the same idle replica every time, so a
        # second try forgives a busy machine and not a fault.
        assert any(finds_its_cache(path, new_body()) for _ in range(2)), path


def test_a_named_session_stays_on_its_replica_though_another_is_idle(fleet):
    body = {
        "messages": [{"role": "user", "content": "a conversation that the router cannot read " * 4}],
        "max_tokens": 9,
    }
    session = {"x-session-id": "one"}
    with fleet.front.open("/v1/messages", body | ENDLESS | {"max_tokens": 900_000}, session):
        assert fleet.front.call("/v1/messages", body, session)[1]["usage"]["cache_read_input_tokens"] > 0
        assert fleet.front.ok("/v1/messages", body)["usage"]["cache_read_input_tokens"] == 0
    fleet.front.wait_until_idle()


def test_every_route_needs_the_key_and_answers_with_it(fleet):
    chat, text = {"messages": HELLO, "max_tokens": 9}, {"prompt": "a"}
    bodies = {"/v1/responses": {"input": "a"}, "/v1/completions": text, "/detokenize": {"tokens": [5]}}
    bodies |= {"/v1/embeddings": {"input": "a"}, "/page/markdown": {"text": "a"}}
    bodies |= {f"{version}/rerank": {"query": "a", "documents": ["b"]} for version in ("", "/v1", "/v2")}
    bodies["/v1/chat/completions/batch"] = chat | {"messages": [HELLO]}
    bodies["/inference/v1/generate"] = {"token_ids": [5], "sampling_params": {"max_tokens": 1}}
    choice = {"type": "choice", "instructions": "Which?"}
    bodies["/v1/decisions"] = {"input": "a", "questions": [choice | {"choices": [{"value": "b"}, {"value": "c"}]}]}
    bodies["/v1/systemone"] = {"state": "a", "questions": {"q": choice | {"criteria": {"b": None, "c": None}}}}
    # To the router, all that lies under /v1/responses/ is a stored response.
    for route in [route for route in ROUTES if not route.path.startswith("/v1/responses/")]:
        path = route.path.replace("{model:.+}", "org/m")
        body = bodies.get(path.removesuffix("/render"), chat) if route.method == "POST" else None
        for wrong in ("", "Bearer wrong"):
            with fleet.front.open(path, body, {"Authorization": wrong}) as response:
                assert response.status == 401, path
        with fleet.front.open(path, body) as routed, fleet.replicas[0].open(path, body) as direct:
            if route in POOLING_ROUTES:
                assert min(routed.status, direct.status) >= 400, f"No fleet pools: {path}"
                continue
            assert routed.status == direct.status, path
            status = next((status for word, status in {"lora": 403, "profile": 404}.items() if word in path), 200)
            assert routed.status == status or route in ROLLOUT_ROUTES, path
    with fleet.router().open(f"/remove_worker?url={fleet.replicas[0].url}", b"", {"Authorization": ""}) as response:
        assert response.status == 401
    assert fleet.replicas[0].call("/v1/models", headers={"Authorization": ""})[0] == 401


@pytest.mark.slow
def test_the_official_clients_stream_through_the_router(fleet):
    import anthropic

    client = fleet.front.openai("s3cret")
    chunks = client.chat.completions.create(model="org/m", messages=HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello"
    with client.responses.stream(model="org/m", input=say("Hello")) as stream:
        assert stream.get_final_response().output_text == "Hello"
    claude = anthropic.Anthropic(base_url=fleet.front.url, auth_token="s3cret", max_retries=0, timeout=PATIENCE_S)
    with claude.messages.stream(model="org/m", max_tokens=99, messages=HELLO) as stream:
        assert stream.get_final_text() == "Hello"


def test_tool_calls_arrive_whole_or_the_request_is_refused(fleet):
    def chat(server, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "4"}]
        return server.call("/v1/chat/completions", {"messages": HELLO + turns, "return_token_ids": True})

    routed, direct = (chat(server, '{"a": 1}')[1]["prompt_token_ids"] for server in (fleet.front, fleet.replicas[0]))
    assert routed == direct
    status, refusal = chat(fleet.front, {"a": 1})
    assert (status, refusal["error"]["param"]) == (400, "messages[1].tool_calls")


def test_metrics_and_a_cache_reset_cover_every_replica(fleet):
    before = [fleet.front.metric("vllm:prompt_tokens_total", engine=engine) for engine in "01"]
    fleet.replicas[1].ok("/v1/completions", {"prompt": [5, 6, 7]})
    assert [fleet.front.metric("vllm:prompt_tokens_total", engine=engine) for engine in "01"] == [
        before[0],
        before[1] + 3,
    ]
    assert fleet.front.metric("process_resident_memory_bytes", engine="1") > 0
    bodies = [fleet.warm(index) for index in range(2)]
    assert fleet.front.ok("/page/stats")["generation_tokens"] == fleet.front.metric("vllm:generation_tokens_total")
    fleet.front.ok("/reset_prefix_cache", b"")
    wait_for(lambda: not any(map(fleet.knows, bodies)), "the router to forget both prompts")
    assert [cached_tokens(*pair) for pair in zip(fleet.replicas, ["/v1/completions"] * 2, bodies, strict=True)] == [
        0,
        0,
    ]


def test_a_salted_prompt_is_not_announced(fleet):
    body = {"prompt": new_prompt(), "max_tokens": 1}
    fleet.replicas[1].ok("/v1/completions", body | {"cache_salt": "mine"})
    fleet.wait_for_events_of(1)
    assert not fleet.knows(body)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_the_router_frees_its_sequence(fleet, path, stream):
    connection = http.client.HTTPConnection(fleet.front.url.removeprefix("http://"), timeout=PATIENCE_S)
    body = ENDLESS | {"messages": HELLO, "max_tokens": 900_000, "stream": stream}
    connection.request("POST", path, json.dumps(body), fleet.front.headers)
    wait_for(lambda: fleet.front.metric("vllm:num_requests_running") == 1, "the request to run")
    connection.close()
    fleet.front.wait_until_idle()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_kubernetes_probes_pass_with_the_key_and_only_with_it(fleet):
    documents = {one["kind"]: one for one in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
    (container,) = documents["Deployment"]["spec"]["template"]["spec"]["containers"]
    for probe in ("readinessProbe", "livenessProbe"):
        *shell, line = container[probe]["exec"]["command"]
        assert "http://127.0.0.1:8000/" in line
        command = [*shell, line.replace("http://127.0.0.1:8000", fleet.front.url)]
        for key in ("s3cret", "wrong"):
            result = subprocess.run(command, env=os.environ | {"EVERYFLOP_API_KEY": key}, timeout=PATIENCE_S)
            assert (result.returncode == 0) == (key == "s3cret")


def test_the_routers_metrics_leave_loopback_only_when_their_port_is_given():
    # Neither socket listens.
    with bind_metrics("0.0.0.0", None) as unasked, bind_metrics("0.0.0.0", 0) as asked:
        assert (unasked.getsockname()[0], asked.getsockname()[0]) == ("127.0.0.1", "0.0.0.0")


def test_pages_of_other_origins_may_not_read_answers(fleet):
    with fleet.front.open("/v1/models", headers={"Origin": "http://elsewhere.test"}) as response:
        assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers


def test_no_client_changes_the_workers(fleet):
    url = fleet.replicas[1].url
    for method, path in [("POST", f"/{verb}_worker?url={url}") for verb in ("add", "remove")] + [
        ("POST", "/workers"),
        ("DELETE", f"/workers/{quote(url, safe='')}"),
    ]:
        assert fleet.front.open(path, b"", method=method).status == 403
    assert len(fleet.workers()) == 2


def test_a_replica_that_the_router_loses_is_put_back_and_its_cache_replayed(fleet):
    body = fleet.warm(1)
    with fleet.router().open(f"/remove_worker?url={fleet.replicas[1].url}", b"", fleet.front.headers) as response:
        assert response.status == 200
    wait_for(lambda: len(fleet.workers()) == 2 and fleet.knows(body), "the replay")
    assert cached_tokens(fleet.front, "/v1/completions", body) == 64


@pytest.mark.slow
def test_the_router_reaches_no_worker_on_another_address(fleet):
    visits = []

    class Healthy(BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.server.server_address[0])
            self.send_response(200)
            self.end_headers()

    for address in ("127.0.0.1", "127.0.0.2"):
        with HTTPServer((address, 0), Healthy) as mock:
            threading.Thread(target=mock.serve_forever, daemon=True).start()
            connection = http.client.HTTPConnection(fleet.router().url.removeprefix("http://"), timeout=3)
            connection.request(
                "POST", f"/add_worker?url=http://{address}:{mock.server_port}", None, fleet.front.headers
            )
            if address == "127.0.0.1":
                wait_for(lambda: visits, "the router's visit")
            with suppress(TimeoutError):
                connection.getresponse()
            connection.close()
            wait_for(lambda: fleet.workers() == {one.url for one in fleet.replicas}, "the stranger to be removed")
            mock.shutdown()
    assert set(visits) == {"127.0.0.1"}


def open_stream(fleet, body):
    stream = fleet.front.open("/v1/completions", ENDLESS | {"prompt": body["prompt"]})
    assert stream.status == 200 and stream.readline()
    return stream


def read_to_the_end(stream):
    with suppress(http.client.IncompleteRead, ConnectionError):
        return stream.read()
    return b""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["replica killed", "engine killed", "replica frozen"])
def test_a_failed_replica_costs_only_its_own_streams_and_rejoins_with_an_empty_cache(script_folder, fault):
    flags = ("--stall-timeout", 8) if "frozen" in fault else ()
    with running_fleet(script_folder, *flags) as fleet, ExitStack() as open_streams, ThreadPoolExecutor(4) as pool:
        bodies = [fleet.warm(index) for index in range(2)]
        streams = [open_streams.enter_context(open_stream(fleet, body)) for body in bodies]
        assert [fleet.front.metric("vllm:num_requests_running", engine=engine) for engine in "01"] == [1, 1]
        done = threading.Event()
        open_streams.callback(done.set)

        def load():
            answers = []
            while not done.wait(0.02):
                answers.append(fleet.front.ok("/v1/chat/completions", {"messages": HELLO})["choices"][0]["message"])
            return {answer["content"] for answer in answers}

        clients = [pool.submit(load) for _ in range(3)]
        try:
            replica = fleet.processes[1]
            (engine,) = replica.children()
            (engine if "engine" in fault else replica).send_signal(signal.SIGSTOP if flags else signal.SIGKILL)
            ending = read_to_the_end(streams[1])
            assert ("error" in sse(ending)[-2]) if "engine" in fault else b"[DONE]" not in ending
            wait_for(lambda: "Replica 1 is ready again" in fleet.front.log and len(fleet.workers()) == 2, "its return")
        finally:
            done.set()
        assert [client.result() for client in clients] == [{"Hello"}] * 3
        assert gone(replica) and gone(engine)
        assert fleet.front.metric("vllm:num_requests_running", engine="0") == 1 and streams[0].readline()
        streams[0].close()
        fleet.front.wait_until_idle()
        fresh = fleet.warm(1)
        assert fleet.knows(bodies[0]) and not fleet.knows(bodies[1])
        assert cached_tokens(fleet.front, "/v1/completions", fresh) == 64


@pytest.mark.slow
def test_a_replica_that_cannot_come_back_is_given_up_and_the_last_ends_the_fleet(script_folder, tmp_path):
    folder = shutil.copytree(script_folder, tmp_path / "model")
    # With nothing to check, the router has the port to itself, as it has beyond loopback.
    no_gateway = ("--allowed-hosts", "*", "--allowed-origins", "*")
    with running_fleet(folder, "--max-restarts", 1, *no_gateway, exit_status=1) as fleet:
        assert fleet.front.url.endswith(tuple(f":{one.port}" for one in listening(*fleet.front.children("router_p"))))
        (folder / "broken").touch()
        fleet.processes[0].kill()
        wait_for(lambda: "Replica 0 stays down" in fleet.front.log, "the supervisor to give up")
        assert fleet.workers() == {fleet.replicas[1].url} and "The weights are broken." in fleet.front.log
        assert fleet.front.ok("/readiness")["healthy_workers"] == 1
        # Nothing goes on trying the lost replica: its port would take a connection now.
        with socket.create_server(("127.0.0.1", int(fleet.replicas[0].url.rpartition(":")[2]))) as port:
            port.settimeout(3)
            fleet.front.ok("/v1/messages", {"messages": HELLO, "max_tokens": 9})
            with pytest.raises(TimeoutError):
                port.accept()
        rest = fleet.everything()
        fleet.processes[1].kill()
        assert fleet.front.process.wait(PATIENCE_S) == 1 and "Every replica has failed" in fleet.front.log
        assert all(map(gone, rest))


@pytest.mark.slow
def test_a_killed_router_is_restarted_and_learns_the_caches_by_replay(script_folder):
    with running_fleet(script_folder, "--host", "127.0.0.2", "--router-metrics-port", 0) as fleet:
        body = fleet.warm(1)
        fleet.front.children("router_process")[0].kill()
        wait_for(lambda: "The router is ready again" in fleet.front.log, "a new router")
        assert fleet.metrics_url.startswith("http://127.0.0.2:")
        wait_for(lambda: fleet.knows(body), "the replay")
        assert cached_tokens(fleet.front, "/v1/completions", body) == 64


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_outlives_the_supervisor_and_only_sigterm_lets_streams_finish(script_folder, number):
    with running_fleet(script_folder, exit_status=-number if number == signal.SIGKILL else 0) as fleet:
        processes = fleet.everything()
        body = {"prompt": "PAUSE:2." + say("Hello there"), "stream": True} if number == signal.SIGTERM else ENDLESS
        with fleet.front.open("/v1/completions", body) as stream:
            fleet.front.process.send_signal(number)
            ending = read_to_the_end(stream)
        if number == signal.SIGTERM:
            assert "".join(event["choices"][0]["text"] for event in sse(ending)[:-1]) == "Hello there"
        elif number == signal.SIGINT:
            assert "shut down" in sse(ending)[-2]["error"]["message"]
        fleet.front.process.wait(PATIENCE_S)
        assert len(processes) == 6 and wait_for(lambda: all(map(gone, processes)), "every process to end")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 1, "error: The weights are broken."),
        (["--enable-lora", "--lora-dir", "."], 2, "Use --lora-modules"),
        (["--kv-events-config", '{"enable_kv_cache_events": true}'], 2, "start single servers"),
    ],
)
def test_a_fleet_that_cannot_start_says_why(script_folder, tmp_path, flags, status, message):
    folder = shutil.copytree(script_folder, tmp_path / "model")
    (folder / "broken").touch()
    command = serve_command(folder, "-dp", 2, "--device", "cpu", *flags, scripted=True)
    # The pipe ends only when every process that inherited it has.
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_router_stops_trying_a_replica_that_is_lost_while_it_joins_and_later_starts_afresh():
    async def run(held):
        healthy, probes, changed = {"/steady"}, [], asyncio.Event()

        async def answer(request):
            probes.append(request.path)
            return web.Response(status=200 if request.path.removesuffix("/health") in healthy else 503)

        async def until(condition):
            while not condition():
                await asyncio.sleep(0.02)

        *ports, mock = (held.enter_context(bind("127.0.0.1")) for _ in range(5))
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        await web.SockSite(runner, mock).start()
        steady, joining = (f"http://127.0.0.1:{mock.getsockname()[1]}/{name}" for name in ("steady", "joining"))
        ready = [steady]
        settings = ServerSettings(engine=EngineConfig(), router_policy="round_robin")
        router = Router(settings, RouterPorts(*ports), None, lambda: ready)
        aligning = asyncio.create_task(keep_aligned(router, changed))
        try:
            await router.start()
            ready.append(joining)
            await until(lambda: probes.count("/joining/health") >= 2)
            ready.remove(joining)
            changed.set()
            tried = probes.count("/joining/health")
            # The router would try once a second. One try may be on its way.
            await asyncio.sleep(4)
            assert probes.count("/joining/health") <= tried + 1
            healthy.add("/joining")
            ready.append(joining)
            while joining not in await router.listed():
                await asyncio.sleep(0.02)
        finally:
            aligning.cancel()
            await router.end()
            await router.close()
            await runner.cleanup()

    with ExitStack() as held:
        asyncio.run(asyncio.wait_for(run(held), PATIENCE_S))


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["7", "GPU-ab", "2", "3", "4", "5", "6", "0", "1"])

    def shares(replicas, **settings):
        environments = devices.replica_environments(EngineConfig(**settings), replicas)
        return [environment["CUDA_VISIBLE_DEVICES"] for environment in environments]

    assert shares(3) == ["7", "GPU-ab", "2"]
    assert shares(2, tensor_parallel_size=2, pipeline_parallel_size=2) == ["7,GPU-ab,2,3", "4,5,6,0"]
    assert shares(2, device="cpu") == ["", ""]
    with pytest.raises(InputError, match="5 replicas need 10 GPUs, 2 each, and CUDA shows 9"):
        shares(5, tensor_parallel_size=2)
