"""Moves KV pages between two processes with NIXL: how fast, by which of UCX's transports, and with what answers.

python -m benchmarks.kv_transfer rate results.json [--device cpu] [--pages 512] [--variants default]
python -m benchmarks.kv_transfer tokens MODEL [--device cpu]

`rate` times the pull of a prompt's pages, of Llama-3.1-8B's shape and scattered over the pool, and checks
every byte. `tokens` runs a prefill and a decode engine, and compares the answers with the prefill engine's own.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import re
import secrets
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from statistics import median

import torch

from everyflop import SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.core.config import EngineConfig
from everyflop.core.kv_transfer import PORT_VARIABLE, KVTransferConfig, Lease
from everyflop.core.request import Request
from everyflop.engine.engine import Engine
from everyflop.hardware.device import device_name
from everyflop.kv_cache.connectors.transfer.agent import Agent
from everyflop.kv_cache.connectors.transfer.consumer import Consumer, Means, Pull
from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE, transfer_key
from everyflop.kv_cache.connectors.transfer.leases import Leases
from everyflop.kv_cache.connectors.transfer.producer import Producer, listen
from everyflop.kv_cache.connectors.transfer.slots import SLOTS, Slot, mark_stream
from everyflop.support.files import write_json

# 16 tokens of 32 layers' keys and values, as 64-bit words.
PLANES, WORDS = 64, 16 * 1024 * 2 // 8
DEFAULT_BUFFER = KVTransferConfig("NixlConnector", "kv_both").kv_buffer_size
ROUNDS, ROUNDS_S, PATIENCE_S = 7, 1.0, 15
# UCX's variables, kv_buffer_size, and whether kv_buffer_device is cpu.
VARIANTS = {
    "default": ({}, DEFAULT_BUFFER, False),
    "small-buffers": ({}, 1 << 28, False),
    "host-buffers": ({}, 1 << 28, True),
    "tcp": ({"UCX_TLS": "tcp,cuda_copy"}, 1 << 28, False),
}
FORK = multiprocessing.get_context("fork")


@contextmanager
def processes(*works):
    """Each of `works` gets an end of one pipe, and a second pipe for its result. Yields the last one's."""
    (results, answer), ends = FORK.Pipe(duplex=False), FORK.Pipe()
    children = [FORK.Process(target=work, args=(end, answer)) for work, end in zip(works, ends, strict=True)]
    for child in children:
        child.start()

    def result(patience_s):
        deadline = time.monotonic() + patience_s
        while not results.poll(0.05):
            if time.monotonic() > deadline or any(child.exitcode for child in children):
                return {"failure": f"no result; exit codes {[child.exitcode for child in children]}"}
        return results.recv()

    try:
        yield result
    finally:
        for child in children:
            child.kill()
            child.join()


def seconds(device, work):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def measure_rate(device, count, variables, buffer_bytes, on_host, log):
    keys = [number.to_bytes(16) for number in range(count)]

    def side(seed):
        """A pool whose every word differs, the pages of `keys` in it, its slots, and its agent."""
        os.environ.update(variables)
        pool = torch.arange(PLANES * count * WORDS, device=device).view(PLANES, count, WORDS)
        slots = [Slot([[pool]], buffer_bytes, on_host) for _ in range(SLOTS)]
        for slot in slots:
            slot.warm_up()
        return pool, random.Random(seed).sample(range(count), count), slots, Agent(["UCX"], slots, loopback_only=True)

    def produce(pipe, answer):
        (pool, pages, slots, agent), leases, listener = side(0), Leases(1000), listen(("127.0.0.1", 0))
        leases.add("lease", [dict(zip(keys, pages, strict=True))])
        leases.seal(mark_stream(pool.device))
        Producer(listener, transfer_key(), agent, slots, leases, PATIENCE_S)
        pipe.send((listener.getsockname(), pages))
        pipe.recv()

    def consume(pipe, answer):
        os.environ.update(UCX_PROTO_INFO="y", UCX_LOG_FILE=str(log))
        pool, pages, slots, agent = side(1)
        (address, sources), means = pipe.recv(), Means(transfer_key(), agent, slots, SimpleQueue(), PATIENCE_S)
        for slot in slots:
            means.free.put(slot)
        consumer, original, times = Consumer(address, means), pool.clone(), []
        copy_s = median(seconds(device, lambda: pool.copy_(original)) for _ in range(ROUNDS))
        while len(times) < 2 or (len(times) <= ROUNDS and sum(times[1:]) < ROUNDS_S):
            seconds(device, pool.zero_)
            ended = threading.Event()
            pull = Pull("lease", [dict(zip(keys, pages, strict=True))], mark_stream(pool.device), ended.set)
            consumer.pull(pull)
            ended.wait()
            if pull.failure or not all(
                torch.equal(own[pages], plane[sources]) for own, plane in zip(pool, original, strict=True)
            ):
                return answer.send({"failure": pull.failure or "the bytes differ"})
            times.append(pull.ended_at - pull.began_at)
        slot, part, after = slots[0], pages[: slots[0].most_pages[0]], mark_stream(pool.device)
        packs = {
            f"{way.__name__}_gb_s": len(part)
            * slot.page_bytes[0]
            / 1e9
            / median(seconds(device, lambda way=way: way(0, part, after)) for _ in range(ROUNDS))
            for way in (slot.pack, slot.unpack)
        }
        pull_s = median(times[1:])
        rates = {"gb_s": pool.nbytes / pull_s / 1e9, "copy_gb_s": pool.nbytes / copy_s / 1e9} | packs
        # UCX's log is buffered.
        ctypes.CDLL(None).fflush(None)
        answer.send(
            {"device": device_name(pool.device), "bytes": pool.nbytes, "first_ms": 1e3 * times[0], "ms": 1e3 * pull_s}
            | rates
        )

    with processes(produce, consume) as result:
        return result(PATIENCE_S)


