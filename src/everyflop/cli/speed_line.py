"""The line that follows an answer: tokens/s, and its share of what the device allows."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from everyflop.engine.engine import Engine


class Stopwatch:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._start, self._roofline_before = time.perf_counter(), engine.stats().roofline_seconds

    def line(self, tokens: int) -> str:
        seconds, info = time.perf_counter() - self._start, self._engine.info
        share = (self._engine.stats().roofline_seconds - self._roofline_before) / seconds
        doubt = " (the limit was measured while the device was busy)" if share > 1 else ""
        return (
            f"{tokens:,} tokens in {seconds:.2f} s: {tokens / seconds:,.1f} tokens/s, "
            f"{share:.0%} of the measured limit{doubt} of {info.device_name}, in {info.dtype}"
        )
