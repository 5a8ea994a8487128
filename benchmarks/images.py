"""Qwen3-VL's shapes with one 1,024 x 1,024 image, against transformers in BF16 on the same card. Weights are random.

    python -m benchmarks.images speed CONFIG_FOLDER results.json
    python -m benchmarks.images accuracy CONFIG_FOLDER results.json

`speed` times each side from a decoded picture to its first token, on pictures that it has never seen, and then our
decoding after an image and after as many words. `accuracy` is the check of `benchmarks.accuracy` on text that follows
an image, with the whole vision tower and four of the language model's layers.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.accuracy import ALLOWED_FACTOR, Forced
from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.sampling import filters
from everyflop.support.files import write_json

SIDE, WORDS_BEFORE, WORDS_AFTER = 1024, 4, 16
REPEATS, DECODED = 9, 64
SCORED, ACCURACY_SIZES = 500, ((1024, 1024), (640, 416), (288, 896), (1280, 704))
ENGINE = {"dtype": "bfloat16", "max_model_len": 2048, "max_num_batched_tokens": 2048, "max_num_seqs": 4}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_seeds = count()


def picture(width, height):
    """Smooth shapes under some noise."""
    random = np.random.default_rng(next(_seeds))
    shapes = Image.fromarray(random.integers(0, 224, (12, 12, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(shapes) + random.integers(0, 32, (height, width, 3), np.uint8))


def words(length):
    return np.random.default_rng(next(_seeds)).integers(3, 256, length).tolist()


class Sides:
    """The same prompt, as each side takes it."""

    def __init__(self, config):
        self.config, bounds = config, {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
        self.processor = transformers.Qwen2VLImageProcessor(
            patch_size=config.vision_config.patch_size, size=bounds, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )

    def model(self):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return transformers.AutoModelForImageTextToText.from_config(self.config, dtype=torch.bfloat16).eval()

    def ours(self, before, image, after):
        token_ids = [*before, self.config.image_token_id, *after]
        return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": image}}

    def theirs(self, before, image, after):
        inputs, token = self.processor(image, return_tensors="pt"), self.config.image_token_id
        ids = torch.tensor([[*before, *[token] * (len(inputs["pixel_values"]) // 4), *after]])
        inputs = {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == token).long()}
        return {name: value.to(DEVICE) for name, value in inputs.items()}


def median_ms(call, prepare):
    """Two calls warm it up. `call` ends with a token on the host."""
    times = []
    for _ in range(2 + REPEATS):
        given = prepare()
        started = time.perf_counter()
        call(given)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times[2:])


def question():
    return words(WORDS_BEFORE), picture(SIDE, SIDE), words(WORDS_AFTER)


def generate(llm, prompt, tokens=1):
    return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)[0]


def decode_rates(llm, prompts):
    """Tokens a second after each prompt, in turns. Prompts come from the prefix cache, and their time is taken off."""
    rates = [[] for _ in prompts]
    for _ in range(3):
        for prompt, own in zip(prompts, rates, strict=True):
            seconds = []
            for tokens in (1, 2, 2 + DECODED):
                started = time.perf_counter()
                generate(llm, prompt, tokens)
                seconds.append(time.perf_counter() - started)
            own.append(DECODED / (seconds[2] - seconds[1]))
    return [statistics.median(own) for own in rates]


def print_profile(call):
    with torch.profiler.profile(acc_events=True) as profile:
        call()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = {}
    for event in events:
        if not event.is_user_annotation:
            kernels.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e3)
    span = max(event.time_range.end for event in events) - min(event.time_range.start for event in events)
    print(f"{sum(map(sum, kernels.values())):.1f} ms of kernels within {span / 1e3:.1f} ms")
    for name, times in sorted(kernels.items(), key=lambda pair: -sum(pair[1]))[:18]:
        print(f"{sum(times):7.2f} ms {len(times):4} x {name[:100]}")


def our_speed(llm, sides):
    first = median_ms(lambda asked: generate(llm, sides.ours(*asked)), question)
    before, image, after = question()
    seen = sides.ours(before, image, after)
    length = len(generate(llm, seen).prompt_token_ids)
    with_image, text_only = decode_rates(llm, [seen, {"prompt_token_ids": words(length)}])
    return {
        "first_token_ms": first,
        "first_token_encoded_before_ms": median_ms(
            lambda start: generate(llm, sides.ours(start, image, after)), lambda: words(WORDS_BEFORE)
        ),
        "first_token_text_ms": median_ms(lambda ids: generate(llm, {"prompt_token_ids": ids}), lambda: words(length)),
        "decode_tokens_s": with_image,
        "decode_text_tokens_s": text_only,
        "decode_share": with_image / text_only,
    }


@torch.inference_mode()
def their_speed(sides):
    model = sides.model()

    def first_token(inputs):
        return model.generate(**inputs, max_new_tokens=1, do_sample=False, pad_token_id=0)[0, -1].item()

    return {
        "transformers_first_token_ms": median_ms(lambda asked: first_token(sides.theirs(*asked)), question),
        "transformers_without_preprocessing_ms": median_ms(first_token, lambda: sides.theirs(*question())),
    }


def open_dummy(folder):
    return LLM(folder, load_format="dummy", skip_tokenizer_init=True, num_gpu_blocks_override=256, **ENGINE)


def speed(folder):
    sides, llm = Sides(transformers.AutoConfig.from_pretrained(folder)), open_dummy(folder)
    print(row := our_speed(llm, sides), flush=True)
    row |= their_speed(sides)
    row["first_token_share"] = row["first_token_ms"] / row["transformers_first_token_ms"]
    return llm, sides, [row]


@torch.inference_mode()
def their_logprobs(model, sides, questions):
    logprobs = []
    for before, image, text in questions:
        logits = model(**sides.theirs(before, image, text), logits_to_keep=len(text)).logits[0, :-1]
        logprobs.append(logits.float().log_softmax(-1)[range(len(logits)), text[1:]].cpu())
    return torch.cat(logprobs)


def prefill_logprobs(llm, sides, questions):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([sides.ours(*asked) for asked in questions], params, use_tqdm=False)
    tables = [table for result in results for table in result.prompt_logprobs[1 - SCORED :]]
    tokens = [token for _, _, text in questions for token in text[1:]]
    return torch.tensor([table[token].logprob for table, token in zip(tables, tokens, strict=True)])


def decode_logprobs(llm, sides, questions):
    params = SamplingParams(temperature=0, max_tokens=SCORED - 1, logprobs=0, ignore_eos=True)
    upcoming, prompts = iter(questions), [sides.ours(before, image, text[:1]) for before, image, text in questions]
    with patch.object(filters, "FILTERS", [lambda request, info: Forced(next(upcoming)[2][1:])]):
        outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    assert [output.token_ids for output in outputs] == [text[1:] for _, _, text in questions]
    pairs = [zip(output.logprobs, output.token_ids, strict=True) for output in outputs]
    return torch.tensor([entry[token].logprob for pair in pairs for entry, token in pair])


def accuracy(folder):
    """`other_image_error` shows that the check can fail: it is the error of the same text after another picture."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.num_hidden_layers = 4
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    sides = Sides(config)
    questions = [(words(WORDS_BEFORE), picture(*size), words(SCORED)) for size in ACCURACY_SIZES]
    with tempfile.TemporaryDirectory() as scratch:
        model = sides.model()
        model.save_pretrained(scratch)
        bar = their_logprobs(model, sides, questions)
        # Convolutions would otherwise round float32 to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = their_logprobs(model.float(), sides, questions)
        del model
        gc.collect()
        torch.cuda.empty_cache()
        llm = LLM(scratch, skip_tokenizer_init=True, num_gpu_blocks_override=256, **ENGINE)
        assert llm.engine.info.cuda_graphs or DEVICE == "cpu"
        others = [(before, picture(*image.size), text) for before, image, text in questions]
        bar_error, other_error = (
            (values - truth).abs().mean().item() for values in (bar, prefill_logprobs(llm, sides, others))
        )
        rows = []
        for path, logprobs in (("prefill", prefill_logprobs), ("decode", decode_logprobs)):
            llm.reset_prefix_cache()
            error = (logprobs(llm, sides, questions) - truth).abs().mean().item()
            errors = {"error": error, "bf16_error": bar_error, "other_image_error": other_error}
            rows.append({"path": path, **errors, "factor": error / bar_error})
    return llm, sides, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["speed", "accuracy"])
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--profile", action="store_true", help="Print the kernels of one first token.")
    options = parser.parse_args()
    llm, sides, rows = {"speed": speed, "accuracy": accuracy}[options.check](options.config)
    print(*rows, sep="\n", flush=True)
    record = {"format": f"everyflop.image_{options.check}", "format_version": 1}
    write_json(options.output, record | provenance(llm.engine.info.device_name) | {"rows": rows})
    if options.profile:
        prompt = sides.ours(*question())
        print_profile(lambda: generate(llm, prompt))
    if any(row.get("factor", 0) > ALLOWED_FACTOR for row in rows):
        sys.exit("The engine is too far from float32.")


if __name__ == "__main__":
    main()
