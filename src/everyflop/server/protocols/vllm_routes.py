"""vLLM's routes beside OpenAI's: a batch of chats, decisions, SageMaker's /invocations, and the tokenizer's facts."""

from typing import Any

from aiohttp import web
from msgspec import Struct

from everyflop.server.body import decode_body
from everyflop.server.exchange import Exchange, answer, json_response
from everyflop.server.openapi import Route
from everyflop.server.protocols.chat import BatchChat, Chat
from everyflop.server.protocols.completions import Completions
from everyflop.server.protocols.decisions.openai import Decisions
from everyflop.server.protocols.decisions.systemone import SystemOne
from everyflop.server.protocols.tokens import tokenizer_info
from everyflop.server.service import SERVICE


class Invocation(Struct):
    """A body for /v1/chat/completions if it has `messages`, and else one for /v1/completions."""

    messages: Any = None


def _invoked(data: bytes) -> type[Exchange]:
    return Completions if decode_body(data, Invocation).messages is None else Chat


async def _invocations(request: web.Request) -> web.StreamResponse:
    return await answer(request, _invoked)


async def _tokenizer_info(request: web.Request) -> web.Response:
    return json_response(tokenizer_info(request.app[SERVICE].model))


VLLM_ROUTES = (
    Route("POST", "/v1/chat/completions/batch", "Several conversations.", BatchChat.handle, BatchChat.body_type),
    Route("POST", "/v1/decisions", "OpenAI's closed questions about a text.", Decisions.handle, Decisions.body_type),
    Route("POST", "/v1/systemone", "The same questions, keyed by name.", SystemOne.handle, SystemOne.body_type),
    Route("POST", "/invocations", "A chat or a completion.", _invocations, Invocation, streams=True),
    Route("GET", "/tokenizer_info", "The named tokens and the chat template.", _tokenizer_info),
)
