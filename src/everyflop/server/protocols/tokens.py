"""vLLM's POST /tokenize and /detokenize, and what GET /tokenizer_info says."""

from typing import Any

from msgspec import Struct

from everyflop.core.errors import RequestError
from everyflop.server.protocols.chat import ChatMessage, ChatRequest, chat_format_of, conversation_of
from everyflop.server.served_model import ServedModel


class TokenizeRequest(ChatRequest, kw_only=True):
    """Give `prompt` or `messages`. Special tokens are added to a prompt and not to messages, unless stated."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None  # type: ignore[assignment]
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


def tokenize(model: ServedModel, body: TokenizeRequest) -> dict[str, Any]:
    model.resolve_name(body.model)
    if body.prompt is not None and body.messages is None:
        tokens = model.encode(body.prompt, body.add_special_tokens is not False, must_fit=False)
    elif body.messages is not None and body.prompt is None:
        tokens = model.encode_chat(conversation_of(body, body.messages), chat_format_of(model, body))
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    model.check_counted(len(tokens))
    names = None
    if body.return_token_strs:
        name_of = {token: model.need_tokenizer("prompt").backend.id_to_token(token) for token in set(tokens)}
        names = [name_of[token] for token in tokens]
    return {"count": len(tokens), "max_model_len": model.info.max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(model: ServedModel, body: DetokenizeRequest) -> dict[str, Any]:
    model.resolve_name(body.model)
    if model.check_counted(len(body.tokens)) > model.max_counted_tokens:
        raise RequestError(
            f"There are {len(body.tokens):,} tokens; the limit is {model.max_counted_tokens:,}.", "tokens"
        )
    tokenizer = model.need_tokenizer("tokens")
    model.info.check_ids(body.tokens, "tokens")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}


def tokenizer_info(model: ServedModel) -> dict[str, Any]:
    """Under the names of transformers, whose generic class reads any tokenizer.json."""
    tokenizer = model.need_tokenizer("tokenizer")
    return tokenizer.named_tokens | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": bool(tokenizer.start_ids),
        "model_max_length": model.info.max_model_len,
        "chat_template": tokenizer.chat_template,
    }
