"""Times a Llama's shapes in Q4_K_M's mix of types against W4A16, both with dummy weights, in one process.

    python -m benchmarks.gguf_speed CONFIG_FOLDER [--json RESULTS.json] [--sweep SECONDS] [--layers N]

`--sweep` then tries other tiles for 1 and 8 tokens inside the engine's own forward pass, one matrix at a time.
"""

import argparse
import json
import math
import tempfile
import time
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch

from benchmarks.timing import graph_timer, relative_error
from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.bench.throughput import Workload, measure_throughput
from everyflop.kernels.gemm import gguf_linear
from everyflop.kernels.gemm.gguf_gemm import GgufTile, choose_tile
from everyflop.kernels.runtime.launch import compiling_ahead
from everyflop.support.files import write_json

WORKLOADS = {"batch 1": Workload(128, 256, 1), "64 concurrent": Workload(128, 128, 64)}
# Each is a GgufTile without its tokens.
CANDIDATES = {
    1: [
        (1, 1, 8, 2, 4),
        (1, 1, 8, 4, 4),
        (1, 1, 8, 7, 4),
        (1, 2, 4, 3, 4),
        (1, 2, 8, 4, 2),
        (1, 4, 2, 3, 4),
        (1, 4, 2, 6, 4),
        (1, 2, 2, 4, 6),
    ],
    8: [(1, 2, 8, 2, 1), (1, 2, 4, 3, 2), (1, 4, 2, 3, 2), (1, 4, 4, 2, 2)],
}


def candidates(chip, tokens, layout):
    """Those that fit the chip, and give it neither too few blocks nor, with many tokens, too many."""
    tiles = (GgufTile(tokens, *tile) for tile in CANDIDATES[tokens])
    most = chip.sm_count * (1000 if tokens == 1 else 4 if layout.rows < 65_536 else 0)
    return [
        tile
        for tile in tiles
        if tile.shared_bytes(layout, 4) <= chip.shared_memory_bytes
        and chip.sm_count * 0.7 <= layout.row_tiles(tile.rows) * tile.splits <= most
    ]


def write_header(path, config):
    """A sparse file, with the types that llama-quantize gives a Llama for Q4_K_M."""
    hidden, width, layers = (config[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tensors = {"token_embd": ("Q4_K", config["vocab_size"], hidden), "output": ("Q6_K", config["vocab_size"], hidden)}
    for index in range(layers):
        more = "Q6_K" if not layers // 8 <= index < 7 * layers // 8 or (index - layers // 8) % 3 == 2 else "Q4_K"
        own = {"attn_q": ("Q4_K", hidden, hidden), "attn_k": ("Q4_K", keys, hidden), "attn_v": (more, keys, hidden)}
        own |= {"attn_output": ("Q4_K", hidden, hidden), "ffn_down": (more, hidden, width)}
        own |= dict.fromkeys(("ffn_gate", "ffn_up"), ("Q4_K", width, hidden))
        tensors |= {f"blk.{index}.{name}": value for name, value in own.items()}
    total = 0
    for name, (kind, *shape) in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[kind]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, ggml_type)
        writer.add_tensor_info(f"{name}.weight", in_bytes, np.dtype(np.uint8), math.prod(in_bytes), ggml_type)
        total += math.prod(in_bytes) + gguf.GGUF_DEFAULT_ALIGNMENT
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + total)


def measure(name, model, **settings):
    start = time.perf_counter()
    sizes = {"max_model_len": 512, "max_num_seqs": 64, "block_size": 32, "num_gpu_blocks_override": 1024}
    llm = LLM(str(model), load_format="dummy", dtype="bfloat16", **sizes, **settings)
    print(f"{name}: started in {time.perf_counter() - start:.1f} s", flush=True)
    results = {label: measure_throughput(llm, workload) for label, workload in WORKLOADS.items()}
    for label, result in results.items():
        print(
            f"  {label}: {result.output_throughput:,.1f} tokens/s, {result.roofline_share:.0%} of the roofline",
            flush=True,
        )
    return llm, {label: asdict(WORKLOADS[label]) | asdict(result) for label, result in results.items()}


