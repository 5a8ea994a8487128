"""vLLM's POST /inference/v1/generate: token ids in, and token ids out."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from everyflop.core.errors import RequestError
from everyflop.core.request import TokenLogprobs
from everyflop.frontend.choice import Update
from everyflop.frontend.generation import Usage
from everyflop.server.exchange import check_sequence_count
from everyflop.server.protocols.image_features import Features, read_features
from everyflop.server.protocols.openai_common import (
    ChoicesExchange,
    CompletionFields,
    StreamOptions,
    finite,
    openai_wording,
)
from everyflop.server.served_model import ServedModel
from everyflop.server.tickets import TransferParams

MAX_MASK_TOKENS = 1024
# Tokens that tie with the k-th are all kept.
_ROOM_FOR_TIES = 8


class GenerateParams(CompletionFields, kw_only=True):
    max_tokens: int | UnsetType | None = UNSET
    logprobs: int | None = None


class GenerateRequest(Struct):
    token_ids: list[int]
    sampling_params: GenerateParams = field(default_factory=GenerateParams)
    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool | None = None
    output_mode: Literal["tokens", "text"] = "tokens"
    features: Features | None = None
    kv_transfer_params: TransferParams | None = None
    # Listed so that a value is refused, not ignored.
    content_parts: Any = None


class Generate(ChoicesExchange):
    body_type = GenerateRequest
    id_prefix = "generate-tokens-"
    whole_object = chunk_object = "generate_tokens"

    def __init__(self, model: ServedModel, body: GenerateRequest) -> None:
        given = body.sampling_params
        for name in ("model", "request_id", "stream", "stream_options", "cache_salt", "priority", "kv_transfer_params"):
            setattr(given, name, getattr(body, name))
        super().__init__(model, given)
        if body.content_parts:
            raise RequestError("content_parts is not supported on this route.", "content_parts")
        given.refuse_unsupported("use_beam_search")
        self._body, self._head["request_id"] = body, self.id
        params = given.completion_params(model, None if given.max_tokens is UNSET else given.max_tokens, given.logprobs)
        check_sequence_count(params.n)
        with openai_wording("token_ids"):
            self.job = model.prompt_job([body.token_ids], params, given.prompt_options(), False)
        if body.features:
            self._add_images(body.features)
        self._top_count = self.job.params.logprobs
        self._masks = model.returns_sampling_mask
        if self._masks:
            self._score_all_candidates()

    @classmethod
    def field_name(cls, field: str) -> str:
        return "token_ids" if field == "prompt" else field

    def choice(self, update: Update) -> dict[str, Any]:
        choice = update.choice
        entry = {
            "index": choice.index,
            "token_ids": update.token_ids,
            "logprobs": None if self._top_count is None else {"content": list(map(self._entry, update.logprobs))},
            "sampling_mask": list(map(_candidates, update.logprobs)) if self._masks else None,
            "finish_reason": choice.reported_reason if update.last else None,
            "stop_reason": choice.stop_reason if update.last else None,
        }
        return entry | {"text": update.text()} if self._body.output_mode == "text" else entry

    def opening_fields(self) -> dict[str, Any]:
        return {"prompt_token_ids": self.job.prompts[0]} if self._body.return_token_ids else {}

    def whole(self, updates: list[Update], usage: Usage) -> dict[str, Any]:
        scores = None if self.job.params.prompt_logprobs is None else self.prompt_logprobs(updates[0].choice)
        return super().whole(updates, usage) | self.opening_fields() | {"prompt_logprobs": scores}

    def _add_images(self, features: Features) -> None:
        if not self.model.info.takes_images:
            raise RequestError("features are for images, and only a text model is loaded.", "features")
        if images := read_features(features, self.model.engine_config.max_images):
            self.job.images[0] = images
            self.model.check_size(self.job)

    def _score_all_candidates(self) -> None:
        """A token that truncation removed has no finite logprob, so the others are the mask."""
        params = self.job.params
        if params.greedy or not 0 < params.top_k <= MAX_MASK_TOKENS or params.logprob_token_ids:
            raise RequestError(
                f"A sampling mask needs a temperature above 0, top_k from 1 to {MAX_MASK_TOKENS:,}, "
                "and no logprob_token_ids.",
                "top_k",
            )
        count = min(max(params.top_k + _ROOM_FOR_TIES, params.logprobs or 0), self.model.info.vocab_size)
        self.job.params = replace(params, logprobs=count)

    def _entry(self, position: TokenLogprobs) -> dict[str, Any]:
        """The drawn token leads its rivals."""
        own = _token(position.token_id, position.logprob, position.rank)
        ranked = zip(position.top_ids[: self._top_count], position.top_logprobs, strict=False)
        rivals = [_token(*pair, rank) for rank, pair in enumerate(ranked, 1) if pair[0] != position.token_id]
        return own | {"top_logprobs": [own, *rivals]}


def _token(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
    """Clients for vLLM before 0.32 read `token`, and later ones `token_id`."""
    return {"token_id": token_id, "token": f"token_id:{token_id}", "logprob": finite(logprob), "rank": rank}


def _candidates(position: TokenLogprobs) -> list[int]:
    scored = zip(position.top_ids, position.top_logprobs, strict=True)
    return sorted({position.token_id, *(token for token, logprob in scored if logprob > float("-inf"))})
