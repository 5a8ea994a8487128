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
from itertools import starmap
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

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


def save_model(folder: Path) -> None:
    """It needs a tokenizer: the router counts a request as still in prefill until its stream has text."""
    write_json(folder / "config.json", TINY_LLAMA)
    words = {f"w{number}": number for number in range(TINY_LLAMA["vocab_size"])}
    Tokenizer(WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))


async def requests_by_replica(session: aiohttp.ClientSession) -> list[int]:
    async with session.get("/metrics") as response:
        samples = [one for family in text_string_to_metric_families(await response.text()) for one in family.samples]
    counts = {one.labels["engine"]: int(one.value) for one in samples if one.name == "vllm:request_prompt_tokens_count"}
    return [counts[engine] for engine in sorted(counts, key=int)]


async def replay(url: str, shapes: list[Shape], trace_speed: float | None = None, concurrency: int = 0) -> dict:
    """From empty caches: at the trace's own times, or in its order with `concurrency` requests in flight."""
    prompts = PromptWriter(vocab_size=TINY_LLAMA["vocab_size"]).write(shapes, salt=0)
    waiting, usages = iter(zip(shapes, prompts, strict=True)), []

    async def send(shape: Shape, prompt: list[int]) -> None:
        if trace_speed:
            await asyncio.sleep(shape.due / trace_speed)
        body = {"prompt": prompt, "max_tokens": shape.output_len, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body) as response:
            *_, last, _ = (await response.text()).strip().split("\n\n")
        usages.append(json.loads(last.removeprefix("data: "))["usage"])
        if len(usages) % 250 == 0:
            print(f"  {len(usages):,} of {len(shapes):,} requests", file=sys.stderr)

    async def client() -> None:
        for request in waiting:
            await send(*request)

    async with aiohttp.ClientSession(url, raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)) as session:
        await session.post("/reset_prefix_cache")
        before = await requests_by_replica(session)
        await asyncio.gather(*(starmap(send, waiting) if trace_speed else (client() for _ in range(concurrency))))
        after = await requests_by_replica(session)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {
        "cached_share": round(cached / sum(usage["prompt_tokens"] for usage in usages), 4),
        "requests_by_replica": [end - start for start, end in zip(before, after, strict=True)],
    }


def measure(policy: str, model: str, shapes: list[Shape], loads: list[dict], options: argparse.Namespace) -> list[dict]:
    command = [sys.executable, "-m", "everyflop", "serve", model, "--load-format", "dummy", "--device", "cpu"]
    command += ["--port", "0", "--data-parallel-size", str(options.replicas), "--router-policy", policy]
    command += ["--block-size", str(PAGE_TOKENS), "--num-gpu-blocks-override", str(options.pages)]
    command += ["--disable-log-stats", "--stall-timeout", "120"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as fleet:
        try:
            for line in fleet.stderr:
                print(line, end="", file=sys.stderr)
                if serving := re.search(r" on (http://\S+)", line):
                    return [asyncio.run(replay(serving[1], shapes, **load)) for load in loads]
            sys.exit("The fleet did not start.")
        finally:
            fleet.terminate()
            print(fleet.stderr.read(), end="", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--trace-speed", type=float, nargs="*", default=[4], help="Replay this many times faster.")
    parser.add_argument("--concurrency", type=int, nargs="*", default=[16], help="Replay with this many in flight.")
    parser.add_argument("--pages", type=int, default=65536, help="Pages in each replica's cache.")
    parser.add_argument("--num-prompts", type=int, help="Default: the whole trace.")
    parser.add_argument("--json", type=Path, help="Save the result here.")
    options = parser.parse_args()
    if options.replicas < 2 or min(options.trace_speed + options.concurrency, default=0) <= 0:
        parser.error("it takes at least 2 replicas, and a speed or a concurrency above 0")
    loads = [{"trace_speed": one} for one in options.trace_speed] + [
        {"concurrency": one} for one in options.concurrency
    ]
    try:
        shapes = [scaled(shape) for shape in read_trace(options.trace, options.num_prompts)]
    except (EveryflopError, OSError) as error:
        parser.error(str(error))
    if not shareable_tokens(shapes):
        parser.error(f"no two requests of {options.trace} share a prefix")
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        baselines, routed = (measure(policy, model, shapes, loads, options) for policy in ("round_robin", "kv_aware"))
    tokens = sum(shape.input_len for shape in shapes)
    result = {"format_version": 1, **provenance("CPU"), "trace": options.trace.name, "requests": len(shapes)}
    result["versions"]["vllm-router"] = version("vllm-router")
    result |= {"lengths_divided_by": SCALE, "prompt_tokens": tokens}
    result |= {name: getattr(options, name) for name in ("replicas", "pages")}
    result |= {"shareable_share": round(shareable_tokens(shapes) / tokens, 4), "runs": []}
    for load, baseline, run in zip(loads, baselines, routed, strict=True):
        ratio = round(run["cached_share"] / baseline["cached_share"], 3) if baseline["cached_share"] else None
        result["runs"].append(load | {"round_robin": baseline, "kv_aware": run, "ratio": ratio})
    print(json.dumps(result, indent=2))
    if options.json:
        write_json(options.json, result)


if __name__ == "__main__":
    main()
