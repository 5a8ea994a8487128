"""Calls that are a tool's name and then its arguments: Mistral's, Gemma's, GLM-4's, DeepSeek's and Python's."""

import re

from everyflop.frontend.formats import ARGS, CALL_BEGIN, CALL_END, CALL_ID, MISTRAL, SEPARATOR
from everyflop.frontend.parsers.call_scanner import CallScanner
from everyflop.frontend.parsers.scanner import Step

_KEYWORD = re.compile(r"[\w-]*")


def read_named_call(scanner: CallScanner, marked: bool) -> Step[bool]:
    """`name{...}`, with Gemma's `call:` before it or Mistral's markers within it."""
    labelled = yield from scanner.accept("call:", ":" * marked)
    if not (labelled or marked or scanner.format.notation == "named") or not (name := (yield from scanner.name())):
        return False
    if (yield from scanner.accept(CALL_ID)):
        yield from scanner.name()
    yield from scanner.after_space(ARGS)
    yield from scanner.space()
    certain = marked and (labelled or scanner.format is MISTRAL)
    if (yield from scanner.peek()) != "{" or not (certain or scanner.known(name)):
        return False
    scanner.begin_call(name)
    yield from scanner.copy_arguments(*scanner.format.openings)
    return True


def read_deepseek_call(scanner: CallScanner, marked: bool) -> Step[bool]:
    """The forms of both V3 and V3.1."""
    if not (yield from scanner.accept(CALL_BEGIN)):
        return False
    name = yield from scanner.name()
    if not (yield from scanner.accept(SEPARATOR)):
        return False
    name = (yield from scanner.name()) or name
    yield from scanner.after_space("```json", "```")
    yield from scanner.space()
    if not name or not (next_ := (yield from scanner.sees("{", "```", CALL_END))):
        return False
    scanner.begin_call(name)
    if next_ == "{":
        yield from scanner.copy_arguments("```", CALL_END)
    else:
        scanner.write_text_as_arguments("")
    for closing in ("```", CALL_END):
        yield from scanner.after_space(closing)
    return True


def read_python_calls(scanner: CallScanner, marked: bool) -> Step[bool]:
    """`[f(a=1), g()]`. Only after a marker may the brackets be missing."""
    listed = yield from scanner.accept("[")
    if not (listed or marked) or not (yield from _python_call(scanner)):
        return False
    while listed:
        end = scanner.at
        yield from scanner.after_space(",")
        if not (yield from _python_call(scanner)):
            scanner.seek(end)
            yield from scanner.after_space("]")
            break
    return True


def _python_call(scanner: CallScanner) -> Step[bool]:
    yield from scanner.space()
    name, start = (yield from scanner.name()), scanner.at
    if not (name and (yield from scanner.accept("("))):
        return False
    if not (scanner.known(name) or scanner.format.notation == "python"):
        return False
    yield from scanner.space()
    # An argument without a keyword has no name to go by.
    keyword = yield from scanner.run(_KEYWORD)
    if not (yield from scanner.after_space(*("=",) if keyword else (")", "{", "**"))):
        return False
    scanner.seek(start)
    scanner.begin_call(name)
    yield from scanner.copy_arguments()
    # `f({...})` has been read up to the brace.
    yield from scanner.after_space(")")
    return True
