"""Calls in XML. Values have no quotes and nothing is escaped, so the schema gives types and the context gives ends."""

import re

from everyflop.frontend.formats import IS_STRING, KEY_END, VALUE
from everyflop.frontend.parsers.call_scanner import CallScanner
from everyflop.frontend.parsers.scanner import Step, Write
from everyflop.frontend.parsers.values import quoted, typed

_KEY = re.compile(r"[^<>\n]*")
_CDATA, _CDATA_END = "<![CDATA[", "]]>"


def read_xml_call(scanner: CallScanner, marked: bool) -> Step[bool]:
    tags = scanner.format.tags
    if not ((yield from scanner.accept(tags.function)) or (marked and tags.function in scanner.format.openings)):
        return False
    if tags.name_end:
        name = yield from _tag_name(scanner, (">", "\n") if marked else (">",))
    else:
        name = yield from _bare_name(scanner)
    # Models sometimes leave the outer tag out. Then only a tool's own name tells a call from text about one.
    if not name or not (marked or scanner.known(name)):
        return False
    scanner.begin_call(name)
    yield from scanner.space()
    if (yield from scanner.peek()) == "{":
        yield from scanner.copy_arguments(tags.function_end)
        yield from scanner.after_space(tags.function_end)
    else:
        yield from _Parameters(scanner).read()
    return True


def _bare_name(scanner: CallScanner) -> Step[str]:
    """Empty unless arguments or the call's end follow it."""
    name, tags = (yield from scanner.name()), scanner.format.tags
    yield from scanner.space()
    return name if (yield from scanner.sees(tags.parameter, tags.function_end, "{" * bool(scanner.known(name)))) else ""


def _key(scanner: CallScanner) -> Step[tuple[str, bool]]:
    """A parameter's name, and whether its tag says that the value is a string."""
    if VALUE in scanner.format.markers:
        key = yield from _tag_name(scanner, (KEY_END,))
        yield from scanner.after_space(VALUE)
        return key, False
    key, _, said = (yield from _tag_name(scanner)).partition(IS_STRING)
    return key, said == "true"


def _tag_name(scanner: CallScanner, ends: tuple[str, ...] = (">", "\n")) -> Step[str]:
    """Empty if the output ends within it."""
    name = yield from scanner.run(_KEY)
    return name.strip(" \"'") if (yield from scanner.accept(*ends)) else ""


class _Parameters:
    def __init__(self, scanner: CallScanner) -> None:
        self._scanner, self._tags, self._shape = scanner, scanner.format.tags, scanner.shape
        self._ends = tuple(filter(None, (self._tags.function_end, scanner.format.closing)))
        self._unseen = set(self._shape.names)
        self._texts: dict[str, str] = {}
        # Members whose type the other members decide.
        self._waiting: list[str] = []
        self._separator = ""
        self._closing_tag_at = -1

    def read(self) -> Step[None]:
        scanner, tags = self._scanner, self._tags
        scanner.write("{")
        markers = (tags.parameter, *self._ends, tags.function, *scanner.format.openings)
        while (tag := (yield from scanner.stream_until(markers, len))) == tags.parameter:
            scanner.take(len(tag))
            key, said_text = yield from _key(scanner)
            self._unseen.discard(key)
            yield from self._value(key, said_text)
        shape = self._shape.given(self._texts) if self._waiting else self._shape
        for key in self._waiting:
            self._write_key(key)
            scanner.write(typed(self._texts[key], shape.member(key)))
        if tag:
            yield from scanner.accept(tags.function_end)
            scanner.write("}")
            scanner.whole = True

    def _write_key(self, key: str) -> None:
        self._scanner.write(f"{self._separator}{quoted(key)}: ")
        self._separator = ", "

    def _value(self, key: str, said_text: bool) -> Step[None]:
        scanner, shape, parts = self._scanner, self._shape.member(key), list[str]()
        on_lines = bool(self._tags.line and (yield from scanner.sees("\n")))
        if on_lines and not (yield from scanner.sees("\n" + self._tags.parameter_end + "\n" + self._tags.parameter)):
            scanner.take(1)
        waits = self._shape.depends_on_others(key)
        if not waits:
            self._write_key(key)
        is_text = not waits and (shape.types - {"null"} == {"string"} or (said_text and "string" in shape.types))
        # Where text without quotes could not be held to the schema, the grammar has it written as JSON.
        if is_text and not said_text and (yield from scanner.peek()) == '"' and not self._shape.is_bare_text(key):
            is_text = False
        if is_text and (said_text or not (yield from self._is_null(shape.types, on_lines))):

            def write(text: str) -> None:
                parts.append(text)
                scanner.write(quoted(text)[1:-1])

            scanner.write('"')
            scanner.write('"' * (yield from self._read_text(write, on_lines)))
        else:
            yield from self._read_text(parts.append, on_lines)
            if waits:
                self._waiting += [key] * (key not in self._texts)
            else:
                scanner.write(typed("".join(parts), shape))
        self._texts[key] = "".join(parts)

    def _is_null(self, types: frozenset[str], on_lines: bool) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.at
        is_null = "null" in types and (yield from scanner.accept("null", "None")) and (yield from self._ended(on_lines))
        scanner.seek(start)
        return bool(is_null)

    def _read_text(self, write: Write, on_lines: bool) -> Step[bool]:
        """Returns whether the value came to its end."""
        scanner, tags = self._scanner, self._tags
        if not (tags.line or tags.key_ends) and (yield from scanner.accept(_CDATA)):
            yield from scanner.stream_until((_CDATA_END + tags.parameter_end,), write)
            return bool((yield from scanner.accept(_CDATA_END + tags.parameter_end)))
        ends = (tags.parameter_end, *self._ends)
        markers = (*ends, *(tags.line + tag for tag in (*ends, tags.parameter)))
        while (yield from scanner.stream_until(markers, write)):
            start = scanner.at
            if (yield from self._ended(on_lines)):
                return True
            scanner.seek(start)
            write(scanner.take(1))
        return False

    def _ended(self, on_lines: bool) -> Step[bool]:
        """A tag ends a value only where the rest of a call follows it. If so, the value's own closing tag is taken."""
        scanner = self._scanner
        starts_line = bool((yield from scanner.accept(self._tags.line))) or not on_lines
        tagged = bool((yield from scanner.accept(self._tags.parameter_end)))
        ends_line = "\n" in (yield from scanner.space()) or not on_lines
        end = scanner.at
        if (yield from scanner.accept(self._tags.parameter)):
            ended = (starts_line or ends_line) and (tagged or (yield from _key(scanner))[0] in self._unseen)
        elif (tag := (yield from scanner.accept(*self._ends))) or tagged:
            outer = tag and (
                tag != self._tags.function_end
                or (yield from scanner.after_space(scanner.format.closing, self._tags.function))
            )
            ended = bool(tagged and ends_line and outer) or not (yield from self._closed_later())
        else:
            ended = False
        scanner.seek(end)
        return ended

    def _closed_later(self) -> Step[bool]:
        """Whether the value has a closing tag still to come, before any other call begins."""
        scanner, tags = self._scanner, self._tags
        if scanner.at > self._closing_tag_at:
            if (yield from scanner.stream_until((tags.parameter_end, tags.function), len)) != tags.parameter_end:
                return False
            self._closing_tag_at = scanner.at
        return True
