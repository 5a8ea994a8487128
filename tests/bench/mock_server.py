"""A streaming server with known timing and chosen faults. As a program, it stands in for an engine in studies."""

import argparse
import asyncio
import json
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Mock:
    """A prompt has `tokens_per_word` tokens for each word, after a template of `template_tokens`."""

    ttft_s: float = 0.0
    itl_s: float = 0.0
    slots: int | None = None
    tokens_per_word: int = 1
    template_tokens: int = 0
    max_output: int = 1 << 30
    fault: str | None = None  # error, eof, reset, empty, http500 or hang
    fault_every: int = 1
    cache: str | None = None  # Where hits are reported: usage or metrics.
    api_key: str | None = None
    card: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    peak_in_flight: int = 0

    def app(self):
        self._in_flight = self._hits = self._queries = 0
        self._prefixes = set()
        self._slots = asyncio.Semaphore(self.slots) if self.slots else nullcontext()
        app = web.Application(client_max_size=1 << 26)
        for path in ("/v1/completions", "/v1/chat/completions", "/v2/models/mock/generate_stream"):
            app.router.add_post(path, self._generate)
        app.router.add_get("/{page:v1/models|health|metrics}", self._describe)
        return app

    async def _describe(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.Response(status=401)
        if request.path == "/metrics" and self.cache == "metrics":
            counters = {"hits": self._hits, "queries": self._queries}
            return web.Response(
                text="".join(f'vllm:prefix_cache_{k}_total{{m="a b"}} {v}\n' for k, v in counters.items())
            )
        return web.json_response({"data": [{"id": "mock"} | self.card]})

    def _usage(self, body, output_tokens):
        prompt = body.get("prompt") or body.get("text_input") or " ".join(m["content"] for m in body["messages"])
        words = prompt.split() if isinstance(prompt, str) else prompt
        cached = key = 0
        for word in words if self.cache else ():
            key = hash((key, word))
            cached += key in self._prefixes
            self._prefixes.add(key)
        self._hits, self._queries = self._hits + cached, self._queries + len(words)
        prompt_tokens = self.template_tokens + self.tokens_per_word * len(words)
        details = {"prompt_tokens_details": {"cached_tokens": cached}} if self.cache == "usage" else {}
        return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens} | details

    async def _generate(self, request):
        body = await request.json()
        if body.get("model", "mock") != "mock":
            return web.json_response({"error": {"message": f"no model {body['model']}"}}, status=404)
        self.requests.append(body)
        self.arrivals.append(asyncio.get_running_loop().time())
        fault = self.fault if len(self.requests) % self.fault_every == 0 else None
        if fault == "http500":
            return web.Response(status=500, text="out of memory")
        self._in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        try:
            async with self._slots:
                return await self._stream(request, body, fault)
        finally:
            self._in_flight -= 1

    async def _stream(self, request, body, fault):
        async def send(event):
            await response.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

        loop = asyncio.get_running_loop()
        first_token_at = loop.time() + self.ttft_s
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        triton, chat = "text_input" in body, "messages" in body
        count = min(body.get("parameters", body)["max_tokens"], self.max_output)
        if chat:
            await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for index in range(0 if fault == "empty" else min(count, 3) if fault else count):
            await asyncio.sleep(first_token_at + index * self.itl_s - loop.time())
            choice = {"delta": {"content" if index else "reasoning_content": " a"}} if chat else {"text": " a"}
            await send({"text_output": " a"} if triton else {"choices": [choice]})
        if fault == "error":
            await send({"error": {"message": "the engine died"}})
        elif fault == "reset":
            request.transport.close()
        elif fault == "hang":
            await asyncio.sleep(3600)
        elif not fault and not triton:
            await send({"choices": [{"text": "", "finish_reason": "length"}]})
            await send({"choices": [], "usage": self._usage(body, count)})
        if fault not in ("eof", "reset") and not triton:
            await send("[DONE]")
        return response


@asynccontextmanager
async def running(mock, port=0):
    runner = web.AppRunner(mock.app(), access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextmanager
def serving(mock):
    """Yields the address of `mock`, served from a thread."""
    loop = asyncio.new_event_loop()
    server = running(mock)
    url = loop.run_until_complete(server.__aenter__())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join(60)
        loop.close()


async def _main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--ttft", type=float, default=0)
    parser.add_argument("--itl", type=float, default=0)
    parser.add_argument("--fault")
    options, _ = parser.parse_known_args()
    async with running(Mock(ttft_s=options.ttft, itl_s=options.itl, fault=options.fault), options.port):
        await asyncio.sleep(600)


if __name__ == "__main__":
    asyncio.run(_main())
