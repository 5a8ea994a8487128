"""Compares greedy tokens with transformers', in float32, on pictures shown singly and then two to a prompt.

    python -m benchmarks.image_tokens HuggingFaceTB/SmolVLM-256M-Instruct results.json PICTURE...

Each side does its own preprocessing. It exits with an error unless every token is the same.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.support.files import write_json

TOKENS = 32
QUESTIONS = {1: "Describe this picture.", 2: "What does each of the two pictures show?"}


def conversation(pictures):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTIONS[len(pictures)]}]}]


def remember_tiles(tower):
    """transformers' tower then runs on one tile at a time, and once for each: on a CPU that halves the wait."""
    forward, known = tower.forward, {}

    def remembering(pixel_values, patch_attention_mask, **options):
        keys = [hash(tile.numpy().tobytes()) for tile in pixel_values.cpu()]
        for key, tile, mask in zip(keys, pixel_values, patch_attention_mask, strict=True):
            if key not in known:
                known[key] = forward(tile[None], mask[None], **options).last_hidden_state
        return transformers.modeling_outputs.BaseModelOutputWithPooling(torch.cat([known[key] for key in keys]))

    tower.forward = remembering


def compare(model, paths, tokens=TOKENS, **preprocessing):
    llm = LLM(
        model, dtype="float32", max_model_len=4096, num_gpu_blocks_override=256, mm_processor_kwargs=preprocessing
    )
    processor = transformers.AutoProcessor.from_pretrained(model, backend="pil", **preprocessing)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).eval()
    oracle.to(llm.engine.runner.device)
    remember_tiles(oracle.model.vision_model)
    for pair in zip(paths[::2], paths[1::2], strict=True):
        for shown in (pair[:1], pair[1:], pair[::-1]):
            pictures = [Image.open(path) for path in shown]
            messages = conversation(pictures)
            (ours,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=text, images=pictures, return_tensors="pt").to(oracle.device)
            theirs = oracle.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0].tolist()
            answer = ours.outputs[0]
            row = {
                "pictures": [path.name for path in shown],
                "prompt_tokens": len(ours.prompt_token_ids),
                "tokens": len(answer.token_ids),
                "equal": [*ours.prompt_token_ids, *answer.token_ids] == theirs,
                "text": answer.text,
            }
            print(row, flush=True)
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+", help="An even number of them.")
    options = parser.parse_args()
    rows = list(compare(options.model, options.pictures))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    record = {"format": "everyflop.image_tokens", "format_version": 1, **provenance(device)}
    write_json(options.output, record | {"model": options.model, "rows": rows})
    sys.exit(0 if all(row["equal"] for row in rows) else "Some tokens differ from transformers'.")
