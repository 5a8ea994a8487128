"""Reads a folder's tokenizer, named tokens and chat templates, without transformers. No torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import is_gguf, open_gguf
from everyflop.models.loading.deepseek_chat import DEEPSEEK_V32_TEMPLATE
from everyflop.models.loading.gguf.tokenizer import gguf_tokenizer
from everyflop.models.loading.tekken import NAMED_TOKENS, TEKKEN_FILE, correct_splitting, read_tekken
from everyflop.support.files import read_json, read_text

_GPT2_FILES = ("vocab.json", "merges.txt")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", TEKKEN_FILE, *_GPT2_FILES),
    *("chat_template.jinja", "chat_template.json", "processor_config.json", "additional_chat_templates/*.jinja"),
)
# These end the model's turn, though not every checkpoint lists them among its end tokens.
TURN_ENDS = ("<|call|>", "<|return|>", "<end_of_turn>", "<turn|>", "<|tool_response>")


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]
    chat_templates: dict[str, str]

    def named_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return self.backend.token_to_id(text) if text else None

    def ordinary_tokens(self) -> dict[str, int]:
        """Without the added ones, which some files list in the vocabulary too."""
        added = self.backend.get_added_tokens_decoder()
        return {
            token: id_ for token, id_ in self.backend.get_vocab(with_added_tokens=False).items() if id_ not in added
        }

    @property
    def end_token_ids(self) -> set[int]:
        """The end token, and those with which the chat template ends the model's turn."""
        added = {token.content: id_ for id_, token in self.backend.get_added_tokens_decoder().items()}
        used = (end for end in TURN_ENDS if any(end in template for template in self.chat_templates.values()))
        ends = {added.get(end) for end in used} | {self.named_id("eos_token")}
        return {end for end in ends if end is not None}


def has_tokenizer(folder: Path) -> bool:
    if is_gguf(folder):
        return open_gguf(folder).metadata.get("tokenizer.ggml.tokens") is not None
    return (folder / "tokenizer.json").is_file() or (folder / TEKKEN_FILE).is_file() or _has_only_gpt2_files(folder)


def read_tokenizer(folder: Path, mode: str = "auto") -> TokenizerFiles:
    """`mode` is the `tokenizer_mode` setting: "mistral" prefers tekken.json, and "hf" takes tokenizer.json as it is."""
    if is_gguf(folder):
        return TokenizerFiles(*gguf_tokenizer(open_gguf(folder).metadata))
    config = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
    templates = _stored_templates(folder, config)
    if mode == "deepseek_v32" or (not templates and _model_type(folder) == "deepseek_v32"):
        templates = {"default": DEEPSEEK_V32_TEMPLATE}
    tekken = read_tekken(folder) if mode in ("auto", "mistral") else None
    if tekken and (mode == "mistral" or not (folder / "tokenizer.json").is_file()):
        own = tekken.chat_templates()
        return TokenizerFiles(
            tekken.backend(), NAMED_TOKENS, (own or templates) if mode == "mistral" else (templates or own)
        )
    named = _named_tokens(config)
    if _model_type(folder) == "gpt2":
        # Its tokenizer's class names these, and its files do not.
        named = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | named
    backend = _read_gpt2_files(folder, config, named) if _has_only_gpt2_files(folder) else _read_tokenizer_json(folder)
    if mode in ("auto", "mistral"):
        correct_splitting(backend, tekken)
    _add_configured_tokens(backend, config, named.values())
    backend.no_padding()
    backend.no_truncation()
    return TokenizerFiles(backend, named, templates or (tekken.chat_templates() if tekken else {}))


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    return read_tokenizer(folder).backend


def _read_tokenizer_json(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(f"{folder} has no tokenizer.json, so it cannot turn text into tokens.")
    try:
        # Read as it is: a change of line ends would change the tokens that hold them.
        return tokenizers.Tokenizer.from_str(path.read_bytes().decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare Exception.
        raise ModelError(f"{path} is not a tokenizer that can be read: {error}") from error


def _model_type(folder: Path) -> object:
    return _read_object(folder / "config.json").get("model_type")


def _has_only_gpt2_files(folder: Path) -> bool:
    """Other families have files of these names too, and split their text in ways that those do not tell."""
    present = [(folder / name).is_file() for name in ("tokenizer.json", *_GPT2_FILES)]
    return present == [False, True, True] and _model_type(folder) in ("gpt2", "opt")


def _read_gpt2_files(folder: Path, config: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*(str(folder / name) for name in _GPT2_FILES)))
    except Exception as error:
        raise ModelError(f"The vocab.json and merges.txt in {folder} cannot be read: {error}") from error
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = tokenizers.decoders.ByteLevel()
    if config.get("add_bos_token") and (first := backend.token_to_id(named.get("bos_token", ""))) is not None:
        special = [{"id": "bos", "ids": [first], "tokens": [named["bos_token"]]}]
        backend.post_processor = tokenizers.processors.TemplateProcessing("bos $A", "bos $A bos $B", special)
    return backend


def _read_object(path: Path) -> dict[str, Any]:
    value = read_json(path) if path.is_file() else {}
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value


def _token_content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Beside `bos_token` and the like, a model may name tokens of its own, such as Gemma's `boi_token`."""
    groups = (config.get("extra_special_tokens"), config.get("model_specific_special_tokens"), config)
    given = {name: token for group in groups if isinstance(group, dict) for name, token in group.items()}
    return {name: text for name, token in given.items() if name.endswith("_token") and (text := _token_content(token))}


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: Iterable[str]) -> None:
    """Some checkpoints list a token in tokenizer_config.json alone, or mark it as special only there."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {}
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
            options = {flag: token[flag] for flag in flags if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for text in named:
        if backend.token_to_id(text) is not None and not (text in added and added[text].special):
            backend.add_special_tokens([added.get(text, text)])


def _stored_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    stored = config.get("chat_template")
    # A multimodal checkpoint may keep it with its processor.
    for name in ("chat_template.json", "processor_config.json"):
        stored = stored or _read_object(folder / name).get("chat_template")
    if isinstance(stored, list):
        found = {entry["name"]: entry["template"] for entry in stored}
    else:
        found = {"default": stored} if isinstance(stored, str) else {}
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    return found | {name: read_text(path) for name, path in files.items() if path.is_file()}
