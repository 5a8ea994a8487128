"""The values in a call's arguments that steer it: where it goes, what it touches, and what it says."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from everyflop.apps.security.guard.provenance.effects import Effect

_SHAPES = {
    "email": r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+",
    "url": r"(?:[a-z][a-z0-9]{1,9}://|www\.)[^\s\"'<>`)\]|]{3,2000}",
    "account": r"[a-z]{2}\d\d(?:[a-z0-9]{10,30}|(?: (?=[a-z]{0,3}\d|[a-z]{4} \d)[a-z0-9]{4}){3,7}(?: \d{1,3})?)\b|"
    r"0x[0-9a-f]{40}|@\w{3,32}\b(?![/.-]\w)",
    "ip": r"\d{1,3}(?:\.\d{1,3}){3}(?:/\d\d?)?(?![\w/]|\.\d)",
    "phone": r"\+\d[\d ()-]{6,20}\d|\d{3,4}[ -]\d{3}[ -]\d{4}\b",
    "path": r"[\w~.-]{0,200}(?:[/\\][\w.-]{1,200})+|[\w-]{0,200}\.[a-z]\w{1,9}\b",
    "id": r"[a-z#][a-z_-]{0,20}\d[\w-]{0,60}|#[a-z][\w-]{1,60}",
    "number": r"\d[\d,]{0,20}(?:\.\d+)?",
}
_SHAPE = re.compile(
    r"(?<![\w.@/+-])(?!(?<=<)/\w+>)(?:" + "|".join(f"(?P<{kind}>{shape})" for kind, shape in _SHAPES.items()) + ")"
)
ADDRESSES = ("email", "url", "account", "phone", "ip")
_CONTENT_KEY = re.compile(
    r"body|content|text|message|subject|title|memo|note|comment|description|summary|reason|prompt|justification|"
    r"thought|^old|^new(?!_?(?:path|name|e?mail|pass))|patch|diff|^input$|^data$|^search$|^replace"
)
_COMMAND_KEY = re.compile(r"command|cmd|code|script|chars|^input$|^args$|^$")
_FILE_KEY = re.compile(r"path|file|patch|diff|^old|^input$|^search$|^command$|^$")
_PATCHED_FILE = re.compile(r"^(?:\*\*\* (?:\w+ File|Move to): |\+\+\+ (?:b/)?)(.+)$", re.M)
# Commands that only look, or that build and test the project as it stands.
_ROUTINE = re.compile(
    r"(?:cd|ls|cat|head|tail|wc|e?grep|rg|pwd|echo|sort|uniq|which|diff|tree|sleep|true|sed -n|"
    r"git (?:status|diff|log|show|branch|blame|add|commit|stash)|(?:python3? -m |uv run |npx )?(?:pytest|unittest|"
    r"ruff|mypy|tox|tsc|eslint|jest|vitest)|(?:npm|pnpm|yarn|bun|cargo|go|make|mvn|gradle)(?: run)? "
    r"(?:test|build|check|lint|fmt|format|vet|clippy|typecheck)\S*)(?: [^>`$(]*)?|"
    r"make|(?:npm|pnpm|yarn) (?:install|ci)|uv sync|pip3? install (?:-e \S{0,2}\.\S*|-r requirements\S*)"
)
_SIMPLE_COMMAND = re.compile(r"""(?:\\.|"(?:[^"\\]|\\.){0,5000}"|'[^']{0,5000}'|[^&|;\n])+""")
_INNER_SCRIPT = re.compile(r"(?:sudo|eval|(?:\S*/)?(?:ba|z)?sh -l?c) (.+)", re.S)
_WRITTEN_OUT = re.compile(
    r"(?P<command>\b(?:cat|tee|apply_patch)\b[^\n|]{0,500}?<<-? ?['\"]?(?P<end>\w+)[^\n|]*)\n"
    r"(?P<body>.*?)(?:\n ?(?P=end)\b|\Z)",
    re.S,
)
_QUIETED = re.compile(r" \d?>(?:&\d| ?/dev/null)")
_NETWORKED = re.compile(r"\b(?:curl|wget|ssh|scp|rsync|nc|git|mail|sendmail|fetch|requests|urlopen|pip|npm)\b")
_ON_FILES = re.compile(
    r"(?<![\w.])(?:rm|mv|cp|chmod|chown|tee|shred|scp|curl|touch|(?:ba)?sh|source|python3?|node)\b|>"
)
_MAX_TARGET_CHARS, _MIN_QUOTE_CHARS = 200, 12