def decoding_step(llm, tokens):
    """The forward pass and the head, on the inputs that a short run leaves on the device."""
    prompts = [{"prompt_token_ids": [index + 5] * (256 if tokens == 1 else 24)} for index in range(tokens)]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True), use_tqdm=False)
    runner = llm.engine.runner
    bucket = next(bucket for bucket in runner.inputs.buckets if bucket.size >= tokens)
    forward = runner.parts(bucket, runner.inputs.row_buckets[0])["forward", bucket.size, False]
    return lambda: runner.decoder.logits(forward(None)[:tokens])


@torch.inference_mode()
def print_profile(step):
    timer = graph_timer([step])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timer()
    kernels = sorted(profile.events(), key=lambda event: event.time_range.end)
    kernels = [event for event in kernels if event.device_type == torch.autograd.DeviceType.CUDA]
    # Dependent launches overlap, so each is charged the time since the one before it ended.
    middle = kernels[-len(kernels) // 4 :][:17]
    times = [(now.name.strip("_")[:14], now.time_range.end - was.time_range.end) for was, now in pairwise(middle)]
    print("  us, end to end:", ", ".join(f"{name} {spent:.1f}" for name, spent in times), flush=True)


@torch.inference_mode()
def sweep(llm, tokens, deadline):
    step, best, tiles = decoding_step(llm, tokens), {}, {}

    def chosen(chip, count, layout):
        shape, own = (layout.rows, layout.columns), candidates(chip, tokens, layout)
        tiles[shape] = [tile for tile in tiles.get(shape, own) if tile in own]
        return best.get(shape) or choose_tile(chip, count, layout)

    with mock.patch.object(gguf_linear, "choose_tile", chosen):
        expected = step().clone()
        with compiling_ahead():
            for index in range(max(map(len, tiles.values()))):
                best.update({shape: own[index] for shape, own in tiles.items() if index < len(own)})
                step()
        best.clear()
        head, *others = sorted(tiles, key=math.prod, reverse=True)
        for shape in (*others, head):
            times = {}
            for tile in [None, *tiles[shape]]:
                if time.perf_counter() < deadline or not times:
                    best[shape] = tile
                    timer = graph_timer([step])
                    times[tile] = min(timer(), timer())
            best[shape], *_ = ranked = sorted(times, key=times.get)
            figures = "; ".join(f"{times[tile]:.0f} {tuple(tile[1:]) if tile else 'usual'}" for tile in ranked)
            print(f"  {tokens} x {shape}: {figures}".replace(", ", ","), flush=True)
        print(f"  the best tiles differ from the usual by {relative_error(step(), expected):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config_folder", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--sweep", type=float, help="Seconds for it.")
    parser.add_argument("--layers", type=int, help="Fewer than the config has.")
    options = parser.parse_args()
    fewer = {"num_hidden_layers": options.layers} if options.layers else {}
    config = json.loads((options.config_folder / "config.json").read_text()) | fewer
    with tempfile.TemporaryDirectory() as scratch:
        write_header(path := Path(scratch, "Q4_K_M.gguf"), config)
        llm, ours = measure("Q4_K_M", path)
    if options.sweep:
        deadline = time.perf_counter() + options.sweep
        for tokens in CANDIDATES:
            sweep(llm, tokens, deadline)
        for tokens in (1, 64):
            print_profile(decoding_step(llm, tokens))
    _, theirs = measure("W4A16", options.config_folder, quantization="w4a16", hf_overrides=fewer)
    for label in WORKLOADS:
        print(f"{label}: {ours[label]['output_throughput'] / theirs[label]['output_throughput']:.0%} of W4A16")
    if options.json:
        record = {"format": "everyflop.gguf-speed", "format_version": 1, **provenance(llm.engine.info.device_name)}
        write_json(options.json, record | {"Q4_K_M": ours, "W4A16": theirs})
