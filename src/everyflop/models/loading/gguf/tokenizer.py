"""Builds a tokenizer from the vocabulary in a GGUF file, to give the tokens that llama.cpp gives. No torch."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from everyflop.models.fields import Fields
from everyflop.models.gguf.config import end_tokens
from everyflop.models.loading.tekken import PATTERN as TEKKEN_PATTERN

UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 2, 3, 4, 5
SPACE = "▁"
# No piece is longer, and the cuts of one that claims to be would take the square of its length.
MAX_PIECE = 256
_TEMPLATE_KEY = "tokenizer.chat_template"
_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Splitting(NamedTuple):
    """Text is cut at each of `patterns` in turn. With `whole_words`, a word that is a token is not merged up to it."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_start: bool = False


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDINGS}?|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The cased letters that DeepSeek lists one range at a time. Georgian's lower case is not among them.
_DEEPSEEK_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\u2d00-\u2d2d\x{1d400}-\x{1d7ff}]]+"


def _like_gpt_4(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (
        rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",
    )


# A file only names its rule, in tokenizer.ggml.pre.
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), Splitting(_like_gpt_4("{1,3}"), True, True)),
    **dict.fromkeys(("smaug-bpe", "dbrx", "chatglm-bpe"), Splitting(_like_gpt_4("{1,3}"))),
    "glm4": Splitting(_like_gpt_4("{1,3}"), True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), Splitting(_like_gpt_4(""))),
    "qwen35": Splitting(_like_gpt_4("", r"\p{L}\p{M}")),
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), Splitting((_GPT_2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), Splitting((r"\p{N}", _GPT_2))),
    **dict.fromkeys(("gpt-4o", "llama4"), Splitting((_GPT_4O,))),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((TEKKEN_PATTERN,), True, True)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_IDEOGRAPHS, r"\p{N}")),
    "deepseek-llm": Splitting(
        (
            *(r"[\r\n]", _DEEPSEEK_LETTERS, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
            *(r"\s+$", _DEEPSEEK_IDEOGRAPHS, r"\p{N}+"),
        )
    ),
    "deepseek-v3": Splitting(
        (
            *(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}


def gguf_tokenizer(metadata: Fields) -> tuple[Tokenizer, dict[str, str], dict[str, str]]:
    """With its named tokens and its chat templates."""
    keys = _under(metadata, "tokenizer.ggml.")
    kind, tokens = _known(keys, "model", ("gpt2", "llama", "gemma4")), _list_of(keys, "tokens", str)
    types = _list_of(keys, "token_type", int, len(tokens)) if keys.get("token_type") else [1] * len(tokens)
    # The converter fills the list up to the embedding's size with tokens that have no text.
    real = max((id_ + 1 for id_, type_ in enumerate(types) if type_ != UNUSED), default=0)
    vocabulary = {token: id_ for id_, token in enumerate(tokens[:real])}
    backend, adds_start = _byte_level(keys, vocabulary) if kind == "gpt2" else (_pieces(keys, vocabulary, kind), True)

    usual = {"bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {name: keys.get(f"{own}_token_id", usual.get(own)) for name, own in _NAMES.items()}
    named = {name: tokens[id_] for name, id_ in ids.items() if type(id_) is int and 0 <= id_ < real}
    # Phi-3's control tokens swallow the white space after them, which no key records.
    strips = any(name in str(metadata.get("general.name")).lower() for name in ("phi-3", "phi3"))
    special = {*end_tokens(metadata), ids["bos_token"]}
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=types[id_] != USER_DEFINED or (id_ in special and token != "<|tool_response>"),
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, id_ in vocabulary.items()
            if types[id_] in (UNKNOWN, CONTROL, USER_DEFINED) or id_ in special
        ]
    )
    adds = {"bos_token": keys.flag("add_bos_token", adds_start) or kind == "gemma4"}
    adds["eos_token"] = keys.flag("add_eos_token")
    frame = {name: {"id": name, "ids": [ids[name]], "tokens": [named[name]]} for name in named if adds.get(name)}
    pieces = [piece for piece in ("bos_token", "$A", "eos_token") if piece in frame or piece == "$A"]
    backend.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=list(frame.values()))

    templates = {"default": metadata.get(_TEMPLATE_KEY)} | _under(metadata, f"{_TEMPLATE_KEY}.").values
    return backend, named, {name: text for name, text in templates.items() if text and isinstance(text, str)}


def _byte_level(keys: Fields, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    splitting = SPLITTINGS[_known(keys, "pre", tuple(SPLITTINGS))]
    backend = Tokenizer(models.BPE(vocabulary, _stored_merges(keys, vocabulary), ignore_merges=splitting.whole_words))
    if keys.flag("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_start


def _pieces(keys: Fields, vocabulary: dict[str, int], kind: str) -> Tokenizer:
    """SentencePiece's BPE, which writes a space as a letter and falls back on bytes."""
    merges = _stored_merges(keys, vocabulary) if kind == "gemma4" else _merges_by_score(keys, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    opens = kind == "llama" and keys.flag("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE)] * opens + [normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * opens)
    return backend


def _stored_merges(keys: Fields, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (
        (merge[:cut], merge[cut + 1 :]) for merge in _list_of(keys, "merges", str) if (cut := merge.find(" ", 1)) > 0
    )
    return [
        (left, right)
        for left, right in pairs
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]


def _merges_by_score(keys: Fields, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that make a third are merged, the best third first."""
    scores, ranked = _list_of(keys, "scores", (int, float), len(keys.get("tokens"))), []
    for token, id_ in vocabulary.items():
        # Runs of spaces share one score, and of equals the leftmost is merged first: a run grows from its start.
        tie = id_ if token.strip(SPACE) else -1
        cuts = range(1, min(len(token), MAX_PIECE))
        ranked += [
            (-scores[id_], tie, -cut, token[:cut], token[cut:])
            for cut in cuts
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _under(metadata: Fields, prefix: str) -> Fields:
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Fields(values, metadata.prefix + prefix)


def _known(keys: Fields, name: str, choices: tuple[str, ...]) -> str:
    if keys.get(name) not in choices:
        keys.refuse(name, f"give the original model as --tokenizer. Known here: {', '.join(choices)}")
    return keys.get(name)


def _list_of(keys: Fields, name: str, kind: Any, length: int | None = None) -> list[Any]:
    """All entries of a file's list have one type."""
    entries = keys.get(name)
    if not (isinstance(entries, list) and entries and isinstance(entries[0], kind) and length in (None, len(entries))):
        keys.refuse(name, "it must be a list" + (" with an entry for each token" if length else " of text"))
    return entries
