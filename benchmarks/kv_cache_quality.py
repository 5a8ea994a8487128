"""What a narrow KV cache costs a real model: perplexity, and the recall of facts from far back in the context.

    python -m benchmarks.kv_cache_quality MODEL WIKITEXT [--json results.json]

For recall, facts such as "The code of the red otter is 40213." are scattered through the text, and each is stated again
at the end. One counts as recalled if every token of its number is the model's first choice there.
"""

import argparse
import gc
import math
import random
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.stats import sem

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.kernels.attention.tiles import MAX_SHORT_QUERY
from everyflop.support.files import read_text, write_json

COLOURS = ("red", "blue", "green", "black", "white", "brown", "yellow", "purple")
ANIMALS = ("otter", "falcon", "camel", "spider", "whale", "rabbit", "lizard", "beaver", "salmon", "monkey", "crow")
FACTS, WINDOW = 32, 2048


def recall_prompt(encode, text, context, seed):
    """The tokens, and the positions of each answer."""
    generator = random.Random(seed)
    facts = [
        (encode(f"\nThe code of the {colour} {animal} is "), encode(str(generator.randrange(10_000, 100_000))))
        for colour, animal in generator.sample(list(product(COLOURS, ANIMALS)), FACTS)
    ]
    stop = encode(".")
    gap = (context - 2 * sum(len(subject + code + stop) for subject, code in facts)) // FACTS
    if gap < 1:
        raise SystemExit(f"A context of {context:,} tokens cannot hold {FACTS} facts twice.")
    tokens, start = [], generator.randrange(len(text) - context)
    for index, (subject, code) in enumerate(facts):
        tokens += subject + code + stop + text[start + index * gap :][:gap]
    answers = []
    for subject, code in generator.sample(facts, FACTS):
        answers.append(range(len(tokens + subject), len(tokens + subject + code)))
        tokens += subject + code + stop
    return tokens, answers


def score(llm, prompts):
    """For each prompt, each token's Logprob. The first has none."""
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [
        [table and table[token] for table, token in zip(result.prompt_logprobs, prompt, strict=True)]
        for result, prompt in zip(results, prompts, strict=True)
    ]


def measure(options, kv_cache_dtype):
    # On a GPU, steps this short take the kernels that decoding does.
    steps = (
        {"max_num_batched_tokens": MAX_SHORT_QUERY, "gpu_memory_utilization": 0.2} if torch.cuda.is_available() else {}
    )
    length = max(options.context, WINDOW) + 1
    llm = LLM(options.model, kv_cache_dtype=kv_cache_dtype, max_model_len=length, max_num_seqs=1, **steps)

    def encode(words):
        return llm.get_tokenizer().encode(words, add_special_tokens=False)

    text = encode(read_text(options.text)[:600_000])
    windows = [text[index * WINDOW :][:WINDOW] for index in range(options.windows)]
    losses = [-np.mean([each.logprob for each in scores[1:]]) for scores in score(llm, windows)]
    prompts, answers = zip(
        *(recall_prompt(encode, text, options.context, seed) for seed in range(options.prompts)), strict=True
    )
    asked = [
        [scores[at] for at in answer]
        for scores, own in zip(score(llm, prompts), answers, strict=True)
        for answer in own
    ]
    return np.array(losses), asked, llm.engine.info


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"Of {WINDOW} tokens, for perplexity.")
    parser.add_argument("--prompts", type=int, default=8, help=f"With {FACTS} facts each, for recall.")
    parser.add_argument("--context", type=int, default=8000, help="The tokens of such a prompt.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    rows, wide_losses = [], None
    for kv_cache_dtype in ("auto", "fp8", "nvfp4"):
        losses, asked, info = measure(options, kv_cache_dtype)
        gc.collect()
        wide_losses = losses if wide_losses is None else wide_losses
        ratio = math.exp((losses - wide_losses).mean())
        rows.append(
            {
                "cache": info.dtype if kv_cache_dtype == "auto" else kv_cache_dtype,
                "perplexity": math.exp(losses.mean()),
                "perplexity_increase": ratio - 1,
                "increase_standard_error": ratio * float(sem(losses - wide_losses)),
                "facts": len(asked),
                "recalled": sum(all(each.rank == 1 for each in answer) for answer in asked),
                "nats_an_answer": -sum(each.logprob for answer in asked for each in answer) / len(asked),
            }
        )
        print(rows[-1], flush=True)
    if options.json:
        record = {"format": "everyflop.kv_cache_quality", "format_version": 1, **provenance(info.device_name)}
        sizes = {name: getattr(options, name) for name in ("windows", "prompts", "context")}
        write_json(options.json, record | {"model": Path(options.model).name, **sizes, "rows": rows})


if __name__ == "__main__":
    main()
