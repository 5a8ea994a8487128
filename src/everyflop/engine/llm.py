"""The Python API, shaped like vLLM's."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.core.errors import ModelError, RequestError
from everyflop.core.outputs import CompletionOutput, RequestOutput
from everyflop.core.request import Request
from everyflop.core.sampling import SamplingParams
from everyflop.engine.engine import Engine
from everyflop.engine.generation import Generation, Job
from everyflop.models.hub import resolve_model
from everyflop.support.progress import progress_bar
from everyflop.text.grammar import compile_grammar
from everyflop.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

# vLLM arguments that change no output and have no meaning here.
IGNORED_ARGUMENTS = {
    *("trust_remote_code", "disable_log_stats", "swap_space", "enable_chunked_prefill", "tokenizer_mode"),
    *("compilation_config", "disable_custom_all_reduce", "max_logprobs", "max_seq_len_to_capture"),
}

log = logging.getLogger(__name__)


class LLM:
    """Keyword arguments are the fields of `EngineConfig`."""

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        tokenizer: str | PathLike[str] | None = None,
        *,
        skip_tokenizer_init: bool = False,
        **settings: Any,
    ) -> None:
        for name in sorted(IGNORED_ARGUMENTS & settings.keys()):
            log.warning(f"{name} has no meaning in everyflop and is ignored.")
            del settings[name]
        known = {field.name for field in fields(EngineConfig)}
        for name in ("tensor_parallel_size", "pipeline_parallel_size"):
            if name not in known and settings.get(name) == 1:
                del settings[name]
        if unknown := sorted(settings.keys() - known):
            raise TypeError(f"LLM does not support {', '.join(unknown)}. It takes: {', '.join(sorted(known))}.")
        if "dtype" in settings:
            settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
        self.engine = Engine(EngineConfig(model=fspath(model), **settings))
        self._ids = itertools.count()
        folder = Path(self.engine.info.model_folder if tokenizer is None else tokenizer)
        self._tokenizer_folder = folder if folder.is_dir() else resolve_model(str(folder), weights=False)
        wanted = tokenizer is not None or (not skip_tokenizer_init and (folder / "tokenizer.json").exists())
        self._tokenizer = Tokenizer.from_folder(self._tokenizer_folder) if wanted else None

    def get_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(f"Text needs a tokenizer.json, and none was loaded from {self.engine.info.model_folder}.")
        return self._tokenizer

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """A prompt is text, `{"prompt": text}` or `{"prompt_token_ids": [...]}`. Results come in the same order."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        shared = sampling_params is None or isinstance(sampling_params, SamplingParams)
        settings: Any = [sampling_params or SamplingParams()] * len(listed) if shared else sampling_params
        if len(settings) != len(listed):
            raise RequestError(
                f"There are {len(listed)} prompts and {len(settings)} SamplingParams.", "sampling_params"
            )
        jobs = [self.prepare(prompt, params) for prompt, params in zip(listed, settings, strict=True)]
        with self.generation() as generation, progress_bar("Generating", len(jobs), use_tqdm) as advance:
            for job in jobs:
                generation.add(job)
            while generation:
                for job in generation.step():
                    if job.error:
                        raise RequestError(job.error)
                    advance(1)
        return [job.result for job in jobs]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them."""
        conversations: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        tokenizer = (
            Tokenizer.from_folder(self._tokenizer_folder, chat_template) if chat_template else self.get_tokenizer()
        )
        options = tools, add_generation_prompt, continue_final_message
        prompts = [chat_prompt(tokenizer, each, *options, **(chat_template_kwargs or {})) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def reset_prefix_cache(self) -> None:
        self.engine.reset_prefix_cache()

    def generation(self) -> Generation:
        return Generation(self.engine, self._tokenizer)

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Job:
        """Check and tokenise a prompt, without starting it."""
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given.keys() & {"prompt", "prompt_token_ids"}:
            raise RequestError('A prompt must be text, {"prompt": text} or {"prompt_token_ids": [...]}.', "prompt")
        if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise RequestError(f"A prompt cannot have {', '.join(sorted(unknown))}.", "prompt")
        if given.get("prompt_token_ids") is None:
            token_ids = self.get_tokenizer().encode(given["prompt"])
        else:
            token_ids = _plain_integers(given["prompt_token_ids"])
        if params.stop or params.structured_outputs:
            self.get_tokenizer()
        grammar = compile_grammar(params.structured_outputs) if params.structured_outputs else None
        first = Request(next(self._ids), token_ids, params, 0, given.get("cache_salt"), grammar)
        self.engine.info.check(first)
        requests = [first]
        if params.n > 1:
            # One scoring of the prompt is enough, and the other samples can then share its pages.
            others = replace(params, prompt_logprobs=None)
            requests += [replace(first, id=next(self._ids), params=others, sample_index=i) for i in range(1, params.n)]
        outputs = [CompletionOutput(index, "", []) for index in range(params.n)]
        return Job(requests, RequestOutput(str(first.id), given.get("prompt"), token_ids, outputs), params.n)


def chat_prompt(tokenizer: Tokenizer, messages: Any, *options: Any, **template_kwargs: Any) -> Prompt:
    text = tokenizer.render_chat(messages, *options, **template_kwargs)
    # The template has already written any special tokens.
    return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}


def _plain_integers(token_ids: Any) -> list[int]:
    values = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not isinstance(values, Sequence):
        raise RequestError("prompt_token_ids must be a list of token ids.", "prompt")
    return [value if type(value) is int or not isinstance(value, Integral) else int(value) for value in values]
