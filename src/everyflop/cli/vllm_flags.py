"""Reads a `vllm serve` command line: its spellings, its lists, its dotted JSON, and the flags that we do not have."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from everyflop.cli.options import json_object
from everyflop.cli.vllm_flag_table import ALIASES, FOREIGN_FLAGS, IGNORED_KEYS, VALUE_ALIASES
from everyflop.cli.vllm_rewrites import WATERMARK_CONFIG, rewritten
from everyflop.core.errors import InputError
from everyflop.support.files import read_text

_MAX_CONFIG_BYTES = 1 << 20
_MAX_KEY_DEPTH = 32
_PAGE_SIZES = (16, 32, 64, 128)
_SIZES = ("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes")
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?)([kmgtKMGT])")
# Not a negative number, and not a text that happens to begin with a dash.
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?|--", re.DOTALL)


class Given(NamedTuple):
    """One flag, in our spelling. `keys` is the path of a dotted one. A positional word has no `flag`."""

    flag: str
    values: list[str]
    keys: tuple[str, ...] = ()


def translate(arguments: list[str], own_flags: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the arguments in our spelling, and a line about each flag that was dropped or changed.

    `own_flags` says how many values each of ours takes: "0", "1", "?" or "+".
    """
    own_flags = {**own_flags, WATERMARK_CONFIG: "1"}
    counts = {flag: entry.values for flag, entry in FOREIGN_FLAGS.items()} | {"--model": "1", **own_flags}
    counts |= {f"--no-{flag[2:]}": "0" for flag, count in counts.items() if count == "0" and flag[:5] != "--no-"}
    given = list(_read(arguments, counts))
    if files := [path for one in given if one.flag == "--config" for path in one.values]:
        given = _under(given, list(_read(read_config(Path(files[-1])), counts)))
    kept: list[str] = []
    notes: list[str] = []
    refusals = []
    for flag, values, _ in _with_dots_joined(given, own_flags):
        entry = None if flag in own_flags else FOREIGN_FLAGS.get(flag.replace("--no-", "--", 1))
        if flag in ("", "--model"):
            kept += values
        elif entry is None or flag not in counts:
            kept += [f"{flag}={one}" for value in values for one in _our_values(flag, value, notes)]
            kept += [] if values or counts.get(flag) == "?" else [flag]
        elif not entry.refused:
            notes.append(f"Ignoring {flag}: {entry.reason}.")
        elif flag.startswith("--no-") or (values and values[0].replace(" ", "") in ("", "None", *entry.harmless)):
            notes.append(f"Ignoring {' '.join([flag, *values])}: that is how everyflop runs.")
        else:
            shown = f"{flag} {values[0]:.40}" if any(entry.harmless) and values else flag
            refusals.append(f"{shown} is not supported: {entry.reason}.")
    if refusals:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return rewritten(kept, notes), list(dict.fromkeys(notes))


def read_config(path: Path) -> list[str]:
    """The arguments in a YAML file of flags."""
    try:
        entries = yaml.safe_load(read_text(path, _MAX_CONFIG_BYTES)) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(entries, dict):
        raise InputError(f"{path} must map flags to values, as in `max-model-len: 8192`.")
    arguments: list[str] = []
    for name, value in entries.items():
        if isinstance(value, bool) and "." not in str(name):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            values = value if isinstance(value, list) and "." not in str(name) else [value]
            texts = [json.dumps(one, default=str) if isinstance(one, dict | list | bool) else one for one in values]
            arguments += [f"--{name}={text}" for text in texts]
    return arguments


def _read(arguments: list[str], counts: Mapping[str, str]) -> Iterator[Given]:
    remaining = arguments[::-1]
    while remaining:
        word = remaining.pop()
        if word == "--":
            yield Given("", remaining[::-1])
            return
        if not _FLAG.fullmatch(word):
            yield Given("", [word])
            continue
        typed, equals, attached = re.sub(r"^-O(?=[^.=])", "-O=", word).partition("=")
        flag, *keys = _spelling(typed, counts)
        count, values = "1" if keys else counts.get(flag, "0"), [attached] if equals else []
        while remaining and (count == "+" or (count != "0" and not values)):
            # A value that is due may begin with one dash, as a key or a name can.
            if _FLAG.fullmatch(remaining[-1]) and (values or count == "?" or _is_known_flag(remaining[-1])):
                break
            values.append(remaining.pop())
        if count in "1+" and not values:
            raise InputError(f"{typed} needs a value.")
        if flag == "--help":
            # vLLM's takes a word to search for.
            values = []
        if count == "0" and values and flag in counts:
            raise InputError(f"{typed} is a switch, and takes no value. Give it alone, or as --no-{flag[2:]}.")
        yield Given(flag, values, tuple(keys))


