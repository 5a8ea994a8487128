"""One grammar for a whole chat answer: free reasoning, then text or calls in the model's own format."""

from everyflop.core.sampling import StructuredOutputsParams
from everyflop.frontend import formats
from everyflop.frontend.argument_schemas import Schema
from everyflop.frontend.formats import NAMESPACE, ReasoningFormat, ToolFormat
from everyflop.frontend.grammars.arguments import gemma_arguments, python_arguments, xml_arguments
from everyflop.frontend.grammars.constraints import constraint_rule, serialise
from everyflop.frontend.grammars.lark import Lark, any_of, literal, text_without
from everyflop.frontend.grammars.schemas import without_dangling_references
from everyflop.frontend.grammars.structural_tags import free_text_rule
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools


def answer_grammar(
    tokenizer: Tokenizer,
    constraint: StructuredOutputsParams | None,
    tools: Tools,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat | None,
    reasoning_open: bool,
) -> str | None:
    """None if the answer is free. The grammar is not yet checked.

    `reasoning` is None where the model is past reasoning: in Harmony, where the prompt has opened the final message.
    """
    lark, text, calls = Lark(tokenizer), "", ""
    if constraint is None and tools.holds_free_calls:
        return lark.serialise(_free_answer(lark, tools, tool_format, reasoning, reasoning_open))
    if constraint is None and tools.mode != "required":
        return None
    if constraint is not None and not tools.callable and reasoning is None:
        return serialise(constraint, tokenizer)
    if constraint is not None and tools.mode != "required":
        text = constraint_rule(lark, constraint)
    if tools.callable:
        schemas = {name: schema for name, schema in tools.schemas.items() if tools.only in (None, name)}
        call = lark.rule(" | ".join(_call(lark, tool_format, *tool) for tool in schemas.items()))
        calls = _calls(lark, tool_format, call, many=tools.parallel and tools.only is None)
    if tool_format is formats.HARMONY:
        return lark.serialise(_harmony_answer(lark, text, calls, answering=reasoning is None))
    thought = "" if reasoning is None else _thought(lark, reasoning, reasoning_open)
    return lark.serialise(f"{thought} ({' | '.join(filter(None, (text, calls)))})")


def _free_answer(
    lark: Lark, tools: Tools, tool_format: ToolFormat, reasoning: ReasoningFormat | None, reasoning_open: bool
) -> str:
    """Any text, in which a call is held once it is begun. A tool that is not strict takes any arguments."""

    def any_call(opened: bool = False) -> str:
        schemas = {name: schema if name in tools.strict else None for name, schema in tools.schemas.items()}
        return lark.rule(" | ".join(_call(lark, tool_format, *tool, opened) for tool in schemas.items()))

    if tool_format is formats.HARMONY:
        channel, message, start = map(lark.fixed, (formats.CHANNEL, formats.MESSAGE, formats.START))
        text = text_without(*formats.HARMONY.markers)
        preamble = f'{channel} "commentary" {message} {lark.followed_by(text, formats.END)} {start} "assistant"'
        return _harmony_answer(lark, lark.terminal(text), f"({preamble})? {any_call()}", answering=reasoning is None)
    thought_markers = (reasoning.opening, reasoning.closing) if reasoning else ()
    if tool_format.triggers:
        # Calls within the reasoning are held too, since the parser makes them if nothing follows.
        lark.allow_in_text(*thought_markers)
        after = {tool_format.tags.function: any_call(opened=True)} if tool_format.notation == "xml" else {}
        if tool_format.opening:
            ways = [_calls(lark, tool_format, any_call(), tools.parallel, opened=True)]
            ways += map(literal, formats.MENTION_ENDS if tool_format.padding else ())
            after[tool_format.opening] = lark.rule(" | ".join(ways))
        return free_text_rule(lark, after)
    tags = " | ".join(lark.fixed(one) for one in tool_format.openings if lark.is_token(one))
    calls = f"{tags and f'({tags})?'} {_calls(lark, tool_format, any_call(), tools.parallel)}"
    starts = any_of([*tool_format.bare_starts(tools.schemas), *tool_format.openings, *thought_markers])
    text = lark.terminal(rf"{text_without()} & ~/\s*{starts}(?s:.*)/")
    return f"{_thought(lark, reasoning, reasoning_open) if reasoning else ''} ({text} | {calls})"


