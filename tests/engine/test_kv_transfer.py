"""Two engines in this process, with real NIXL between them. An engine that works alone is the oracle."""

import os
import random
import secrets
import shutil
import socket
import threading
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import psutil
import pytest

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.core.kv_transfer import Lease
from everyflop.core.request import Request
from everyflop.engine.engine import Engine
from everyflop.kv_cache.connectors.transfer.agent import Agent
from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE, transfer_key
from everyflop.kv_cache.connectors.transfer.slots import Slot
from everyflop.kv_cache.connectors.transfer.wire import Link, TransferError
from tests.adapters import save_adapter
from tests.engine.common import exactly, random_ids
from tests.server.running import wait_for
from tests.tiny import save_tiny_model

pytest.importorskip("nixl", reason="NIXL has wheels for Linux only")

IDS, PAGE, PROMPT = count(), 16, random_ids(100)
MODELS = {
    "llama": ("llama", {}),
    "windows": ("mistral", {"sliding_window": 20}),
    "mixed": ("gemma3_text", {}),
    "recurrent": ("qwen3_5_text", {}),
    "latent": ("deepseek_v3", {}),
}


@pytest.fixture(scope="module", autouse=True)
def environment():
    with patch.dict(os.environ, {KEY_VARIABLE: "k" * 32, "VLLM_NIXL_SIDE_CHANNEL_PORT": "0"}):
        yield


def start(folder, role=None, transfer=None, extra=None, **settings):
    if role:
        # Slots of a few pages, so that a prompt crosses in several parts.
        own = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_size": 100_000}
        settings["kv_transfer_config"] = own | {"kv_connector_extra_config": extra or {}} | (transfer or {})
    defaults = {"dtype": "float32", "block_size": PAGE, "gpu_memory_utilization": 0.1, "max_num_batched_tokens": 64}
    return Engine(EngineConfig(model=str(folder), **defaults | {"max_num_seqs": 8, "enforce_eager": True} | settings))


@contextmanager
def pair(folder, **settings):
    with (
        closing(start(folder, "kv_producer", **settings)) as one,
        closing(start(folder, "kv_consumer", **settings)) as two,
    ):
        yield one, two
        for engine in (one, two):
            assert_empty(engine)


def assert_empty(engine):
    wait_for(lambda: not engine.take_back_pages(), "the leases to end")
    engine.audit()
    assert engine.stats().held_pages == 0


def finish(engine, requests):
    """Each request's tokens, and how many of its prompt's were not computed."""
    tokens, cached = {request.id: [] for request in requests}, {}
    while engine.has_work:
        output = engine.step()
        engine.audit()
        for request_id, token in zip(output.request_ids, output.token_ids, strict=True):
            tokens[request_id].append(token)
        cached |= {request_id: started.cached_tokens for request_id, started in output.started.items()}
        assert not any(end.error for end in output.finished.values()), output.finished
    return [(tokens[request.id], cached[request.id]) for request in requests]


def add(engine, prompts, length=6, lease=None, **fields):
    requests = [Request(next(IDS), prompt, exactly(length), lease=lease, **fields) for prompt in prompts]
    for request in requests:
        engine.add(request)
    return requests


def generate(engine, prompts, length=6, lease=None, **fields):
    return finish(engine, add(engine, prompts, length, lease, **fields))


def prefill(engine, prompts, **fields):
    lease = Lease(secrets.token_hex())
    generate(engine, prompts, 1, lease, **fields)
    return replace(lease, producer=engine.info.kv_transfer.side_channel)


