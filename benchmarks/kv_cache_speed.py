"""The NVFP4 KV cache against the FP8 one: attention alone, and an engine with random BF16 weights.

    python -m benchmarks.kv_cache_speed [--model CONFIG_FOLDER] [--json results.json]

Attention has Llama-3.1-8B's heads. Each result is first held to the float32 reference on the same pages.
"""

import argparse
import gc
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch

from benchmarks.timing import HEAD_DIM, KV_HEADS, attention_inputs, graph_timer, relative_error
from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.kernels.attention.paged import paged_attention, paged_attention_reference, plan_attention
from everyflop.kernels.attention.tiles import MAX_GRAPH_TOKENS, Sequences
from everyflop.kernels.validation.case import Draw
from everyflop.kernels.validation.nvfp4_cache_cases import random_cache
from everyflop.runner.sizing import GPU_PAGE_SIZE
from everyflop.support.files import write_json

REQUESTS, CONTEXT = 64, 8192
# Sequences, and the keys and queries of each.
SHAPES = ((REQUESTS, CONTEXT, 1), (1, 32768, 1), (256, 1024, 1), (32, 8192, 4), (1, 16384, 2048), (1, 16384, 8192))
COPIES, TIMED_STEPS, ALLOWED_ERROR = 4, 64, 0.01


def last_token_error(queries, cache, sequences, table, out):
    """Of the last token of up to four sequences, since the reference holds all their keys in float32."""
    chosen = np.unique(np.linspace(0, len(table) - 1, 4).astype(np.int32))
    positions = (sequences.first_positions + sequences.counts - 1)[chosen]
    tokens = (sequences.counts.cumsum() - 1)[chosen].tolist()
    plan = plan_attention(Sequences(chosen, np.ones_like(chosen), positions), table, queries, cache)
    return relative_error(out[tokens], paged_attention_reference(queries[tokens].float(), cache, plan, HEAD_DIM**-0.5))


def launch_timer(calls):
    """For a step that no graph holds."""

    def microseconds():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return microseconds


def compare_attention(requests, context, count, device="cuda"):
    inputs = attention_inputs(device, requests, context, count, GPU_PAGE_SIZE, torch.float8_e4m3fn, COPIES)
    queries, fp8, sequences, table = inputs
    draw = Draw(torch.device(device))
    nvfp4 = [random_cache(draw, table.numel(), KV_HEADS, GPU_PAGE_SIZE, HEAD_DIM) for _ in range(COPIES)]
    timers, errors = {}, {}
    for name, caches in {"fp8": fp8, "nvfp4": nvfp4}.items():
        plan = plan_attention(sequences, table, queries, caches[0])
        calls = [partial(paged_attention, queries, cache, plan, HEAD_DIM**-0.5) for cache in caches]
        errors[name] = last_token_error(queries, caches[0], sequences, table, calls[0]())
        if not errors[name] < ALLOWED_ERROR:
            sys.exit(f"Attention over {name} is off by {errors[name]:.3g} at {requests} x {context}.")
        timers[name] = (graph_timer if len(queries) <= MAX_GRAPH_TOKENS else launch_timer)(calls)
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(5)]
    times = {name: median(timings[name] for timings in rounds) for name in timers}
    shape = {"requests": requests, "context": context, "queries": count}
    return shape | {"microseconds": times, "speed_against_fp8": times["fp8"] / times["nvfp4"], "errors": errors}


def run_engine(model, kv_cache_dtype, **settings):
    """Prompts that share nothing are computed in full. Decoding is timed once the last of them is."""
    llm = LLM(model, load_format="dummy", kv_cache_dtype=kv_cache_dtype, max_model_len=2 * CONTEXT, **settings)
    engine, step, ends = llm.engine, llm.engine.step, []

    def timed_step():
        output = step()
        ends.append((time.perf_counter(), len(output.request_ids)))
        return output

    prompts = np.random.default_rng(0).integers(engine.info.vocab_size, size=(REQUESTS, CONTEXT)).tolist()
    # The first request decodes through all the others' prompts.
    params = SamplingParams(temperature=0, max_tokens=2 * REQUESTS + TIMED_STEPS, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    with mock.patch.object(engine, "step", timed_step):
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    full = [end for end, count in ends if count == REQUESTS]
    return {
        "kv_cache_dtype": kv_cache_dtype,
        "tokens_held": engine.info.num_pages * engine.info.page_size,
        "prompt_tokens_s": REQUESTS * CONTEXT / (full[0] - start),
        "decode_tokens_s": REQUESTS * TIMED_STEPS / (full[TIMED_STEPS + 2] - full[2]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="Also time an engine with this config.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    attention, engines = [], []
    for shape in SHAPES:
        attention.append(compare_attention(*shape))
        print(attention[-1], flush=True)
    for kv_cache_dtype in ("fp8", "nvfp4") if options.model else ():
        gc.collect()
        torch.cuda.empty_cache()
        engines.append(run_engine(options.model, kv_cache_dtype))
        print(engines[-1], flush=True)
    if options.json:
        record = {"format": "everyflop.kv_cache_speed", "format_version": 1, **provenance(torch.cuda.get_device_name())}
        write_json(options.json, record | {"attention": attention, "engines": engines})


if __name__ == "__main__":
    main()
