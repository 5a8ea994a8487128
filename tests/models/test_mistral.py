"""Mistral's own layout: params.json, consolidated.safetensors and tekken.json."""

import json
from base64 import b64encode
from contextlib import suppress
from itertools import pairwise

import pytest
import regex
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from everyflop.core.errors import ModelError
from everyflop.frontend.templates.jinja import compile_template
from everyflop.models.config import read_spec
from everyflop.models.loading import tekken
from everyflop.models.loading.tokenizer_files import read_tokenizer
from tests.engine.common import exactly, open_llm, random_ids, tokens
from tests.oracle import greedy, load_oracle
from tests.tiny import VOCAB_SIZE, save_tiny_model

PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 128,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
}
THEIR_WORDS = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{f"mlp.{part}_proj": f"feed_forward.w{number}" for number, part in enumerate(("gate", "down", "up"), 1)},
    "block_sparse_moe": "feed_forward",
}


def consolidated(weights):
    """Dimensions i and i + 8 of a head turn together in transformers, and 2 i and 2 i + 1 in Mistral's code."""
    result = {}
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight[[row // 16 * 16 + row % 16 // 2 + row % 2 * 8 for row in range(len(weight))]]
        for word, theirs in THEIR_WORDS.items():
            name = name.replace(word, theirs)
        result[name] = weight
    return result


@pytest.mark.parametrize(
    ("family", "settings", "params"),
    [
        ("mistral", {"sliding_window": 20}, {"sliding_window": 20, "vision_encoder": {"hidden_size": 8}}),
        ("mixtral", {"intermediate_size": 128}, {"moe": {"num_experts": 4, "num_experts_per_tok": 2}}),
        ("ministral3", {}, {"llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.9}}),
    ],
)
def test_consolidated_checkpoint_answers_as_its_conversion_does_in_transformers(tmp_path, family, settings, params):
    rope = {"rope_type": "default", "rope_theta": 1000.0}
    if family == "ministral3":
        rope |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.9}
    both = save_tiny_model(tmp_path / "both", family, rope_parameters=rope, rms_norm_eps=1e-5, **settings)
    weights, prompt = consolidated(load_file(both / "model.safetensors")), random_ids(40)
    expected = [greedy(load_oracle(both), prompt, 8)]
    own = save_tekken(tmp_path / "own")
    towers = {"vision_encoder.ln_pre.weight": torch.ones(8), "pre_mm_projector_norm.weight": torch.ones(8)}
    save_file(weights | (towers if "vision_encoder" in params else {}), own / "consolidated.safetensors")
    save_file(weights, both / "consolidated.safetensors")
    for folder in (both, own):
        (folder / "params.json").write_text(json.dumps(PARAMS | params))
    (both / "model.safetensors").write_bytes(b"not to be read")
    llm = open_llm(own)
    assert tokens(llm, [prompt], exactly(8)) == expected and 2 in llm.engine.info.eos_token_ids
    for formats in ({"load_format": "mistral"}, {"config_format": "mistral"}):
        assert tokens(open_llm(both, **formats), [prompt], exactly(8)) == expected


def spec_of(folder, **changes):
    (folder / "params.json").write_text(json.dumps(PARAMS | changes))
    return read_spec(folder)


def test_windows_scaling_and_quantisation_are_read(tmp_path):
    yarn = {"factor": 4, "original_max_position_embeddings": 128, "beta": 16, "alpha": 2, "apply_scale": False}
    spec = spec_of(tmp_path, sliding_window=[None, 32], yarn=yarn, quantization={"qformat_weight": "fp8_e4m3"})
    rope = spec.layers[0].mixer.rope
    assert [layer.mixer.window for layer in spec.layers] == [None, 32] and spec.quantization.schemes == "fp8"
    assert (rope.kind, rope.theta, rope.fast_turns, rope.slow_turns, rope.amplitude) == ("yarn", 1000, 16, 2, 1)
    assert spec_of(tmp_path).layers[0].mixer.window is None


@pytest.mark.parametrize(
    "changes",
    [
        {"llama_4_scaling": {"beta": 0.1}},
        {"kv_lora_rank": 512},
        {"moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}},
        {"model_type": "mamba"},
        {"rope_theta": None},
        {"sliding_window": [8, 16]},
    ],
)
def test_params_that_cannot_be_honoured_are_refused_by_name(tmp_path, changes):
    with pytest.raises(ModelError, match=rf"params\.json: {next(iter(changes))}"):
        spec_of(tmp_path, **changes)


def test_no_value_of_any_field_gives_a_traceback(tmp_path):
    for name in (*PARAMS, "sliding_window", "moe", "yarn", "quantization", "multimodal", "dtype"):
        for odd in (None, "x", -1, 1.5, True, [], [None], [[], {}], {"a": 1}):
            with suppress(ModelError):
                assert spec_of(tmp_path, **{name: odd}).hidden_size == 64


RESERVED = 24
MERGED = (b"ab", b"bc", b"abc", b"aB", b"12", b" t", b"he", b" the", b"\xc3\xa9", b"xyz", b"/\n", b"\n/")
RANKS = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *MERGED])}
TEXT = "abc abcab bcab aB 123 the thé xyz xyzxyz ?\n/ 世界 😀\r\n\t "


def save_tekken(folder, version=7, special_tokens=None):
    listed = [{"rank": rank, "token_bytes": b64encode(token).decode()} for token, rank in RANKS.items()]
    sizes = {"default_vocab_size": RESERVED + len(RANKS), "default_num_special_tokens": RESERVED}
    stored = {
        "config": {"pattern": tekken.PATTERN, "version": f"v{version}", **sizes},
        "vocab": [*listed, {"rank": len(listed), "token_bytes": b64encode(b"past the end").decode()}],
        "special_tokens": special_tokens
        and [{"rank": id_, "token_str": text} for id_, text in enumerate(special_tokens)],
    }
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(stored))
    return folder


