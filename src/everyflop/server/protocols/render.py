"""vLLM's POST .../render: the token ids that a request would run. A KV-aware router asks before it chooses."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from everyflop.core.errors import RequestError
from everyflop.server.errors import ApiError
from everyflop.server.exchange import Exchange, json_response
from everyflop.server.fleet.adapter_marks import mark_adapter
from everyflop.server.protocols.image_features import write_features
from everyflop.server.served_model import ServedModel
from everyflop.server.service import SERVICE


def _offsets(model: ServedModel, text: str | None, body: Any, tokens: int) -> list[tuple[int, int]] | None:
    """Each token's characters in the prompt. None for a prompt of token ids."""
    if text is None:
        return None
    if body.truncate_prompt_tokens is not None:
        raise RequestError(
            "return_token_offsets cannot be combined with truncate_prompt_tokens.", "return_token_offsets"
        )
    tokenizer = model.need_tokenizer("prompt")
    offsets = tokenizer.offsets(text)
    if len(offsets) < tokens:
        return [(0, 0)] * len(tokenizer.start_ids) + offsets + [(0, 0)] * len(tokenizer.closing_ids)
    return offsets


def render_handler(exchange_type: type[Exchange], as_list: bool) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        service = request.app[SERVICE]

        def render(body: Any) -> web.Response:
            exchange = exchange_type(service.model, body)
            prompts, adapter = exchange.job.prompts, service.model.adapters.get(exchange.model_name)
            if adapter and service.model.in_fleet:
                prompts = [mark_adapter(prompt, adapter.key) for prompt in prompts]
            rendered: list[dict[str, Any]] = [{"token_ids": prompt} for prompt in prompts]
            # A fleet's router asks before every request, and has no use for the pixels.
            for index, images in () if service.model.in_fleet else exchange.job.images.items():
                rendered[index]["features"] = write_features(images)
            if getattr(body, "return_token_offsets", None):
                for entry, text in zip(rendered, exchange.job.texts, strict=True):
                    entry["token_offsets"] = _offsets(service.model, text, body, len(entry["token_ids"]))
            return json_response(rendered if as_list else rendered[0])

        try:
            return await service.prepare(request, exchange_type.body_type, render)
        except RequestError as error:
            raise ApiError.of(error, exchange_type.field_name) from error

    return handle