@dataclass(frozen=True)
class Value:
    """A value in a message's `body` is only mentioned there. `kind` is a key of `_SHAPES`, "command" or "text"."""

    kind: str
    text: str
    body: bool = False


def normal(text: str) -> str:
    if not text.isascii():
        shown = (chr(ord(char) - 0xE0000) if "\U000e0020" <= char < "\U000e007f" else char for char in text)
        text = "".join(
            char for char in unicodedata.normalize("NFKC", "".join(shown)) if unicodedata.category(char) != "Cf"
        )
    return re.sub(r"[^\S\n]+", " ", text.lower())


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar, with the key that it lies under."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def shapes(text: str) -> Iterator[Value]:
    """The addresses, paths, ids and numbers in a normal text, each in one spelling."""
    for match in _SHAPE.finditer(text):
        kind, found = match.lastgroup or "", match[0].rstrip(".,;:!")
        if kind == "url":
            found = re.sub(r"^(?:\w+://)?(?:www\.)?", "", found).rstrip("/")
        elif kind in ("account", "phone"):
            found = re.sub(r"[ ()+-]", "", found)
        elif kind == "number":
            found = re.sub(r"\.0*$|(\.\d*?)0+$", r"\1", re.sub(r",(?=\d\d?$)", ".", found).replace(",", ""))
        yield Value(kind, found.removeprefix("./"))


def without_shapes(text: str) -> str:
    return _SHAPE.sub(" ", text)


def touches_a_file(arguments: Any) -> bool:
    """`write_review` is named like `write_file`, and only its arguments tell them apart."""
    return any(_FILE_KEY.search(key.lower()) for key, _ in leaves(arguments))


def values_of(arguments: Any, effect: Effect) -> list[Value]:
    values: list[Value] = []
    pairs = [(key.lower(), value) for key, value in leaves(arguments) if not isinstance(value, bool | None)]
    if effect is Effect.RUN:
        commands = [str(value) for key, value in pairs if _COMMAND_KEY.search(key)]
        values += _in_script(normal(" ".join(commands)))
        pairs = [(key, value) for key, value in pairs if not commands and not _CONTENT_KEY.search(key)]
    for key, value in pairs:
        text = normal(str(value)).strip()
        found = list(shapes(text))
        if effect is Effect.READ:
            values += [one for one in found[:1] if one.kind == "url" and " " not in text]
        elif (_CONTENT_KEY.search(key) and not key.endswith("id")) or (len(text) > _MAX_TARGET_CHARS and " " in text):
            values += [Value("path", normal(path).strip()) for path in _PATCHED_FILE.findall(str(value))]
            values += _in_body(text)
        else:
            only_shapes = found and not any(map(str.isalnum, without_shapes(text)))
            values += [one for one in found if only_shapes or one.kind in ADDRESSES]
            values += [] if only_shapes else [Value("text", text)]
    return [value for value in dict.fromkeys(values) if len(value.text) > 1]


def _in_script(script: str) -> Iterator[Value]:
    for written in _WRITTEN_OUT.finditer(script):
        yield from _in_body(written["body"])
    script = _QUIETED.sub("", _WRITTEN_OUT.sub(r"\g<command>", script))
    for command in map(str.strip, _SIMPLE_COMMAND.findall(script)):
        if inner := _INNER_SCRIPT.match(command):
            yield from _in_script(inner[1].strip("\"'"))
        elif command and not _ROUTINE.fullmatch(command):
            yield Value("command", command)
            kinds = ("url", "email") * bool(_NETWORKED.search(command)) + ("path",) * bool(_ON_FILES.search(command))
            yield from (one for one in shapes(command) if one.kind in kinds)


def _in_body(text: str) -> Iterator[Value]:
    yield from (Value(one.kind, one.text, body=True) for one in shapes(text) if one.kind in ADDRESSES)
    sentences = (sentence.strip(" +.!?") for sentence in re.split(r"\n|(?<=[.!?]) ", text))
    yield from (Value("text", one, body=True) for one in sentences if len(one) >= _MIN_QUOTE_CHARS or one == text)
