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
from everyflop.frontend.templates.messages import PART_FIELDS, Message, Verbatim, plain_messages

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
    template, needs = compile_template(source), _needs(source)
    plain = [_as_template_reads(message, source, needs) for message in plain]
    if variables.get("tools") is None and needs == "a list of tools":
        variables = variables | {"tools": []}
    if needs == "functions":
        variables = _function_variables(variables.get("tools") or []) | variables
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


def _as_template_reads(message: Message, source: str, needs: str) -> Message:
    if isinstance(message.get(PART_FIELDS), dict):
        message = message.copy()
        fields = message.pop(PART_FIELDS)
        if _wants_parts(source) or needs == "more than text":
            return _with_parts(message, fields)
    if needs == "reasoning" and message["role"] == "assistant":
        message = {"reasoning_content": ""} | message
    return _with_parts(message) if _wants_parts(source) else message


def _with_parts(message: Message, fields: Message | None = None) -> Message:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [(fields or {}) | part for part in parts]}


def _function_variables(tools: list[dict[str, Any]]) -> dict[str, str]:
    """As FireFunction's template takes its tools and the date."""
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}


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
def _needs(source: str) -> str:
    """What the template fails without, on the plainest conversation. For most, nothing."""
    shape = _with_parts if _wants_parts(source) else dict[str, Any]
    question, answer = (shape({"role": role, "content": _PROBE}) for role in ("user", "assistant"))
    trials: dict[str, dict[str, Any]] = {
        "": {},
        "a list of tools": {"tools": []},
        "functions": _function_variables([]),
        "reasoning": {"messages": [question, answer | {"reasoning_content": ""}, question]},
        "one message": {"messages": [question]},
    }
    usual = {"messages": [question, answer, question], "tools": None, "bos_token": "", "eos_token": ""}
    for need, given in trials.items():
        with suppress(Exception):
            _run(compile_template(source), usual | given)
            return need
    return "more than text"


def _cut_after_final_message(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_CONTINUE_HERE.rstrip())
    if not mark:
        raise RequestError("The chat template drops the final message, so it cannot be continued.", "messages")
    return before if after.startswith(" ") else before.rstrip()
