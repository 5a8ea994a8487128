"""What OpenAI's chat and completions APIs have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.core.request import TokenLogprobs
from everyflop.core.sampling import BeamSearchParams, SamplingParams
from everyflop.frontend.choice import Choice, Update
from everyflop.frontend.generation import Usage
from everyflop.frontend.job import Job
from everyflop.frontend.prompts import PromptOptions
from everyflop.server.errors import ApiError
from everyflop.server.exchange import Exchange, data_event, new_id
from everyflop.server.protocols.sampling_fields import ResponseFormat, SamplingFields
from everyflop.server.served_model import ServedModel

_DONE = b"data: [DONE]\n\n"
# vLLM's keys for what is never reported here.
NULL_IN_CHOICE = dict.fromkeys(("routed_experts", "weight_versions"))
_NULL_IN_ANSWER = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params", "ec_transfer_params"))
# Beams go by the model's own logprobs, which none of these could change.
_NOT_WITH_BEAMS = (
    *("logit_bias", "bad_words", "allowed_token_ids", "logprob_token_ids", "thinking_token_budget"),
    *("presence_penalty", "frequency_penalty"),
)


class StreamOptions(Struct):
    include_usage: bool | UnsetType | None = UNSET
    continuous_usage_stats: bool | UnsetType | None = UNSET


class CompletionFields(SamplingFields, kw_only=True):
    n: int | None = None
    stop: str | list[str] | None = None
    echo: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_token_offsets: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    best_of: int | None = None
    return_weight_versions: bool | None = None
    routed_experts_prompt_start: int | None = None

    def prompt_options(self) -> PromptOptions:
        kept, side = self.truncate_prompt_tokens, self.truncation_side
        return replace(super().prompt_options(), truncate_tokens=kept, truncation_side=side)

    def completion_params(
        self, model: ServedModel, max_tokens: int | None, logprobs: int | None, **others: Any
    ) -> SamplingParams:
        self.refuse_unsupported("return_weight_versions", "routed_experts_prompt_start")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported beyond n.", "best_of")
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if not self.stream and self.stream_options not in (None, StreamOptions()):
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.logprob_token_ids and logprobs is None:
            raise RequestError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        own = {
            "n": self.n,
            "stop": self.stop or None,
            "logprobs": None if self.logprob_token_ids else logprobs,
            "logprob_token_ids": self.logprob_token_ids or None,
            "prompt_logprobs": None if self.stream else self.prompt_logprobs,
        }
        return self.sampling_params(model, self.response_format, max_tokens, **own | others)

    def searched(self, job: Job) -> Job:
        """The job, as a beam search if one is asked for."""
        if not self.use_beam_search:
            return job
        clashes = {name: getattr(self, name) for name in _NOT_WITH_BEAMS} | {
            # A router sets it on the request that it sends ahead to a prefill server.
            "min_tokens": self.min_tokens and not (job.params.max_tokens == 1 and self.kv_transfer_params),
            "repetition_penalty": self.repetition_penalty not in (None, 1),
            "prompt_logprobs": job.params.prompt_logprobs is not None,
            "structured_outputs": any(reading.grammar for reading in job.readings or [job.reading]),
        }
        if clash := next((name for name, given in clashes.items() if given), None):
            raise RequestError(f"use_beam_search cannot be combined with {clash}.", "use_beam_search")
        penalty = 1.0 if self.length_penalty is None else self.length_penalty
        return replace(job, beam_length_penalty=BeamSearchParams(1, 1, length_penalty=penalty).length_penalty)


@contextmanager
def openai_wording(field: str) -> Iterator[None]:
    """Clients shorten their history on OpenAI's opening words, and read the numbers out of the rest."""
    try:
        yield
    except ContextLengthError as error:
        which = "" if error.prompt_index is None else f" (number {error.prompt_index}, counting from 0)"
        error.args = (
            f"This model's maximum context length is {error.limit} tokens. However, your {field}{which} resulted in "
            f"{'' if error.exact else 'about '}{error.prompt_tokens} tokens, and the answer needs at least one more. "
            f"Reduce the length of the {field}, or raise --max-model-len.",
        )
        raise


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > -9999 else -9999.0


