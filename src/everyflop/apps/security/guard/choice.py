"""Filters one choice of an answer: its texts, its tool calls and its logprobs."""

from collections import deque
from typing import Any

from everyflop.apps.security.guard.leaks import LeakFilter
from everyflop.apps.security.guard.protected import Protected
from everyflop.apps.security.guard.tools import ToolCheck
from everyflop.apps.security.wire import Json

TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")

Logprobs = dict[str, list[Any]]


class ChoiceFilter:
    """Its methods raise `Blocked`. Fields that it does not know are dropped, since they could carry the same text."""

    def __init__(self, protected: Protected, history: str, tools: ToolCheck) -> None:
        self._protected, self._history, self._tools = protected, history, tools
        self._texts: dict[str, LeakFilter] = {}
        self._calls: dict[int, Json] = {}
        # Logprobs spell out their tokens, so each block waits until the content up to its mark has been released.
        self._logprobs: deque[tuple[int, Logprobs]] = deque()
        self.finished = False

    def feed(self, delta: Json, logprobs: Logprobs | None, last: bool) -> tuple[Json, Logprobs | None]:
        safe: Json = {"role": "assistant"} if delta.get("role") else {}
        for name in TEXT_FIELDS:
            if (text := delta.get(name)) is not None:
                if not isinstance(text, str):
                    raise TypeError(f"{name} is not a string.")
                if name not in self._texts:
                    self._texts[name] = LeakFilter(self._protected, self._history)
                safe[name] = self._texts[name].feed(text)
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            self._add_to_call(piece.get("index", position), piece)
        if logprobs is not None:
            received = self._texts["content"].received if "content" in self._texts else 0
            self._logprobs.append((received + (not delta.get("content")), logprobs))
        if last:
            self._finish(safe)
        return safe, self._release_logprobs() if self._logprobs else None

    def _add_to_call(self, index: int, piece: Json) -> None:
        call = self._calls.setdefault(
            index, {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        )
        call["id"] = piece.get("id") or call["id"]
        for name in ("name", "arguments"):
            call["function"][name] += (piece.get("function") or {}).get(name) or ""

    def _finish(self, safe: Json) -> None:
        for name, text_filter in self._texts.items():
            if rest := text_filter.finish():
                safe[name] = safe.get(name, "") + rest
        if calls := list(self._calls.values()):
            self._tools.check(calls, self._protected)
            safe["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        self.finished = True

    def _release_logprobs(self) -> Logprobs | None:
        released = self._texts["content"].released if "content" in self._texts else 0
        # Reasoning and tool calls are checked in full only at the end, and their tokens are in the same blocks.
        plain = not self._calls and not any(text.received for name, text in self._texts.items() if name != "content")
        merged: Logprobs = {}
        while self._logprobs and (self.finished or (plain and self._logprobs[0][0] <= released)):
            for name, values in self._logprobs.popleft()[1].items():
                merged.setdefault(name, []).extend(values)
        return merged or None
