"""Holds the steps that run as two halves to transformers, with FP8 weights and an FP8 cache.

    python -m benchmarks.overlap_accuracy CONFIG_FOLDER results.json

The model is four random layers of the config's width, with a small vocabulary. A backlog of 1,000-token prompts runs
through the real scheduler, which paces them, so the steps mix prompts with hundreds of decoding sequences. Each
reported logprob is then compared with float32 transformers on the same tokens, as in `benchmarks.quantized_accuracy`.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy import ALLOWED_FACTOR, oracle_logprobs, save_wide_model
from benchmarks.quantized_accuracy import oracles
from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.core.config import EngineConfig
from everyflop.quantize.writer import quantize_model
from everyflop.support.files import write_json

VOCABULARY, PROMPTS, INPUT_LEN, OUTPUT_LEN, CHECKED = 4096, 900, 1000, 1000, 6
# What an H100 holds of the whole model's cache.
PAGES = 30_600


def count_steps(halves):
    if halves is None:
        sys.exit("This model runs no step in halves on this card.")
    counts, choose = Counter(), halves.choose

    def counting(plan):
        size = choose(plan)
        counts["halves" if size else "whole"] += 1
        return size

    halves.choose = counting
    return counts


def measure(source):
    folder = source.with_name("fp8")
    quantize_model(EngineConfig(model=str(source)), folder, "fp8", None, 0)
    llm = LLM(folder, kv_cache_dtype="fp8", max_model_len=2048, max_num_seqs=2048, num_gpu_blocks_override=PAGES)
    steps = count_steps(llm.engine.runner.halves)
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(PROMPTS, INPUT_LEN)).tolist()
    # Neighbours fall in different halves.
    checked = [
        first + offset for first in np.linspace(PROMPTS // 3, PROMPTS - 2, CHECKED // 2, dtype=int) for offset in (0, 1)
    ]
    params = [
        SamplingParams(max_tokens=OUTPUT_LEN, ignore_eos=True, seed=index, logprobs=0 if index in checked else None)
        for index in range(PROMPTS)
    ]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    exact, bar = oracles(source, folder, "fp8")
    rows = []
    for index in checked:
        output = results[index].outputs[0]
        ours = torch.tensor(
            [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        )
        truth, rounded = (
            oracle_logprobs(model, [prompts[index] + output.token_ids])[-OUTPUT_LEN:] for model in (exact, bar)
        )
        error, bar_error = ((values - truth).abs().mean().item() for values in (ours, rounded))
        rows.append({"request": int(index), "error": error, "bf16_error": bar_error, "factor": error / bar_error})
    return dict(steps), rows


if __name__ == "__main__":
    config, results_file = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        save_wide_model(config, Path(scratch, "source"), vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1)
        steps, rows = measure(Path(scratch, "source"))
    print(steps, *rows, sep="\n")
    record = {"format": "everyflop.accuracy", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    write_json(results_file, record | {"steps": steps, "rows": rows})
    if steps.get("halves", 0) < OUTPUT_LEN / 4:
        sys.exit("Too few steps ran in halves for this check to mean anything.")
    sys.exit(0 if all(row["factor"] <= ALLOWED_FACTOR for row in rows) else "The engine is too far from float32.")
