"""The page's files, its counters, and the rendering of its Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from importlib.resources.abc import Traversable

import msgspec
from aiohttp import web

from everyflop.server.exchange import json_response
from everyflop.server.fleet.siblings import ask_siblings, merge_snapshots
from everyflop.server.openapi import Route
from everyflop.server.service import SERVICE
from everyflop.support.markdown.render import render_markdown

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_OWN, _MARKDOWN = files("everyflop.server.page"), files("everyflop.support.markdown")
# Served as one module, in this order.
_SCRIPTS = ("common.js", "gauges.js", "images.js", "turn.js", "chat.js")
# One thread, so that renderings only ever wait for each other.
_RENDERER = ThreadPoolExecutor(1, "markdown")


class MarkdownRequest(msgspec.Struct):
    text: str


def _file(path: str, content_type: str, *parts: Traversable) -> Route:
    async def handle(request: web.Request) -> web.Response:
        text = "\n".join(part.read_text(encoding="utf-8") for part in parts)
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return Route("GET", path, "The page.", handle, content_type=content_type, public=True)


async def _stats(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    others = [msgspec.json.decode(answer) for answer in await ask_siblings(request)]
    snapshot = merge_snapshots(service.metrics.snapshot(), others)
    state = {"unavailable": service.engine.client.unavailable, "context": service.model.info.max_model_len}
    return json_response(snapshot | state | {"takes_images": service.model.info.takes_images})


async def _markdown(request: web.Request) -> web.Response:
    text = await request.app[SERVICE].prepare(request, MarkdownRequest, lambda body: body.text)
    return json_response({"html": await asyncio.wrap_future(_RENDERER.submit(render_markdown, text))})


PAGE_ROUTES = (
    Route("GET", "/page/stats", "Counters for the page. Their shape may change.", _stats),
    Route("POST", "/page/markdown", "An answer as HTML, for the page.", _markdown, MarkdownRequest),
    _file("/", "text/html", _OWN / "index.html"),
    _file("/page/page.js", "text/javascript", _MARKDOWN / "markdown.js", *(_OWN / name for name in _SCRIPTS)),
    _file("/page/page.css", "text/css", _MARKDOWN / "markdown.css", _OWN / "page.css"),
)
