"""Tiny random checkpoints of each family that takes images, and transformers' answers for them."""

import importlib
import json
from typing import NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from everyflop.models.families import MULTIMODAL
from tests.pictures import noise, save_image_tokenizer
from tests.tiny import save_random_model, tiny_settings

VOCAB_SIZE = 352
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TOWER = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}


class Family(NamedTuple):
    kind: str
    outer: dict
    text: dict
    vision: dict
    processor: str
    settings: dict
    token: str
    placeholder: str = ""

    def but(self, kind=None, outer=None, text=None, **vision):
        return self._replace(
            kind=kind or self.kind,
            outer=self.outer | (outer or {}),
            text=self.text | (text or {}),
            vision=self.vision | vision,
        )


def _mrope(sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **others}}


_QWEN = Family(
    "qwen3_vl",
    {},
    _mrope([3, 3, 2]) | {"num_hidden_layers": 3},
    {"depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
    | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
    "qwen2_vl.Qwen2VL",
    HALVES | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 3000}},
    "<|image_pad|>",
)
_QWEN_3_5 = _QWEN.but("qwen3_5", text=_mrope([2, 1, 1], partial_rotary_factor=0.25), deepstack_visual_indexes=[])
_GEMMA_4 = Family(
    "gemma4",
    {},
    {"use_bidirectional_attention": "vision"},
    TOWER
    | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 2, "position_embedding_size": 256, "standardize": True},
    "gemma4.Gemma4",
    {"patch_size": 2, "max_soft_tokens": 70},
    "<|image|>",
)
_MISTRAL = Family(
    "mistral3",
    {},
    {"model_type": "mistral"},
    TOWER | {"model_type": "pixtral", "patch_size": 4, "image_size": 56, "hidden_act": "silu"},
    "pixtral.Pixtral",
    {"patch_size": {"height": 8, "width": 8}, "size": {"longest_edge": 56}},
    "[IMG]",
)
_INTERN = Family(
    "internvl",
    {},
    {"model_type": "qwen2"},
    TOWER | {"image_size": [24, 24], "patch_size": [4, 4], "attention_bias": True},
    "got_ocr2.GotOcr2",
    HALVES | {"size": {"height": 24, "width": 24}, "crop_to_patches": True, "max_patches": 6},
    "<IMG_CONTEXT>",
)
_SMOL = Family(
    "smolvlm",
    {"scale_factor": 3},
    {"model_type": "llama"},
    # As in SmolVLM's larger model, a tile's last pixels make no whole patch.
    TOWER | {"image_size": 26, "patch_size": 4},
    "smolvlm.SmolVLM",
    {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
    "<image>",
)
FAMILIES = {
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN.but("qwen3_vl_moe", text={"moe_intermediate_size": 48}),
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_moe": _QWEN_3_5.but("qwen3_5_moe"),
    "gemma3": Family(
        "gemma3",
        {"mm_tokens_per_image": 25},
        {},
        TOWER | {"image_size": 40, "patch_size": 4},
        "gemma3.Gemma3",
        {"size": {"height": 40, "width": 40}},
        "<image_soft_token>",
        "<start_of_image>",
    ),
    "gemma4": _GEMMA_4,
    "gemma4_small": _GEMMA_4.but(
        text={"use_bidirectional_attention": None, "hidden_size_per_layer_input": 16}
        | {"vocab_size_per_layer_input": VOCAB_SIZE},
        use_clipped_linears=True,
        standardize=False,
    ),
    "mistral3": _MISTRAL,
    "mistral3_gelu": _MISTRAL.but(
        outer={"multimodal_projector_bias": True, "vision_feature_layer": -2}, hidden_act="gelu"
    ),
    "internvl": _INTERN,
    "internvl_large": _INTERN.but(
        text={"model_type": "qwen3", "head_dim": 16}, use_qk_norm=True, norm_type="rms_norm", attention_bias=False
    ),
    "smolvlm": _SMOL,
    "idefics3": _SMOL.but("idefics3")._replace(processor="idefics3.Idefics3"),
}
PICTURES = [noise(56, 40, seed=1), noise(23, 70, seed=2), noise(56, 40, seed=3)]


class _WithStoredBuffers:
    """Gives random values to the buffers that a checkpoint stores."""

    @staticmethod
    def from_config(config, dtype):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        for name, buffer in model.named_buffers():
            if name.endswith(("std_bias", "std_scale")):
                buffer.uniform_(0.5, 2)
            elif name.endswith(("put_min", "put_max")):
                buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
        return model


class TinyModel:
    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        save_image_tokenizer(folder, {})
        self.token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(family.token)
        text = tiny_settings(MULTIMODAL[family.kind].family, vocab_size=VOCAB_SIZE, **family.text)
        config = transformers.AutoConfig.for_model(
            family.kind, text_config=text, vision_config=dict(family.vision), **family.outer
        )
        config.image_token_id = self.token
        save_random_model(folder, _WithStoredBuffers, config)
        save_image_tokenizer(folder, json.loads((folder / "config.json").read_text()), family.settings)
        self.oracle = self.load()

    def load(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.folder, dtype=torch.float32).eval()

    def prompt(self, *pictures, before="Look at this", after="and say what it shows"):
        placeholders = " with ".join([self.family.placeholder or self.family.token] * len(pictures))
        return {"prompt": f"{before} {placeholders} {after}", "multi_modal_data": {"image": list(pictures)}}

    @torch.no_grad()
    def logprobs(self, token_ids, prompt_length, pictures, oracle=None):
        """From transformers' own preprocessing and model."""
        ids, inputs = torch.tensor([token_ids]), {}
        # An answer of random weights may hold the placeholder.
        assert self.token not in token_ids[prompt_length:]
        if pictures:
            module, prefix = self.family.processor.split(".")
            source = importlib.import_module(f"transformers.models.{module}.image_processing_pil_{module}")
            processor = getattr(source, f"{prefix}ImageProcessorPil")(**self.family.settings)
            inputs = dict(processor([pictures] if module in ("smolvlm", "idefics3") else pictures, return_tensors="pt"))
            inputs = {name: value for name, value in inputs.items() if not name.startswith("num_")}
            if module in ("qwen2_vl", "gemma3", "gemma4"):
                inputs["token_type_ids" if module == "gemma3" else "mm_token_type_ids"] = (ids == self.token).long()
        return (oracle or self.oracle)(input_ids=ids, **inputs).logits[0].float().log_softmax(-1)

    def error(self, prompt, result, oracle=None):
        """The largest, over the answer's top logprobs."""
        output, length = result.outputs[0], len(result.prompt_token_ids)
        pictures = prompt.get("multi_modal_data", {}).get("image")
        expected = self.logprobs([*result.prompt_token_ids, *output.token_ids], length, pictures, oracle)[length - 1 :]
        tables = enumerate(output.logprobs)
        return np.max(
            [abs(entry.logprob - expected[at, token].item()) for at, own in tables for token, entry in own.items()]
        )