def token_logprob(
    model: ServedModel, position: TokenLogprobs, as_ids: bool | None = False, with_own: bool = False
) -> dict[str, Any]:
    """One position in the shape of the chat and responses APIs. `with_own` lists the token among its rivals."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        data = model.token_bytes(token_id)
        return {"token": token_name(model, token_id, as_ids), "logprob": finite(logprob), "bytes": list(data)}

    top = {position.token_id: position.logprob} if with_own else {}
    top.update(zip(position.top_ids, position.top_logprobs, strict=True))
    return entry(position.token_id, position.logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}


def token_name(model: ServedModel, token_id: int, as_ids: bool | None = False) -> str:
    return f"token_id:{token_id}" if as_ids else model.token_bytes(token_id).decode(errors="replace")


def _usage_object(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "created_cache_tokens": usage.newly_cached_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class ChoicesExchange(Exchange):
    """An answer made of `choices`: one chunk for each update, then usage, then the end marker."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: CompletionFields) -> None:
        super().__init__(model, body)
        self.fields = body
        options, forced = body.stream_options or StreamOptions(), model.config.enable_force_include_usage
        self._ends_with_usage = forced or options.include_usage is True
        self._always_usage = forced or (self._ends_with_usage and options.continuous_usage_stats is True)
        asked = body.return_tokens_as_token_ids
        self.as_ids = model.config.return_tokens_as_token_ids if asked is None else asked
        self._streamed_tokens: dict[int, int] = {}
        self._prompt_tables: dict[int, list[dict[int, Any] | None]] = {}
        self._latest: Choice | None = None
        self._first_text_at: float | None = None
        self.id = self.id_prefix + body.request_id if body.request_id else new_id(self.id_prefix)
        self._head = {
            "id": self.id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": self.created,
            "model": self.model_name,
        }

    @abstractmethod
    def choice(self, update: Update) -> dict[str, Any]: ...

    def opening_fields(self) -> dict[str, Any]:
        """What a choice's first chunk says beside its `choices`."""
        return {}

    @property
    def constraint_field(self) -> str:
        return "response_format" if self.fields.response_format else super().constraint_field

    def events(self, update: Update) -> bytes:
        chunk = {**self._head, "choices": [self.choice(update)]}
        choice = self._latest = update.choice
        if update.first:
            chunk |= self.opening_fields()
        if self._first_text_at is None and update.text():
            self._first_text_at = update.at
        if self._always_usage:
            total = self._streamed_tokens.get(choice.index, 0) + len(update.token_ids)
            self._streamed_tokens[choice.index] = total
            prompt_tokens, cached = len(choice.request.prompt_token_ids), choice.start and choice.start.cached_tokens
            chunk["usage"] = _usage_object(
                self.billed(Usage(prompt_tokens, cached or 0, total, choice.reasoning_tokens))
            )
        return data_event(chunk)

    def closing_events(self, usage: Usage) -> bytes:
        if not self._ends_with_usage:
            return _DONE
        chunk = self._head | {"choices": [], "usage": _usage_object(self.billed(usage))}
        if self._latest and (times := self._times(self._latest)):
            chunk["metrics"] = {name: value for name, value in times.items() if value is not None}
        return data_event(chunk) + _DONE

    def failure_events(self, error: ApiError) -> bytes:
        return data_event(error.openai_body()) + _DONE

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        return {
            **self._head,
            "choices": [self.choice(update) | NULL_IN_CHOICE for update in updates],
            "usage": _usage_object(self.billed(usage)),
            "metrics": self._times(updates[0].choice),
            **_NULL_IN_ANSWER,
        }

    def billed(self, usage: Usage) -> Usage:
        return usage

    def prompt_logprobs(self, choice: Choice) -> list[dict[int, Any] | None]:
        """vLLM's shape: for each position, the prompt's token and the likeliest ones, keyed by id."""

        def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": finite(logprob), "rank": rank, "decoded_token": token_name(self.model, token_id)}

        def table(position: TokenLogprobs) -> dict[int, Any]:
            ranked = enumerate(zip(position.top_ids, position.top_logprobs, strict=True), start=1)
            own = {position.token_id: entry(position.token_id, position.logprob, position.rank)}
            return own | {token_id: entry(token_id, logprob, rank) for rank, (token_id, logprob) in ranked}

        if (prompt := choice.index // self.job.params.n) not in self._prompt_tables:
            self._prompt_tables[prompt] = [None, *map(table, choice.prompt_logprobs or ())]
        return self._prompt_tables[prompt]

    def _times(self, choice: Choice) -> dict[str, float | None] | None:
        """For a request of one sequence. The clock starts when the engine takes it from the queue."""
        if not self.model.config.enable_per_request_metrics or self.job.sequences > 1 or choice.start is None:
            return None
        queue_s, tokens = choice.start.queue_seconds, choice.token_count
        scheduled_at, decode_s = self.arrived_at + queue_s, choice.last_token_at - choice.first_token_at
        return {
            "queue_time_ms": 1e3 * queue_s,
            "time_to_first_token_ms": 1e3 * (choice.first_token_at - scheduled_at),
            "time_to_first_content_token_ms": self._first_text_at and 1e3 * (self._first_text_at - scheduled_at),
            "generation_time_ms": 1e3 * decode_s,
            "mean_itl_ms": 1e3 * decode_s / (tokens - 1) if tokens > 1 else None,
            "tokens_per_second": tokens / (choice.last_token_at - scheduled_at),
        }