def expected(alone, prompts, **fields):
    answers = generate(alone, prompts, **fields)
    return [(tokens, (len(one) - 1) // PAGE * PAGE) for (tokens, _), one in zip(answers, prompts, strict=True)]


@pytest.fixture(scope="module")
def alone(tiny):
    return start(tiny)


@pytest.fixture(scope="module")
def folder(alone):
    return alone.config.model


@pytest.mark.parametrize("name", MODELS)
def test_the_decode_side_computes_one_page_at_most_and_writes_the_same_tokens(tmp_path, name):
    folder, rng = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1]), random.Random(0)
    prompts = [random_ids(length, seed=length) for length in (1, 16, 17, 32, 64, 65, 66, 129, 150)]
    prompts += [prompts[-1][: rng.randrange(150)] + random_ids(rng.randrange(1, 40), seed) for seed in range(3)]
    wanted = expected(start(folder), prompts)
    with pair(folder, async_scheduling=True, num_gpu_blocks_override=160) as (producer, consumer):
        leases = [prefill(producer, [prompt]) for prompt in prompts[:8]]
        # Several prompts under one lease.
        leases += [prefill(producer, prompts[8:])] * 4
        # Whatever is not leased is overwritten.
        generate(producer, [random_ids(300, seed) for seed in range(1000, 1008)], 1)
        requests = [add(consumer, [one], lease=lease)[0] for one, lease in zip(prompts, leases, strict=True)]
        assert finish(consumer, requests) == wanted
        assert consumer.stats().transfer_failures == 0
    assert producer.stats().transfer_leases == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "nvfp4"},
        {"enable_prefix_caching": False},
        {"speculative_config": "itself"},
        {"transfer": {"kv_buffer_device": "cpu", "kv_buffer_size": 1}},
    ],
    ids=str,
)
def test_other_settings_give_what_they_give_alone(folder, settings):
    if "speculative_config" in settings:
        settings = {"speculative_config": {"model": folder, "num_speculative_tokens": 2}}
    wanted = expected(start(folder, **settings), [PROMPT])
    with pair(folder, **settings) as (producer, consumer):
        assert generate(consumer, [PROMPT], lease=prefill(producer, [PROMPT])) == wanted
        assert generate(consumer, [PROMPT])[0][1] == 96 * consumer.config.enable_prefix_caching


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pages"), [("mixed", 50), ("recurrent", 20)])
def test_random_traffic_through_small_pools_with_aborts(tmp_path, name, pages):
    folder, rng = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1]), random.Random(1)
    prompts = [PROMPT[: rng.randrange(60)] + random_ids(rng.randrange(1, 60), seed) for seed in range(60)]
    wanted, sizes = expected(start(folder), prompts), {"num_gpu_blocks_override": pages, "max_num_seqs": 3}
    with pair(folder, async_scheduling=True, extra={"kv_lease_duration": 1000}, **sizes) as (producer, consumer):
        for index, prompt in enumerate(prompts):
            producer.add(Request(index, prompt, exactly(1), lease=Lease(f"lease {index}")))
        tokens, aborted = defaultdict(list), set()
        while producer.has_work or consumer.has_work:
            for index in producer.step().finished if producer.has_work else ():
                lease = Lease(f"lease {index}", producer.info.kv_transfer.side_channel)
                consumer.add(Request(index, prompts[index], exactly(6), lease=lease))
            output = consumer.step()
            for index, token in zip(output.request_ids, output.token_ids, strict=True):
                tokens[index].append(token)
            assert all(started.cached_tokens == wanted[index][1] for index, started in output.started.items())
            if rng.random() < 0.03 and (open_ids := list(consumer.loop.scheduler.sequences)):
                aborted.add(index := rng.choice(open_ids))
                consumer.abort(index)
            producer.audit()
            consumer.audit()
        assert all(tokens[index] == wanted[index][0] for index in set(range(60)) - aborted)
        assert consumer.stats().transfer_failures == 0


def test_engines_name_what_they_differ_in(folder, tmp_path):
    def facts(folder, **settings):
        with closing(start(folder, "kv_consumer", **settings)) as engine:
            return engine.info.kv_transfer.facts.items()

    ours = facts(folder)
    assert facts(shutil.copytree(folder, tmp_path / "moved"), max_num_seqs=2) == ours
    for theirs, name in (
        (facts(save_tiny_model(tmp_path / "tuned", seed=1)), "weights"),
        (facts(folder, kv_cache_dtype="fp8"), "--kv-cache-dtype"),
        (facts(folder, kv_cache_dtype="nvfp4"), "--kv-cache-dtype"),
        (facts(folder, block_size=32), "--block-size"),
    ):
        assert list(dict(theirs - ours)) == [name]


