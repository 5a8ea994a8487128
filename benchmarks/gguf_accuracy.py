"""Holds GGUF files of a Llama to llama.cpp's tokens, and to the `gguf` library's dequantised weights in transformers.

    python -m benchmarks.gguf_accuracy MODEL_FOLDER TEXT RESULTS.json FILE.gguf...

`llama-tokenize` must be on PATH. The error is the absolute difference in logprob from float32 transformers.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks.accuracy import ALLOWED_FACTOR, prefill_logprobs
from everyflop import LLM
from everyflop.bench.provenance import provenance
from everyflop.frontend.tokenizer import load_tokenizer
from everyflop.support.files import read_text, write_json

TOKENS, LARGEST_FLOAT32_ERROR = 256, 1e-3
PIECES = (
    *("Hello", " world", "I'M", "don't", "  ", "\t", "\n", "\n\n", "\r\n", " \n ", " " * 40, "\n" * 35, "1234567"),
    *("日本語のテキスト", "中文。", "한국어 ", "Привет Мир", "ÀÉîõü", "e\u0301", "नमस्ते", "مرحبا", "ქართული", "ไทย"),
    *("CamelCase", "snake_case", "/usr/bin\n", "!!!", "(x)", "$5", "3.14", "½", "—", "🙂"),
)


def mixed_text(tokenizer):
    """Scripts, numbers, white space and control tokens, each beside every other."""
    return "".join(random.Random(0).choices([*PIECES, *list(tokenizer.added_tokens)[-5:]], k=8000))


def llama_cpp_tokens(path, text):
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        command = ["llama-tokenize", "-m", path, "-f", file.name, "--ids", "--no-escape", "--log-disable"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def dequantised_model(folder, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, (".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data = values
    return model.eval(), sorted({tensor.tensor_type.name for tensor in stored.values()})


@torch.no_grad()
def measure(folder, path, prose):
    tokenizer = load_tokenizer(path)
    text = prose + Path(__file__).read_text(encoding="utf-8") + mixed_text(tokenizer)
    ids, (model, types) = tokenizer.encode(text), dequantised_model(folder, path)
    row = {"file": path.name, "types": types, "tokens": len(ids), "same_tokens": ids == llama_cpp_tokens(path, text)}
    window = torch.tensor([ids[:TOKENS]])

    def oracle():
        return model(window).logits[0, :-1].float().log_softmax(-1).gather(1, window[0, 1:, None]).flatten()

    def errors(dtype):
        llm = LLM(path, dtype=dtype, max_model_len=2 * TOKENS, num_gpu_blocks_override=64)
        return (prefill_logprobs(llm, window.tolist()) - truth).abs()

    truth = oracle()
    model.bfloat16()
    bar = (oracle() - truth).abs().mean()
    return row | {"float32_error": errors("float32").max().item(), "factor": (errors("bfloat16").mean() / bar).item()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options, rows = parser.parse_args(), []
    for path in options.files:
        rows.append(measure(options.model, path, read_text(options.text)[:20_000]))
        print(rows[-1], flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    write_json(
        options.output, {"format": "everyflop.gguf-accuracy", "format_version": 1, **provenance(device), "rows": rows}
    )
    close = all(row["float32_error"] < LARGEST_FLOAT32_ERROR and row["factor"] <= ALLOWED_FACTOR for row in rows)
    sys.exit(0 if close and all(row["same_tokens"] for row in rows) else "A file is read differently.")
