"""Times vLLM and everyflop in one run, through `LLM.generate` on token ids, with random weights. Needs a GPU.

    python -m benchmarks.against_vllm LLAMA_8B QWEN3_30B results.json [ROW...] [--vllm-python PYTHON] [--together]

The first two are folders with the config.json of Llama-3.1-8B and of Qwen3-30B-A3B. A ROW keeps the rows whose names
begin with it, such as `w4a16` or `bf16:1x`. A figure is output tokens a second, or prompt tokens where one token comes
out: the median of the rounds after a short warm-up, on prompts that share no prefix. A failure is recorded in its row.

Each engine has the card to itself, with its default settings. vLLM takes minutes to start, so `--together` starts all
its models at once, in about 6 GB of the card each, and lets them sleep until their turn. The results say what that
changes.
"""

import argparse
import json
import os
import select
import shlex
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from everyflop.bench.provenance import provenance
from everyflop.support.files import write_json

SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_p": 0.9}}
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


class Model(NamedTuple):
    folder: str
    workloads: list[str]
    everyflop: dict
    vllm: dict
    # With `--together`: room for every request of a decoding workload at once.
    kv_cache_mib: int = 6144


# The largest is last, when no other engine holds any of the card.
MODELS = {
    "bf16": Model("dense", ["1x128/256", "1x128/256:sampled", "128x12/256", "128x12/256:sampled"], {}, {}),
    "w4a16": Model(
        "dense",
        ["1x128/256", "8x12/256", "32x12/256", "128x12/256", "64x2048/1"],
        {"quantization": "w4a16"},
        {"hf_overrides": {"quantization_config": W4A16}},
    ),
    "fp8": Model("dense", ["1x128/256", "128x12/256"], FP8, FP8),
    "experts": Model("experts", ["1x128/256", "512x128/128"], {}, {}, kv_cache_mib=48 * 264),
}


class EngineError(Exception):
    pass


class Engine:
    """One side's `timed_engine` process. It imports its engine at once, and touches the card only when asked."""

    def __init__(self, python, side, log, timeout_s):
        self._log, self._timeout_s = log, timeout_s
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [*shlex.split(python), "-m", "benchmarks.timed_engine", side],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                cwd=Path(__file__).parents[1],
                env=os.environ | OFFLINE,
                start_new_session=True,
            )

    def ask(self, command, **arguments):
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        if not select.select([self._process.stdout], [], [], self._timeout_s)[0]:
            self.close()
            raise EngineError(f"No answer to `{command}` in {self._timeout_s:g} s. See {self._log.name}.")
        reply = json.loads(self._process.stdout.readline() or '{"error": "The process ended."}')
        if "error" in reply:
            raise EngineError(f"{reply['error']} See {self._log.name}.")
        return reply

    def close(self):
        # vLLM's engine is a child of the process.
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def settings_of(side, model, options):
    settings = {"model": str(getattr(options, model.folder).resolve()), "load_format": "dummy"} | getattr(model, side)
    if side == "vllm":
        settings |= {"skip_tokenizer_init": True, "worker_cls": "benchmarks.vllm_worker.RedrawnWorker"}
        if options.together:
            settings |= {"enable_sleep_mode": True, "kv_cache_memory_bytes": model.kv_cache_mib << 20}
            # With the cache's size given, the share is only what must be free at the start.
            settings |= {"max_model_len": 4096, "gpu_memory_utilization": 0.05}
    return settings


def start(engine, settings):
    began = time.perf_counter()
    try:
        outcome = engine.ask("start", **settings)
    except EngineError as error:
        engine.close()
        outcome = {"error": str(error)}
    return {
        "settings": settings | {"model": Path(settings["model"]).name},
        "start_s": time.perf_counter() - began,
    } | outcome