def test_a_lease_serves_only_its_own_prompt_adapter_and_salt(folder, tmp_path):
    adapter, alone = save_adapter(folder, tmp_path), start(folder, enable_lora=True)
    with pair(folder, enable_lora=True) as (producer, consumer):
        (key,) = {engine.load_adapter(adapter) for engine in (alone, producer, consumer)}
        base, tuned = expected(alone, [PROMPT]), expected(alone, [PROMPT], adapter=key)
        assert base != tuned
        assert generate(consumer, [PROMPT], lease=prefill(producer, [PROMPT], adapter=key), adapter=key) == tuned
        # The producer has all of these in its cache, but under other leases or none.
        others = prefill(producer, [PROMPT])
        for prompt, fields in ([PROMPT, {"adapter": key}], [PROMPT, {"cache_salt": "a"}], [PROMPT[1:], {}]):
            assert generate(consumer, [PROMPT], lease=prefill(producer, [prompt], **fields)) == [(base[0][0], 0)]
            consumer.reset_prefix_cache()
        assert generate(consumer, [PROMPT], lease=others) == base


def test_offload_works_on_both_sides(folder, alone):
    def evict(engine):
        generate(engine, [random_ids(150, seed) for seed in (1, 2)], 1)

    with pair(folder, kv_offload_gb=0.01, num_gpu_blocks_override=12) as (producer, consumer):
        generate(producer, [PROMPT])
        evict(producer)
        generate(consumer, [PROMPT[::-1]])
        assert generate(consumer, [PROMPT], lease=prefill(producer, [PROMPT])) == expected(alone, [PROMPT])
        assert producer.stats().offload_host_restores == consumer.stats().transfer_pages == 6
        # What the pull evicted was saved, and so is what it brought.
        evict(consumer)
        for prompt in (PROMPT[::-1], PROMPT):
            assert generate(consumer, [prompt]) == expected(alone, [prompt])


def test_a_lease_ends_by_its_deadline_unless_a_waiting_request_renews_it(folder, alone):
    with pair(folder, extra={"kv_lease_duration": 1}) as (producer, consumer):
        renewed = add(consumer, [PROMPT], lease=prefill(producer, [PROMPT]))
        lapsed = prefill(producer, [PROMPT[::-1]])
        wait_for(lambda: producer.take_back_pages() and producer.stats().transfer_expired_leases, "the deadline")
        assert producer.stats().held_pages == 6
        assert finish(consumer, renewed) == expected(alone, [PROMPT])
        assert generate(consumer, [PROMPT[::-1]], lease=lapsed) == [(expected(alone, [PROMPT[::-1]])[0][0], 0)]


def test_a_full_hit_and_an_abort_release_the_lease(folder):
    with pair(folder, extra={"kv_lease_duration": 1000}) as (producer, consumer):
        generate(consumer, [PROMPT])
        generate(consumer, [PROMPT] * 2, lease=prefill(producer, [PROMPT] * 2))
        assert_empty(producer)
        assert consumer.stats().transfer_pages == 0
        for steps in (0, 1):
            (request,) = add(consumer, [PROMPT[::-1]], lease=prefill(producer, [PROMPT[::-1]]))
            for _ in range(steps):
                consumer.step()
            consumer.abort(request.id)
            assert_empty(producer)


def test_leases_hold_back_new_prompts_but_never_their_own(folder, alone):
    prompts = [random_ids(100, seed) for seed in range(3)]
    with pair(folder, extra={"kv_lease_duration": 1000}, num_gpu_blocks_override=10) as (producer, consumer):
        lease, waiting = prefill(producer, prompts[:1]), add(producer, prompts[1:2])
        assert not any(producer.step().request_ids for _ in range(5))
        assert generate(consumer, prompts[:1], lease=lease) == expected(alone, prompts[:1])
        finish(producer, waiting)
        # Together they do not fit, and no one can read them before all are done.
        answers = generate(consumer, prompts, lease=prefill(producer, prompts))
        assert [tokens for tokens, _ in answers] == [tokens for tokens, _ in expected(alone, prompts)]


def test_pages_that_lose_their_lease_while_they_are_packed_are_not_used(folder, alone):
    pack = Slot.pack

    def overwritten(slot, pool, pages, after):
        producer.connector._leases.release([lease.id])
        pack(slot, pool, [page + 20 for page in pages], after)

    with pair(folder) as (producer, consumer), patch.object(Slot, "pack", overwritten):
        lease = prefill(producer, [PROMPT])
        assert generate(consumer, [PROMPT], lease=lease) == [(expected(alone, [PROMPT])[0][0], 0)]


