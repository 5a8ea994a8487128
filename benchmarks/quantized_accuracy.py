"""Holds each quantised GPU path to transformers running the same rounded weights in float32.

    python -m benchmarks.quantized_accuracy MODEL_FOLDER WIKITEXT results.json --wide CONFIG_FOLDER [SCHEME...]

The model is four random layers of the config's width, with MODEL_FOLDER's vocabulary. The bar is BF16 transformers with
the scheme's rounding of activations, and for fp8 of the cache too. Errors are as in `benchmarks.accuracy`.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.accuracy import ALLOWED_FACTOR, compare_paths, save_wide_model
from everyflop import LLM
from everyflop.bench.provenance import provenance
from everyflop.core.config import EngineConfig
from everyflop.models.config import read_spec
from everyflop.models.loading.checkpoint import SafetensorsCheckpoint
from everyflop.models.loading.loader import Loader
from everyflop.models.quantized.formats import SCHEMES
from everyflop.quantize.writer import quantize_model
from everyflop.support.files import read_text, write_json

FP8 = torch.float8_e4m3fn


def layer_linears(model):
    return [(name, each) for name, each in model.named_modules() if name.endswith("_proj")]


def rounded_input(scheme):
    def hook(_, inputs):
        x = inputs[0].float()
        scale = x.abs().amax(-1, keepdim=True) / (127 if scheme == "int8" else 448)
        return (((x / scale).round() if scheme == "int8" else (x / scale).to(FP8).float()) * scale).to(inputs[0].dtype)

    return hook


def attend_over_fp8(module, query, key, value, *rest, **options):
    return sdpa_attention_forward(
        module, query, *(each.to(FP8).to(query.dtype) for each in (key, value)), *rest, **options
    )


@torch.no_grad()
def oracles(source, folder, scheme):
    exact = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).cuda()
    loader = Loader(read_spec(folder), SafetensorsCheckpoint(folder, exact.device), torch.float32, 1)
    for name, linear in layer_linears(exact):
        linear.weight.copy_(loader.matrix(name, *linear.weight.shape).dequantized())
    bar = copy.deepcopy(exact)
    for weight in bar.parameters():
        weight.data = weight.data.bfloat16()
    for _, linear in layer_linears(bar) if scheme in ("fp8", "int8", "w4a8") else ():
        linear.register_forward_pre_hook(rounded_input(scheme))
    if scheme == "fp8":
        transformers.AttentionInterface.register("over_fp8", attend_over_fp8)
        bar.set_attn_implementation("over_fp8")
    return exact, bar


def measure(source, scheme, token_ids):
    folder = source.with_name(scheme)
    quantize_model(EngineConfig(model=str(source)), folder, scheme, None, 0)
    cache = {"kv_cache_dtype": "fp8" if scheme == "fp8" else "auto", "num_gpu_blocks_override": 256}
    llm = LLM(folder, max_model_len=2048, max_num_seqs=128, max_num_batched_tokens=2048, **cache)
    return [{"scheme": scheme, **row} for row in compare_paths(llm, *oracles(source, folder, scheme), token_ids)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--wide", type=Path, required=True)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    options = parser.parse_intermixed_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    token_ids, rows = tokenizer.encode(read_text(options.text)[:20_000]), []
    record = {"format": "everyflop.accuracy", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    with tempfile.TemporaryDirectory() as scratch:
        save_wide_model(options.wide, Path(scratch, "source"), vocab_size=len(tokenizer))
        for scheme in options.schemes:
            rows += (own := measure(Path(scratch, "source"), scheme, token_ids))
            print(*own, sep="\n", flush=True)
            write_json(options.output, record | {"rows": rows})
    sys.exit(0 if all(row["factor"] <= ALLOWED_FACTOR for row in rows) else "The engine is too far from float32.")
