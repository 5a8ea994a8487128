"""Checkpoints as their makers publish them, where that is not how transformers saves one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from everyflop.models.loading.tokenizer_files import read_tokenizer
from tests.engine.common import exactly, open_llm, random_ids, run
from tests.engine.test_families import TOP, errors
from tests.oracle import load_oracle
from tests.tiny import save_tiny_model

GPT2 = "openai-community/gpt2"
TEXT = "In 1903, the Wright brothers  flew at Kitty Hawk; naïve café owners didn't.<|endoftext|>\n\n東京"


def rewrite(folder, change, edit=lambda config: config):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file({name: weight.contiguous() for name, weight in change(weights).items()}, path)
    (folder / "config.json").write_text(json.dumps(edit(json.loads((folder / "config.json").read_text()))))


def largest_error(folder, oracle):
    return errors(run(open_llm(folder), [random_ids(30)], exactly(3, logprobs=TOP)), oracle).max()


def wrapped(weights, tower):
    return {f"language_model.{name}": weight for name, weight in weights.items()} | {tower: torch.ones(4)}


def nemotron(folder):
    def edit(config):
        old = {"hybrid_override_pattern": "M-*EM", "attention_head_dim": 16, "time_step_limit": [0.0, float("inf")]}
        return config | old | {"layers_block_type": None, "head_dim": None}

    assert "backbone.layers.3.mixer.experts.7.up_proj.weight" in load_file(folder / "model.safetensors")
    rewrite(folder, lambda weights: weights | {"mtp.layers.0.enorm.weight": torch.ones(64)}, edit)


def llama4(folder):
    def edit(config):
        text = config | {"architectures": None, "no_rope_layers": [], "layer_types": None, "attn_temperature_tuning": 4}
        return {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4", "text_config": text}

    rewrite(folder, lambda weights: wrapped(weights, "vision_model.class_embedding"), edit)


def gemma4_unified(folder):
    def change(weights):
        own = {name.replace("model.", "model.language_model."): weight for name, weight in weights.items()}
        return own | {"model.vision_embedder.pos_embedding": torch.ones(4)}

    outer = {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified"}
    rewrite(folder, change, lambda config: outer | {"text_config": config, "vision_config": {"patch_size": 16}})


def opt(folder):
    rewrite(folder, lambda weights: {name.removeprefix("model."): weight for name, weight in weights.items()})


LAYOUTS = {"nemotron_h": nemotron, "llama4_text": llama4, "gemma4_unified_text": gemma4_unified, "opt": opt}


@pytest.mark.slow
@pytest.mark.parametrize("family", LAYOUTS)
def test_published_layout_answers_as_the_plain_one_does_in_transformers(family, tmp_path):
    folder = save_tiny_model(tmp_path / "plain", family)
    LAYOUTS[family](shutil.copytree(folder, tmp_path / "published"))
    assert largest_error(tmp_path / "published", load_oracle(folder)) < 1e-3


def test_ministral_3_and_devstral_come_in_fp8_with_their_own_names_for_the_scales(tmp_path):
    def logprobs(weight_scale, input_scale):
        def change(weights):
            for name in [name for name in weights if name.endswith("_proj.weight")]:
                scale, module = weights[name].abs().max() / 448, name.removesuffix("weight")
                weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
                weights |= {module + weight_scale: scale, module + input_scale: torch.tensor(0.01)}
            return wrapped(weights, "vision_tower.ln_pre.weight")

        fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
        fp8["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
        outer = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
        folder = save_tiny_model(tmp_path / weight_scale, "ministral3")
        rewrite(folder, change, lambda config: outer | {"text_config": config, "quantization_config": fp8})
        return run(open_llm(folder), [random_ids(30)], exactly(3, logprobs=TOP))[0].outputs[0].logprobs

    assert logprobs("weight_scale_inv", "activation_scale") == logprobs("weight_scale", "input_scale")


@pytest.fixture(scope="module")
def gpt2():
    files = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    return Path(snapshot_download(GPT2, allow_patterns=files))


@pytest.mark.slow
def test_gpt2_with_its_real_weights_matches_transformers(gpt2):
    (result,) = open_llm(GPT2).generate([TEXT], exactly(4, logprobs=TOP))
    assert result.prompt_token_ids == transformers.AutoTokenizer.from_pretrained(gpt2).encode(TEXT)
    assert errors([result], load_oracle(gpt2)).max() < 1e-3


@pytest.mark.slow
def test_opts_tokenizer_is_read_from_its_vocabulary_and_merges(gpt2, tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(gpt2 / name, tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "opt"}')
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<|endoftext|>"}')
    backend = read_tokenizer(tmp_path).backend
    assert backend.encode(TEXT).ids == [50_256, *transformers.AutoTokenizer.from_pretrained(gpt2).encode(TEXT)]
    assert backend.decode(backend.encode(TEXT).ids[1:], skip_special_tokens=False) == TEXT
