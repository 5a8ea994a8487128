"""Time to the first token of a long prompt: recomputed, found on the device, and restored from host memory or disk.

python -m benchmarks.offload MODEL results.json [--dummy] [--tokens 8192] [--rounds 3] [--disk FOLDER]

Each restore goes into a pool that is full of other prompts' pages. It must give the very tokens and logprobs of a hit
on the device, and the engine's counters must show where its pages came from.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.core.request import Request
from everyflop.models.config import read_spec
from everyflop.models.loading.hub import resolve_model
from everyflop.models.placement import GIB
from everyflop.support.files import write_json

PAGE_SIZE, ANSWER_TOKENS, BYSTANDER_TOKENS = 32, 8, 64
ids = itertools.count()


def answer(engine, prompt):
    """Milliseconds to the first token, cached tokens, and each token with its logprobs."""
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=5)
    request, first_ms, cached, logprobs = Request(next(ids), prompt, params), None, None, []
    start = time.perf_counter()
    engine.add(request)
    while engine.has_work:
        output = engine.step()
        if request.id in output.started:
            first_ms, cached = 1e3 * (time.perf_counter() - start), output.started[request.id].cached_tokens
        logprobs += output.logprobs.get(request.id, [])
    assert len(logprobs) == ANSWER_TOKENS
    return first_ms, cached, logprobs


def restore(engine, prompt, expected, source):
    before = engine.stats()
    first_ms, cached, logprobs = answer(engine, prompt)
    pages = getattr(engine.stats(), f"offload_{source}_restores") - getattr(before, f"offload_{source}_restores")
    assert pages == (len(prompt) - 1) // PAGE_SIZE == cached // PAGE_SIZE, f"{pages} pages came from the {source}"
    assert logprobs == expected, "the restored run differs from a hit on the device"
    return first_ms


def bystander_gaps(engine, prompt):
    """Milliseconds between the tokens of one stream: alone, and while `prompt` is restored and answered beside it."""
    params = SamplingParams(temperature=0, max_tokens=BYSTANDER_TOKENS, ignore_eos=True)
    stream = Request(next(ids), prompt[-8:], params)
    restored = Request(next(ids), prompt, SamplingParams(temperature=0, max_tokens=1))
    engine.add(stream)
    times, before = [], engine.stats().offload_host_restores
    while engine.has_work:
        if stream.id in engine.step().request_ids:
            times.append(time.perf_counter())
            if len(times) == BYSTANDER_TOKENS // 2:
                engine.add(restored)
    assert engine.stats().offload_host_restores - before == (len(prompt) - 1) // PAGE_SIZE
    alone, beside = np.array_split(1e3 * np.diff(times), 2)
    return {"token_gap_alone_ms": float(np.median(alone)), "longest_token_gap_beside_restore_ms": float(beside.max())}


def bus_bytes_per_second():
    """One plain copy from pinned memory: the ceiling of a restore."""
    host = torch.empty(GIB // 4, dtype=torch.uint8, pin_memory=True)
    device, seconds = host.cuda(), []
    for _ in range(3):
        start = time.perf_counter()
        device.copy_(host)
        seconds.append(time.perf_counter() - start)
    return host.nbytes / min(seconds)


def measure(options):
    spec, on_gpu = read_spec(resolve_model(options.model, weights=False)), torch.cuda.is_available()
    prompt_bytes = spec.kv_elements_per_token * options.tokens * (2 if on_gpu else 4)
    settings = {
        "load_format": "dummy" if options.dummy else "auto",
        "max_model_len": options.tokens + BYSTANDER_TOKENS,
        "max_num_seqs": 4,
        "max_num_batched_tokens": options.tokens,
        "block_size": PAGE_SIZE,
        "num_gpu_blocks_override": 2 * options.tokens // PAGE_SIZE,
        "kv_offload_gb": 4 * prompt_bytes / GIB,
        "kv_offload_dir": options.disk,
    }
    engine, rng = LLM(options.model, **settings).engine, np.random.default_rng(0)

    def fresh():
        return rng.integers(spec.vocab_size, size=options.tokens).tolist()

    def evict():
        return [answer(engine, fresh())[0] for _ in range(2)]

    times = {"recomputed": [], "device": [], "host": []}
    # The first round warms up.
    for _ in range(1 + options.rounds):
        # Recomputing is timed on an empty pool, so it pays nothing for offload.
        engine.reset_prefix_cache()
        times["recomputed"].append(answer(engine, prompt := fresh())[0])
        hit_ms, _, expected = answer(engine, prompt)
        times["device"].append(hit_ms)
        evict()
        times["host"].append(restore(engine, prompt, expected, "host"))
        print({name: round(values[-1], 1) for name, values in times.items()}, flush=True)
    row = {f"{name}_ms": median(values[1:]) for name, values in times.items()}
    row |= {"speedup": row["recomputed_ms"] / row["host_ms"], "tokens": options.tokens, "bytes": prompt_bytes}
    if on_gpu:
        row["bus_bytes_per_second"] = bus_bytes_per_second()
        row["share_of_bound"] = (1e3 * prompt_bytes / row["bus_bytes_per_second"] + row["device_ms"]) / row["host_ms"]
    print(json.dumps(row), flush=True)
    engine.reset_prefix_cache()
    answer(engine, prompt)
    expected = answer(engine, prompt)[2]
    evict()
    row |= bystander_gaps(engine, prompt)
    engine.audit()
    engine.close()
    if options.disk:
        del engine
        row["disk_after_restart_ms"] = restore(LLM(options.model, **settings).engine, prompt, expected, "disk")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("results", type=Path)
    parser.add_argument("--dummy", action="store_true", help="random weights: the folder needs only config.json")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disk", help="also restart, and restore from this folder. Its offloaded pages are deleted.")
    arguments = parser.parse_args()
    result = measure(arguments)
    print(json.dumps(result), flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    write_json(arguments.results, {"format": "everyflop.offload", "format_version": 1, **provenance(device), **result})
