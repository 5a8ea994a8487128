"""Turns messages into a prompt with the model's own Jinja template, which is untrusted and runs in a sandbox."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from everyflop.core.errors import ModelError, RequestError
from everyflop.frontend.templates import image_marks, loops
from everyflop.frontend.templates.messages import Message, Verbatim, plain_messages

MAX_PROMPT_CHARACTERS = 64 * 2**20
_PROBE = "probe-of-content"
# Marks where the final message ends. The last space shows whether the template trims content.
_CONTINUE_HERE = "\ue000continue\ue000 "


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most of what templates look up is a message's field, which Jinja finds only after an exception.
        if isinstance(obj, dict) and attribute in obj and not hasattr(obj, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)


class _Turn(dict[str, Any]):
    """Templates look for the last user message by comparing, and would take every earlier one like it for that too."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    if isinstance(value, Verbatim):
        return value
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    environment.filters[loops.FILTER] = loops.counted
    try:
        return environment.from_string(loops.bounded(environment.parse(source)))
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"The chat template, line {error.lineno}, is not valid Jinja: {error.message}") from error


def render(
    source: str,
    messages: Sequence[Any],
    continue_final_message: bool,
    variables: dict[str, Any],
    image_placeholder: str | None = None,
) -> str:
    plain = plain_messages(messages)
    if "developer" not in source:
        plain = [message | {"role": "system"} if message["role"] == "developer" else message for message in plain]
    if continue_final_message:
        plain[-1]["content"] += _CONTINUE_HERE
    if image_placeholder and any(map(image_marks.has_marks, plain)):
        prompt = image_marks.render_with_images(
            lambda text, shown, more: _fill(text, shown, variables | more), source, plain, image_placeholder
        )
    else:
        prompt = _fill(source, plain, variables)
    return _cut_after_final_message(prompt) if continue_final_message else prompt


def _fill(source: str, plain: list[Message], variables: dict[str, Any]) -> str:
    template = compile_template(source)
    if _wants_parts(source):
        plain = list(map(_with_parts, plain))
    if variables.get("tools") is None and _wants_a_list_of_tools(source):
        variables = variables | {"tools": []}
    try:
        return _run(template, {"documents": None, **variables, "messages": list(map(_Turn, plain))})
    except Exception as error:  # A template is a program: on messages that it did not expect, it can raise anything.
        raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from error


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in template.generate(variables | loops.new_budget()):
        parts.append(part)
        if (length := length + len(part)) > MAX_PROMPT_CHARACTERS:
            _refuse(f"the prompt passes the limit of {MAX_PROMPT_CHARACTERS:,} characters.")
    return "".join(parts)


def _with_parts(message: Message) -> Message:
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


@lru_cache(maxsize=16)
def _wants_parts(source: str) -> bool:
    """Some templates of multimodal models fail on content that is a string, or drop it in silence."""

    def shown(shape: Callable[[Message], Message]) -> int:
        count = 0
        for roles in (("user",), ("system", "user"), ("user", "assistant", "user")):
            messages = [shape({"role": role, "content": _PROBE}) for role in roles]
            with suppress(Exception):
                prompt = _run(compile_template(source), {"messages": messages, "bos_token": "", "eos_token": ""})
                # A template for strings prints a list the way Python does.
                count += prompt.count(_PROBE) - prompt.count(f"'text': '{_PROBE}'")
        return count

    return shown(_with_parts) > shown(dict)


@lru_cache(maxsize=16)
def _wants_a_list_of_tools(source: str) -> bool:
    """Most templates take None for no tools. Some fail on it."""
    given = {"messages": [{"role": "user", "content": _PROBE}], "bos_token": "", "eos_token": ""}
    for tools in (None, list[Any]()):
        with suppress(Exception):
            _run(compile_template(source), given | {"tools": tools})
            return tools is not None
    return False


def _cut_after_final_message(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_CONTINUE_HERE.rstrip())
    if not mark:
        raise RequestError("The chat template drops the final message, so it cannot be continued.", "messages")
    return before if after.startswith(" ") else before.rstrip()
