"""Holds the tuned GPU path (our kernels, graphs, overlap) to float32 transformers, with BF16 transformers as the bar.

    python -m benchmarks.accuracy MODEL_FOLDER WIKITEXT results.json [--wide CONFIG_FOLDER]

The error is the mean absolute difference in logprob over 2,000 tokens. In decoding, a mask forces the text's next
token; logprobs are reported from before the mask. `--wide` checks four random layers of that config instead.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.sampling import filters
from everyflop.support.files import read_text, write_json

TOKENS = 2000
ALLOWED_FACTOR = 1.5


def save_wide_model(config_folder, folder, **changes):
    config = transformers.AutoConfig.from_pretrained(config_folder, num_hidden_layers=4, **changes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")


def oracle_logprobs(model, texts):
    ids = torch.tensor(texts, device="cuda")
    with torch.no_grad():
        return model(ids).logits[:, :-1].float().log_softmax(-1).gather(2, ids[:, 1:, None]).flatten().cpu()


def prefill_logprobs(llm, texts):
    results = llm.generate(
        [{"prompt_token_ids": text} for text in texts], SamplingParams(max_tokens=1, prompt_logprobs=0)
    )
    pairs = [zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True) for result in results]
    return torch.tensor([table[token].logprob for pair in pairs for table, token in pair])


class Forced:
    """A filter that allows only the next token of a text."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def narrow(self, mask):
        mask[:] = 0
        mask.view(np.uint32)[self.tokens[0] // 32] = 1 << self.tokens[0] % 32

    def observe(self, token):
        self.tokens.append(self.tokens.pop(0))


def decode_logprobs(llm, texts):
    """Feeds each text a token a step, through the real loop. Only the choice of token is overridden."""
    params = SamplingParams(temperature=0, max_tokens=len(texts[0]) - 1, logprobs=0, ignore_eos=True)
    upcoming = iter(texts)
    with patch.object(filters, "FILTERS", [lambda request, info: Forced(next(upcoming)[1:])]):
        results = llm.generate([{"prompt_token_ids": text[:1]} for text in texts], params)
    outputs = [result.outputs[0] for result in results]
    assert [output.token_ids for output in outputs] == [text[1:] for text in texts]
    pairs = [zip(output.logprobs, output.token_ids, strict=True) for output in outputs]
    return torch.tensor([entry[token].logprob for pair in pairs for entry, token in pair])


def check_whole_graph(llm, texts):
    """A step with logprobs samples outside the graph. Without them, the one graph must give the very same tokens."""
    prompts, answers = [{"prompt_token_ids": text[:8]} for text in texts], []
    sampled = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5, "seed": 1}
    for logprobs in (0, None):
        llm.reset_prefix_cache()
        results = llm.generate(prompts, SamplingParams(max_tokens=40, ignore_eos=True, logprobs=logprobs, **sampled))
        answers.append([result.outputs[0].token_ids for result in results])
    assert answers[0] == answers[1]


def measure(folder, token_ids):
    llm = LLM(folder, dtype="bfloat16", max_model_len=2048, num_gpu_blocks_override=256, max_num_seqs=128)
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact, bar = (load(folder, dtype=dtype).cuda() for dtype in (torch.float32, torch.bfloat16))
    return llm, compare_paths(llm, exact, bar, token_ids)


def compare_paths(llm, exact, bar, token_ids):
    assert llm.engine.info.cuda_graphs
    rows = []
    for path, batch in [("prefill", 1), ("prefill", 8), ("decode", 1), ("decode", 8), ("decode", 25), ("decode", 100)]:
        texts = torch.tensor(token_ids[:TOKENS]).view(batch, -1).tolist()
        check_whole_graph(llm, texts)
        truth = oracle_logprobs(exact, texts)
        ours = (prefill_logprobs if path == "prefill" else decode_logprobs)(llm, texts)
        error, bar_error = ((values - truth).abs().mean().item() for values in (ours, oracle_logprobs(bar, texts)))
        rows.append(
            {"path": path, "batch": batch, "error": error, "bf16_error": bar_error, "factor": error / bar_error}
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "output", "--wide"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    token_ids = transformers.AutoTokenizer.from_pretrained(options.model).encode(read_text(options.text)[:20_000])
    with tempfile.TemporaryDirectory() as scratch:
        if options.wide:
            save_wide_model(options.wide, scratch)
        llm, rows = measure(scratch if options.wide else options.model, token_ids)
    print(*rows, sep="\n")
    if not options.wide:
        question = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]
        print(llm.chat(question, SamplingParams(temperature=0, max_tokens=60))[0].outputs[0].text)
    record = {"format": "everyflop.accuracy", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    write_json(options.output, record | {"rows": rows})
    sys.exit(0 if all(row["factor"] <= ALLOWED_FACTOR for row in rows) else "The engine is too far from float32.")
