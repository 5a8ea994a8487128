"""Tries each new grammar in a process that can be killed, so that the engine only sees those that compile quickly."""

import asyncio
import hashlib
import signal
from contextlib import suppress

from everyflop.core.errors import RequestError
from everyflop.core.request import EngineInfo
from everyflop.server.channel import Child, Parent
from everyflop.server.errors import ApiError
from everyflop.server.settings import GRAMMAR_CPU_SECONDS
from everyflop.text.grammar import GrammarMasks

_REMEMBERED = 4096
_WALL_SECONDS = 60
_TOO_COSTLY = f"The output constraint takes more than {GRAMMAR_CPU_SECONDS:g} s to compile. Simplify it."


class GrammarChecker:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._child: Child | None = None
        self._turn = asyncio.Lock()
        self._answer: asyncio.Future[str] | None = None
        # Each grammar's digest, with why it is refused; empty if it is not.
        self._verdicts: dict[bytes, str] = {}

    async def check(self, grammar: str) -> None:
        digest = hashlib.sha256(grammar.encode()).digest()
        verdict = self._verdicts.get(digest)
        if verdict is None:
            try:
                async with asyncio.timeout(_WALL_SECONDS), self._turn:
                    verdict = self._verdicts[digest] if digest in self._verdicts else await self._try(grammar)
                    self._verdicts[digest] = verdict
            except TimeoutError:
                raise ApiError(429, "Too many output constraints are waiting to be compiled.") from None
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict:
            raise RequestError(verdict, "structured_outputs")

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            await child.end()

    async def _try(self, grammar: str) -> str:
        if self._answer is not None and self._child is not None:
            # The last client left before its answer came, and that answer must not pass for this one's.
            await self._outcome(self._child, self._answer)
        if self._child is None or self._child.process.poll() is not None:
            await self.stop()
            self._child = Child(__name__, self._receive)
            await asyncio.shield(self._child.connect())
        self._answer = asyncio.get_running_loop().create_future()
        self._child.send((self._info, grammar))
        return await self._outcome(self._child, self._answer)

    async def _outcome(self, child: Child, answer: "asyncio.Future[str]") -> str:
        while not answer.done() and not child.closed.is_set():
            await asyncio.wait([answer], timeout=0.05)
        self._answer = None
        if answer.done():
            return answer.result()
        self._child = None
        status = await child.end(grace_s=1)
        return _TOO_COSTLY if status == -signal.SIGPROF else "The output constraint is too complex to compile."

    def _receive(self, verdict: str) -> None:
        if self._answer is not None:
            self._answer.set_result(verdict)


def _verdict(masks: GrammarMasks, grammar: str) -> str:
    try:
        masks.index_vocabulary()
        # The timer counts CPU time, and its signal ends this process.
        signal.setitimer(signal.ITIMER_PROF, GRAMMAR_CPU_SECONDS)
        masks.start(0, grammar)
        masks.fill([0])
        return masks.failure(0) or ""
    except RequestError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _run(parent: Parent) -> None:
    masks = None
    while True:
        for info, grammar in parent.receive(wait=True):
            if masks is None:
                masks = GrammarMasks(info.model_folder, info.vocab_size, info.eos_token_ids)
            parent.send(_verdict(masks, grammar))


if __name__ == "__main__":
    with suppress(ConnectionError):
        _run(Parent())
