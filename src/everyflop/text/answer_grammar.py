"""One grammar for a whole chat answer: free reasoning, then constrained text or calls in the model's own format."""

import json
import re
from typing import Any

from everyflop.core.sampling import StructuredOutputsParams
from everyflop.text.formats import HERMES, LLAMA3, ReasoningFormat, ToolFormat
from everyflop.text.grammar import json_schema, serialise
from everyflop.text.tokenizer import Tokenizer
from everyflop.text.tools import Tools


def answer_grammar(
    tokenizer: Tokenizer,
    constraint: StructuredOutputsParams | None,
    tools: Tools,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat | None,
    reasoning_open: bool,
) -> str | None:
    """None if the answer is free. The grammar is not yet checked."""
    if constraint is None and tools.mode != "required":
        return None
    if constraint is not None and not tools.callable and reasoning is None:
        return serialise(constraint)
    parts: list[dict[str, Any]] = []
    answers, rules = [], []
    if constraint is not None and tools.mode != "required":
        parts.append(json.loads(serialise(constraint))["grammars"][0] | {"name": "constrained"})
        answers.append("@constrained")
    if tools.callable:
        schemas = {name: schema for name, schema in tools.schemas.items() if tools.only in (None, name)}
        parts += [{"name": f"tool{i}", "json_schema": json_schema(schema)} for i, schema in enumerate(schemas.values())]
        rules += _call_rules(tokenizer, list(schemas), tool_format, many=tools.parallel and tools.only is None)
        answers.append("calls")
    thought = ""
    if reasoning is not None:
        rules += _reasoning_rules(tokenizer, reasoning)
        thought = "thought" if reasoning_open else f"({_marker(tokenizer, reasoning.opening)} thought)?"
    lark = "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})


def _marker(tokenizer: Tokenizer, text: str) -> str:
    return f"<[{tokenizer.added_tokens[text]}]>" if text in tokenizer.added_tokens else json.dumps(text)


def _reasoning_rules(tokenizer: Tokenizer, reasoning: ReasoningFormat) -> list[str]:
    gap = r"/\n{1,2}/?"
    if reasoning.closing not in tokenizer.added_tokens:
        return [f"thought: closed {gap}", f"closed[lazy]: /(?s:.*)/ {json.dumps(reasoning.closing)}"]
    # Spelled out letter by letter, the marker would end the reasoning for the parser but not for the grammar.
    spelled = re.escape(reasoning.closing).replace("/", r"\/")
    return [
        f"thought: FREE {_marker(tokenizer, reasoning.closing)} {gap}",
        f"FREE: /(?s:.*)/ & ~/(?s:.*){spelled}(?s:.*)/",
    ]


def _call_rules(tokenizer: Tokenizer, names: list[str], tool_format: ToolFormat, many: bool) -> list[str]:
    opening = _marker(tokenizer, tool_format.opening)
    heads = [json.dumps(f'{{"name": "{name}", "{tool_format.arguments_key}": ') for name in names]
    call = " | ".join(f'{head} @tool{index} "}}"' for index, head in enumerate(heads))
    before = after = ""
    if tool_format is HERMES:
        call, separator = rf'{opening} "\n" ({call}) "\n" {_marker(tokenizer, tool_format.closing)}', r'"\n"'
    elif tool_format is LLAMA3:
        separator = '"; "'
    elif "[ARGS]" in tokenizer.added_tokens:
        arguments = _marker(tokenizer, "[ARGS]")
        named = " | ".join(f'"{name}" {arguments} @tool{index}' for index, name in enumerate(names))
        call, separator = f"{opening} ({named})", ""
    else:
        before, separator, after = f'{opening} " "? "["', '", "', '"]"'
    more = f"({separator} call)*" if many else ""
    return [f"calls: {before} call {more} {after}", f"call: {call}"]
