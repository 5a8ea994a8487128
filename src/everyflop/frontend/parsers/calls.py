"""Splits an answer into text and tool calls. What looks like a call but is not one is given back as text, whole."""

import re
from collections.abc import Mapping

from everyflop.frontend.argument_schemas import Schema
from everyflop.frontend.formats import CALL_BEGIN, LLAMA3, MENTION_ENDS, ToolFormat
from everyflop.frontend.parsers.call_scanner import CallScanner
from everyflop.frontend.parsers.json_calls import read_json_calls
from everyflop.frontend.parsers.named_calls import read_deepseek_call, read_named_call, read_python_calls
from everyflop.frontend.parsers.scanner import Step
from everyflop.frontend.parsers.xml_calls import read_xml_call

# Models slip from their own notation into another, so every one is tried.
_READERS = (read_xml_call, read_deepseek_call, read_python_calls, read_named_call, read_json_calls)
_FENCE = "```"
_LANGUAGE = re.compile(r"[a-z_]*")
_LEFT_OVER = re.compile(r"[\s,;}\]]*")


def _call_starts(tool_format: ToolFormat) -> tuple[str, ...]:
    """The markers at which a call may begin in the middle of a text."""
    inner = (CALL_BEGIN,) if tool_format.notation == "deepseek" else (tool_format.tags.function,)
    return *tool_format.openings, *inner


class CallParser(CallScanner):
    """A call without a marker counts only at the very start, after another call, or where its format has none.

    `last_run` is where the calls that end the output begin; None unless it ends in whole calls.
    Calls that a grammar has `held` begin in one way. Whatever else looks like one has escaped its schema, and is text.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Schema], parallel: bool = True, held: bool = False
    ) -> None:
        super().__init__(tool_format, tools, parallel)
        self.last_run: int | None = None
        self._space: list[str] = []
        self._fenced = False
        self._held = held
        self.markers = self._starts = tool_format.triggers if held else _call_starts(tool_format)
        if not (held or tool_format.triggers):
            self._starts += ("\n{" if tool_format is LLAMA3 else "\n[", _FENCE)

    def scan(self) -> Step[None]:
        while True:
            self._write_text((yield from self.space()))
            if not (yield from self.peek()):
                return self.emit("text", "".join(self._space))
            start = self.at
            if (yield from self._may_call()) and (yield from self._calls()):
                self._space.clear()
                self.last_run = (start if self.last_run is None else self.last_run) if self.whole else None
            else:
                # What a reader has been through is not read again, or broken calls would cost quadratic time.
                self._write_text(self.since(start) or self.take(1))
                yield from self._text_up_to_a_call()

    def _may_call(self) -> Step[bool]:
        if not self._held:
            return True
        start = self.at
        marker = yield from self.accept(*self.markers or (*self.format.bare_starts(self.tools), *self.format.openings))
        is_mention = marker == self.format.opening and self.format.padding and (yield from self.sees(*MENTION_ENDS))
        self.seek(start)
        return bool(marker) and not is_mention

    def _text_up_to_a_call(self) -> Step[None]:
        """Code in a fence is an example, unless it has a marker."""
        while marker := (yield from self.stream_until(self._starts, self._write_text)):
            if marker == _FENCE:
                self._fenced = not self._fenced
            elif not (self._fenced and marker.startswith("\n")):
                return
            self._write_text(self.take(len(marker)))

    def _write_text(self, text: str) -> None:
        """Space before a call belongs to the call, so it waits."""
        if words := text.rstrip():
            self.emit("text", "".join(self._space) + words)
            self._space.clear()
            self.last_run = None
        self._space.append(text[len(words) :])

    def _calls(self) -> Step[bool]:
        marked = bool((yield from self.accept(*self.format.openings)))
        yield from self.after_space(*self.format.openings * marked)
        if fenced := (yield from self.after_space(_FENCE)):
            yield from self.run(_LANGUAGE)
        yield from self.space()
        body = self.at
        for read in _READERS:
            self.seek(body)
            if (yield from read(self, marked)):
                yield from self._closings(fenced)
                return True
        self._fenced ^= bool(fenced)
        return False

    def _closings(self, fence: str) -> Step[None]:
        """Take what closes a call, and any punctuation that was left over before that or before the next call."""
        for closing in (fence, self.format.closing or self.format.other_closing):
            end = self.at
            yield from self.run(_LEFT_OVER)
            if not (yield from self.accept(closing)):
                self.seek(end)
        yield from self.run(_LEFT_OVER)
