"""Tiny random models that pool, saved by transformers with the files that sentence-transformers would write."""

import json

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.tiny import VOCAB_SIZE, save_tiny_tokenizer

CONTEXT = 48
TEXTS = ["a", "the cat and the hat", "Is it in, or is it on? 世界", "", "that " * 9]
_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 2}
_START, _END = "<|im_start|>", "<|im_end|>"
_FRAMES = {
    "Bert": (f"{_START} $A {_END}", f"{_START} $A {_END} $B:1 {_END}:1"),
    "XLMRoberta": (f"{_START} $A {_END}", f"{_START} $A {_END} {_END} $B {_END}"),
    "Qwen3": (f"$A {_END}", f"$A $B {_END}"),
    "Mistral": (f"{_START} $A {_END}", f"{_START} $A $B {_END}"),
}
_SETTINGS = {
    "Bert": {"max_position_embeddings": CONTEXT},
    "XLMRoberta": {"max_position_embeddings": CONTEXT + 1, "type_vocab_size": 1},
    "Qwen3": {"max_position_embeddings": CONTEXT, "num_key_value_heads": 1, "head_dim": 16},
    "Mistral": {"max_position_embeddings": CONTEXT, "num_key_value_heads": 2, "sliding_window": 5},
}


def save_pooling_model(folder, family="Bert", ending="Model", modules=None, **settings):
    """Returns transformers' model and tokenizer. `modules` maps each module after the first to its config."""
    torch.manual_seed(0)
    settings = _SIZES | _SETTINGS[family] | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0} | settings
    model = getattr(transformers, family + ending)(getattr(transformers, f"{family}Config")(**settings)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm.weight" in name.lower()), 0.2)
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(*_FRAMES[family], [(_START, 1), (_END, 2)])
    backend.save(str(folder / "tokenizer.json"))
    if modules is not None:
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, (kind, config) in enumerate(modules.items(), 1):
            listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
            (folder / listed[-1]["path"]).mkdir()
            (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
        (folder / "modules.json").write_text(json.dumps(listed))
    names = ["input_ids", "token_type_ids"][: 1 + (family == "Bert")]
    return model.requires_grad_(False), transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names
    )


def hidden_states(model, tokenizer, text):
    return model.base_model(**tokenizer([text], return_tensors="pt")).last_hidden_state[0]
