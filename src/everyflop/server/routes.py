"""Every route, once: the application and the OpenAPI document are both built from this table."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from everyflop import __version__
from everyflop.engine.commands import Call, ResetPrefixCache, StartProfile, StopProfile
from everyflop.server.adapters import LoadAdapterRequest, UnloadAdapterRequest
from everyflop.server.errors import ApiError
from everyflop.server.exchange import Exchange, json_response
from everyflop.server.fleet.siblings import ask_siblings, merge_metrics
from everyflop.server.openapi import Route, document
from everyflop.server.page.routes import PAGE_ROUTES
from everyflop.server.protocols import tokens
from everyflop.server.protocols.chat import Chat
from everyflop.server.protocols.completions import Completions
from everyflop.server.protocols.generate import Generate
from everyflop.server.protocols.messages.exchange import Messages, count_tokens
from everyflop.server.protocols.messages.request import CountTokensRequest
from everyflop.server.protocols.pooling import POOLING_ROUTES
from everyflop.server.protocols.render import render_handler
from everyflop.server.protocols.responses.exchange import Responses
from everyflop.server.protocols.responses.routes import RESPONSES_ROUTES
from everyflop.server.protocols.vllm_routes import VLLM_ROUTES
from everyflop.server.rollouts import ROLLOUT_ROUTES
from everyflop.server.served_model import ServedModel
from everyflop.server.service import SERVICE, Service


def _generating(path: str, summary: str, exchange: type[Exchange]) -> Route:
    return Route("POST", path, summary, exchange.handle, exchange.body_type, streams=True)


def _rendering(path: str, exchange: type[Exchange], answer_type: str = "object") -> Route:
    summary, handler = f"The token ids that {path} would run.", render_handler(exchange, answer_type == "array")
    return Route("POST", f"{path}/render", summary, handler, exchange.body_type, answer_type=answer_type)


def _computing(path: str, summary: str, body_type: type, compute: Callable[[ServedModel, Any], Any]) -> Route:
    async def handle(request: web.Request) -> web.Response:
        service = request.app[SERVICE]
        return await service.prepare(request, body_type, lambda body: json_response(compute(service.model, body)))

    return Route("POST", path, summary, handle, body_type)


def _model_card(service: Service, name: str) -> dict[str, Any]:
    """OpenAI's keys, vLLM's and Anthropic's."""
    created, context = service.started_at, service.model.info.max_model_len
    adapter = service.model.adapters.get(name)
    root, parent = (adapter.path, service.model.names[0]) if adapter else (service.settings.engine.model, None)
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "everyflop",
        "root": root,
        "parent": parent,
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


async def _models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    names = [*service.model.names, *service.model.adapters]
    cards = [_model_card(service, name) for name in names]
    return json_response(
        {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


async def _model(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return json_response(_model_card(service, service.model.resolve_name(request.match_info["model"])))


async def _health(request: web.Request) -> web.Response:
    request.app[SERVICE].check_available()
    return json_response({"status": "ok"})


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": __version__})


async def _metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    service = request.app[SERVICE]
    body = service.metrics.exposition()
    if service.settings.replica is not None:
        body = await asyncio.to_thread(merge_metrics, [body, *await ask_siblings(request)])
    return web.Response(body=body, headers=headers)


async def _server_info(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return json_response({"model_id": service.model.names[0], "kv_block_size": service.model.info.page_size})


async def _kv_event_sources(request: web.Request) -> web.Response:
    return json_response(request.app[SERVICE].kv_event_sources)


async def _reset_prefix_cache(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    service.check_available()
    service.engine.client.send(ResetPrefixCache())
    await ask_siblings(request)
    return json_response({"status": "ok", "success": True})


def _profiling(path: str, summary: str, command: Call) -> Route:
    async def handle(request: web.Request) -> web.Response:
        service = request.app[SERVICE]
        if service.settings.engine.profiler_config is None:
            raise ApiError(404, "Profiling is off. Start the server with --profiler-config.")
        service.check_available()
        await service.engine.client.call(command)
        await ask_siblings(request)
        return json_response({"status": "ok"})

    return Route("POST", path, summary, handle)


async def _load_adapter(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    service.adapters.check_enabled()
    body = await service.prepare(request, LoadAdapterRequest, lambda body: body)
    service.check_available()
    await service.adapters.load(body)
    return json_response({"status": "ok"})


async def _unload_adapter(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    service.adapters.check_enabled()
    body = await service.prepare(request, UnloadAdapterRequest, lambda body: body)
    service.check_available()
    service.adapters.unload(body.lora_name)
    return json_response({"status": "ok"})


@cache
def _document() -> dict[str, Any]:
    return document(ROUTES)


async def _openapi(request: web.Request) -> web.Response:
    root = request.app[SERVICE].settings.root_path
    return json_response(_document() | ({"servers": [{"url": root}]} if root else {}))


ROUTES = (
    _generating("/v1/chat/completions", "OpenAI's chat API.", Chat),
    _generating("/v1/completions", "OpenAI's completions API.", Completions),
    _generating("/inference/v1/generate", "Token ids in, and token ids out.", Generate),
    *RESPONSES_ROUTES,
    _generating("/v1/messages", "Anthropic's messages API.", Messages),
    _rendering("/v1/chat/completions", Chat),
    _rendering("/v1/completions", Completions, "array"),
    _rendering("/v1/responses", Responses),
    _computing("/v1/messages/count_tokens", "A prompt's length.", CountTokensRequest, count_tokens),
    _computing("/tokenize", "Text or messages to token ids.", tokens.TokenizeRequest, tokens.tokenize),
    _computing("/detokenize", "Token ids to text.", tokens.DetokenizeRequest, tokens.detokenize),
    *POOLING_ROUTES,
    Route("POST", "/v1/load_lora_adapter", "Serve an adapter from --lora-dir.", _load_adapter, LoadAdapterRequest),
    Route("POST", "/v1/unload_lora_adapter", "Stop serving an adapter.", _unload_adapter, UnloadAdapterRequest),
    Route("POST", "/reset_prefix_cache", "Forget the cached prefixes.", _reset_prefix_cache),
    _profiling("/start_profile", "Start recording the engine's steps.", StartProfile()),
    _profiling("/stop_profile", "Stop recording, and write the trace.", StopProfile()),
    Route("GET", "/v1/models", "The model's names, and its adapters.", _models),
    Route("GET", "/v1/models/{model:.+}", "One of those names.", _model),
    Route("GET", "/health", "200 while requests are taken, else 503.", _health, public=True),
    Route("GET", "/ping", "The same as /health.", _health, public=True),
    Route("GET", "/version", "The version of everyflop.", _version),
    Route("GET", "/metrics", "Prometheus metrics.", _metrics, content_type="text/plain"),
    Route("GET", "/get_server_info", "For a KV-aware router: the model's name and the page size.", _server_info),
    Route("GET", "/kv_event_sources", "For a KV-aware router: where KV events are published.", _kv_event_sources),
    Route("GET", "/openapi.json", "This document.", _openapi),
    *VLLM_ROUTES,
    *ROLLOUT_ROUTES,
    *PAGE_ROUTES,
)
PUBLIC_HANDLERS: frozenset[Handler] = frozenset(route.handler for route in ROUTES if route.public)