def by_ranks(text):
    """tiktoken's rule: a piece that is a token stays whole. In any other, the pair of the lowest rank merges first."""
    for piece in regex.findall(tekken.PATTERN, text):
        parts = [piece.encode()] if piece.encode() in RANKS else [bytes([byte]) for byte in piece.encode()]
        while pairs := [(RANKS[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in RANKS]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield from (RESERVED + RANKS[part] for part in parts)


def test_tekken_alone_gives_the_tokens_of_its_ranks(tmp_path):
    files = read_tokenizer(save_tekken(tmp_path))
    ids = files.backend.encode(f"[INST]{TEXT}").ids
    assert ids == [1, 3, *by_ranks(TEXT)] and files.backend.decode(ids) == TEXT
    assert files.end_token_ids == {2} and files.backend.get_vocab_size() == RESERVED + len(RANKS)


def test_tokenizer_json_with_another_models_splitting_rule_gives_mistrals_tokens(tmp_path, monkeypatch):
    def ids(mode="auto"):
        return read_tokenizer(tmp_path, mode).backend.encode(TEXT, add_special_tokens=False).ids

    wrong = read_tokenizer(save_tekken(tmp_path)).backend
    wrong.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    wrong.save(str(tmp_path / "tokenizer.json"))
    assert ids() == ids("mistral") == list(by_ranks(TEXT)) != ids("hf")
    # A copy of the model that has no tekken.json is told by the published vocabulary's shape, and no other is touched.
    (tmp_path / "tekken.json").unlink()
    assert ids() == ids("hf")
    monkeypatch.setattr(tekken, "SPECIAL_TOKENS", RESERVED)
    monkeypatch.setattr(tekken, "VOCAB_SIZE", RESERVED + len(RANKS))
    assert ids() == list(by_ranks(TEXT))


@pytest.mark.parametrize(
    ("old", "new"), [('"v7"', '"v11"'), ('"rank": 5,', '"rank": 6,'), ('"YWI="', '"?"'), ('"vocab"', '"words"')]
)
def test_damaged_tekken_is_refused(tmp_path, old, new):
    path = save_tekken(tmp_path) / "tekken.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=r"tekken\.json is not a tokenizer"):
        read_tokenizer(tmp_path)


CALL = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"où": 1}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello "},
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": CALL["id"]},
]
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object"}}}
TOOLS, SYSTEM = f"[AVAILABLE_TOOLS]{json.dumps([TOOL])}[/AVAILABLE_TOOLS]", "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]"
FIRST, SECOND = "[INST]Hi[/INST]Hello</s>", "[INST]Go[/INST]"
JSON_CALL = '[TOOL_CALLS][{"name": "f", "arguments": {"où": 1}, "id": "abcdefghi"}]</s>'
RESULT = "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]done[/TOOL_RESULTS]"
# As mistral-common 1.13 encodes the conversation.
PROMPTS = {
    3: f"<s>{FIRST}{TOOLS}[INST]Be brief.\n\nGo[/INST]{JSON_CALL}"
    '[TOOL_RESULTS]{"content": "done", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    7: f"<s>{SYSTEM}{FIRST}{TOOLS}{SECOND}{JSON_CALL}{RESULT}",
    11: f'<s>{SYSTEM}{FIRST}{TOOLS}{SECOND}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{{"où": 1}}</s>{RESULT}',
    13: f'<s>{SYSTEM}{TOOLS}{FIRST}{SECOND}[TOOL_CALLS]f[ARGS]{{"où": 1}}</s>[TOOL_RESULTS]done[/TOOL_RESULTS]',
}


@pytest.mark.parametrize("version", PROMPTS)
def test_each_version_of_tekken_brings_its_chat_format(tmp_path, version):
    template = read_tokenizer(save_tekken(tmp_path, version, ["<unk>", "<s>", "</s>"])).chat_templates["default"]
    assert compile_template(template).render(messages=CHAT, tools=[TOOL]) == PROMPTS[version]


def test_every_stored_template_is_read_and_comes_before_the_built_in_one(tmp_path):
    (save_tekken(tmp_path) / "additional_chat_templates").mkdir()
    files = {"default": "chat_template", "tool_use": "additional_chat_templates/tool_use"}
    for name, file in (files | {"rag": "additional_chat_templates/rag"}).items():
        (tmp_path / f"{file}.jinja").write_text(name)
    assert read_tokenizer(tmp_path).chat_templates == {name: name for name in ("default", "tool_use", "rag")}
