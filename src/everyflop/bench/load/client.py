"""Sends requests on schedule and times their streams, in one event loop."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from everyflop.bench.load.connection import Clock, Connection
from everyflop.bench.load.protocols import EventStream, Outcome, StreamError

TIMER_STEP_S = 0.001  # Event loops round timers to this.
CONNECT_GROUP = 64
STALE_CONNECTION_S = 1.0
HEARTBEAT_S = 0.013  # Shares no small multiple with a server's step, so that it samples every phase.


@dataclass(frozen=True)
class Job:
    """Requests for one process. `due` is in seconds from the start; without it each is sent when a slot is free."""

    url: str
    bodies: list[bytes]
    due: list[float] | None = None
    concurrency: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    has_end_marker: bool = True
    timeout_s: float = 900.0


@dataclass
class Trial:
    """`outcomes` is in the order of the job's bodies. `lags` samples how late the client noticed things."""

    outcomes: list[Outcome]
    lags: list[float]
    cpu_share: float
    processes: int = 1


class _Sender:
    def __init__(self, job: Job, clock: Clock, on_done: Callable[[], None]) -> None:
        self.job, self.clock, self.on_done = job, clock, on_done
        self.outcomes: dict[int, Outcome] = {}
        self.lags: list[float] = []
        self.idle: list[Connection] = []
        url = urlsplit(job.url)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = url.hostname or "", url.port or (443 if self._tls else 80)
        headers = {"Host": url.netloc, "Content-Type": "application/json", "Accept": "*/*"} | job.headers
        lines = [f"POST {quote(url.path, safe='/%')} HTTP/1.1", *(f"{name}: {text}" for name, text in headers.items())]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()

    async def send(self, index: int, due: float | None = None) -> None:
        outcome = self.outcomes[index] = Outcome(self.clock() if due is None else due)
        body = self.job.bodies[index]
        message = b"%s%d\r\n\r\n%s" % (self._head, len(body), body)
        try:
            async with asyncio.timeout(self.job.timeout_s):
                await self._stream(message, outcome, starts_when_sent=due is None)
        except TimeoutError:
            outcome.error = f"no complete answer in {self.job.timeout_s:g} s"
        except (StreamError, OSError) as error:
            outcome.error = getattr(error, "strerror", None) or str(error)
        if outcome.error is not None:
            outcome.ended = self.clock()
        self.on_done()

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: Connection(self.clock), *self._address, ssl=self._tls))[1]

    async def open_connections(self) -> None:
        """Before the clock starts, and in groups that fit a server's backlog. Any that fail are tried again later."""
        count = len(self.job.bodies)
        wanted = min(self.job.concurrency or count, count) if self.job.due is None else 1
        for first in range(0, wanted, CONNECT_GROUP):
            attempts = (asyncio.wait_for(self._connect(), 5) for _ in range(min(CONNECT_GROUP, wanted - first)))
            opened = await asyncio.gather(*attempts, return_exceptions=True)
            self.idle += [connection for connection in opened if isinstance(connection, Connection)]
            if len(self.idle) < first + len(opened):
                return

    async def _stream(self, message: bytes, outcome: Outcome, starts_when_sent: bool, reuse: bool = True) -> None:
        while self.idle and not self.idle[-1].reusable:
            self.idle.pop().close()
        reuse = reuse and bool(self.idle)
        connection = self.idle.pop() if reuse else await self._connect()
        stream = EventStream(outcome, self.job.has_end_marker)
        if starts_when_sent:
            outcome.started = self.clock()
        try:
            await connection.request(message, stream.feed)
        except BaseException as error:
            connection.close()
            # A server may close an idle connection just as it is used again. That is no failed request.
            just_closed = self.clock() - outcome.started < STALE_CONNECTION_S
            if reuse and just_closed and connection.status is None and isinstance(error, StreamError):
                return await self._stream(message, outcome, starts_when_sent=False, reuse=False)
            raise
        self.idle.append(connection)
        outcome.status = connection.status
        if connection.status != 200:
            text = " ".join(connection.error_text.decode(errors="replace").split())
            raise StreamError(f"HTTP {connection.status}: {text}")
        stream.close(self.clock())

    async def closed_loop(self) -> None:
        async def user(indices: Iterator[int]) -> None:
            for index in indices:
                await self.send(index)
            if self.idle:  # Some servers hold a thread for each open connection.
                self.idle.pop().close()

        count = len(self.job.bodies)
        indices = iter(range(count))
        async with asyncio.TaskGroup() as users:
            for _ in range(min(self.job.concurrency or count, count)):
                users.create_task(user(indices))

    async def open_loop(self, due: list[float], start: float) -> None:
        """Latency runs from the due time, so a request held up here or by the concurrency limit shows it."""
        slots = asyncio.Semaphore(self.job.concurrency or len(due))

        async def arrive(index: int, at: float) -> None:
            self.lags.append(self.clock() - at)
            async with slots:
                await self.send(index, at)

        async with asyncio.TaskGroup() as arrivals:
            for index, offset in enumerate(due):
                # Sleep to just short of the time, then poll: a timer's rounding would count as the server's latency.
                while (wait := start + offset - self.clock()) > 0:
                    await asyncio.sleep(max(wait - 1.5 * TIMER_STEP_S, 0))
                arrivals.create_task(arrive(index, start + offset))

    async def heartbeat(self) -> None:
        while True:
            expected = self.clock() + HEARTBEAT_S + TIMER_STEP_S
            await asyncio.sleep(HEARTBEAT_S)
            late = max(self.clock() - expected, 0.0)
            # A long stall also swallowed the beats that were due during it.
            self.lags += [late - beat * HEARTBEAT_S for beat in range(int(late / HEARTBEAT_S) + 1)]


async def run_job(job: Job, clock: Clock, on_done: Callable[[], None]) -> Trial:
    sender = _Sender(job, clock, on_done)
    try:
        await sender.open_connections()
        start, cpu_start = clock(), time.thread_time()
        heartbeat = asyncio.create_task(sender.heartbeat())
        try:
            await (sender.closed_loop() if job.due is None else sender.open_loop(job.due, start))
        finally:
            heartbeat.cancel()
        cpu_share = (time.thread_time() - cpu_start) / max(clock() - start, 1e-9)
    finally:
        for connection in sender.idle:
            connection.close()
    return Trial([sender.outcomes[index] for index in range(len(job.bodies))], sender.lags, cpu_share)
