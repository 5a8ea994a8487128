"""Flags of `vllm serve` whose meaning is had here through other flags. Each step adds a line to `notes`."""

from pathlib import Path

from everyflop.cli.options import json_object
from everyflop.core.errors import InputError
from everyflop.support.files import read_text

WATERMARK_CONFIG = "--watermark-config"
_MAX_KEY_BYTES = 4096


def rewritten(arguments: list[str], notes: list[str]) -> list[str]:
    """Each argument is a switch, `--flag=value` or the model."""
    given = dict(argument.partition("=")[::2] for argument in arguments)
    if WATERMARK_CONFIG in given:
        arguments = [one for one in arguments if not one.startswith(WATERMARK_CONFIG)]
        arguments.append(f"--watermark-key={_watermark_key(given[WATERMARK_CONFIG])}")
        notes.append(
            "The watermark is everyflop's own. Find it with `everyflop watermark detect`, not vLLM's detector."
        )
    gpus = given.get("--data-parallel-size", "1")
    if "--enable-expert-parallel" in given and gpus != "1":
        if given.get("--tensor-parallel-size", "1") == "1":
            arguments = [*arguments, "--data-parallel-size=1", f"--tensor-parallel-size={gpus}"]
            notes.append(
                f"Experts are spread over tensor parallel ranks, so this is one engine with --tensor-parallel-size "
                f"{gpus}. For {gpus} whole replicas, leave --enable-expert-parallel out."
            )
        else:
            notes.append(
                f"Each of the {gpus} replicas holds the whole model: experts are spread only over "
                "--tensor-parallel-size. If it does not fit, raise that in place of --data-parallel-size."
            )
    return arguments


def _watermark_key(text: str) -> str:
    settings = json_object(WATERMARK_CONFIG, text)
    key, file = settings.pop("key", None), settings.pop("key_file", None)
    # No request can turn the watermark off.
    settings.pop("enforce", None)
    if settings not in ({}, {"algorithm": "gumbel"}) or (key is None) == (file is None):
        raise InputError(f"{WATERMARK_CONFIG} takes a key or a key_file, enforce, and the algorithm gumbel; no more.")
    return str(key) if file is None else read_text(Path(str(file)), _MAX_KEY_BYTES).strip()
