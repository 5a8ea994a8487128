"""Prefill and decode servers behind the real vllm-router, with real NIXL. A single server is the oracle."""

import asyncio
import base64
import http.client
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from everyflop.api.async_engine import AsyncEngine
from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, RequestError
from everyflop.core.kv_transfer import KVTransferConfig, Lease, TransferInfo
from everyflop.engine.client import ProcessConfig
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.frontend import Frontend
from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE
from everyflop.server.tickets import Tickets, TransferParams
from tests.adapters import save_adapter
from tests.bench.harness import command
from tests.server.fleets import JSON, listening
from tests.server.running import running_server, wait_for
from tests.tiny import VOCAB_SIZE, save_tiny_model

PAGE, KEY = 16, "the-key"
INFO = TransferInfo("engine", {"weights": "aa", "--block-size": "16"}, ("127.0.0.1", 5600))
FAMILY = os.environ.get("EVERYFLOP_TEST_FAMILY", "gemma3_text")


def tickets(monkeypatch, role, key="k" * 16):
    monkeypatch.setenv(KEY_VARIABLE, key)
    return Tickets(KVTransferConfig("NixlConnector", role))


def redeem(consumer, ticket, info=INFO):
    return consumer.lease_for(TransferParams(do_remote_prefill=True, remote_request_id=ticket), info, False)


def test_only_a_ticket_as_a_server_with_the_key_wrote_it_names_a_producer(monkeypatch):
    consumer = tickets(monkeypatch, "kv_consumer")
    ticket = tickets(monkeypatch, "kv_producer").issue(Lease("a"), INFO, 9)["remote_request_id"]
    assert redeem(consumer, ticket) == Lease("a", INFO.side_channel)
    data = base64.urlsafe_b64decode(ticket)
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    foreign = tickets(monkeypatch, "kv_producer", "x" * 16).issue(Lease("a"), INFO, 9)["remote_request_id"]
    for wrong in [
        None,
        "",
        "é",
        "cmpl-1",
        ticket[:-8],
        foreign,
        *(base64.urlsafe_b64encode(x).decode() for x in changed),
    ]:
        with pytest.raises(RequestError, match=KEY_VARIABLE):
            redeem(consumer, wrong)
    with pytest.raises(RequestError, match=r"differ in --block-size \(16 there, 32 here\)\.$"):
        redeem(consumer, ticket, replace(INFO, facts=INFO.facts | {"--block-size": "32"}))


@pytest.mark.parametrize(
    ("role", "params", "stream", "message"),
    [
        ("kv_consumer", TransferParams(True), False, "kv_role is kv_consumer"),
        ("kv_producer", TransferParams(False, True), False, "kv_role is kv_producer"),
        ("kv_both", TransferParams(True, True), False, "not both"),
        ("kv_both", TransferParams(True), True, "cannot be streamed"),
    ],
)
def test_a_request_for_the_other_role_is_refused(monkeypatch, role, params, stream, message):
    with pytest.raises(RequestError, match=message):
        tickets(monkeypatch, role).lease_for(params, INFO, stream)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--disaggregate", "2"], "such as 1:3"),
        (["--disaggregate", "0:2"], "at least one of each"),
        (["--disaggregate", "1P1D", "-dp", 2], "Leave out --data-parallel-size"),
        (["--disaggregate", "1:1", "-tp", 2], "tensor_parallel_size"),
        (["--kv-transfer-config.kv_connector", "NixlConnector"], "kv_role"),
        (["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}', "-dp", 2], "--disaggre"),
    ],
)
def test_a_fleet_that_cannot_be_is_refused_before_anything_loads(flags, message):
    with pytest.raises(InputError, match=message):
        command("serve", "no-such-model", *flags)


