import random

from everyflop import LLM, SamplingParams
from tests.tiny import VOCAB_SIZE


def open_llm(folder, **settings):
    """float32 on either device, with little of a GPU's memory so that many engines fit."""
    defaults = {"dtype": "float32", "block_size": 16, "gpu_memory_utilization": 0.1, "max_num_batched_tokens": 256}
    return LLM(folder, **defaults | settings)


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def exactly(count, **settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True} | settings)


def run(llm, prompts, params, **options):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, **options)
    llm.engine.audit()
    assert llm.engine.stats().held_pages == 0
    return results


def tokens(llm, prompts, params, **options):
    return [result.outputs[0].token_ids for result in run(llm, prompts, params, **options)]
