"""What goes into the engine and what each step gives back: token ids only, ready to cross a process boundary."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.core.images import PromptImage
from everyflop.core.kv_transfer import Lease, TransferInfo
from everyflop.core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT adapter's folder, as in vLLM. Only the path decides which weights are used."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """Reasoning lies between `opening` and `closing`, and `is_open` says that the prompt has opened it.

    `spellings` has the text of each token that may be part of either. After `tokens`, `closing_ids` are written.
    """

    tokens: int
    is_open: bool
    opening: str
    closing: str
    closing_ids: list[int]
    spellings: dict[int, str]


@dataclass(frozen=True, slots=True)
class TokenRules:
    """What may be written, beside the grammar. No banned sequence is ever completed."""

    allowed_token_ids: list[int] | None = None
    banned_sequences: list[list[int]] = field(default_factory=list)
    reasoning: ReasoningBudget | None = None


@dataclass(slots=True)
class Request:
    """One sequence. The caller picks `id`, and turns `n` samples into `n` requests with their own `sample_index`.

    Text is the caller's business, so the engine ignores `params.n` and `params.stop`. A constraint arrives as
    `grammar`, in llguidance's serialised form, and the other limits on what is written as `rules`.
    """

    id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    sample_index: int = 0
    cache_salt: str | None = None
    grammar: str | None = None
    # What `Engine.load_adapter` returned: a hash of the adapter's content.
    adapter: str | None = None
    # Under the priority policy, the lowest goes first.
    priority: int = 0
    rules: TokenRules | None = None
    # In the prompt's order.
    images: list[PromptImage] | None = None
    # Set if its prompt's pages go to another server, or come from one.
    lease: Lease | None = None


@dataclass(slots=True)
class TokenLogprobs:
    """One position. By default it is under the model's own distribution, before penalties, bias and temperature."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class RequestStart:
    """Sent with a request's first token. `prompt_logprobs` covers the prompt from its second token."""

    cached_tokens: int
    queue_seconds: float
    prompt_logprobs: list[TokenLogprobs] | None = None


@dataclass(slots=True)
class Finish:
    """`stop_token` is set when one of the request's own `stop_token_ids` ended it.

    An `error` that is the request's own fault names the `field`.
    """

    reason: FinishReason
    stop_token: int | None = None
    error: str | None = None
    field: str | None = None


@dataclass(slots=True)
class StepOutput:
    """The tokens that one step made, as parallel lists. A request may appear any number of times, in order.

    The dictionaries are keyed by request id. The token that stopped a request is included. A request that failed is in
    `finished` with no token.
    """

    request_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    started: dict[int, RequestStart] = field(default_factory=dict)
    finished: dict[int, Finish] = field(default_factory=dict)
    # From a model that pools: the rows of each `PoolRequest` that has finished.
    pooled: dict[int, bytes] | None = None


@dataclass(slots=True)
class EngineStats:
    """Gauges of this moment, and counters since the engine started. Free, cached and held pages add up to the pool."""

    running: int = 0
    waiting: int = 0
    free_pages: int = 0
    cached_pages: int = 0
    held_pages: int = 0
    steps: int = 0
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    encoded_images: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # By a draft's place after the last known token.
    accepted_by_position: list[int] = field(default_factory=list)
    # The least time that the steps so far could have taken on this device. Over wall time, it is the roofline share.
    roofline_seconds: float = 0.0
    # KV offload. Saves, restores and skips count pages. A skipped page left the host before the disk had taken it.
    offload_host_bytes: int = 0
    offload_disk_bytes: int = 0
    offload_host_saves: int = 0
    offload_disk_saves: int = 0
    offload_host_restores: int = 0
    offload_disk_restores: int = 0
    offload_disk_skips: int = 0
    offload_disk_errors: int = 0
    # KV transfer: what a decode server has pulled or failed to, and a prefill server's leases.
    transfer_pages: int = 0
    transfer_bytes: int = 0
    transfer_microseconds: int = 0
    transfer_failures: int = 0
    transfer_leases: int = 0
    transfer_expired_leases: int = 0


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """Facts that are fixed once the engine has started."""

    model_folder: str
    device_name: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    page_size: int
    num_pages: int
    eos_token_ids: tuple[int, ...]
    cuda_graphs: bool
    tokenizer_mode: str = "auto"
    logprobs_mode: str = "raw_logprobs"
    # Whether a vision tower is loaded.
    takes_images: bool = False
    # The width of the embeddings that a prompt may give in place of tokens; 0 if it may not.
    embedding_width: int = 0
    kv_transfer: TransferInfo | None = None

    def check(self, request: Request) -> None:
        """Refuse a request that this engine cannot run."""
        prompt, params = request.prompt_token_ids, request.params
        if not prompt:
            raise RequestError("The decoder prompt cannot be empty.", "prompt")
        if len(prompt) >= self.max_model_len:
            raise ContextLengthError(len(prompt), self.max_model_len)
        if set(map(type, prompt)) != {int}:
            raise RequestError("Token ids in the prompt must be whole numbers.", "prompt")
        self.check_ids(prompt, "prompt")
        for name in ("logit_bias", "stop_token_ids", "logprob_token_ids"):
            self.check_ids(getattr(params, name), name)

    def check_ids(self, ids: Collection[int] | None, name: str) -> None:
        if ids and not (min(ids) >= 0 and max(ids) < self.vocab_size):
            outside = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(
                f"{name} holds token id {outside}, which is out of vocabulary: there are {self.vocab_size} tokens.",
                name,
            )
