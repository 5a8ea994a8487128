"""POST /v1/completions."""

from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from everyflop.core.errors import RequestError
from everyflop.frontend.choice import Choice, Update
from everyflop.frontend.embedded_prompts import EmbeddedPrompt
from everyflop.frontend.frontend import Prompt
from everyflop.frontend.generation import Usage
from everyflop.server.exchange import check_prompt_count, check_sequence_count
from everyflop.server.protocols.completion_logprobs import Echo, LogprobsWriter
from everyflop.server.protocols.openai_common import ChoicesExchange, CompletionFields, openai_wording
from everyflop.server.protocols.prompt_embeds import read_embeddings
from everyflop.server.served_model import ServedModel

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(CompletionFields, kw_only=True):
    """`prompt` is a string, token ids, or a list of either. `max_tokens` of null runs to the end of the context."""

    prompt: str | list[str | int | list[int]] | None = None
    max_tokens: int | UnsetType | None = UNSET
    logprobs: int | None = None
    suffix: str | None = None
    prompt_embeds: str | list[str] | None = None


def _each_prompt(prompt: Any) -> list[str | list[int]]:
    if prompt is None:
        raise RequestError("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if any(isinstance(one, int) for one in prompt):
        raise RequestError("prompt mixes token ids with strings or lists.", "prompt")
    return prompt


class Completions(ChoicesExchange):
    body_type = CompletionRequest
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        super().__init__(model, body)
        body.refuse_unsupported("suffix")
        embedded = [body.prompt_embeds] if isinstance(body.prompt_embeds, str) else body.prompt_embeds or []
        if embedded and body.echo:
            raise RequestError("prompt_embeds is not compatible with echo.", "prompt_embeds")
        prompts: list[Prompt] = [] if embedded and not body.prompt else [*_each_prompt(body.prompt)]
        # Scoring a prompt takes one step, whose token is then thrown away.
        self._prompt_only = body.max_tokens == 0 and bool(body.echo)
        if self._prompt_only and body.logprob_token_ids:
            raise RequestError("logprob_token_ids covers the answer, and max_tokens is 0.", "logprob_token_ids")
        # As in vLLM, a prompt that comes back as token ids does not come back as text too.
        self._echoes = bool(body.echo) and not body.return_token_ids
        self._echo_of: dict[int, Echo] = {}
        self._writers: dict[int, LogprobsWriter] = {}
        scores_echo = body.echo and (body.stream or body.prompt_logprobs is None)
        scored = {"prompt_logprobs": body.logprobs} if scores_echo else {}
        default = min(DEFAULT_MAX_TOKENS, model.sampling_defaults.get("max_tokens", DEFAULT_MAX_TOKENS))
        max_tokens = 1 if self._prompt_only else default if body.max_tokens is UNSET else body.max_tokens
        params = body.completion_params(model, max_tokens, body.logprobs, **scored)
        check_sequence_count((len(embedded) + len(prompts)) * params.n)
        check_prompt_count(model, len(embedded) + len(prompts), "prompt")
        self._adds_tokens = body.add_special_tokens is not False
        with openai_wording("prompt"):
            prompts[:0] = (EmbeddedPrompt.whole(read_embeddings(one, model.info)) for one in embedded)
            self.job = body.searched(model.prompt_job(prompts, params, body.prompt_options(), self._adds_tokens))

    def choice(self, update: Update) -> dict[str, Any]:
        choice, fields = update.choice, self.fields
        if self._prompt_only:
            update = replace(update, pieces=[], token_ids=[], logprobs=[])
        echo = self._echo(choice) if self._echoes and update.first else None
        reason, stop = ("length", None) if self._prompt_only else (choice.reported_reason, choice.stop_reason)
        entry = {
            "index": choice.index,
            "text": echo.text + update.text() if echo else update.text(),
            "logprobs": None if self.job.params.logprobs is None else self._logprobs(update, echo),
            "finish_reason": reason if update.last else None,
            "stop_reason": stop if update.last else None,
            "token_ids": update.token_ids if fields.return_token_ids else None,
            "prompt_token_ids": choice.request.prompt_token_ids if fields.return_token_ids and update.first else None,
        }
        if not self.stream:
            # Echoed logprobs say the same in OpenAI's shape.
            wanted = self.job.params.prompt_logprobs is not None and (fields.prompt_logprobs is not None or not echo)
            entry["prompt_logprobs"] = self.prompt_logprobs(choice) if wanted else None
        return entry

    def billed(self, usage: Usage) -> Usage:
        return replace(usage, completion_tokens=0) if self._prompt_only else usage

    def _echo(self, choice: Choice) -> Echo:
        if (index := choice.index // self.job.params.n) not in self._echo_of:
            text, cut = self.job.texts[index], self.fields.truncate_prompt_tokens is not None
            framed = text is not None and self._adds_tokens
            self._echo_of[index] = Echo(self.model, self.job.prompts[index], None if cut else text, framed)
        return self._echo_of[index]

    def _logprobs(self, update: Update, echo: Echo | None) -> dict[str, Any]:
        choice = update.choice
        if update.first:
            self._writers[choice.index] = LogprobsWriter(self.model, choice, self.job.params, self.as_ids)
        return self._writers[choice.index].write(update, echo)
