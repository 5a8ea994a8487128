"""Asks the upstream which control tokens are its model's own. Another model's are plain text to it."""

from collections.abc import Mapping

import aiohttp

from everyflop.apps.security.guard.control_tokens import ControlTokens
from everyflop.apps.security.wire import BrokenAnswer, Json, read_object

_MAX_TOKENS = 256
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": "{}"}}
_EVERY_KIND_OF_TURN = {
    "tools": [{"type": "function", "function": {"name": "look", "description": "a", "parameters": {"type": "object"}}}],
    "messages": [
        {"role": "system", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": _CALL["id"], "content": "c"},
        {"role": "assistant", "content": "d"},
        {"role": "user", "content": "e"},
    ],
}


def tokens_in(text: str) -> frozenset[str]:
    return frozenset(ControlTokens().pattern.findall(text))


async def foreign_tokens(
    session: aiohttp.ClientSession, root: str, headers: Mapping[str, str], model: str, tokens: frozenset[str]
) -> frozenset[str]:
    """Those of `tokens` that neither the model's template nor its vocabulary has. None, if the server does not say."""

    async def ask(route: str, body: Json) -> Json:
        url, body = f"{root.removesuffix('/v1')}/{route}", {"model": model, **body}
        async with session.post(url, json=body, headers=headers, allow_redirects=False, timeout=_TIMEOUT) as answer:
            answer.raise_for_status()
            return await read_object(answer)

    if not 0 < len(tokens) <= _MAX_TOKENS:
        return frozenset()
    try:
        conversation = await ask("tokenize", _EVERY_KIND_OF_TURN)
        in_template = tokens_in((await ask("detokenize", {"tokens": conversation["tokens"]}))["prompt"])
        pieces = await ask("tokenize", {"prompt": "\n".join(sorted(tokens)), "return_token_strs": True})
        in_vocabulary = frozenset(pieces["token_strs"])
    except (aiohttp.ClientError, TimeoutError, BrokenAnswer, KeyError, TypeError):
        return frozenset()
    # A template with no token that is known here may have been decoded without them.
    return tokens - in_template - in_vocabulary if in_template else frozenset()
