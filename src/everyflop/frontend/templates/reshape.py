"""Rewrites a conversation so that the model's template shows all of it. What it shows already is left as it is."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from everyflop.frontend import formats
from everyflop.frontend.formats import ReasoningFormat, ToolFormat
from everyflop.frontend.templates import tool_listing
from everyflop.frontend.templates.call_text import as_json, as_object, written_calls
from everyflop.frontend.templates.harmony import with_calls_written_out
from everyflop.frontend.templates.messages import OPERATOR_ROLES, Message, Verbatim
from everyflop.frontend.templates.traits import Traits
from everyflop.frontend.templates.turns import Turn, as_turns, in_accepted_order, with_known_roles
from everyflop.frontend.tools import Tools

# Templates search all of a turn's calls for each of its results.
_MAX_CALLS_A_TURN = 32
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
# Passes through the template, and is then taken out of the prompt. No client can know it.
_MARK = f"mark{secrets.token_hex(12)}"
_MARKED = re.compile(rf"{_MARK}([0-9]*)x")


@dataclass(frozen=True, slots=True)
class Reshaped:
    """What to give the template. `preambles` are the texts before calls, where the template would drop them."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    preambles: dict[str, str]
    call_lead: str

    def complete(self, prompt: str) -> str:
        """The template's output, with what it could not be given put back."""
        if _MARK not in prompt:
            return prompt
        parts, waiting = _MARKED.split(prompt), self.preambles.copy()
        for index in range(1, len(parts), 2):
            before, parts[index] = parts[index - 1], waiting.pop(parts[index], "")
            if parts[index] and self.call_lead and before.endswith(self.call_lead):
                parts[index - 1], parts[index] = before.removesuffix(self.call_lead), parts[index] + self.call_lead
        return "".join(parts)


