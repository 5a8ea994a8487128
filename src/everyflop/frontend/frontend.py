"""From prompts and conversations to checked jobs. `LLM`, `AsyncLLM` and every protocol come through here."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, RequestError
from everyflop.core.request import EngineInfo, Request, TokenRules
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.chat_format import ChatFormat, Conversation, Reading
from everyflop.frontend.chat_settings import as_configured, check_reasoning_config
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.embedded_prompts import EmbeddedPrompt
from everyflop.frontend.formats import HERMES, ReasoningFormat
from everyflop.frontend.grammars.answer import answer_grammar
from everyflop.frontend.grammars.constraints import serialise
from everyflop.frontend.images.parts import ImagePrompt, ImageSource, take_images
from everyflop.frontend.job import PLAIN_READING, Job
from everyflop.frontend.prompts import PromptOptions, encode_truncated, encode_within, truncated
from everyflop.frontend.sampling_defaults import read_sampling_defaults
from everyflop.frontend.settled_params import settle
from everyflop.frontend.token_rules import leaves_reasoning_open, reasoning_budget, token_rules
from everyflop.frontend.tokenizer import Tokenizer
from everyflop.frontend.tools import Tools
from everyflop.models.loading.hub import model_folder, resolve_model
from everyflop.models.loading.tokenizer_files import has_tokenizer
from everyflop.models.pooling.spec import read_pooling

if TYPE_CHECKING:
    from everyflop.frontend.images.prompts import ImagePrompts

Prompt = str | list[int] | ImagePrompt | EmbeddedPrompt

# The most tokens that are counted or spelled out for a caller who wants no answer, unless the context is longer.
MAX_COUNTED_TOKENS = 1 << 20
_RESERVED_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "continue_final_message"}
# transformers takes these for the tokenizer. Here they would do nothing.
_RESERVED_VARIABLES |= {"padding", "max_length", "tokenizer_kwargs"}
_PLAIN = PromptOptions()


class Frontend:
    """Built before the engine starts, so that a wrong tokenizer or template is reported at once. Safe on any thread."""

    info: EngineInfo

    def __init__(self, engine: EngineConfig, config: FrontendConfig) -> None:
        if reserved := _RESERVED_VARIABLES.intersection(config.default_chat_template_kwargs):
            raise InputError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")
        self.config, self.engine_config = config, engine
        self._folder = folder = model_folder(engine, weights=False)
        self.pooling = read_pooling(folder, engine)
        self.sampling_defaults = read_sampling_defaults(config, folder)
        self.tokenizer: Tokenizer | None = None
        self._chat_format: ChatFormat | None = None
        if not config.skip_tokenizer_init and (config.tokenizer or has_tokenizer(folder)):
            if config.tokenizer or config.tokenizer_revision:
                source = config.tokenizer or engine.model
                folder = resolve_model(source, config.tokenizer_revision, False, engine.download_dir)
            self.tokenizer = Tokenizer.from_folder(folder, config.chat_template, engine.tokenizer_mode)
            self._chat_format = ChatFormat(self.tokenizer, config.tool_call_parser, config.reasoning_parser)
        check_reasoning_config(config, self._chat_format.reasoning_format if self._chat_format else None)
        self.chat_format_for = lru_cache(maxsize=4)(self._chat_format_for)

    @property
    def chat_format(self) -> ChatFormat:
        self.need_tokenizer("messages")
        assert self._chat_format is not None
        return self._chat_format

    @property
    def max_counted_tokens(self) -> int:
        return max(MAX_COUNTED_TOKENS, 2 * self.info.max_model_len, self.config.max_tokenize_tokens)

    def check_counted(self, tokens: int) -> int:
        """For a caller who wants no answer."""
        if 0 < (limit := self.config.max_tokenize_tokens) < tokens:
            raise RequestError(
                f"There are {tokens:,} tokens, and the maximum context length for counting is {limit:,}. "
                "Split the text, or raise --max-tokenize-tokens.",
                "input_tokens",
            )
        return tokens

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            need = "stop strings require" if field == "stop" else f"Text in {field} requires"
            raise RequestError(f"{need} a tokenizer, and none was loaded. Send token ids, or give --tokenizer.", field)
        return self.tokenizer

    def need_images(self, sources: Sequence[ImageSource]) -> "ImagePrompts":
        field, limit = sources[0].field, self.engine_config.max_images
        if not self.info.takes_images:
            flag = ", because of --language-model-only" * self.engine_config.language_model_only
            raise RequestError(f"{field} is an image, and only the text model is loaded{flag}.", field)
        if len(sources) > limit:
            message = f"The prompt has {len(sources):,} images, and --limit-mm-per-prompt allows {limit:,}."
            raise RequestError(message, sources[limit].field)
        return self._images

    @cached_property
    def _images(self) -> "ImagePrompts":
        from everyflop.frontend.images.prompts import ImagePrompts

        return ImagePrompts(self._folder, self.config, self.tokenizer)

    def token_bytes(self, token_id: int) -> bytes:
        return self.tokenizer.token_bytes(token_id) if self.tokenizer else b"token_id:%d" % token_id

    def encode(self, text: str | ImagePrompt, add_special_tokens: bool, must_fit: bool = True) -> list[int]:
        """Without `must_fit`, the text may be longer than the context, up to `max_counted_tokens`."""
        if isinstance(text, ImagePrompt):
            encode_text = partial(self.encode, add_special_tokens=add_special_tokens, must_fit=must_fit)
            return self._images.encode(text, encode_text, self.info.max_model_len * (1 if must_fit else 2)).token_ids
        tokenizer, limit = self.need_tokenizer("prompt"), self.max_counted_tokens
        if must_fit:
            return encode_within(tokenizer, text, add_special_tokens, self.info.max_model_len)
        tokens = encode_truncated(tokenizer, text, add_special_tokens, limit + 1, "right")
        if len(tokens) > limit:
            raise RequestError(f"The text has more than {limit:,} tokens, which is the limit. Split it.", "prompt")
        return tokens

    def render(self, conversation: Conversation, chat_format: ChatFormat | None = None) -> str | ImagePrompt:
        return self._render(conversation, chat_format or self.chat_format)[2]

    def encode_chat(self, conversation: Conversation, chat_format: ChatFormat | None = None) -> list[int]:
        return self.encode(self.render(conversation, chat_format), conversation.add_special_tokens, must_fit=False)

    def prompt_job(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        options: PromptOptions = _PLAIN,
        add_special_tokens: bool = True,
    ) -> Job:
        """All that the model writes is plain text, and a constraint covers it whole.

        As in vLLM, a `reasoning_parser` that is named lets it first finish a thought that the prompt has opened.
        """
        params = settle(params, self.config, self.engine_config, self.info)
        grammar = serialise(params.structured_outputs, self.tokenizer) if params.structured_outputs else None
        job = self._empty_job(params, options, Reading(grammar, None, ()))
        rules = token_rules(params, self.tokenizer)
        may_think_first = bool(grammar and self.config.reasoning_parser)
        has_reasoning = may_think_first or params.thinking_token_budget is not None
        reasoning = self.chat_format.reasoning_format if has_reasoning else None
        job.readings = [] if may_think_first else None
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                tokens = self._add_prompt(job, prompt, options, add_special_tokens)
                text = self.need_tokenizer("prompt").decode(tokens, False) if reasoning else ""
                is_open = bool(reasoning and leaves_reasoning_open(text, reasoning))
                if job.readings is not None:
                    job.readings.append(self._after_thought(params) if is_open else job.reading)
                self._add_rules(job, rules, reasoning, is_open)
        return job

    def chat_job(
        self,
        conversation: Conversation,
        params: SamplingParams,
        options: PromptOptions = _PLAIN,
        chat_format: ChatFormat | None = None,
    ) -> Job:
        return self.chats_job([conversation], params, options, chat_format)

    def chats_job(
        self,
        conversations: Sequence[Conversation],
        params: SamplingParams,
        options: PromptOptions = _PLAIN,
        chat_format: ChatFormat | None = None,
    ) -> Job:
        params = settle(params, self.config, self.engine_config, self.info)
        job = self._empty_job(params, options, PLAIN_READING)
        rules = token_rules(params, self.tokenizer)
        job.readings = [] if len(conversations) > 1 else None
        for index, conversation in enumerate(conversations):
            with naming_prompt(index, len(conversations)):
                marked, text, prompt = self._render(conversation, chat_format or self.chat_format)
                job.reading = (chat_format or self.chat_format).reading(marked, text, params.structured_outputs)
                if job.readings is not None:
                    job.readings.append(job.reading)
                given: Prompt = marked.token_ids if marked.token_ids and isinstance(prompt, str) else prompt
                given = EmbeddedPrompt(text, marked.embeddings) if marked.embeddings else given
                self._add_prompt(job, given, options, conversation.add_special_tokens)
                self._add_rules(job, rules, job.reading.reasoning, job.reading.reasoning_open)
        return job

    def check_size(self, job: Job) -> None:
        """Called as each prompt joins the job. A caller in this process may ask for as much as it likes."""

    def _after_thought(self, params: SamplingParams) -> Reading:
        tokenizer, reasoning = self.chat_format.tokenizer, self.chat_format.reasoning_format
        return Reading(answer_grammar(tokenizer, params.structured_outputs, Tools(), HERMES, reasoning, True), None, ())

    def _render(
        self, conversation: Conversation, chat_format: ChatFormat
    ) -> tuple[Conversation, str, str | ImagePrompt]:
        """The conversation and its text, both with marks for any images, and the prompt."""
        if reserved := _RESERVED_VARIABLES.intersection(conversation.template_variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        conversation = as_configured(conversation, self.config)
        messages, sources = take_images(conversation.messages)
        if sources and conversation.embeddings:
            raise RequestError("One conversation cannot have both images and prompt_embeds.", "messages")
        if sources:
            chat_format.tokenizer.image_placeholder = self.need_images(sources).processor.placeholder
            conversation = replace(conversation, messages=messages)
        text = chat_format.render(conversation, self.config.default_chat_template_kwargs)
        return conversation, text, ImagePrompt(text, sources) if sources else text

    def _chat_format_for(self, chat_template: str | None) -> ChatFormat:
        """For a caller that may bring a template of its own."""
        if chat_template is None:
            return self.chat_format
        tokenizer = self.need_tokenizer("messages").with_template(chat_template)
        return ChatFormat(tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)

    def _empty_job(self, params: SamplingParams, options: PromptOptions, reading: Reading) -> Job:
        if self.pooling:
            uses = "scores" if self.pooling.classifier else "embeddings"
            raise RequestError(f"This model gives {uses}, and generates no text.", "model")
        for name in ("stop", "structured_outputs", "bad_words"):
            if getattr(params, name):
                self.need_tokenizer(name)
        if params.thinking_token_budget is not None:
            self.need_tokenizer("thinking_token_budget")
        # No page has been cached under a new salt.
        salt = secrets.token_hex() if params.skip_reading_prefix_cache else options.short_salt()
        page_size = self.info.page_size if self.engine_config.enable_prefix_caching else 0
        return Job([], [], params, reading, salt, options.priority, page_size)

    def _add_prompt(self, job: Job, prompt: Prompt, options: PromptOptions, add_special_tokens: bool) -> list[int]:
        text = prompt if isinstance(prompt, str) else None
        if isinstance(prompt, ImagePrompt):
            tokens, text = self._add_images(job, prompt, options, add_special_tokens), self._images.shown(prompt)
        elif isinstance(prompt, EmbeddedPrompt):
            if job.params.prompt_logprobs is not None or options.truncate_tokens is not None:
                raise RequestError(
                    "prompt_embeds is not compatible with prompt_logprobs or truncation.", "prompt_embeds"
                )
            tokens, job.images[len(job.prompts)] = prompt.encode(partial(self.encode, add_special_tokens=False))
        elif options.truncate_tokens is None:
            tokens = self.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        else:
            tokens = self._truncate(prompt, job.params, options, add_special_tokens)
        self.info.check(Request(0, tokens, job.params))
        job.prompts.append(tokens)
        job.texts.append(text)
        return tokens

    def _add_images(self, job: Job, prompt: ImagePrompt, options: PromptOptions, add_special_tokens: bool) -> list[int]:
        is_whole, settings = options.truncate_tokens is None, options.mm_processor_kwargs
        encode_text = partial(self.encode, add_special_tokens=add_special_tokens, must_fit=is_whole)
        if is_whole:
            encoded = self._images.encode(prompt, encode_text, self.info.max_model_len, settings)
        else:
            kept, side = self._kept_tokens(job.params, options), options.truncation_side or "left"
            is_framed = add_special_tokens and isinstance(prompt.text, str) and not options.truncation_side
            opening = len(self.need_tokenizer("prompt").start_ids) if is_framed else 0
            encoded = self._images.encode(prompt, encode_text, min(kept, self.info.max_model_len), settings, side)
            encoded = encoded.cut_to(kept, side, opening)
        if encoded.images:
            job.images[len(job.prompts)] = encoded.images
        return encoded.token_ids

    def _kept_tokens(self, params: SamplingParams, options: PromptOptions) -> int:
        context, kept = self.info.max_model_len, options.truncate_tokens or -1
        if kept == -1:
            return context - (params.max_tokens if params.max_tokens and params.max_tokens < context else 1)
        return kept

    def _add_rules(self, job: Job, rules: TokenRules | None, reasoning: ReasoningFormat | None, is_open: bool) -> None:
        """Where no reasoning can come, there is nothing for a budget to limit."""
        if reasoning and (tokens := job.params.thinking_token_budget) is not None:
            ending = self.config.reasoning_config.get("reasoning_end_str")
            budget = reasoning_budget(tokens, self.need_tokenizer("thinking_token_budget"), reasoning, is_open, ending)
            rules = replace(rules or TokenRules(), reasoning=budget)
        job.rules.append(rules)
        self.check_size(job)

    def _truncate(
        self, prompt: str | list[int], params: SamplingParams, options: PromptOptions, add_special_tokens: bool
    ) -> list[int]:
        context, kept, side = self.info.max_model_len, self._kept_tokens(params, options), options.truncation_side
        if not isinstance(prompt, str):
            return truncated(prompt, kept, side)
        if kept >= context:
            return truncated(self.encode(prompt, add_special_tokens), kept, side)
        return encode_truncated(self.need_tokenizer("prompt"), prompt, add_special_tokens, kept, side)


@contextmanager
def naming_prompt(index: int, prompts: int) -> Iterator[None]:
    """An error says which of several prompts it is about."""
    try:
        yield
    except RequestError as error:
        if prompts > 1:
            error.args, error.prompt_index = (f"Prompt {index} (counting from 0): {error}",), index
        raise
