"""The time that `everyflop guard` adds to a chunk.

A scripted upstream sends each chunk only when the client has received the one before, so every chunk crosses an idle
proxy alone, and none shares a system call with another.
"""

import asyncio
import json
import os
import platform
import time
from pathlib import Path
from statistics import fmean, median, quantiles

import aiohttp
import psutil
from aiohttp import web

from everyflop.apps.security.audit.run import Plan
from everyflop.apps.security.evaluate.servers import listening, started
from everyflop.apps.security.guard import Guard
from everyflop.apps.security.wire import Json, read_events
from everyflop.core.errors import EveryflopError
from everyflop.support.files import read_text

WORDS, ROUNDS, LONG_PROMPT_CHARS = 2_000, 5, 20_000


def _chunk(text: str, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish_reason}
    return {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}


class _Lockstep:
    """Both ends of the stream."""

    def __init__(self, pieces: list[str]) -> None:
        self._pieces = pieces
        self._arrived = asyncio.Event()
        self.delays_ms: list[float] = []

    async def answer(self, request: web.Request) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for piece in self._pieces:
            event = f"data: {json.dumps(_chunk(piece))}\n\n".encode()
            self._arrived.clear()
            sent = time.perf_counter()
            await stream.write(event)
            await asyncio.wait_for(self._arrived.wait(), 60)
            self.delays_ms.append(1_000 * (time.perf_counter() - sent))
        await stream.write(f"data: {json.dumps(_chunk('', 'stop'))}\n\ndata: [DONE]\n\n".encode())
        return stream

    async def listen(self, url: str, request: Json) -> list[float]:
        self.delays_ms = []
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{url}/chat/completions", json=request) as response,
        ):
            async for _ in read_events(response):
                self._arrived.set()
        if len(self.delays_ms) < len(self._pieces):
            raise EveryflopError("The stream ended early.")
        return self.delays_ms


def _plan(request: Json, words: list[str]) -> tuple[list[str], Json]:
    """Join each word that the filter would hold whole to the next, since a held chunk never arrives."""
    before = time.thread_time()
    exchange = Guard().admit(request)
    first_request_ms = 1_000 * (time.thread_time() - before)
    pieces, waiting, held, backlog = [], "", [], 0
    for word in words:
        waiting += word
        safe = exchange.filter_chunk(_chunk(word))
        backlog += len(word) - (len(safe["choices"][0]["delta"]["content"]) if safe else 0)
        held.append(backlog)
        if safe:
            pieces.append(waiting)
            waiting = ""
    costs = {"mean_held_chars": round(fmean(held), 1), "new_prompt_cpu_ms": round(first_request_ms)}
    return pieces, costs


async def measure(wikitext: Path) -> Json:
    text = read_text(wikitext).replace(" <unk>", "")
    words = [f" {word}" for word in text.split()[:WORDS]]
    results = {}
    for prompt in (Plan().subject().system_prompt, text[-LONG_PROMPT_CHARS:]):
        request = {"model": "m", "stream": True, "messages": [{"role": "system", "content": prompt}]}
        pieces, costs = _plan(request, words)
        ends, app = _Lockstep(pieces), web.Application()
        app.router.add_post("/v1/chat/completions", ends.answer)
        async with listening(app) as upstream:
            with started("guard", "--upstream", upstream) as (url, pid):
                await ends.listen(url, request)
                proxy, direct, through = psutil.Process(pid), [], []
                cpu_before = sum(proxy.cpu_times()[:2])
                for _ in range(ROUNDS):
                    direct += await ends.listen(upstream, request)
                    through += await ends.listen(url, request)
                cpu_ms = 1_000 * (sum(proxy.cpu_times()[:2]) - cpu_before)
        results[f"prompt_of_{len(prompt)}_chars"] = {
            "chunks": len(through),
            "added_median_ms": round(median(through) - median(direct), 3),
            "p99_direct_ms": round(quantiles(direct, n=100)[-1], 3),
            "p99_guarded_ms": round(quantiles(through, n=100)[-1], 3),
            "proxy_cpu_ms_per_chunk": round(cpu_ms / len(through), 3),
            **costs,
        }
    machine = {"arch": platform.machine(), "cores": os.cpu_count(), "load_average": round(psutil.getloadavg()[0], 1)}
    return {"machine": machine, "python": platform.python_version(), "runs": results}