def read_transport(log):
    """UCX prints a table of protocols by size for each kind of operation. This is the last row for reads."""
    tables = re.findall(r"remote memory read by ucp_get.*\n((?:.*[|+]\s*\n)+)", log)
    rows = [row for table in tables for row in re.findall(r"\.\.inf \|(.*)\|\s*$", table, re.MULTILINE)[:1]]
    return " ".join(rows[-1].split()) if rows else None


def rate(arguments):
    results, began = {}, time.monotonic()
    for name in arguments.variants:
        with tempfile.TemporaryDirectory() as folder:
            (log := Path(folder) / "ucx.log").touch()
            result = results[name] = measure_rate(arguments.device, arguments.pages, *VARIANTS[name], log)
            result["transport"] = read_transport(text := log.read_text())
        shown = {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
        print(f"{time.monotonic() - began:5.1f} s  {name}: {shown}", flush=True)
        if "failure" in result or not result["transport"]:
            print(text[-1500:], flush=True)
    hardware = next((result["device"] for result in results.values() if "device" in result), arguments.device)
    record = {"format": "everyflop.kv_transfer", "format_version": 1, **provenance(hardware)}
    write_json(arguments.results, record | {"nixl": version("nixl"), "variants": results})


def answer_of(engine, prompt, length, lease=None):
    """Each token with its logprobs, and the prompt's tokens that were not computed."""
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, logprobs=5)
    engine.add(Request(0, prompt, params, lease=lease))
    logprobs, cached = [], 0
    while engine.has_work:
        output = engine.step()
        logprobs += output.logprobs.get(0, [])
        cached += sum(start.cached_tokens for start in output.started.values())
    return logprobs, cached


def tokens(arguments):
    prompts = [random.Random(length).choices(range(10, 300), k=length) for length in arguments.lengths]

    def start(role):
        transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
        transfer["kv_buffer_size"] = 1 << 25
        sizes = {"max_model_len": max(arguments.lengths) + 32, "max_num_seqs": 4, "max_num_batched_tokens": 256}
        config = EngineConfig(model=arguments.model, device=arguments.device, gpu_memory_utilization=0.05, **sizes)
        return Engine(replace(config, kv_cache_dtype=arguments.kv_cache_dtype, kv_transfer_config=transfer))

    def produce(pipe, answer):
        engine = start("kv_producer")
        pipe.recv()
        for prompt in prompts:
            answer_of(engine, prompt, 1, lease := Lease(secrets.token_hex()))
            pipe.send(replace(lease, producer=engine.info.kv_transfer.side_channel))
            pipe.send(answer_of(engine, prompt, 16))
            pipe.recv()

    def consume(pipe, answer):
        engine, same = start("kv_consumer"), []
        pipe.send(None)
        for prompt in prompts:
            ours = answer_of(engine, prompt, 16, pipe.recv())
            same.append(ours == pipe.recv() and len(prompt) - ours[1] <= engine.info.page_size and len(ours[0]) == 16)
            pipe.send(None)
        counts = {name: getattr(engine.stats(), f"transfer_{name}") for name in ("bytes", "microseconds", "failures")}
        answer.send({"same_tokens_and_logprobs": same} | counts)

    with processes(produce, consume) as result:
        print(found := result(arguments.seconds))
    raise SystemExit(not all(found.get("same_tokens_and_logprobs", [False])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    rating, answering = commands.add_parser("rate"), commands.add_parser("tokens")
    rating.add_argument("results", type=Path)
    rating.add_argument("--pages", type=int, default=512)
    rating.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    answering.add_argument("--seconds", type=float, default=600, help="Give up after this long.")
    answering.add_argument("model")
    answering.add_argument("--lengths", type=int, nargs="+", default=[33, 400, 2000])
    answering.add_argument("--kv-cache-dtype", default="auto")
    for command, work in ((rating, rate), (answering, tokens)):
        command.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
        command.set_defaults(work=work)
    os.environ.update({KEY_VARIABLE: secrets.token_hex(), PORT_VARIABLE: "0"})
    (arguments := parser.parse_args()).work(arguments)


if __name__ == "__main__":
    main()
