"""What sampling costs beside greedy decoding, and how long the host needs for a step.

    python -m benchmarks.sampling MODEL results.json WORKLOAD... [--dummy] [--schema]

A workload is SEQUENCESxIN/OUT, such as 128x12/256. Its kinds take turns, and each figure is the median of the rounds
after a first. `--schema` adds a JSON schema to the sampled settings, and needs a tokenizer in MODEL.
"""

import argparse
import gc
import time
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import numpy as np

from everyflop import LLM, SamplingParams, StructuredOutputsParams
from everyflop.api.offline import OfflineRun
from everyflop.bench.provenance import provenance
from everyflop.support.files import write_json

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "manager", "analyst"]},
        "active": {"type": "boolean"},
        "note": {"type": "string"},
    },
    "required": ["name", "age", "role", "active", "note"],
    "additionalProperties": False,
}
# No answer can complete it, so every token is drawn under a mask.
SCHEMA = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 50})
KINDS = {
    "greedy": {"temperature": 0},
    "sampled": SAMPLED,
    "top_k": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    "schema": SAMPLED | {"structured_outputs": SCHEMA},
}


def tokens_per_second(llm, prompts, params):
    llm.reset_prefix_cache()
    # With torch loaded, a full collection takes as long as a short round does.
    gc.collect()
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert all(len(result.outputs[0].token_ids) == params.max_tokens for result in results)
    return len(results) * params.max_tokens / seconds


def host_microseconds(llm, prompts, params):
    """Each step's time, from scheduling to handing out its tokens, less the wait for the device."""
    step, wait, times = OfflineRun.step, llm.engine.runner.wait, []

    def timed(call, sign):
        def measured(*arguments):
            times.extend([0.0] * (sign > 0))
            start = time.perf_counter()
            result = call(*arguments)
            times[-1] += sign * 1e6 * (time.perf_counter() - start)
            return result

        return measured

    with patch.object(OfflineRun, "step", timed(step, 1)), patch.object(llm.engine.runner, "wait", timed(wait, -1)):
        tokens_per_second(llm, prompts, params)
    # The first steps admit the requests and compute their prompts, and the last one ends them.
    decoding = times[-params.max_tokens + 16 : -16]
    return {"median": median(decoding), "mean": fmean(decoding)}


def measure(llm, workload, kinds, rounds):
    sequences, input_len, output_len = map(int, workload.replace("/", "x").split("x"))
    token_ids = np.random.default_rng(0).integers(llm.engine.info.vocab_size, size=(sequences, input_len))
    prompts = [{"prompt_token_ids": row} for row in token_ids.tolist()]
    params = {kind: SamplingParams(max_tokens=output_len, ignore_eos=True, **KINDS[kind]) for kind in kinds}
    rates = [{kind: tokens_per_second(llm, prompts, params[kind]) for kind in kinds} for _ in range(1 + rounds)][1:]
    row = {"tokens_per_second": {kind: median(each[kind] for each in rates) for kind in kinds}, "rounds": rates}
    return row | {"host_us_a_step": host_microseconds(llm, prompts, params["sampled"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--schema", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    llm = LLM(options.model, load_format="dummy" if options.dummy else "auto")
    record = {
        "format": "everyflop.sampling",
        "format_version": 1,
        **provenance(llm.engine.info.device_name),
        "rows": {},
    }
    for workload in options.workloads:
        kinds = [kind for kind in KINDS if kind != "schema" or options.schema]
        record["rows"][workload] = measure(llm, workload, kinds, options.rounds)
        print(workload, record["rows"][workload], flush=True)
        write_json(options.output, record)
