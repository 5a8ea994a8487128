"""The names under which the model and its adapters are served, over the front end."""

from dataclasses import dataclass
from functools import cached_property

from everyflop.core.errors import InputError, RequestError
from everyflop.frontend.frontend import Frontend
from everyflop.frontend.job import Job
from everyflop.frontend.pooling import Pooler
from everyflop.server.errors import ApiError
from everyflop.server.settings import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, ServerSettings
from everyflop.server.tickets import Tickets

# Each sequence takes its own copy of its prompt and its constraints to the engine, and of the scores to the client.
MAX_TOKENS_PER_REQUEST = 1 << 22
MAX_PROMPT_LOGPROBS_PER_REQUEST = 1 << 21
MAX_IMAGE_BYTES_PER_REQUEST = 1 << 30
_GRAMMAR_CHARACTERS_PER_TOKEN = 16
_BANNED_TOKEN_COST = 8


@dataclass(frozen=True, slots=True)
class ServedAdapter:
    path: str
    key: str
    by_client: bool


class ServedModel(Frontend):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings.engine, settings.frontend)
        if settings.engine.load_format != "dummy" and not settings.frontend.skip_tokenizer_init:
            self.need_tokenizer("tokenizer")
        self.names = settings.model_names
        self.max_prompts = settings.max_prompts
        self.returns_sampling_mask = settings.return_sampling_mask
        self.tickets = Tickets(settings.engine.kv_transfer)
        self.in_fleet = settings.replica is not None
        if self.pooling and self.in_fleet:
            raise InputError(
                "--data-parallel-size is not supported with this model, which pools. Start a server a GPU."
            )
        self.adapters: dict[str, ServedAdapter] = {}
        # As in vLLM, the operator's max_new_tokens is a limit, and the model's own only a default.
        config = settings.frontend
        is_operators = "max_new_tokens" in config.override_generation_config or (
            config.generation_config not in ("auto", "vllm")
        )
        self.max_tokens_cap: int | None = self.sampling_defaults.get("max_tokens") if is_operators else None

    @cached_property
    def pooler(self) -> Pooler:
        return Pooler(self)

    @property
    def max_body_bytes(self) -> int:
        return MAX_BODY_BYTES_WITH_IMAGES if self.info.takes_images or self.info.embedding_width else MAX_BODY_BYTES

    def check_size(self, job: Job) -> None:
        if job.images and job.image_bytes > MAX_IMAGE_BYTES_PER_REQUEST:
            raise RequestError(
                f"Counted once for each of their sequences, the resized images come to {job.image_bytes:,} bytes; "
                f"the limit is {MAX_IMAGE_BYTES_PER_REQUEST:,}. Send fewer images, or lower n.",
                "n" if job.params.n > 1 else "prompt",
            )
        params, tokens = job.params, job.params.n * sum(map(len, job.prompts))
        constraints = len(job.reading.grammar or "") // _GRAMMAR_CHARACTERS_PER_TOKEN
        if rules := job.rules[-1]:
            constraints += len(rules.allowed_token_ids or ()) + _BANNED_TOKEN_COST * sum(
                map(len, rules.banned_sequences)
            )
        if (size := tokens + job.sequences * constraints) > max(MAX_TOKENS_PER_REQUEST, self.info.max_model_len):
            raise RequestError(
                f"Counted once for each of their sequences, the prompts and constraints come to {size:,} tokens; "
                f"the limit is {MAX_TOKENS_PER_REQUEST:,}. Send fewer prompts, or lower n.",
                "n" if params.n > 1 else "prompt",
            )
        # An operator who allows many logprobs a position has chosen large answers.
        limit = max(MAX_PROMPT_LOGPROBS_PER_REQUEST, 64 * (params.prompt_logprobs or 0))
        if params.prompt_logprobs is not None and (scores := tokens * (params.prompt_logprobs + 1)) > limit:
            raise RequestError(
                f"The prompts' logprobs come to {scores:,} values; the limit is {limit:,}. Ask for fewer.",
                "prompt_logprobs",
            )

    def resolve_name(self, asked: str | None) -> str:
        if asked and asked not in self.names and asked not in self.adapters:
            served = ", ".join([*self.names, *self.adapters])
            shown = asked[:256] + "..." * (len(asked) > 256)
            message = f"The model `{shown}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")
        return asked or self.names[0]
