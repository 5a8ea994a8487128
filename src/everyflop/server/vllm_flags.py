"""Reads a `vllm serve` command line: its spellings, its lists, and the flags that everyflop does not have."""

import json
import re
from collections.abc import Collection
from pathlib import Path

import yaml

from everyflop.core.errors import InputError
from everyflop.support.files import read_text

_MAX_CONFIG_BYTES = 1 << 20
_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
}
_LISTS = ("--served-model-name", "--api-key", "--allowed-origins", "--lora-modules")
_SIZES = ("--max-model-len", "--max-num-batched-tokens")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_UNITS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}

_ALWAYS = "this is always on"
_NOTHING = "it has no meaning here"
# Switches and options that cannot change an answer, each with the reason.
_IGNORED_SWITCHES = {
    "--trust-remote-code": "code from a model repository is never run",
    "--language-model-only": "only text is served",
    "--enable-auto-tool-choice": _ALWAYS,
    "--enable-reasoning": _ALWAYS,
    "--enable-chunked-prefill": _ALWAYS,
    "--enable-prompt-tokens-details": _ALWAYS,
    "--no-enable-chunked-prefill": "prefill is always chunked; raise --max-num-batched-tokens for larger chunks",
    "--disable-log-requests": "requests are not logged by default",
    "--disable-uvicorn-access-log": "there is no access log",
    "--disable-custom-all-reduce": "collectives always go through NCCL",
    "--disable-fastapi-docs": _NOTHING,
    "--disable-frontend-multiprocessing": _NOTHING,
}
_IGNORED_OPTIONS = {
    "--swap-space": "preempted requests are recomputed",
    "--attention-backend": "the kernels are chosen from the device",
    "--compilation-config": "the kernels are chosen from the device",
    "--guided-decoding-backend": "structured output uses llguidance",
    "--structured-outputs-config": "structured output uses llguidance",
    "--limit-mm-per-prompt": "only text is served",
    "--download-dir": "set HF_HOME instead",
    "--max-cpu-loras": "every loaded adapter stays in host memory",
    "--max-logprobs": "the limit is 20",
    "--tokenizer-mode": "tokenizer.json is always used",
    "--api-server-count": _NOTHING,
    "--chat-template-content-format": _NOTHING,
    "--distributed-executor-backend": "local ranks start by themselves, and machines join through torchrun",
    "--max-seq-len-to-capture": _NOTHING,
    "--max-cudagraph-capture-size": _NOTHING,
    "--uvicorn-log-level": _NOTHING,
}
# Features that everyflop lacks, with the values that leave them off. A flag of our own takes precedence.
_ONLY_WHEN_OFF = {
    "--nnodes": ("1",),
    "--node-rank": ("0",),
    "--cpu-offload-gb": ("0",),
    "--hf-overrides": (),
    "--rope-scaling": (),
    "--ssl-keyfile": (),
    "--ssl-certfile": (),
}


def translate(arguments: list[str], own_flags: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the arguments in our spelling, and a line about each flag that was dropped."""
    kept: list[str] = []
    notes = []
    remaining = arguments[::-1]
    while remaining:
        word = remaining.pop()
        if not word.startswith("-"):
            kept.append(word)
            continue
        flag, equals, attached = word.partition("=")
        flag = _spelling(flag)
        values = [attached] if equals else []
        ours = flag in own_flags
        takes_value = flag in (*_LISTS, *_SIZES, "--model") or (not ours and flag in _IGNORED_OPTIONS | _ONLY_WHEN_OFF)
        while takes_value and remaining and not remaining[-1].startswith("--") and (flag in _LISTS or not values):
            if values and remaining[-1] in _ALIASES:
                break
            values.append(remaining.pop())
        if flag == "--model" and values:
            kept.append(values[0])
        elif ours and values:
            kept += [f"{flag}={value}" for given in values for value in _our_values(flag, given)]
        elif not ours and (reason := (_IGNORED_SWITCHES | _IGNORED_OPTIONS).get(flag)):
            notes.append(f"Ignoring {flag}: {reason}.")
        elif not ours and flag in _ONLY_WHEN_OFF:
            if not values or values[0] not in _ONLY_WHEN_OFF[flag]:
                raise InputError(
                    f"{' '.join([flag, *values])} is not supported. docs/from-vllm.md lists the differences."
                )
            notes.append(f"Ignoring {flag} {values[0]}: that is how everyflop runs.")
        elif not ours and flag.replace("--no-", "--", 1) in _IGNORED_SWITCHES | _ONLY_WHEN_OFF:
            notes.append(f"Ignoring {flag}: {_NOTHING}.")
        elif ours or flag.startswith("--"):
            kept.append(flag + equals + attached)
        else:
            kept.append(word)
    return kept, notes


def read_config(path: Path, command_line: list[str]) -> tuple[list[str], str | None]:
    """The arguments and the model in a YAML file of flags, less the flags that the command line also gives."""
    try:
        entries = yaml.safe_load(read_text(path, _MAX_CONFIG_BYTES)) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(entries, dict):
        raise InputError(f"{path} must map flags to values, as in `max-model-len: 8192`.")
    model = entries.pop("model", None)
    given = {_spelling(word.partition("=")[0]) for word in command_line}
    arguments: list[str] = []
    for name, value in entries.items():
        flag = _spelling(f"--{name}")
        if flag in given or value is None:
            continue
        if isinstance(value, bool):
            arguments.append(flag if value else f"--no-{flag[2:]}")
        else:
            values = value if isinstance(value, list) else [value]
            arguments += [f"{flag}={json.dumps(one, default=str) if isinstance(one, dict) else one}" for one in values]
    return arguments, model and str(model)


def _spelling(flag: str) -> str:
    return _ALIASES.get(flag, flag).replace("_", "-")


def _our_values(flag: str, value: str) -> list[str]:
    if flag == "--max-model-len" and value in ("-1", "auto"):
        return []
    if flag in _SIZES and (size := _SIZE.fullmatch(value)):
        return [str(int(float(size[1]) * _UNITS[size[2]]))]
    if flag == "--allowed-origins" and value.startswith("["):
        try:
            return [str(origin) for origin in json.loads(value)]
        except ValueError as error:
            raise InputError(f"--allowed-origins is not a valid JSON list: {error}.") from error
    return [value]