def test_a_stalled_read_is_recomputed_and_its_late_bytes_do_no_harm(folder, alone, caplog):
    resumed, has_ended = threading.Event(), Agent.has_ended
    with pair(folder, extra={"kv_transfer_timeout": 1}) as (producer, consumer):
        with patch.object(Agent, "has_ended", lambda *both: resumed.is_set() and has_ended(*both)):
            assert generate(consumer, [PROMPT], lease=prefill(producer, [PROMPT]))[0][1] == 0
            assert "nothing arrived for 1 s" in caplog.text
            storage = consumer.runner.model.storage.zero_()
            consumer.reset_prefix_cache()
            resumed.set()
            wait_for(lambda: consumer.connector._means.free.qsize() == 4, "the slots to come back")
            assert not storage.any()
        assert generate(consumer, [PROMPT], lease=prefill(producer, [PROMPT])) == expected(alone, [PROMPT])


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_producer_that_is_gone_costs_a_recompute_or_one_request(folder, alone, policy):
    with pair(folder, transfer={"kv_load_failure_policy": policy}) as (producer, consumer):
        lease = prefill(producer, [PROMPT])
        producer.close()
        if policy == "fail":
            (request,) = add(consumer, [PROMPT], lease=lease)
            end = wait_for(lambda: consumer.step().finished.get(request.id), "the failure")
            assert f"prefill server at 127.0.0.1:{lease.producer[1]}" in end.error
            lease = None
        assert generate(consumer, [PROMPT], lease=lease) == [(expected(alone, [PROMPT])[0][0], 0)]
        assert consumer.stats().transfer_failures == 1


def test_only_loopback_is_open_and_the_side_channel_wants_the_key(folder, alone):
    with pair(folder) as (producer, consumer):
        listening = [one.laddr.ip for one in psutil.Process().net_connections("inet") if one.status == "LISTEN"]
        assert len(listening) >= 3 and set(listening) <= {"127.0.0.1", "::1"}
        lease = prefill(producer, [PROMPT])
        with socket.create_connection(lease.producer) as stranger, pytest.raises(ConnectionError):
            Link(stranger).answer_greeting(b"another key")
        with socket.create_connection(lease.producer) as member:
            (link := Link(member)).answer_greeting(transfer_key())
            member.sendall(b"\xff" * 64)
            with pytest.raises(ConnectionError):
                while True:
                    link.receive(object)
        assert generate(consumer, [PROMPT], lease=lease) == expected(alone, [PROMPT])


def test_nothing_is_sent_to_another_program_on_the_producers_port():
    ours = socket.create_server(("127.0.0.1", 0))
    with ours, socket.create_connection(ours.getsockname()) as connection, ours.accept()[0] as theirs:
        theirs.sendall(b"220 another protocol, ready\r\n")
        with pytest.raises(TransferError, match="no prefill server"):
            Link(connection).answer_greeting(b"key")
        connection.shutdown(socket.SHUT_WR)
        assert theirs.recv(100) == b""


def test_one_users_servers_share_a_private_key_file(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert transfer_key() == transfer_key()
    (path,) = (tmp_path / "everyflop").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"transfer": {"kv_connector": "LMCacheConnectorV1"}}, {}, "must be NixlConnector"),
        ({"transfer": {"kv_role": "prefill"}}, {}, "kv_role"),
        ({"extra": {"kv_lease_durations": 1}}, {}, "kv_lease_durations"),
        ({"extra": {"bidirectional_kv_xfer": True}}, {}, "bidirectional_kv_xfer"),
        ({"extra": {"backends": ["NOPE"]}}, {}, "no backend 'NOPE'"),
        ({"enable_sleep_mode": True}, {}, "enable_sleep_mode"),
        ({"tensor_parallel_size": 2}, {}, "tensor_parallel_size"),
        ({}, {"VLLM_NIXL_SIDE_CHANNEL_HOST": "0.0.0.0"}, "address at which other servers reach"),
        ({}, {"VLLM_NIXL_SIDE_CHANNEL_PORT": "tcp"}, "must be a port number"),
        ({}, {KEY_VARIABLE: "short"}, "at least 16 characters"),
    ],
)
def test_wrong_settings_are_refused_by_name(folder, settings, variables, message):
    with patch.dict(os.environ, variables), pytest.raises(InputError, match=message):
        start(folder, "kv_producer", **settings)
