"""The CPU path against transformers' `generate`, in float32, in turns.

python -m benchmarks.cpu_speed [MODEL]
"""

import sys
import time
from functools import partial

import torch
import transformers

from everyflop import LLM, SamplingParams
from everyflop.core.config import DEFAULT_MODEL

INPUT_LEN, OUTPUT_LEN = 64, 32


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
    llm = LLM(name, device="cpu", enable_prefix_caching=False)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_LEN, ignore_eos=True)
    lengths = {"max_new_tokens": OUTPUT_LEN, "min_new_tokens": OUTPUT_LEN}
    print(llm.engine.info.device_name)
    for batch in (1, 8):
        ids = torch.randint(100, 1000, (batch, INPUT_LEN), generator=torch.Generator().manual_seed(0))
        ours = partial(llm.generate, [{"prompt_token_ids": row} for row in ids.tolist()], params)
        theirs = partial(peer.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(3)]
        rates = [batch * OUTPUT_LEN / min(times) for times in zip(*rounds, strict=True)]
        print(f"batch {batch}: everyflop {rates[0]:.1f} tokens/s, transformers {rates[1]:.1f}")