def _thought(lark: Lark, reasoning: ReasoningFormat, already_open: bool) -> str:
    rest = rf"{lark.text_up_to(reasoning.closing)} /\n{{1,2}}/?"
    return rest if already_open else f"({lark.fixed(reasoning.opening)} {literal(reasoning.label)} {rest})?"


def _harmony_answer(lark: Lark, text: str, calls: str, answering: bool) -> str:
    markers = (formats.START, formats.CHANNEL, formats.CONSTRAIN, formats.MESSAGE)
    start, channel, constrain, message = map(lark.fixed, markers)
    if answering:
        return " | ".join(filter(None, (text, calls and f'{lark.fixed(formats.END)} {start} "assistant" {calls}')))
    final = text and f'{channel} "final" (" " {constrain} "json")? {message} {text}'
    analysis = f'{channel} "analysis" {message} {lark.text_up_to(formats.END)} {start} "assistant"'
    return f"({analysis})? ({' | '.join(filter(None, (final, calls)))})"


def _call(lark: Lark, tool_format: ToolFormat, name: str, schema: Schema | None, opened: bool = False) -> str:
    """One call, without the format's opening and closing. If `opened`, its first XML tag has been begun."""
    schema, tags = schema and without_dangling_references(schema), tool_format.tags
    if tool_format.notation == "xml":
        opening = lark.fixed(("" if opened else tags.function) + name + tags.name_end + tags.between)
        return f"{opening} {xml_arguments(lark, schema, tags)} {lark.fixed(tags.function_end)}"
    if tool_format.notation == "gemma":
        return f'"call:{name}" {gemma_arguments(lark, schema, tool_format.quote)}'
    if tool_format.notation == "python":
        return f'"{name}(" {python_arguments(lark, schema)} ")"'
    arguments = lark.json(schema or {"type": "object"})
    if tool_format.notation == "named":
        return rf'"{name}\n" {arguments}'
    if tool_format.notation == "harmony":
        channel, constrain, message = map(lark.fixed, (formats.CHANNEL, formats.CONSTRAIN, formats.MESSAGE))
        # The recipient may stand on either side of the channel.
        header = f'({channel} "commentary to={NAMESPACE}{name}" | " to={NAMESPACE}{name}" {channel} "commentary")'
        return f'{header} (" "? {constrain} "json" | " json")? {message} {arguments}'
    if tool_format.notation == "deepseek":
        begin, separator, end = map(lark.fixed, (formats.CALL_BEGIN, formats.SEPARATOR, formats.CALL_END))
        if tool_format is formats.DEEPSEEK_V31:
            return f'{begin} "{name}" {separator} {arguments} {end}'
        return rf'{begin} "function" {separator} "{name}\n```json\n" {arguments} "\n```" {end}'
    if _names_come_first(lark, tool_format):
        return f'"{name}" {lark.fixed(formats.ARGS)} {arguments}'
    head = literal(f'{{"name": "{name}", "{tool_format.arguments_key}": ')
    return f'{head} {arguments} "}}"'


def _names_come_first(lark: Lark, tool_format: ToolFormat) -> bool:
    return tool_format is formats.MISTRAL and lark.is_token(formats.ARGS)


def _calls(lark: Lark, tool_format: ToolFormat, call: str, many: bool, opened: bool = False) -> str:
    """If `opened`, the first marker has been written."""
    # In Harmony a call ends the turn.
    if tool_format is formats.HARMONY:
        return call
    before = after = ""
    if tool_format.opening:
        before = lark.fixed(("" if opened else tool_format.opening) + tool_format.padding)
        after = lark.fixed(tool_format.padding + tool_format.closing)
    separator = lark.fixed(tool_format.separator)
    if _names_come_first(lark, tool_format) or not tool_format.listed:
        separator, many = "" if tool_format.listed else separator, many and not opened
        call, before, after = lark.rule(f"{before} {call} {after}"), "", ""
    elif tool_format.padding:
        # The lexer is greedy, so it would take the separator for the start of the closing.
        after = f"{literal(tool_format.padding)} {lark.fixed(tool_format.closing)}"
    elif tool_format.in_brackets:
        before, after = f'{before} " "? "["', f'"]" {after}'
    return lark.rule(f"{before} {call} {f'({separator} {call})*' if many else ''} {after}")