def test_tickets_follow_the_engine_across_a_restart(script_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    async def restart():
        config = EngineConfig(model=str(script_folder))
        process = ProcessConfig(engine_class="tests.server.scripted_engine:ScriptedEngine")
        engine, seen = AsyncEngine(config, Frontend(config, FrontendConfig()), process), []
        for _ in range(2):
            await engine.client.start()
            seen.append(engine.frontend.info)
            await engine.client.stop()
        assert seen[0] is not seen[1] is engine.client.info

    asyncio.run(restart())


def test_a_fleet_without_a_key_starts_and_its_router_knows_each_replica_once(script_folder):
    pytest.importorskip("nixl", reason="NIXL has wheels for Linux only")
    with running_server(script_folder, "--disaggregate", "2:1", "--stall-timeout", 60, scripted=True) as front:
        roles = sorted(one["worker_type"] for one in front.ok("/workers")["workers"])
        assert roles == ["decode", "prefill", "prefill"]
        assert front.metric("vllm:num_requests_running", engine="2") == 0


def mixed_requests(count, seed=0):
    """Every protocol, streamed and not, greedy and seeded, with shared starts, samples, grammars and an adapter."""
    rng = random.Random(seed)
    starts = [rng.choices(range(7, VOCAB_SIZE), k=rng.randrange(100)) for _ in range(20)]

    def ids():
        return rng.choice(starts) * rng.randrange(2) + rng.choices(range(7, VOCAB_SIZE), k=rng.randint(1, 150))

    for _ in range(count):
        text, length = "".join(chr(97 + token % 26) for token in ids()), rng.randint(1, 6)
        messages, with_ids = [{"role": "user", "content": text}], {"max_tokens": length, "return_token_ids": True}
        path, body = rng.choice(
            [
                ("/v1/completions", {"prompt": ids()} | with_ids),
                ("/v1/completions", {"prompt": text, "stream": True} | with_ids),
                ("/v1/completions", {"prompt": [ids(), ids()], "cache_salt": "salt"} | with_ids),
                ("/v1/completions", {"prompt": ids(), "n": 2} | with_ids),
                ("/v1/completions", {"prompt": ids(), "structured_outputs": {"regex": "[a-m]+"}} | with_ids),
                ("/v1/chat/completions", {"messages": messages} | with_ids),
                ("/v1/chat/completions", {"messages": messages, "stream": True} | with_ids),
                ("/v1/messages", {"messages": messages, "max_tokens": length}),
                ("/v1/responses", {"input": text, "max_output_tokens": length}),
            ]
        )
        sampling = {"temperature": rng.randrange(2), "seed": rng.randrange(1000)}
        yield path, body | sampling | {"model": rng.choice(["base", "base", "tuned"])}


def written(server, path, body):
    """The token ids, or the text on protocols that have none."""
    if body.get("stream"):
        *chunks, end = server.events(path, body)
        assert end == "[DONE]"
        return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ()]
    answer = server.ok(path, body)
    if "choices" in answer:
        return [choice["token_ids"] for choice in answer["choices"]]
    parts = answer["content"] if "content" in answer else [part for one in answer["output"] for part in one["content"]]
    return [part.get("text") for part in parts]


def send_all(send, requests):
    with ThreadPoolExecutor(24) as threads:
        return list(threads.map(lambda request: send(*request), requests))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("nixl", reason="NIXL has wheels for Linux only")
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), FAMILY)
    adapter = save_adapter(folder, tmp_path_factory.mktemp("adapter"))
    flags = "--device", "cpu", "--dtype", "float32", "--block-size", PAGE, "--stall-timeout", 60
    return folder, *flags, "--served-model-name", "base", "--enable-lora", "--lora-modules", f"tuned={adapter}"


@pytest.fixture(scope="module")
def alone(model):
    with running_server(*model) as server:
        yield server


@pytest.fixture(scope="module")
def oracle(alone):
    requests = list(mixed_requests(500))
    return requests, send_all(lambda *request: written(alone, *request), requests)


@pytest.fixture(scope="module")
def fleet(model):
    lease = "--kv-transfer-config", '{"kv_connector_extra_config": {"kv_lease_duration": 10}}'
    with running_server(*model, "--disaggregate", "1:1", "--api-key", KEY, *lease) as front:
        front.headers = JSON | {"Authorization": f"Bearer {KEY}"}
        yield front


def pulled_pages(fleet):
    return fleet.metric("everyflop:kv_transfer_pages_total", engine="1")


