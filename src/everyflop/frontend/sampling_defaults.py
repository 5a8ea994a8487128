"""The sampling settings that a model's publisher recommends, in generation_config.json."""

from pathlib import Path
from typing import Any

from everyflop.core.errors import InputError, RequestError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.config import FrontendConfig
from everyflop.models.gguf.config import gguf_sampling_defaults
from everyflop.models.gguf.file import is_gguf, open_gguf
from everyflop.support.files import read_json

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FIELDS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", *_PENALTIES, "skip_special_tokens")}
_FIELDS["max_new_tokens"] = "max_tokens"


def read_sampling_defaults(config: FrontendConfig, model_folder: Path) -> dict[str, Any]:
    """By the names of `SamplingParams`."""
    named = config.generation_config not in ("auto", "vllm")
    path = (Path(config.generation_config) if named else model_folder) / "generation_config.json"
    stored = read_json(path) if named or (config.generation_config == "auto" and path.is_file()) else {}
    if config.generation_config == "auto" and is_gguf(model_folder):
        path, stored = model_folder, gguf_sampling_defaults(open_gguf(model_folder))
    if not isinstance(stored, dict):
        raise InputError(f"{path} must hold a JSON object.")
    if unknown := config.override_generation_config.keys() - _FIELDS.keys():
        raise InputError(f"--override-generation-config can set {', '.join(_FIELDS)}; not {min(unknown)}.")
    stored |= config.override_generation_config
    defaults = {ours: stored[name] for name, ours in _FIELDS.items() if stored.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise InputError(f"{error} Correct it in {path} or with --override-generation-config.") from error
    return defaults