@dataclass(frozen=True, slots=True)
class Reshaper:
    """`reasoning` is the template's own, whichever parser was asked for."""

    plain_traits: Traits
    tool_traits: Traits
    tool_format: ToolFormat
    reasoning: ReasoningFormat | None

    def reshape(self, messages: list[Message], tools: Tools, continued: bool) -> Reshaped:
        """`messages` are plain ones. If `continued`, the model goes on with the last."""
        # A call in special tokens could not be given back as text, so the model is not tempted.
        hidden = self.tool_format.notation in ("harmony", "gemma") and not tools.callable
        listed = bool(tools.definitions) and not hidden and self.tool_traits.tools
        traits = self.tool_traits if listed else self.plain_traits
        turns = as_turns(messages)
        self._shield_markers(turns)
        if tools.callable and not listed:
            self._describe(tools, turns)
        # DeepSeek's templates differ in which calls they drop, and in which markers.
        has_calls = any(turn.calls or turn.role == "tool" for turn in turns)
        native = has_calls and self.tool_format.notation not in ("harmony", "deepseek") and traits.calls
        turns = with_known_roles(turns, traits, lone_results=native)
        preambles: dict[str, str] = {}
        if self.tool_format is formats.HARMONY:
            for turn in turns:
                turn.answer_all()
            turns = with_calls_written_out(turns)
        elif native:
            turns = [part for turn in turns for part in self._native(turn, traits, turn is turns[-1], preambles)]
        else:
            turns = [part for turn in turns for part in self._as_text(turn, traits)]
        turns = in_accepted_order(turns, traits)
        if traits.one_message and len(turns) > 1:
            turns = [Turn("user", [f"<{turn.role}>\n{turn.content}\n</{turn.role}>" for turn in turns])]
        for turn in turns[: len(turns) - continued]:
            if turn.role in ("user", "assistant") and not (any(turn.texts) or turn.calls or traits.empty_content):
                turn.texts = ["..."]
        shown = [one.message() for turn in turns for one in (turn, *turn.results)]
        if self.tool_format is formats.MISTRAL:
            shown = list(map(_with_mistral_ids, shown))
        definitions = [tool_listing.printable(tool, traits) for tool in tools.definitions] if listed else []
        return Reshaped(shown, definitions, preambles, (traits.call_lead or "") if preambles else "")

    def _shield_markers(self, turns: list[Turn]) -> None:
        """Templates cut an answer at a marker of reasoning, or refuse it, even where it only mentions one."""
        if (reasoning := self.reasoning) is None:
            return
        for turn in (one for one in turns if one.role == "assistant"):
            text, thoughts = turn.content, "\n\n".join(filter(None, turn.thoughts))
            head, closing, _ = text.partition(reasoning.closing)
            starts_with_reasoning = reasoning is not formats.HARMONY_ANALYSIS and (
                head.lstrip().startswith(reasoning.opening) or (head.endswith("\n") and reasoning.opening not in head)
            )
            kept = len(head + closing) if closing and starts_with_reasoning and not thoughts else 0
            turn.texts = [text[:kept] + _shielded(text[kept:], reasoning)]
            turn.thoughts = [_shielded(thoughts, reasoning)]

    def _describe(self, tools: Tools, turns: list[Turn]) -> None:
        if turns[0].role not in OPERATOR_ROLES:
            turns.insert(0, Turn("system"))
        if self.plain_traits.tools_in_system:
            turns[0].role = "system"
            turns[0].fields["tools"] = as_json([tool["function"] for tool in tools.definitions])
        else:
            turns[0].texts.append(tool_listing.instructions(tools.definitions, self.tool_format))

    def _native(self, turn: Turn, traits: Traits, is_last: bool, preambles: dict[str, str]) -> Iterator[Turn]:
        if not turn.calls:
            yield turn
            return
        size = _MAX_CALLS_A_TURN if len(turn.calls) == 1 or traits.parallel_calls else 1
        apart = len(turn.calls) > size
        if not turn.results and (apart or not (is_last or traits.unanswered_calls)):
            turn.answer_all()
        turn.calls = [_with_printable_arguments(call, traits) for call in turn.calls]
        if any(turn.texts) and not traits.text_before_calls:
            gap = "" if self.tool_format.opening else "\n\n"
            number, function = str(len(preambles)), turn.calls[0]["function"]
            preambles[number], turn.texts = _MARKED.sub("", turn.content) + gap, []
            function["name"] = f"{_MARK}{number}x{function['name']}"
        yield replace(turn, calls=turn.calls[:size], results=turn.results[:size])
        for start in range(size, len(turn.calls), size):
            yield Turn("assistant", calls=turn.calls[start : start + size], results=turn.results[start : start + size])

    def _as_text(self, turn: Turn, traits: Traits) -> Iterator[Turn]:
        if not turn.calls:
            yield turn
            return
        if self.tool_format is formats.GLM4:
            yield from _as_glm4_turns(turn)
            return
        calls = written_calls([call["function"] for call in turn.calls], self.tool_format)
        gap = "" if self.tool_format.notation == "deepseek" else "\n"
        said = replace(turn, texts=[gap.join(filter(None, (turn.content, calls)))], calls=[])
        # A template that prints any role would print this one too, to a model that has never seen it.
        knows_results = traits.names("tool") or self.tool_format is formats.PHI4
        if not turn.results or (knows_results and traits.results):
            yield said
        else:
            yield replace(said, results=[])
            yield Turn("user", ["\n".join(f"<tool_response>\n{one.content}\n</tool_response>" for one in turn.results)])


def _as_glm4_turns(turn: Turn) -> Iterator[Turn]:
    """A call is a message whose `metadata` is the tool's name."""
    if turn.content:
        yield replace(turn, calls=[], results=[])
    for function in (call["function"] for call in turn.calls):
        yield Turn("assistant", [as_json(function["arguments"])], fields={"metadata": function["name"]})
    yield from (Turn("observation", [result.content]) for result in turn.results)


def _shielded(text: str, reasoning: ReasoningFormat) -> str:
    for marker in (reasoning.opening, reasoning.closing):
        text = text.replace(marker, f"{marker[0]}{_MARK}x{marker[1:]}")
    return text


def _with_printable_arguments(call: Message, traits: Traits) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Verbatim) and not traits.broken_arguments:
        arguments = as_object(arguments)
    if traits.text_arguments:
        arguments = Verbatim(as_json(arguments))
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_mistral_ids(message: Message) -> Message:
    """Mistral's templates refuse an id that is not nine letters or digits."""

    def short(id_: Any) -> str:
        text = str(id_)
        return text if _MISTRAL_ID.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
