"""A model's tokenizer and chat template, read from its folder without transformers."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from everyflop.core.errors import InputError, RequestError
from everyflop.frontend.long_text import PIECE_CHARACTERS, encode_pieces
from everyflop.frontend.templates import jinja as templates
from everyflop.models.loading.hub import resolve_model
from everyflop.models.loading.tokenizer_files import TokenizerFiles, read_tokenizer
from everyflop.support.files import read_text

# From this length on, text goes through the batch call, which lets other threads run meanwhile.
_LONG_TEXT = 2048
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


class Tokenizer:
    """Decoding works on each token's bytes, so a stream of pieces and one decode of the whole always agree."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.backend = backend = files.backend
        self.named_tokens = named_tokens = files.named_tokens
        self.chat_templates = files.chat_templates
        # What the template writes for an image. Set when the first image comes.
        self.image_placeholder: str | None = None
        self.end_token_ids = files.end_token_ids
        self.added_tokens = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
        self.special_ids = frozenset(id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special)
        self.eos_token = named_tokens.get("eos_token")
        self.bos_token = named_tokens.get("bos_token")
        self.eos_token_id, self.bos_token_id = files.named_id("eos_token"), files.named_id("bos_token")
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        decoder_steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in decoder_steps
        self._byte_fallback = "ByteFallback" in decoder_steps
        self._bytes: dict[int, bytes] = {}
        # Every truth test of a tokenizer asks for its length.
        self._size: int = backend.get_vocab_size()
        probe = backend.encode("a")
        own = [index for index, added in enumerate(probe.special_tokens_mask) if not added] or [len(probe.ids)]
        # What `add_special_tokens` puts before a text, and after it.
        self.start_ids: list[int] = probe.ids[: own[0]]
        self.closing_ids: list[int] = probe.ids[own[-1] + 1 :]

    @classmethod
    def from_folder(cls, folder: str | Path, chat_template: str | None = None, mode: str = "auto") -> "Tokenizer":
        """`chat_template` replaces the folder's own: a file's path, or the template itself."""
        tokenizer = cls(read_tokenizer(Path(folder), mode))
        return tokenizer if chat_template is None else tokenizer.with_template(chat_template)

    def with_template(self, chat_template: str) -> "Tokenizer":
        other = copy(self)
        other.chat_templates = {"default": _given_template(chat_template)}
        return other

    def __len__(self) -> int:
        return self._size

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_text(text)
        if len(text) <= PIECE_CHARACTERS:
            return self._encode_at_once(text, add_special_tokens)
        tokens = [token for piece, _ in self.encode_pieces(text) for token in piece]
        return self.framed(tokens) if add_special_tokens else tokens

    def encode_pieces(self, text: str, start: int = 0) -> Iterator[tuple[list[int], int]]:
        """The tokens of each piece of a long text, with none added, and where in the text the piece ends."""
        _check_text(text)
        return encode_pieces(self._encode_at_once, text, start)

    def offsets(self, text: str, add_special_tokens: bool = False) -> list[tuple[int, int]]:
        """The characters that each token came from. The text is read at once, so it should fit a context."""
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets

    def framed(self, token_ids: list[int]) -> list[int]:
        return self.start_ids + token_ids + self.closing_ids

    def _encode_at_once(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) < _LONG_TEXT:
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            _check_text(text)
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """An id beyond the vocabulary decodes to nothing: a model's output layer is often padded past it."""
        data, begun = bytearray(), False
        for id_ in map(int, ids):
            if not (skip_special_tokens and id_ in self.special_ids):
                data += self.token_bytes(id_) if begun else self.opening_bytes(id_)
                begun = begun or bool(self.token_bytes(id_))
        return data.decode(errors="replace")

    def token_bytes(self, id_: int) -> bytes:
        """What the token adds in the middle of a text. It can be part of a character."""
        data = self._bytes.get(id_)
        if data is None:
            token = self.backend.id_to_token(id_) if 0 <= id_ < 2**32 else None
            if token is None:
                return b""
            data = self._bytes[id_] = self._spell(id_, token)
        return data

    def opening_bytes(self, id_: int) -> bytes:
        """What the token adds at the start of a text, where SentencePiece drops the space that it put there."""
        data = self.token_bytes(id_)
        if self._byte_level or not data.startswith(b" "):
            return data
        return self.backend.decode([id_], skip_special_tokens=False).encode()

    def token_text(self, id_: int) -> str:
        return self.token_bytes(id_).decode(errors="replace")

    def _spell(self, id_: int, token: str) -> bytes:
        if self._byte_level:
            if token in self.added_tokens or not all(character in _BYTE_OF_CHARACTER for character in token):
                return token.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Whatever the decoder does at the start of a text, it does to the first copy only.
        once, twice = (self.backend.decode([id_] * copies, skip_special_tokens=False) for copies in (1, 2))
        return twice[len(once) :].encode()

    def render_chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_kwargs: Any,
    ) -> str:
        """`continue_final_message` leaves the last message open, and so overrides `add_generation_prompt`."""
        source = (self.chat_templates.get("tool_use") if tools else None) or self.chat_template
        if source is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or supply a template.", "messages"
            )
        variables = {
            **self.named_tokens,
            **template_kwargs,
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        return templates.render(source, messages, continue_final_message, variables, self.image_placeholder)

    def encode_chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_kwargs: Any,
    ) -> list[int]:
        prompt = self.render_chat(messages, tools, add_generation_prompt, continue_final_message, **template_kwargs)
        # The template writes its own start token.
        return self.encode(prompt, add_special_tokens=False)

    def apply_chat_template(
        self, conversation: Sequence[Any], tokenize: bool = True, add_generation_prompt: bool = False, **options: Any
    ) -> Any:
        """transformers' name and defaults. A list of conversations gives a list of results."""
        apply = self.encode_chat if tokenize else self.render_chat
        if conversation and isinstance(conversation[0], list):
            return [apply(one, add_generation_prompt=add_generation_prompt, **options) for one in conversation]
        return apply(conversation, add_generation_prompt=add_generation_prompt, **options)


def load_tokenizer(
    model: str | Path, revision: str | None = None, chat_template: str | None = None, mode: str = "auto"
) -> Tokenizer:
    """The tokenizer of a folder or of a model on the Hub. No weights are downloaded."""
    folder = Path(model) if Path(model).is_dir() else resolve_model(str(model), revision, weights=False)
    return Tokenizer.from_folder(folder, chat_template, mode)


def _check_text(text: Any) -> None:
    if not isinstance(text, str):
        raise RequestError(f"A prompt must be a string, not {type(text).__name__}.", "prompt")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"Character {error.start:,} of the prompt is not valid Unicode.", "prompt") from error


def _given_template(template: str) -> str:
    if "{{" not in template and "{%" not in template:
        if not Path(template).is_file():
            raise InputError(f"The chat template {template!r} is neither a file nor Jinja text.")
        template = read_text(Path(template))
    templates.compile_template(template)
    return template
