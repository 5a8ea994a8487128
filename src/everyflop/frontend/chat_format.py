"""One model's way of chatting: how a conversation becomes its prompt, and how its answer is constrained and read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from everyflop.core.errors import InputError, RequestError
from everyflop.core.sampling import StructuredOutputsParams
from everyflop.frontend import formats
from everyflop.frontend.formats import HARMONY, HARMONY_ANALYSIS, ReasoningFormat
from everyflop.frontend.grammars.answer import answer_grammar
from everyflop.frontend.parsers.answer import AnswerParser, Parser
from everyflop.frontend.parsers.calls import CallParser
from everyflop.frontend.parsers.harmony import HarmonyParser
from everyflop.frontend.templates.harmony import with_known_effort
from everyflop.frontend.templates.messages import Message, plain_messages
from everyflop.frontend.templates.reshape import Reshaper
from everyflop.frontend.templates.traits import Traits
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools

# vLLM's name for the parsers that the checkpoint itself describes.
_FROM_THE_CHECKPOINT = "hf"
_SHOWS_NOTHING = Traits(lambda messages, tools: "", "", with_tools=False)


@dataclass(slots=True, kw_only=True)
class Conversation:
    messages: list[Message]
    tools: Tools = field(default_factory=Tools)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    # What the marks in the messages stand for.
    embeddings: list[Any] = field(default_factory=list)
    # The prompt, if a caller who is trusted has rendered it already.
    token_ids: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """`marker_ids` are the special tokens that the parser must see. Without a parser, all text is plain.

    `reasoning` is the reasoning that may come, and `reasoning_open` says that the prompt has opened it.
    """

    grammar: str | None
    new_parser: Callable[[], Parser] | None
    marker_ids: tuple[int, ...]
    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False


class ChatFormat:
    """The parsers have vLLM's names. One that is not given follows from the chat template."""

    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None = None, reasoning_parser: str | None = None):
        self.tokenizer = tokenizer
        template = "\n".join(tokenizer.chat_templates.values())
        own_reasoning = formats.detect_reasoning_format(template)
        self.tool_format, self.reasoning_format = formats.detect_tool_format(template), own_reasoning
        tool_parser, reasoning_parser = (
            None if name == _FROM_THE_CHECKPOINT else name for name in (tool_parser, reasoning_parser)
        )
        # A name can stand for several versions of a format, and the template tells which.
        if tool_parser is not None:
            named = _choose("--tool-call-parser", tool_parser, formats.TOOL_FORMATS)
            self.tool_format = self.tool_format if named.name == self.tool_format.name else named
        if reasoning_parser is not None:
            self.reasoning_format = _choose("--reasoning-parser", reasoning_parser, formats.REASONING_FORMATS)
        elif self.tool_format is formats.XLAM:
            # These models may think before their calls, although their templates never say so.
            self.reasoning_format = formats.THINK_TAGS
        if self.tool_format is HARMONY or self.reasoning_format is HARMONY_ANALYSIS:
            if (tool_parser or "openai") != "openai" or reasoning_parser not in (None, "openai_gptoss", "none"):
                raise InputError("Harmony takes --tool-call-parser openai and --reasoning-parser openai_gptoss only.")
            if missing := [marker for marker in HARMONY.markers if marker not in tokenizer.added_tokens]:
                raise InputError(f"The Harmony format needs the token {missing[0]}, which this tokenizer lacks.")
            self.tool_format = HARMONY
            self.reasoning_format = None if reasoning_parser == "none" else HARMONY_ANALYSIS
        plain, with_tools = (Traits(tokenizer.render_chat, template, with_tools) for with_tools in (False, True))
        self._reshaper = Reshaper(plain, with_tools, self.tool_format, own_reasoning)

    def render(self, conversation: Conversation, default_variables: dict[str, Any]) -> str:
        messages, variables = plain_messages(conversation.messages), default_variables | conversation.template_variables
        if self.tool_format is HARMONY:
            variables = with_known_effort(variables)
        elif self.tool_format is formats.DEEPSEEK_V31 and "enable_thinking" in variables:
            variables = {"thinking": variables["enable_thinking"]} | variables

        def attempt(reshaper: Reshaper) -> str:
            shown = reshaper.reshape(messages, conversation.tools, conversation.continue_final_message)
            ending = conversation.add_generation_prompt, conversation.continue_final_message
            return shown.complete(self.tokenizer.render_chat(shown.messages, shown.tools, *ending, **variables))

        try:
            return attempt(self._reshaper)
        except RequestError:
            # It refuses something that no trait foresaw. Every template takes a user and an assistant who alternate.
            return attempt(replace(self._reshaper, plain_traits=_SHOWS_NOTHING, tool_traits=_SHOWS_NOTHING))

    def reading(self, conversation: Conversation, prompt: str, constraint: StructuredOutputsParams | None) -> Reading:
        """How to take the answer to `prompt`, which `render` made of `conversation`."""
        tools, continued = conversation.tools, conversation.continue_final_message
        if self.tool_format is HARMONY:
            analysis = None if continued else HARMONY_ANALYSIS
            grammar = answer_grammar(self.tokenizer, constraint, tools, HARMONY, analysis, False)
            offered, split = tools.schemas if tools.callable else {}, self.reasoning_format is not None
            new_parser = partial(HarmonyParser, offered, tools.parallel, split, continued)
            return Reading(grammar, new_parser, self._ids(*HARMONY.markers), analysis)
        begun = plain_messages(conversation.messages[-1:])[0]["content"] if continued else ""
        reasoning, is_open = self._reasoning_after(prompt, begun)
        is_free = constraint is None and tools.mode != "required"
        if is_free and not begun:
            # A model may think after all, although its template has written an empty thought for it.
            reasoning = self.reasoning_format
        grammar = answer_grammar(self.tokenizer, constraint, tools, self.tool_format, reasoning, is_open)
        if not (reasoning or tools.callable):
            return Reading(grammar, None, ())
        markers = [*(self.tool_format.markers if tools.callable else ())]
        markers += (reasoning.opening, reasoning.closing) if reasoning else ()
        held = is_free and tools.holds_free_calls
        calls = partial(CallParser, self.tool_format, tools.schemas, tools.parallel, held) if tools.callable else None
        begun_call = self._open_call(begun) if calls and not is_open else ""
        return Reading(
            grammar,
            partial(AnswerParser, reasoning, is_open, calls, begun_call),
            self._ids(*markers),
            reasoning,
            is_open,
        )

    def _reasoning_after(self, prompt: str, begun: str) -> tuple[ReasoningFormat | None, bool]:
        """The reasoning that may still come, and whether the prompt has opened it. `begun` is the answer so far."""
        if (reasoning := self.reasoning_format) is None:
            return None, False
        prompt = prompt.rstrip()
        in_thought = begun.lstrip().startswith(reasoning.opening) and reasoning.closing not in begun
        if in_thought or prompt.endswith(reasoning.opening + reasoning.label.rstrip()):
            return reasoning, True
        return None if begun or prompt.endswith(reasoning.closing) else reasoning, False

    def _open_call(self, begun: str) -> str:
        """The call that the answer so far ends in, if any."""
        opening, closing = self.tool_format.opening, self.tool_format.closing
        start = begun.rfind(opening) if opening else -1
        return begun[start:] if start >= 0 and not (closing and closing in begun[start:]) else ""

    def _ids(self, *markers: str) -> tuple[int, ...]:
        known = self.tokenizer.added_tokens
        return tuple(known[marker] for marker in markers if marker in known)


def _choose(flag: str, name: str | None, known: dict[str, Any]) -> Any:
    if name not in known:
        names = ", ".join(sorted([*known, _FROM_THE_CHECKPOINT]))
        raise InputError(f"{flag} must be one of {names}, not {name!r}. Leave it out to have it chosen.")
    return known[name]