def measure(engine, workload, rounds):
    shape, _, sampling = workload.partition(":")
    prompts, input_len, output_len = map(int, shape.replace("/", "x").split("x"))
    request = {"prompts": prompts, "input_len": input_len, "output_len": output_len}
    request["sampling"] = SAMPLING[sampling or "greedy"]
    try:
        engine.ask("generate", seed=0, **request | ({"output_len": 8} if output_len > 1 else {"prompts": 8}))
        runs = [engine.ask("generate", seed=1 + index, **request) for index in range(rounds)]
    except EngineError as error:
        return {"error": str(error)}
    tokens = prompts * (output_len if output_len > 1 else input_len)
    return {"tokens_per_second": tokens / statistics.median(run["seconds"] for run in runs), "rounds": runs}


def compare(chosen, options, closing):
    """Yields the record whenever it has grown."""
    logs = options.output.with_suffix(".logs")
    logs.mkdir(parents=True, exist_ok=True)
    pythons = {side: getattr(options, f"{side}_python") for side in options.sides}
    rows = {f"{name}:{workload}": {} for name, workloads in chosen.items() for workload in workloads}
    record = {"format": "everyflop.against_vllm", "format_version": 1, **provenance("unknown")}
    record |= {"together": options.together, "engines": {name: {} for name in chosen}, "rows": rows}
    engines = {}
    for name, side in ((name, side) for name in chosen for side in pythons):
        engines[name, side] = Engine(pythons[side], side, logs / f"{name}.{side}.log", options.timeout)
        closing.callback(engines[name, side].close)

    def started(name, side="vllm"):
        if side not in (known := record["engines"][name]):
            known[side] = start(engines[name, side], settings_of(side, MODELS[name], options))
            record["hardware"] = known[side].get("hardware", record["hardware"])
            print(f"{name}, {side}: {known[side].get('error', 'started')} ({known[side]['start_s']:.0f} s)", flush=True)
        return known[side]

    if options.together and "vllm" in pythons:
        starting = ThreadPoolExecutor(options.together)
        closing.callback(starting.shutdown, wait=False, cancel_futures=True)
        list(starting.map(started, reversed(chosen)))
        yield record
    if options.pause:
        print("Ready. Press Enter once nothing else uses the card.", flush=True)
        input()
    for (name, side), engine in engines.items():
        failure = started(name, side).get("error")
        for workload in chosen[name]:
            row = rows[f"{name}:{workload}"]
            row[side] = {"error": failure} if failure else measure(engine, workload, options.rounds)
            rates = {each: result["tokens_per_second"] for each, result in row.items() if "error" not in result}
            if len(rates) == 2:
                row["ratio"] = rates["everyflop"] / rates["vllm"]
            figure = row[side].get("error") or f"{rates[side]:9,.0f} tokens/s"
            print(
                f"{name}:{workload:20} {side:10}{figure}", f"{row['ratio']:.2f} x" if "ratio" in row else "", flush=True
            )
            yield record
        with suppress(EngineError):
            engine.ask("stop")
        engine.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("dense", "experts", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--vllm-python", default=sys.executable, help="the command for a Python that has vLLM")
    parser.add_argument("--everyflop-python", default=sys.executable)
    parser.add_argument("--sides", nargs="+", choices=["vllm", "everyflop"], default=["vllm", "everyflop"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--together", type=int, nargs="?", const=len(MODELS), default=0, metavar="AT_MOST")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before the first timing")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one start or one round")
    options = parser.parse_intermixed_args()
    names = [f"{name}:{workload}" for name, model in MODELS.items() for workload in model.workloads]
    if unknown := [row for row in options.rows if not any(name.startswith(row) for name in names)]:
        parser.error(f"No row begins with {unknown[0]}. The rows are {', '.join(names)}.")
    chosen = {}
    for name in names:
        if name.startswith(tuple(options.rows) or ""):
            model, _, workload = name.partition(":")
            chosen.setdefault(model, []).append(workload)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as closing:
        for record in compare(chosen, options, closing):
            write_json(options.output, record)
    sys.exit(any("error" in row[side] for row in record["rows"].values() for side in options.sides))


if __name__ == "__main__":
    main()
