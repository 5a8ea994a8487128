"""vLLM's arguments and prompts, as the engine's and the front end's."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from numbers import Integral
from os import PathLike, fspath
from typing import Any, NotRequired, TypedDict

from everyflop.api.vllm_arguments import IGNORED_ARGUMENTS, NEUTRAL_VALUES
from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.core.errors import RequestError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.embedded_prompts import EmbeddedPrompt, as_rows
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.images.parts import given_images
from everyflop.frontend.job import Job
from everyflop.frontend.prompts import PromptOptions


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


Prompt = str | list[int] | Mapping[str, Any]

_SPECULATION_SHORTHAND = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# One backend makes every mask, and its JSON never has free whitespace.
_SETTLED_BY_BACKEND = {"backend", "disable_fallback", "disable_any_whitespace"}
# An image is known by its content, so its id is not needed.
_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "prompt_embeds",
    "cache_salt",
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
}
_TOKENIZATION_OPTIONS = {"truncate_prompt_tokens", "truncation_side", "truncation", "max_length", "add_special_tokens"}

log = logging.getLogger(__name__)


class EngineArgs:
    """Keyword arguments are the fields of `EngineConfig` and `FrontendConfig`. None stands for the default."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        engine, frontend = ({field.name for field in fields(kind)} for kind in (EngineConfig, FrontendConfig))
        # Only a server's requests carry leases.
        engine.remove("kv_transfer_config")
        given = _own_spellings({name: _plain(value) for name, value in settings.items() if value is not None})
        for name in sorted(given.keys() - engine - frontend):
            if name in IGNORED_ARGUMENTS:
                log.warning(f"{name} has no meaning in everyflop and is ignored.")
            elif name not in NEUTRAL_VALUES:
                raise TypeError(f"{name} is not supported. These are: {', '.join(sorted(engine | frontend))}.")
            elif given[name] not in NEUTRAL_VALUES[name]:
                raise TypeError(f"{name} is supported only as {NEUTRAL_VALUES[name][0]!r}, not {given[name]!r:.80}.")
        self.model = fspath(model)
        self.engine = EngineConfig(model=self.model, **{name: given[name] for name in engine & given.keys()})
        self.frontend = FrontendConfig(**{name: given[name] for name in frontend & given.keys() if given[name] != ""})


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return fspath(value) if isinstance(value, PathLike) else value


def _own_spellings(given: dict[str, Any]) -> dict[str, Any]:
    if "dtype" in given:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    if given.get("max_model_len") == -1:
        del given["max_model_len"]
    if shorthand := {ours: given.pop(name) for name, ours in _SPECULATION_SHORTHAND.items() if name in given}:
        given["speculative_config"] = given.get("speculative_config", {}) | shorthand
    # The template shows which format of content it reads.
    templating = {name: _plain(value) for name, value in given.pop("chat_template_config", {}).items() if value}
    given = templating | given
    given.pop("chat_template_content_format", None)
    for name, value in given.pop("structured_outputs_config", {}).items():
        if name in ("reasoning_parser", "disable_additional_properties"):
            given.setdefault(name, value)
        elif value and name not in _SETTLED_BY_BACKEND:
            raise TypeError(f"structured_outputs_config.{name} is not supported.")
    return given


def tokenization(given: Mapping[str, Any] | None, priority: int, special_tokens: bool) -> tuple[PromptOptions, bool]:
    """From `tokenization_kwargs`: the options, and whether to add special tokens, by default `special_tokens`."""
    given = given or {}
    if unknown := given.keys() - _TOKENIZATION_OPTIONS:
        raise RequestError(f"tokenization_kwargs cannot have {', '.join(sorted(unknown))}.", "tokenization_kwargs")
    kept = given.get("truncate_prompt_tokens")
    if kept is None and given.get("truncation") not in (None, False, "do_not_truncate"):
        kept = given.get("max_length") or -1
    priority = int(priority) if isinstance(priority, Integral) else priority
    options = PromptOptions(priority=priority, truncate_tokens=kept, truncation_side=given.get("truncation_side"))
    return options, bool(given.get("add_special_tokens", special_tokens))


def is_one_prompt(prompts: Any) -> bool:
    is_token_ids = isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], Integral)
    return is_token_ids or isinstance(prompts, str | Mapping)


def prompt_job(
    frontend: Frontend,
    prompt: Prompt,
    params: SamplingParams,
    priority: int = 0,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
) -> Job:
    given: Any = prompt
    if isinstance(prompt, str | list):
        given = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if not isinstance(given, Mapping) or not given.keys() & {"prompt", "prompt_token_ids", "prompt_embeds"}:
        raise RequestError('A prompt must be text, {"prompt": text} or {"prompt_token_ids": [...]}.', "prompt")
    for name in sorted(given.keys() - _PROMPT_KEYS):
        if given[name] is not None and not (isinstance(given[name], Mapping) and not given[name]):
            raise RequestError(f"A prompt cannot have {name}.", "prompt")
    text, token_ids, embeddings = (given.get(name) for name in ("prompt", "prompt_token_ids", "prompt_embeds"))
    if embeddings is not None and (token_ids is not None or given.get("multi_modal_data")):
        raise RequestError("prompt_embeds is the whole prompt: it takes no token ids or images beside it.", "prompt")
    if token_ids is None and embeddings is None and not isinstance(text, str):
        raise RequestError(f"A prompt must be a string, not {type(text).__name__}.", "prompt")
    options, special_tokens = tokenization(tokenization_kwargs, priority, special_tokens=True)
    processing = given.get("mm_processor_kwargs") or mm_processor_kwargs
    options = replace(options, cache_salt=given.get("cache_salt"), mm_processor_kwargs=processing)
    source: Any = text if token_ids is None else _plain_integers(token_ids)
    if embeddings is not None:
        source = EmbeddedPrompt.whole(as_rows(embeddings, frontend.info))
    if images := given_images(given.get("multi_modal_data") or {}):
        source = frontend.need_images(images).written(source, images)
    job = frontend.prompt_job([source], params, options, special_tokens)
    job.texts = [text]
    return job


def _plain_integers(token_ids: Any) -> list[int]:
    values = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not isinstance(values, Sequence):
        raise RequestError("prompt_token_ids must be a list of token ids.", "prompt")
    return [value if type(value) is int or not isinstance(value, Integral) else int(value) for value in values]
