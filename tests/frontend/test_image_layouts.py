"""Each family's pixels and tokens against transformers' processors."""

import importlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from everyflop.api.arguments import prompt_job
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.chat_format import Conversation
from tests.pictures import image_part, noise, save_image_tokenizer, seeing_frontend

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# The config, the image processor with its settings, and the processor with the attributes that it spells an image by.
FAMILIES = {
    "qwen3_vl": (
        {},
        "qwen2_vl.Qwen2VL",
        HALVES | {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 50_000}},
        "qwen3_vl.Qwen3VL",
        {"image_token": "<|image_pad|>"},
    ),
    "gemma3": (
        {"mm_tokens_per_image": 4},
        "gemma3.Gemma3",
        {"size": {"height": 56, "width": 56}},
        "gemma3.Gemma3",
        {"full_image_sequence": f"\n\n<start_of_image>{'<image_soft_token>' * 4}<end_of_image>\n\n"},
    ),
    "gemma4": (
        {},
        "gemma4.Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        "gemma4.Gemma4",
        {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"},
    ),
    "mistral3": (
        {"spatial_merge_size": 2, "vision_config": {"patch_size": 14}},
        "pixtral.Pixtral",
        {"patch_size": {"height": 28, "width": 28}, "size": {"longest_edge": 196}},
        "pixtral.Pixtral",
        {"patch_size": 14, "spatial_merge_size": 2}
        | {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    ),
    "internvl": (
        {"vision_config": {"patch_size": [14, 14]}},
        "got_ocr2.GotOcr2",
        HALVES | {"size": {"height": 56, "width": 56}, "crop_to_patches": True},
        "internvl.InternVL",
        {"start_image_token": "<img>", "image_token": "<IMG_CONTEXT>", "end_image_token": "</img>"}
        | {"image_seq_length": 4},
    ),
    "smolvlm": (
        {"scale_factor": 2, "vision_config": {"patch_size": 8}},
        "smolvlm.SmolVLM",
        {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}, "return_row_col_info": True},
        "smolvlm.SmolVLM",
        {"image_seq_len": 4, "fake_image_token": "<fake_token_around_image>", "image_token": "<image>"}
        | {"global_image_token": "<global-img>"},
    ),
}


def theirs(name, file, suffix):
    module, prefix = name.split(".")
    return getattr(importlib.import_module(f"transformers.models.{module}.{file}_{module}"), prefix + suffix)


def normalised(pixels):
    return (pixels.array() / 255 - np.array(pixels.mean)) / np.array(pixels.std)


def as_tiles(family, output, shape):
    """Undoes the processor's cutting into patches."""
    values, (_, height, width, _) = np.asarray(output["pixel_values"]), shape
    if family == "qwen3_vl":
        patches = values.reshape(height // 32, width // 32, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
        return patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(shape)
    if family == "gemma4":
        assert output["image_position_ids"][0].max(0)[0].tolist() == [width // 4 - 1, height // 4 - 1]
        return values[0, : height * width // 16].reshape(height // 4, width // 4, 4, 4, 3).swapaxes(1, 2).reshape(shape)
    return np.moveaxis(values.reshape(-1, *values.shape[-3:]), 1, 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_and_tokens_equal_transformers_at_any_size(family, tmp_path, monkeypatch):
    # Pixtral's processor imports a function from the variant that needs torchvision. The Pillow one has it too.
    pixtral = "transformers.models.pixtral.image_processing"
    monkeypatch.setitem(sys.modules, f"{pixtral}_pixtral", importlib.import_module(f"{pixtral}_pil_pixtral"))
    config, image_name, settings, name, attributes = FAMILIES[family]
    frontend = seeing_frontend(save_image_tokenizer(tmp_path, config | {"model_type": family}, settings))
    oracle = theirs(image_name, "image_processing_pil", "ImageProcessorPil")(**settings)
    spell = theirs(name, "processing", "Processor").replace_image_token
    draw = random.Random(0)
    sizes = [(1, 1), (56, 56), (112, 56), (48, 80), (560, 7), (5, 600)]
    for size in sizes + [(draw.randint(8, 400), draw.randint(8, 400)) for _ in range(25)]:
        image = noise(*size)
        output = oracle(image, return_tensors="pt")
        spelled = spell(SimpleNamespace(**attributes, image_processor=oracle), output, 0)
        placeholder = frontend._images.processor.placeholder
        prompt = {"prompt": f"a\n{placeholder}\nb", "multi_modal_data": {"image": image}}
        job = prompt_job(frontend, prompt, SamplingParams())
        (tokens,), (found,) = job.prompts, job.images[0]
        assert tokens == frontend.tokenizer.encode(f"a\n{spelled}\nb"), size
        slot = tokens[found.spans[0][0]]
        places = [place for start, length in found.spans for place in range(start, start + length)]
        assert places == [place for place, token in enumerate(tokens) if token == slot]
        ours = normalised(found.pixels)
        np.testing.assert_allclose(ours, as_tiles(family, output, ours.shape), atol=1e-5, err_msg=str(size))


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3_vl", "qwen3_5_think"), ("gemma3", "gemma3"), ("gemma4", "google-gemma-4-31B-it")]
)
def test_real_templates_frame_images_as_they_do_in_transformers(family, template, tmp_path, data_dir):
    from transformers import PreTrainedTokenizerFast

    source = (data_dir / "templates" / f"{template}.jinja").read_text()
    folder = save_image_tokenizer(tmp_path, FAMILIES[family][0] | {"model_type": family}, FAMILIES[family][2])
    frontend = seeing_frontend(folder, chat_template=source)

    def messages(image):
        words = [{"type": "text", "text": text} for text in (" Compare\n", "with ", "Now?")]
        return [
            {"role": "user", "content": [words[0], image, words[1], image, image]},
            {"role": "assistant", "content": "Alike."},
            {"role": "user", "content": [image, words[2]]},
        ]

    job = frontend.chat_job(Conversation(messages=messages(image_part(noise(40, 40)))), SamplingParams())
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **frontend.tokenizer.named_tokens)
    asked = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    assert job.texts == [oracle.apply_chat_template(messages({"type": "image"}), **asked)]
    assert len(job.images[0]) == 4


@pytest.mark.slow
def test_smolvlms_own_files_give_its_processors_tokens_and_pixels():
    from transformers import AutoProcessor

    model, pictures = "HuggingFaceTB/SmolVLM-256M-Instruct", [noise(640, 427), noise(90, 700)]
    oracle = AutoProcessor.from_pretrained(model, backend="pil")
    content = [{"type": "image", "image": pictures[0]}, {"type": "text", "text": "And"}]
    messages = [{"role": "user", "content": [*content, {"type": "image", "image": pictures[1]}]}]
    job = seeing_frontend(model).chat_job(Conversation(messages=messages), SamplingParams())
    text = oracle.apply_chat_template(messages, add_generation_prompt=True)
    expected = oracle(text=text, images=pictures, return_tensors="np")
    assert job.prompts == expected["input_ids"].tolist()
    ours = np.concatenate([normalised(image.pixels) for image in job.images[0]])
    np.testing.assert_allclose(ours, np.moveaxis(expected["pixel_values"][0], 1, 3), atol=1e-5)
