"""Tool calls as the model itself writes them, for a template that cannot."""

import json
import re
from typing import Any

import msgspec

from everyflop.frontend import formats
from everyflop.frontend.formats import ToolFormat
from everyflop.frontend.templates.messages import Verbatim

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.DOTALL)
_HALF_ESCAPE = re.compile(r"\\(?:u[0-9A-Fa-f]{0,3})?\Z")


def as_json(value: Any) -> str:
    return value if isinstance(value, Verbatim) else json.dumps(value, ensure_ascii=False, default=str)


def as_object(arguments: dict[str, Any] | Verbatim) -> dict[str, Any]:
    """Arguments that were cut short are closed where they stop. Any other text becomes the one argument."""
    if isinstance(arguments, dict):
        return arguments
    closers: list[str] = []
    for match in _STRING_OR_BRACKET.finditer(arguments):
        if (first := match[0][0]) in "{[":
            closers.append("}" if first == "{" else "]")
        elif first != '"' and closers:
            closers.pop()
    for text in (arguments, _HALF_ESCAPE.sub("", arguments).rstrip(", ")):
        for ending in ("", '"', '""', ': ""', '": ""'):
            try:
                return msgspec.json.decode(text + ending + "".join(reversed(closers)), type=dict[str, Any])
            except (ValueError, RecursionError):
                continue
    return {"arguments": str(arguments)}


def written_calls(functions: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    """Each function has a name and arguments."""
    opening, closing = tool_format.opening + tool_format.padding, tool_format.padding + tool_format.closing
    bodies = [_body(one["name"], one["arguments"], tool_format) for one in functions]
    if not tool_format.opening:
        opening = closing = ""
    if not tool_format.listed:
        return tool_format.separator.join(opening + body + closing for body in bodies)
    listed = tool_format.separator.join(bodies)
    return opening + (f"[{listed}]" if tool_format.in_brackets else listed) + closing


def example_call(tool_format: ToolFormat) -> str:
    if tool_format.notation == "json":
        return written_calls([{"name": "the tool's name", "arguments": Verbatim("{...}")}], tool_format)
    arguments = Verbatim("{...}") if tool_format.notation == "deepseek" else {"argument_name": "value"}
    return written_calls([{"name": "tool_name", "arguments": arguments}], tool_format)


def _body(name: str, arguments: Any, tool_format: ToolFormat) -> str:
    if tool_format.notation == "json":
        return f'{{"name": {as_json(name)}, "{tool_format.arguments_key}": {as_json(arguments)}}}'
    if tool_format.notation == "named":
        return f"{name}\n{as_json(arguments)}"
    if tool_format.notation == "harmony":
        header = f"assistant to={formats.NAMESPACE}{name}{formats.CHANNEL}commentary {formats.CONSTRAIN}json"
        return header + formats.MESSAGE + as_json(arguments)
    if tool_format.notation == "deepseek":
        form = "function{2}{0}\n```json\n{1}\n```" if tool_format is formats.DEEPSEEK_V3 else "{0}{2}{1}"
        return formats.CALL_BEGIN + form.format(name, as_json(arguments), formats.SEPARATOR) + formats.CALL_END
    members = as_object(arguments).items()
    if tool_format.notation == "python":
        return f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in members)})"
    if tool_format.notation == "gemma":
        quote = tool_format.quote
        texts = (f"{key}:{quote + one + quote if isinstance(one, str) else as_json(one)}" for key, one in members)
        return f"call:{name}{{{','.join(texts)}}}"
    tags = tool_format.tags
    lines = [tags.function + name + tags.name_end]
    for key, value in members:
        text = value if isinstance(value, str) else as_json(value)
        lines.append(
            tags.parameter + key + tags.key_end(isinstance(value, str)) + text + tags.line + tags.parameter_end
        )
    return tags.between.join([*lines, tags.function_end])