def _is_known_flag(word: str) -> bool:
    return word.startswith("--") or re.split("[.=]", word)[0] in ALIASES


def _spelling(typed: str, counts: Mapping[str, str]) -> list[str]:
    """The flag, and then the keys after its dots."""
    head, *keys = typed.split(".")
    head = head.replace("_", "-")
    opposite = re.sub(r"^--(en|dis)able-", lambda word: f"--no-{'dis' if word[1] == 'en' else 'en'}able-", head)
    if head == "-O" and keys:
        head = "--compilation-config"
    elif head not in counts and head not in ALIASES:
        # vLLM takes the opposite verb for a switch, and any beginning that only one flag has.
        longer = [flag for flag in counts if flag.startswith(head)]
        head = opposite if opposite in counts else longer[0] if len(longer) == 1 else head
    return [*ALIASES.get(head, head).split("."), *keys]


def _under(command_line: list[Given], stored: list[Given]) -> list[Given]:
    """The stored flags, less those that the command line gives whole, and then the command line."""
    whole = {(one.flag or "--model").replace("--no-", "--", 1) for one in command_line if not one.keys}
    return [one for one in stored if one.flag.replace("--no-", "--", 1) not in whole] + command_line


def _with_dots_joined(given: list[Given], own_flags: Mapping[str, str]) -> list[Given]:
    """`--flag.a.b 1` sets one key of the flag's JSON object, and `--flag.a+ x,y` adds to a list."""
    dotted = dict.fromkeys(one.flag for one in given if one.keys)
    joined = [one for one in given if one.flag not in dotted]
    for flag in dotted:
        if flag not in own_flags:
            joined.append(Given(flag, ["{...}"]))
            continue
        whole = [text for one in given if one.flag == flag and not one.keys for text in one.values]
        value = json_object(flag, whole[-1]) if whole else {}
        for one in given:
            if one.flag == flag and one.keys:
                _set_key(value, one)
        joined.append(Given(flag, [json.dumps(value)]))
    return joined


def _set_key(target: dict[str, Any], one: Given) -> None:
    (*parents, key), (text,) = one.keys, one.values
    if len(parents) >= _MAX_KEY_DEPTH:
        raise InputError(f"{one.flag} takes at most {_MAX_KEY_DEPTH} dotted keys.")
    for parent in parents:
        if not isinstance(target := target.setdefault(parent, {}), dict):
            raise InputError(f"{one.flag} gives {parent} both a value and keys of its own.")
    if key.endswith("+"):
        before = target.get(key[:-1])
        target[key[:-1]] = [*(before if isinstance(before, list) else ()), *text.split(",")]
        return
    try:
        target[key] = json.loads({"True": "true", "False": "false"}.get(text, _in_digits(text)))
    except (ValueError, RecursionError):
        target[key] = text


def _in_digits(text: str) -> str:
    """32k is 32,000, and 32K is 32,768."""
    if not (size := _SIZE.fullmatch(text)):
        return text
    return str(round(float(size[1]) * (1024 if size[2].isupper() else 1000) ** (1 + "kmgt".index(size[2].lower()))))


def _our_values(flag: str, value: str, notes: list[str]) -> list[str]:
    if (aliased := VALUE_ALIASES.get(flag, {}).get(value, value)) is None:
        return []
    if flag in _SIZES:
        return [_in_digits(value)]
    if flag == "--block-size" and re.fullmatch(r"[1-9]\d{0,8}", value) and int(value) not in _PAGE_SIZES:
        size = min(_PAGE_SIZES, key=lambda size: abs(size - int(value)))
        notes.append(f"Using --block-size {size}, the nearest to {value} that the kernels take. No answer changes.")
        return [str(size)]
    if flag == "--limit-mm-per-prompt" and re.fullmatch(r"\w+=\d{1,9}(, *\w+=\d{1,9})*", value):
        # vLLM's older spelling.
        return [json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)})]
    if flag in IGNORED_KEYS:
        settings = json_object(flag, value)
        ignored = [key for key in settings if key in IGNORED_KEYS[flag]]
        notes += [f"Ignoring {flag}.{key}: it only tunes vLLM's internals." for key in ignored]
        return [json.dumps({key: one for key, one in settings.items() if key not in ignored})]
    if flag in ("--allowed-origins", "--allowed-media-domains") and value.startswith("["):
        try:
            return [str(one) for one in json.loads(value)]
        except (ValueError, RecursionError) as error:
            raise InputError(f"{flag} is not a valid JSON list: {error}.") from error
    return [aliased]