@pytest.mark.slow
def test_500_mixed_requests_give_the_single_servers_tokens_and_decode_computes_one_page_of_each(fleet, alone, oracle):
    requests, expected = oracle
    assert send_all(lambda *request: written(fleet, *request), requests) == expected
    last_pages = 0
    for path, body in requests:
        route = "/v1/chat/completions" if path == "/v1/messages" else path
        prompts = alone.ok(f"{route}/render", body)
        for prompt in prompts if isinstance(prompts, list) else [prompts]:
            last_pages += body.get("n", 1) * ((len(prompt["token_ids"]) - 1) % PAGE + 1)
    # No prompt can cost less than its last page, so the sum shows that none cost more.
    asked, found = (fleet.metric(f"vllm:prefix_cache_{name}_total", engine="1") for name in ("queries", "hits"))
    assert asked - found == last_pages
    assert pulled_pages(fleet) > 1000
    for name in ("vllm:num_preemptions", "everyflop:kv_transfer_failures", "everyflop:kv_transfer_expired_leases"):
        assert fleet.metric(f"{name}_total") == 0
    fleet.wait_until_idle()


@pytest.mark.slow
def test_the_other_routes_work_and_nothing_listens_beyond_loopback(fleet, alone):
    everything = psutil.Process(fleet.process.pid).children(recursive=True)
    assert all(address.ip.startswith("127.") for process in everything for address in listening(process))
    assert fleet.call("/v1/models", headers={"Authorization": "Bearer wrong"})[0] == 401
    assert fleet.call("/remove_worker?url=x", {})[0] in (403, 404)
    text = "one two three " * 9
    # One connection, whose requests go to the router and to a replica by turns.
    with fleet.openai(KEY) as client:
        first = client.responses.create(model="base", input=text, max_output_tokens=5, temperature=0)
        assert client.responses.retrieve(first.id).output_text == first.output_text
        before = pulled_pages(fleet)
        client.responses.create(model="base", input=text, max_output_tokens=5, previous_response_id=first.id)
        assert pulled_pages(fleet) > before
        assert [one.id for one in client.models.list()] == ["base", "tuned"]
    for options in ({"use_beam_search": True, "n": 2}, {"echo": True, "logprobs": 1}):
        body = {"prompt": text, "max_tokens": 3, "temperature": 0} | options
        ours, theirs = ([one["text"] for one in each.ok("/v1/completions", body)["choices"]] for each in (fleet, alone))
        assert ours == theirs
    body = {"token_ids": list(range(10, 60)), "sampling_params": {"max_tokens": 3, "temperature": 0}}
    before = pulled_pages(fleet)
    assert written(fleet, "/inference/v1/generate", body) == written(alone, "/inference/v1/generate", body)
    assert pulled_pages(fleet) > before and fleet.metric("everyflop:kv_transfer_failures_total") == 0
    assert alone.call("/v1/completions", {"prompt": "a", "kv_transfer_params": {"do_remote_decode": True}})[0] == 400


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_with_a_server_killed_mid_run_none_hangs_and_no_page_leaks(fleet, oracle, victim):
    def attempt(index, path, body):
        if index == 40:
            for process in doomed:
                process.send_signal(signal.SIGKILL)
        # A time-out is no clean failure, and is not caught.
        with suppress(AssertionError, ConnectionError, http.client.HTTPException, ValueError):
            return written(fleet, path, body)

    url = next(one["url"] for one in fleet.ok("/workers")["workers"] if one["worker_type"] == victim)
    (replica,) = [one for one in fleet.children("replica_process") if url.endswith(f":{listening(one)[0].port}")]
    doomed, restarts = [*replica.children(), replica], fleet.log.count("is ready again")
    requests, expected = (part[:120] for part in oracle)
    fleet.ok("/reset_prefix_cache", {})
    answers = send_all(attempt, [(index, *request) for index, request in enumerate(requests)])
    assert all(answer in (None, wanted) for answer, wanted in zip(answers, expected, strict=True))
    # The other replica has served whole requests meanwhile.
    assert answers[-1] is not None
    wait_for(lambda: fleet.log.count("is ready again") > restarts, "the restart")
    fleet.wait_until_idle()
    before, prompts = pulled_pages(fleet), mixed_requests(10_000, seed=victim)
    wait_for(lambda: [written(fleet, *next(prompts))] and pulled_pages(fleet) > before, "pages to move again")
