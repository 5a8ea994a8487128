"""The Python API, shaped like vLLM's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any
from uuid import uuid4

from everyflop.api.arguments import EngineArgs, Prompt, is_one_prompt, prompt_job, tokenization
from everyflop.api.model_facts import Counter, EngineFacts, ModelConfig, Vector, counters
from everyflop.api.offline import OfflineRun
from everyflop.api.pooling import PoolingMethods
from everyflop.api.results import ResultBuilder
from everyflop.api.rollouts import Rollouts
from everyflop.api.script_tokenizer import ScriptTokenizer
from everyflop.core.config import DEFAULT_MODEL
from everyflop.core.errors import RequestError
from everyflop.core.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, RequestOutput
from everyflop.core.request import LoRARequest
from everyflop.core.sampling import BeamSearchParams, SamplingParams
from everyflop.engine.engine import Engine
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.choice import Update
from everyflop.frontend.frontend import Frontend, naming_prompt
from everyflop.frontend.generation import merge_updates
from everyflop.frontend.job import Job
from everyflop.frontend.prompts import PromptOptions
from everyflop.frontend.tools import Tools
from everyflop.models.loading.hub import resolve_adapter
from everyflop.support.progress import progress_bar

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None

log = logging.getLogger(__name__)


class LLM(PoolingMethods, Rollouts):
    """Keyword arguments are the fields of `EngineConfig` and `FrontendConfig`."""

    _queue: dict[str, tuple[Job, LoRARequest | None]]

    def __init__(
        self, model: str | PathLike[str] = DEFAULT_MODEL, tokenizer: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        self._start(EngineArgs(model, tokenizer=tokenizer, **settings))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    @property
    def llm_engine(self) -> EngineFacts:
        stats = self.engine.stats
        return EngineFacts(self.model_config, lambda: stats().running + stats().waiting + len(self._queue))

    def get_tokenizer(self) -> ScriptTokenizer:
        return self._script_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends. A call that brings no parameters gets these."""
        return SamplingParams(**self.frontend.sampling_defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Any = None,
    ) -> list[RequestOutput]:
        """A prompt is text, `{"prompt": text}` or `{"prompt_token_ids": [...]}`. Results come in the same order."""
        jobs = self._prompt_jobs(prompts, sampling_params, priority, tokenization_kwargs, mm_processor_kwargs)
        return self._run(jobs, lora_request, bool(use_tqdm))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. The options are those of `chat_jobs`."""
        return self._run(self.chat_jobs(messages, sampling_params, **options), lora_request, bool(use_tqdm))

    def enqueue(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Any = None,
    ) -> list[str]:
        """Keep prompts for `wait_for_completion`, and return the ids that their results will have."""
        jobs = self._prompt_jobs(prompts, sampling_params, priority, tokenization_kwargs, mm_processor_kwargs)
        return self._enqueue(jobs, lora_request)

    def enqueue_chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        **options: Any,
    ) -> list[str]:
        return self._enqueue(self.chat_jobs(messages, sampling_params, **options), lora_request)

    def wait_for_completion(
        self, output_type: Any = None, *, use_tqdm: bool | Callable[..., Any] = True
    ) -> list[RequestOutput]:
        """Answer all that was enqueued, as one batch and in that order."""
        queue, self._queue = self._queue, {}
        results = self._run([job for job, _ in queue.values()], [lora for _, lora in queue.values()], bool(use_tqdm))
        return [replace(result, request_id=name) for name, result in zip(queue, results, strict=True)]

    def chat_jobs(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        mm_processor_kwargs: Any = None,
    ) -> list[Job]:
        """The template shows which format of content it reads."""
        listed: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        shared = Conversation(
            messages=[],
            tools=Tools(tools or []),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_variables=chat_template_kwargs or {},
        )
        jobs = []
        for index, (params, rank) in enumerate(self._settings(sampling_params, priority, len(listed))):
            with naming_prompt(index, len(listed)):
                options, special_tokens = tokenization(tokenization_kwargs, rank, special_tokens=False)
                options = replace(options, mm_processor_kwargs=mm_processor_kwargs)
                conversation = replace(shared, messages=listed[index], add_special_tokens=special_tokens)
                jobs.append(self._chat_job(conversation, params, options, chat_template or self.chat_template))
        return jobs

    def beam_search(
        self,
        prompts: Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        listed: list[Any] = [prompts] if is_one_prompt(prompts) else list(prompts)
        shared = ("max_tokens", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens")
        settings = SamplingParams(n=params.beam_width, logprobs=0, **{name: getattr(params, name) for name in shared})
        jobs = []
        for index, prompt in enumerate(listed):
            with naming_prompt(index, len(listed)):
                job = prompt_job(self.frontend, prompt, settings)
                jobs.append(replace(job, beam_length_penalty=params.length_penalty))
        adapters = list(map(self._adapter_key, _one_each(lora_request, len(jobs), "lora_request")))
        with self.run() as run:
            return [self._beams(run.result(generation)) for generation in run.search(jobs, adapters)]

    def stream(self, prompt: Prompt, params: SamplingParams, on_text: Callable[[str], object]) -> CompletionOutput:
        """Write one answer, and hand each piece of its text to `on_text` as soon as it is certain."""
        job = prompt_job(self.frontend, prompt, replace(params, n=1))
        return self.stream_job(job, lambda update: update.written and on_text(update.written))

    def stream_job(self, job: Job, on_update: Callable[[Update], object]) -> CompletionOutput:
        updates: list[Update] = []
        with self.run() as run:
            generation = run.add(job, streamed=True)
            while run:
                run.step()
                for update in generation.take_updates():
                    updates.append(update)
                    on_update(update)
        if generation.error:
            raise generation.error
        return ResultBuilder(generation, self.frontend.tokenizer).cumulative(merge_updates(updates)).outputs[0]

    def run(self) -> OfflineRun:
        return OfflineRun(self.engine, self.frontend)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """No request runs between two calls."""
        self.engine.reset_prefix_cache()
        return True

    def get_metrics(self) -> list[Counter | Vector]:
        return counters(self.engine.stats())

    def start_profile(self) -> None:
        self.engine.profiler.start()

    def stop_profile(self) -> None:
        self.engine.profiler.stop()

    def _start(self, arguments: EngineArgs) -> None:
        self.frontend = Frontend(arguments.engine, arguments.frontend)
        build: Callable[..., Any] = Engine
        if self.frontend.pooling:
            from everyflop.engine.pooling import PoolingEngine

            build = PoolingEngine
        self.engine: Engine = build(arguments.engine)
        self.frontend.info = self.engine.info
        self.model_config = ModelConfig.of(self.frontend)
        # The one that was given, as text. A script may set another.
        self.chat_template = arguments.frontend.chat_template and self.frontend.chat_format.tokenizer.chat_template
        self._adapter_keys: dict[LoRARequest, str] = {}
        self._queue = {}

    @cached_property
    def _script_tokenizer(self) -> ScriptTokenizer:
        facts = self.model_config
        return ScriptTokenizer(self.frontend.need_tokenizer("prompt"), facts.model, facts.max_model_len)

    def _settings(self, params: Params, priority: Any, prompts: int) -> list[tuple[SamplingParams, int]]:
        each = _one_each(self.get_default_sampling_params() if params is None else params, prompts, "sampling_params")
        return list(zip(each, _one_each(0 if priority is None else priority, prompts, "priority"), strict=True))

    def _prompt_jobs(self, prompts: Any, params: Params, priority: Any, *options: Any) -> list[Job]:
        listed: list[Any] = [prompts] if is_one_prompt(prompts) else list(prompts)
        jobs = []
        for index, (own, rank) in enumerate(self._settings(params, priority, len(listed))):
            with naming_prompt(index, len(listed)):
                jobs.append(prompt_job(self.frontend, listed[index], own, rank, *options))
        return jobs

    def _enqueue(self, jobs: list[Job], lora_request: Adapters) -> list[str]:
        loras = _one_each(lora_request, len(jobs), "lora_request")
        # An adapter that does not load must fail this call, and not the whole queue.
        for lora in loras:
            self._adapter_key(lora)
        added = {uuid4().hex: pair for pair in zip(jobs, loras, strict=True)}
        self._queue |= added
        return list(added)

    def _chat_job(
        self, conversation: Conversation, params: SamplingParams, options: PromptOptions, chat_template: str | None
    ) -> Job:
        frontend, chat_format = self.frontend, self.frontend.chat_format_for(chat_template)
        if getattr(params, "structured_outputs", None) and frontend.config.reasoning_parser is None:
            # As in vLLM: callers parse `text`, so reasoning may come before the constraint only if they ask for it.
            text = frontend.render(conversation, chat_format)
            return frontend.prompt_job([text], params, options, conversation.add_special_tokens)
        return frontend.chat_job(conversation, params, options, chat_format)

    def _beams(self, result: RequestOutput) -> BeamSearchOutput:
        prompt, tokenizer = result.prompt_token_ids, self.frontend.tokenizer
        opening = result.prompt or (tokenizer.decode(prompt) if tokenizer else "")
        return BeamSearchOutput(
            [
                BeamSearchSequence(
                    prompt + beam.token_ids,
                    opening + beam.text,
                    beam.logprobs or [],
                    beam.cumulative_logprob or 0.0,
                    beam.finish_reason,
                    beam.stop_reason,
                )
                for beam in result.outputs
            ]
        )

    def _run(self, jobs: list[Job], lora_request: Adapters, show_progress: bool) -> list[RequestOutput]:
        """A request that fails on its way loses no other's answer: the call raises only if all have failed."""
        loras = _one_each(lora_request, len(jobs), "lora_request")
        adapters = list(map(self._adapter_key, loras))
        generations, results = {}, {}
        with self.run() as run, progress_bar("Generating", len(jobs), show_progress) as advance:
            for index, (job, adapter) in enumerate(zip(jobs, adapters, strict=True)):
                with naming_prompt(index, len(jobs)):
                    generations[run.add(job, adapter)] = loras[index]
            while run:
                for generation in run.step():
                    results[generation] = run.result(generation, generations[generation])
                    advance(1)
        errors = {index: generation.error for index, generation in enumerate(generations) if generation.error}
        if errors and all(output.error for result in results.values() for output in result.outputs):
            with naming_prompt(0, len(jobs)):
                raise errors[0]
        for index, error in errors.items():
            log.warning(f'Prompt {index} failed, and its finish_reason is "error". {error}')
        return [results[generation] for generation in generations]

    def _adapter_key(self, lora: LoRARequest | None) -> str | None:
        if lora is not None and lora not in self._adapter_keys:
            folder = resolve_adapter(lora.lora_path, download_dir=self.frontend.engine_config.download_dir)
            self._adapter_keys[lora] = self.engine.load_adapter(str(folder))
        return None if lora is None else self._adapter_keys[lora]


def _one_each(value: Any, prompts: int, name: str) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"There are {prompts} prompts, and {name} has {len(value)} entries.", name)
    return value
