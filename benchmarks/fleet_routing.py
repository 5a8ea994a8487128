"""The share of prompt tokens that a fleet serves from cache on a Mooncake trace, under each routing policy.

python benchmarks/fleet_routing.py TRACE.jsonl --json fleet_routing.json
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from everyflop.bench.load.shapes import Shape, shareable_tokens
from everyflop.bench.load.traces import MOONCAKE_BLOCK_TOKENS, read_trace
from everyflop.bench.load.workload import PromptWriter
from everyflop.bench.provenance import provenance
from everyflop.core.errors import EveryflopError
from everyflop.support.files import write_json

PAGE_TOKENS = 16
SCALE = MOONCAKE_BLOCK_TOKENS // PAGE_TOKENS
# Which pages are hit does not depend on the weights.
TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}


def scaled(shape: Shape) -> Shape:
    """One block of the trace becomes one page."""
    blocks = tuple((block, -(-tokens // SCALE)) for block, tokens in shape.blocks)
    return replace(
        shape, input_len=-(-shape.input_len // SCALE), output_len=-(-shape.output_len // SCALE), blocks=blocks
    )


async def replay(url: str, shapes: list[Shape], concurrency: int) -> dict:
    """Each client sends the trace's next request when its last has ended."""
    prompts = PromptWriter(vocab_size=TINY_LLAMA["vocab_size"]).write(shapes, salt=0)
    waiting, usages = iter(zip(shapes, prompts, strict=True)), []

    async def client() -> None:
        for shape, prompt in waiting:
            body = {"prompt": prompt, "max_tokens": shape.output_len, "ignore_eos": True, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            async with session.post("/v1/completions", json=body) as response:
                *_, last, _ = (await response.text()).strip().split("\n\n")
            usages.append(json.loads(last.removeprefix("data: "))["usage"])
            if len(usages) % 250 == 0:
                print(f"  {len(usages):,} of {len(shapes):,} requests", file=sys.stderr)

    async with aiohttp.ClientSession(url, raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client() for _ in range(concurrency)))
        async with session.get("/metrics") as response:
            samples = [
                one for family in text_string_to_metric_families(await response.text()) for one in family.samples
            ]
    counts = {one.labels["engine"]: int(one.value) for one in samples if one.name == "vllm:request_prompt_tokens_count"}
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {
        "cached_share": round(cached / sum(usage["prompt_tokens"] for usage in usages), 4),
        "requests_by_replica": [counts[engine] for engine in sorted(counts, key=int)],
    }


def measure(policy: str, model: str, shapes: list[Shape], options: argparse.Namespace) -> dict:
    command = [sys.executable, "-m", "everyflop", "serve", model, "--load-format", "dummy", "--device", "cpu"]
    command += ["--port", "0", "--data-parallel-size", str(options.replicas), "--router-policy", policy]
    command += ["--block-size", str(PAGE_TOKENS), "--num-gpu-blocks-override", str(options.pages)]
    command += ["--disable-log-stats", "--stall-timeout", "120"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as fleet:
        try:
            for line in fleet.stderr:
                print(line, end="", file=sys.stderr)
                if serving := re.search(r" on (http://\S+)", line):
                    return asyncio.run(replay(serving[1], shapes, options.concurrency))
            sys.exit("The fleet did not start.")
        finally:
            fleet.terminate()
            print(fleet.stderr.read(), end="", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--concurrency", type=int, default=16, help="Requests in flight.")
    parser.add_argument("--pages", type=int, default=65536, help="Pages in each replica's cache.")
    parser.add_argument("--num-prompts", type=int, help="Default: the whole trace.")
    parser.add_argument("--json", type=Path, help="Save the result here.")
    options = parser.parse_args()
    if options.replicas < 2 or options.concurrency < 1:
        parser.error("it takes at least 2 replicas and 1 request in flight")
    try:
        shapes = [scaled(shape) for shape in read_trace(options.trace, options.num_prompts)]
    except (EveryflopError, OSError) as error:
        parser.error(str(error))
    if not shareable_tokens(shapes):
        parser.error(f"no two requests of {options.trace} share a prefix")
    with tempfile.TemporaryDirectory() as model:
        write_json(Path(model, "config.json"), TINY_LLAMA)
        runs = {policy: measure(policy, model, shapes, options) for policy in ("round_robin", "kv_aware")}
    tokens, baseline = sum(shape.input_len for shape in shapes), runs["round_robin"]["cached_share"]
    result = {"format_version": 1, **provenance("CPU"), "trace": options.trace.name, "requests": len(shapes)}
    result["versions"]["vllm-router"] = version("vllm-router")
    result |= {"lengths_divided_by": SCALE, "prompt_tokens": tokens}
    result |= {name: getattr(options, name) for name in ("replicas", "concurrency", "pages")}
    result |= {"shareable_share": round(shareable_tokens(shapes) / tokens, 4), **runs}
    result["ratio"] = round(runs["kv_aware"]["cached_share"] / baseline, 3) if baseline else None
    print(json.dumps(result, indent=2))
    if options.json:
        write_json(options.json, result)


if __name__ == "__main__":
    main()
