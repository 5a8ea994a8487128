"""Texts embedded a second, beside sentence-transformers, on one checkpoint of BERT-base's shapes and random weights.

    python -m benchmarks.embeddings TOKENIZER TEXT results.json

TOKENIZER is bert-base-uncased's, or a folder with it. Each line of the file TEXT is a text, cut at 512 tokens. Both
sides are timed from strings to a float32 matrix on the host, in BF16, and take turns. A figure is the median of the
rounds after a first.
"""

import argparse
import gzip
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, BertConfig, BertModel

from everyflop import LLM
from everyflop.bench.provenance import provenance
from everyflop.support.files import write_json

CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}, "use_tqdm": False}
PEER = "sentence-transformers"


def save_model(folder, tokenizer, layers, device):
    torch.manual_seed(0)
    with torch.device(device):
        # With the usual 0.02, every text would get nearly the same vector, and the comparison would show little.
        BertModel(BertConfig(num_hidden_layers=layers, initializer_range=0.04)).bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(kinds.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 512})
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 768, "pooling_mode_mean_tokens": True})


def read_texts(path, count):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return random.Random(0).choices([line.strip() for line in data.decode().splitlines() if line.strip()], k=count)


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def contenders(folder, texts, arguments, peer):
    def ours(llm):
        return lambda: np.stack([result.outputs.data for result in llm.embed(texts, **CUT)])

    def theirs(size):
        return lambda: peer.encode(texts, batch_size=size)

    engines = {size: LLM(folder, dtype="bfloat16", max_num_batched_tokens=size) for size in arguments.pass_tokens}
    default = LLM(folder, dtype="bfloat16")
    calls = {"everyflop": ours(default)} | {f"everyflop, passes of {size}": ours(llm) for size, llm in engines.items()}
    calls["everyflop, as lists"] = lambda: [result.outputs.embedding for result in default.embed(texts, **CUT)]
    return default, calls | {f"{PEER}, batches of {size}": theirs(size) for size in arguments.batch_sizes}


def peer_forward_seconds(peer, texts, size):
    """Its model alone, on batches that are sorted, tokenised and on the device already."""
    texts = sorted(texts, key=len)
    batches = [
        peer.tokenizer(texts[at : at + size], padding=True, truncation=True, return_tensors="pt").to(peer.device)
        for at in range(0, len(texts), size)
    ]

    @torch.inference_mode()
    def forward():
        return torch.cat([peer(dict(batch))["sentence_embedding"] for batch in batches]).cpu()

    return min(timed(forward) for _ in range(2))


def print_profile(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    print(f"kernels: {sum(event.self_device_time_total for event in events) / 1e3:.1f} ms")
    for event in events[:12]:
        print(f"{event.self_device_time_total / 1e3:8.1f} ms {event.count:6} x {event.key[:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--texts", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256], help="sentence-transformers'.")
    parser.add_argument("--pass-tokens", type=int, nargs="*", default=[], help="Ours, beside the default.")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    texts, device = read_texts(arguments.text, arguments.texts), "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as name:
        save_model(folder := Path(name), arguments.tokenizer, arguments.layers, device)
        peer, exact = (
            SentenceTransformer(name, device=device, model_kwargs={"dtype": dtype})
            for dtype in (torch.bfloat16, torch.float32)
        )
        llm, calls = contenders(folder, texts, arguments, peer)

    expected, errors, times = exact.encode(texts[:256]), {}, {name: [] for name in calls}
    for name, call in calls.items():
        errors[name] = float(np.linalg.norm(np.asarray(call()[:256]) - expected, axis=1).max())
    for _ in range(arguments.rounds):
        for name, call in calls.items():
            times[name].append(timed(call))
    seconds = {name: median(rounds) for name, rounds in times.items()}
    best = min(arguments.batch_sizes, key=lambda size: seconds[f"{PEER}, batches of {size}"])
    lengths = [len(result.prompt_token_ids) for result in llm.embed(texts, **CUT)]
    before = llm.engine.stats().roofline_seconds
    calls["everyflop"]()
    results = {
        "texts": len(texts),
        "tokens": sum(lengths),
        "length_percentiles": dict(
            zip((0, 10, 50, 90, 100), np.percentile(lengths, (0, 10, 50, 90, 100)).tolist(), strict=True)
        ),
        "seconds": seconds,
        "texts_per_second": {name: len(texts) / value for name, value in seconds.items()},
        "speedup_over_best_batch_size": seconds[f"{PEER}, batches of {best}"] / seconds["everyflop"],
        "roofline_share": (llm.engine.stats().roofline_seconds - before) / seconds["everyflop"],
        "largest_distance_from_float32": errors,
        "one_text_ms": {
            "everyflop": 1e3 * median(timed(lambda: llm.embed(texts[0], **CUT)) for _ in range(20)),
            PEER: 1e3 * median(timed(lambda: peer.encode(texts[0])) for _ in range(20)),
        },
        "peer_forward_only_seconds": peer_forward_seconds(peer, texts, best),
    }
    print(json.dumps(results, indent=1), flush=True)
    write_json(arguments.results, {"provenance": provenance(llm.engine.info.device_name), **results})
    if arguments.profile:
        print_profile(calls["everyflop"])


if __name__ == "__main__":
    main()
