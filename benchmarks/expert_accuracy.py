"""Holds random layers of an expert model, at its real widths, to float32 transformers. BF16 transformers is the bar.

    python -m benchmarks.expert_accuracy CONFIG_FOLDER results.json

Errors are absolute differences in logprob. In 16 bits some tokens choose other experts than in float32, in either
engine, and those few make up much of the mean. So the median is held too: it shows a small error in every token.
"""

import argparse
import json
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.accuracy import ALLOWED_FACTOR, decode_logprobs, oracle_logprobs, prefill_logprobs
from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.support.files import read_text, write_json

LAYERS, VOCABULARY = 2, 16_384
# A path, its sequences, and the tokens of each. Between them they use each choice of the experts' kernels and tiles.
PATHS = (
    ("decode", 1, 1000),
    ("decode", 8, 128),
    ("decode", 512, 8),
    ("decode", 1024, 5),
    ("prefill", 8, 1024),
    ("first token", 512, 16),
)


def save_random_model(config_folder, folder, device):
    """Returns the model, in BF16. Experts that the config has in MXFP4 are saved as gpt-oss's are published."""
    fields = json.loads(read_text(config_folder / "config.json"))
    fields |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    fields |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    if "layer_types" in fields:
        fields["layer_types"] = fields["layer_types"][:LAYERS]
    write_json(folder / "config.json", fields)
    quantization = fields.pop("quantization_config", None)
    if quantization and quantization["quant_method"] != "mxfp4":
        sys.exit(f"The config is quantised with {quantization['quant_method']}. Give one in 16 bits or in MXFP4.")
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**fields), dtype=torch.bfloat16, experts_implementation="eager"
        )
    tensors = model.eval().state_dict()
    # Tokens stay distinct, so they spread over the experts.
    tensors["model.embed_tokens.weight"] *= 8
    for name, tensor in list(tensors.items()):
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
        elif quantization and ".experts." in name:
            experts, k, n = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8, device=device)
            scales = torch.randint(118, 121, blocks.shape[:3], dtype=torch.uint8, device=device)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors")
    return model


def first_tokens(llm, texts):
    """Each text's next token, and its logprob. Unlike a scored prompt, these may skip part of the last layer."""
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate([{"prompt_token_ids": text} for text in texts], params)]
    tokens = [output.token_ids[0] for output in outputs]
    return tokens, torch.tensor(
        [output.logprobs[0][token].logprob for output, token in zip(outputs, tokens, strict=True)]
    )


def compare(llm, bar, paths=PATHS):
    exact, generator = deepcopy(bar).float(), torch.Generator().manual_seed(0)
    for path, batch, length in paths:
        texts = torch.randint(VOCABULARY, (batch, length), generator=generator).tolist()
        if path == "first token":
            tokens, ours = first_tokens(llm, texts)
            texts = [[*text, token] for text, token in zip(texts, tokens, strict=True)]
        else:
            ours = (prefill_logprobs if path == "prefill" else decode_logprobs)(llm, texts)
        scored = len(ours) // batch
        truth, theirs = (oracle_logprobs(model, texts).view(batch, -1)[:, -scored:].flatten() for model in (exact, bar))
        errors, bar_errors = (ours - truth).abs(), (theirs - truth).abs()
        row = {"path": path, "batch": batch}
        for name, measure in (("mean", torch.mean), ("median", torch.median)):
            row |= {f"{name}_error": measure(errors).item(), f"bf16_{name}_error": measure(bar_errors).item()}
        yield row | {"factor": max(row[f"{name}_error"] / row[f"bf16_{name}_error"] for name in ("mean", "median"))}


def measure(config_folder):
    with tempfile.TemporaryDirectory() as folder:
        bar = save_random_model(config_folder, Path(folder), "cuda")
        llm = LLM(folder, dtype="bfloat16", max_model_len=2048, num_gpu_blocks_override=4096, max_num_seqs=1024)
        assert llm.engine.info.cuda_graphs
        return list(compare(llm, bar))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config_folder", "output"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    rows = measure(options.config_folder)
    print(*rows, sep="\n")
    record = {"format": "everyflop.expert_accuracy", "format_version": 1, **provenance(torch.cuda.get_device_name())}
    write_json(options.output, record | {"rows": rows})
    sys.exit(0 if all(row["factor"] <= ALLOWED_FACTOR for row in rows) else "The engine is too far from float32.")
