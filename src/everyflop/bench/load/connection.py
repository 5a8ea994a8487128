"""Just enough HTTP/1.1 to time a stream.

A general client takes several turns of the event loop to send a request and to hand over its bytes. Under load each
turn serves hundreds of other streams, and that wait would be measured as the server's. Here a request is written in
the call that sends it, and bytes are stamped in the call that reads them from the socket.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from everyflop.bench.load.protocols import StreamError

Clock = Callable[[], float]

MAX_HEAD_BYTES = 1 << 16
ERROR_TEXT_BYTES = 300


class Connection(asyncio.Protocol):
    """One request at a time. After it, `status` is None if no byte of an answer came."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._done: asyncio.Future[None] | None = None
        self._read: Callable[[bytes, float], None] = self._read_head
        self.reusable = True
        self.status: int | None = None
        self.error_text = b""

    def request(self, message: bytes, on_body: Callable[[bytes, float], None]) -> "asyncio.Future[None]":
        self._done = asyncio.get_running_loop().create_future()
        self._on_body, self._read = on_body, self._read_head
        self._unread = self.error_text = b""
        self._left, self._in_trailer, self.status = 0, False, None
        self._transport.write(message)
        return self._done

    def close(self) -> None:
        self.reusable = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        now = self._clock()
        if self._done is None:
            self.close()
            return
        data, self._unread = self._unread + data, b""
        try:
            self._read(data, now)
            if len(self._unread) > MAX_HEAD_BYTES:
                raise ValueError
        except StreamError as error:
            self._finish(error)
        except (ValueError, IndexError):
            self._finish(StreamError("the answer is not valid HTTP"))

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable = False
        if self._done is not None:
            ends_so = self._read == self._on_body and error is None
            place = "before an answer" if self.status is None else "in mid-stream"
            self._finish(None if ends_so else StreamError(f"the connection closed {place}"))

    def _finish(self, error: Exception | None = None) -> None:
        done, self._done = self._done, None
        if done is None or done.cancelled():
            return
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _keep_error_text(self, data: bytes, now: float) -> None:
        self.error_text = (self.error_text + data)[:ERROR_TEXT_BYTES]

    def _read_head(self, data: bytes, now: float) -> None:
        head, complete, rest = data.partition(b"\r\n\r\n")
        if not complete:
            self._unread = data
            return
        status_line, *lines = head.lower().split(b"\r\n")
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        self.status = int(status_line.split()[1])
        if self.status < 200:  # An interim answer: the real one follows.
            return self._read_head(rest, now)
        if self.status != 200:
            self._on_body = self._keep_error_text
        self.reusable = status_line.startswith(b"http/1.1") and b"close" not in headers.get(b"connection", b"")
        if b"chunked" in headers.get(b"transfer-encoding", b""):
            self._read = self._read_chunks
        elif b"content-length" in headers or self.status == 204:
            self._read, self._left = self._read_counted, int(headers.get(b"content-length", 0))
        else:
            self._read = self._on_body
        self._read(rest, now)

    def _read_counted(self, data: bytes, now: float) -> None:
        self._on_body(data, now)
        self._left -= len(data)
        if self._left <= 0:
            self._finish()

    def _read_chunks(self, data: bytes, now: float) -> None:
        while data:
            if self._left > 0:
                piece, data = data[: self._left], data[self._left :]
                self._left -= len(piece)
                self._on_body(piece, now)
                if data == b"\r\n":
                    return
                continue
            line, complete, data = data.partition(b"\n")
            if not complete:
                self._unread = line
            elif line.strip() and not self._in_trailer:
                self._left = int(line.partition(b";")[0], 16)
                self._in_trailer = self._left == 0
            elif self._in_trailer and not line.strip():
                return self._finish()
