"""The decode rate of requests that share a long prompt. It uses the public API alone, so it runs on any release.

    python -m benchmarks.shared_prefix MODEL results.json [WORKLOAD...] [--dummy] [--kv-cache-dtype fp8]

A workload is GROUPSxREQUESTSxPREFIX, 1x64x16384 by default. Each request adds 32 tokens of its own to its group's
prefix. The rate is over 256 steps: the difference between a short and a long answer, once the prefixes are cached.

The check scores one answer again as a prompt. Its mean error in logprob may be 1.5 times that of the same request when
it decodes alone. To show that the check can fail, the error with the prefix's later half changed must exceed that bar.
"""

import argparse
import gc
import json
import sys
import time
from pathlib import Path

import numpy as np

from everyflop import LLM, SamplingParams

OWN_TOKENS, SHORT_ANSWER, CHECKED_TOKENS = 32, 8, 128
ALLOWED_FACTOR = 1.5


def generate(llm, prompts, count, **settings):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **settings)
    gc.collect()
    start = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return results, time.perf_counter() - start


def rescored(llm, prompt, answer):
    (result,), _ = generate(llm, [prompt + answer], 1, prompt_logprobs=0)
    return [entry[token].logprob for entry, token in zip(result.prompt_logprobs[len(prompt) :], answer, strict=True)]


def decoded(llm, prompts):
    """Each answer, and its tokens' logprobs."""
    outputs = [result.outputs[0] for result in generate(llm, prompts, CHECKED_TOKENS, logprobs=0)[0]]
    pairs = [zip(output.logprobs, output.token_ids, strict=True) for output in outputs]
    return [
        (list(output.token_ids), [entry[token].logprob for entry, token in pair])
        for output, pair in zip(outputs, pairs, strict=True)
    ]


def check(llm, prompts, prefix, draw):
    together, prompt = decoded(llm, prompts)[-1], prompts[-1]
    (alone,) = decoded(llm, [prompt])
    changed = prompt[: prefix // 2] + draw(prefix - prefix // 2) + prompt[prefix:]
    trials = {"error": (prompt, *together), "error_alone": (prompt, *alone), "error_if_changed": (changed, *together)}
    return {
        name: float(np.abs(np.subtract(logprobs, rescored(llm, scored, answer))).mean())
        for name, (scored, answer, logprobs) in trials.items()
    }


def measure(llm, workload, steps=256, rounds=2, checked=True):
    groups, requests, prefix = map(int, workload.split("x"))
    random = np.random.default_rng(0)

    def draw(count):
        return random.integers(100, 30_000, count).tolist()

    prefixes = [draw(prefix) for _ in range(groups)]
    prompts = [shared + draw(OWN_TOKENS) for _ in range(requests) for shared in prefixes]
    generate(llm, prompts, SHORT_ANSWER)
    short, long = (
        min(generate(llm, prompts, count)[1] for _ in range(rounds)) for count in (SHORT_ANSWER, SHORT_ANSWER + steps)
    )
    row = {"tokens_per_second": len(prompts) * steps / (long - short), "ms_a_step": 1e3 * (long - short) / steps}
    return row | (check(llm, prompts, prefix, draw) if checked else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("workloads", nargs="*", default=["1x64x16384"])
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-check", action="store_true")
    options = parser.parse_args()
    llm = LLM(options.model, load_format="dummy" if options.dummy else "auto", kv_cache_dtype=options.kv_cache_dtype)
    rows = {each: measure(llm, each, rounds=options.rounds, checked=not options.no_check) for each in options.workloads}
    print(*rows.items(), sep="\n")
    record = {"format": "everyflop.shared_prefix", "format_version": 1, "device": llm.engine.info.device_name}
    options.output.write_text(json.dumps(record | {"rows": rows}, indent=2) + "\n", encoding="utf-8")
    checked = [] if options.no_check else rows.values()
    if not all(row["error"] <= ALLOWED_FACTOR * row["error_alone"] < row["error_if_changed"] for row in checked):
        sys.exit("The answers are too far from those of a request that shares nothing, or the check cannot tell.")
