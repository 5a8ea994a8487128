"""Paged decode attention against FlashInfer, timed in turns on the same pages.

    python -m benchmarks.decode_attention results.json

With no file it only compiles FlashInfer's two kernels, side by side, into FlashInfer's own cache.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import flashinfer
import torch

from benchmarks.timing import HEAD_DIM, HEADS, KV_HEADS, attention_inputs, graph_timer, relative_error
from everyflop.bench.provenance import provenance
from everyflop.hardware.ceilings import measure_ceilings
from everyflop.kernels.attention.paged import paged_attention, plan_attention
from everyflop.runner.sizing import GPU_PAGE_SIZE
from everyflop.support.files import write_json

SIZES = [(1, 32768), (32, 2048), (256, 1024), (2048, 192)]


def peer(queries, table, tensor_cores):
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=tensor_cores)
    starts = torch.arange(len(table) + 1, dtype=torch.int32, device="cuda") * table.shape[1]
    last_page = torch.full_like(starts[1:], GPU_PAGE_SIZE)
    shape = HEADS, KV_HEADS, HEAD_DIM, GPU_PAGE_SIZE
    wrapper.plan(starts, table.flatten(), last_page, *shape, q_data_type=queries.dtype, kv_data_type=queries.dtype)
    return lambda cache: wrapper.run(queries, (cache.keys, cache.values))


def compare(requests, context, ceilings):
    queries, caches, sequences, table = attention_inputs("cuda", requests, context, 1, GPU_PAGE_SIZE, torch.bfloat16, 6)
    plan = plan_attention(sequences, table, queries, caches[0])
    kernels = {
        "everyflop": lambda cache: paged_attention(queries, cache, plan, HEAD_DIM**-0.5),
        "flashinfer": peer(queries, table, False),
        "flashinfer_tensor_cores": peer(queries, table, True),
    }
    error = relative_error(kernels["everyflop"](caches[0]), kernels["flashinfer"](caches[0]))
    if not error < 0.01:
        sys.exit(f"The results differ by {error:.3g} at {requests} x {context}.")
    timers = {name: graph_timer([partial(kernel, cache) for cache in caches]) for name, kernel in kernels.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(11)]
    times = {name: median(timings[name] for timings in rounds) for name in timers}
    return {
        "requests": requests,
        "context": context,
        "microseconds": times,
        "speed_against_best_peer": min(times["flashinfer"], times["flashinfer_tensor_cores"]) / times["everyflop"],
        "roofline_share": 2 * caches[0].keys.nbytes / ceilings.bytes_per_second * 1e6 / times["everyflop"],
        "relative_difference": error,
    }


def compile_peers():
    queries, _, _, table = attention_inputs("cuda", 1, GPU_PAGE_SIZE, 1, GPU_PAGE_SIZE, torch.bfloat16, 1)
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(peer, queries, table), (False, True)))


if __name__ == "__main__":
    compile_peers()
    if len(sys.argv) == 1:
        sys.exit()
    ceilings = measure_ceilings(torch.device("cuda", 0), torch.bfloat16)
    rows = [compare(*size, ceilings) for size in SIZES]
    print(*rows, sep="\n")
    record = {"format": "everyflop.decode_attention", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    write_json(Path(sys.argv[1]), record | {"flashinfer": flashinfer.__version__, "rows": rows})
