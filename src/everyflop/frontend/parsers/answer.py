"""Splits a model's output, as it streams, into reasoning, text and tool calls."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from everyflop.frontend.formats import MENTION_ENDS, ReasoningFormat
from everyflop.frontend.parsers.calls import CallParser
from everyflop.frontend.parsers.pieces import Piece
from everyflop.frontend.parsers.scanner import Scanner, Step


class Parser(Protocol):
    in_reasoning: bool

    def push(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]: ...


class AnswerParser(Scanner):
    """Reasoning counts only at the very start. `reasoning_open` says that the prompt has already opened it.

    `begun_call` is the start of a call that the prompt ends in.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        reasoning_open: bool,
        new_call_parser: Callable[[], CallParser] | None,
        begun_call: str = "",
    ) -> None:
        super().__init__()
        self.in_reasoning = reasoning_open
        self._format, self._new_call_parser, self._begun_call = reasoning, new_call_parser, begun_call
        self._calls = new_call_parser() if new_call_parser else None
        self._owed = len(begun_call)

    def scan(self) -> Step[None]:
        if self._format is not None and (yield from self._opens(self._format)):
            yield from self._reasoning(self._format.closing)
        self._answer(self._begun_call)
        yield from self.stream_until((), self._answer)
        if self._calls:
            self._pass_on(self._calls.finish())

    def _opens(self, reasoning: ReasoningFormat) -> Step[bool]:
        """Models repeat the marker that the prompt ends with, whichever of the two it is."""
        if (yield from self.after_space(reasoning.opening)):
            self.in_reasoning = True
            yield from self.accept(reasoning.label, reasoning.label.rstrip())
        elif not self.in_reasoning and (yield from self.after_space(reasoning.closing)):
            yield from self._skip_blank_lines()
        return self.in_reasoning

    def _reasoning(self, closing: str) -> Step[None]:
        think, starts = partial(self.emit, "reasoning"), self._calls.markers if self._calls else ()
        held = ""
        while (marker := (yield from self.stream_until((closing, *starts), think))) in starts:
            self.take(len(marker))
            if (yield from self.sees(*MENTION_ENDS)):
                think(marker)
            else:
                # A call here is only a draft if anything else follows it, so it waits.
                held = marker + (yield from self.read_until(closing))
        if (yield from self.accept(closing)):
            self.in_reasoning = False
            yield from self._skip_blank_lines()
        if held and not (yield from self.peek()):
            held = self._make_last_calls(held)
        think(held)

    def _make_last_calls(self, thought: str) -> str:
        """Whole calls that end the output were meant, though they lie in the reasoning. Returns the rest of it."""
        assert self._new_call_parser is not None
        trial = self._new_call_parser()
        trial.push(thought)
        trial.finish()
        if trial.last_run is None:
            return thought
        self._begun_call = thought[trial.last_run :]
        return thought[: trial.last_run]

    def _skip_blank_lines(self) -> Step[None]:
        """The first line of the answer keeps its indentation."""
        space = yield from self.space()
        if "\n" in space and (yield from self.peek()):
            self.seek(self.at - len(space.rpartition("\n")[2]))

    def _answer(self, text: str) -> None:
        if self._calls:
            self._pass_on(self._calls.push(text))
        else:
            self.emit("text", text)

    def _pass_on(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            # If what the prompt began is no call after all, it is not the model's text either.
            owed, self._owed = self._owed, max(0, self._owed - len(text)) if kind == "text" else 0
            self.emit(kind, text[owed:] if kind == "text" else text)
